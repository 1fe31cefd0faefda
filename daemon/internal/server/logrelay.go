package server

import (
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ringd/ringd/internal/wire"
)

// logRelay prints a spawned daemon's log through a running client, because the task that started
// the daemon may be long gone, and its standard error with it.
type logRelay struct {
	mu      sync.Mutex
	clients []*connection
	// unwritten counts the lines that no client could take, and that are on their way to standard error.
	unwritten atomic.Int64
}

func (r *logRelay) add(c *connection) {
	r.mu.Lock()
	defer r.mu.Unlock()
	// A wrapper outlives its trainer, so it comes first.
	if c.isWrapper {
		r.clients = slices.Insert(r.clients, 0, c)
	} else {
		r.clients = append(r.clients, c)
	}
}

// putLast keeps a client that is leaving for the lines that no other is left to take, such as the job's summary.
func (r *logRelay) putLast(c *connection) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if at := slices.Index(r.clients, c); at >= 0 {
		r.clients = append(slices.Delete(r.clients, at, at+1), c)
	}
}

func (r *logRelay) remove(c *connection) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.clients = slices.DeleteFunc(r.clients, func(other *connection) bool { return other == c })
}

func (r *logRelay) Write(line []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, c := range r.clients {
		if !c.stopped.Load() {
			c.outbox.push(wire.Reply{Log: string(line)})
			return len(line), nil
		}
	}
	r.unwritten.Add(1)
	go func(line string) {
		_, _ = os.Stderr.WriteString(line) // its reader may be stopped too
		r.unwritten.Add(-1)
	}(string(line))
	return len(line), nil
}
