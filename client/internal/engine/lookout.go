package engine

import (
	"sync"
	"time"

	"github.com/ringd/ringd/client/internal/queue"
)

const (
	// The lookout rests between its rounds for shortestRest, or for restShare times as long as the last one took.
	shortestRest = time.Millisecond
	restShare    = 8
)

// lookout polls for the drivers that sleep without a thread, since no system call waits for many futexes and sockets at once.
var lookout poller

type poller struct {
	mu        sync.Mutex
	waiters   queue.List[*waiter]
	isRunning bool
}

type waiter struct {
	place   queue.Place[*waiter]
	isReady func() bool
	until   time.Time
	woken   chan struct{}
	isWoken bool
}

// await returns at once when woken gets a value, and otherwise soon after isReady holds or the limit has passed.
// isReady is not called after that.
func (p *poller) await(woken chan struct{}, limit time.Duration, isReady func() bool) {
	w := &waiter{isReady: isReady, until: time.Now().Add(limit), woken: woken}
	p.mu.Lock()
	p.waiters.Push(&w.place, w)
	if !p.isRunning {
		p.isRunning = true
		go p.run()
	}
	p.mu.Unlock()
	<-w.woken
	p.mu.Lock()
	defer p.mu.Unlock()
	p.waiters.Remove(&w.place)
}

func (p *poller) run() {
	for rest, goesOn := shortestRest, true; goesOn; {
		time.Sleep(rest)
		start := time.Now()
		goesOn = p.round(start)
		rest = min(max(restShare*time.Since(start), shortestRest), longestNap)
	}
}

// signal wakes the reader of a channel with room for one.
func signal(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

// round reports whether any waiter is left.
func (p *poller) round(now time.Time) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	for w := range p.waiters.All {
		if !w.isWoken && (now.After(w.until) || w.isReady()) {
			w.isWoken = true
			signal(w.woken)
		}
	}
	p.isRunning = p.waiters.Len() > 0
	return p.isRunning
}
