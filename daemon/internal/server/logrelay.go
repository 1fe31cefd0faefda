package server

import (
	"os"
	"slices"
	"sync"

	"github.com/ringd/ringd/internal/wire"
)

// logRelay prints a spawned daemon's log through a running client, because the task that started
// the daemon may be long gone, and its standard error with it.
type logRelay struct {
	mu      sync.Mutex
	clients []*connection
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
	go func(line string) { _, _ = os.Stderr.WriteString(line) }(string(line)) // its reader may be stopped too
	return len(line), nil
}
