package engine

import (
	"sync"
	"time"

	"github.com/ringd/ringd/internal/data/shm"
)

// Request follows a submitted call. The zero Request has succeeded.
type Request struct {
	engine     *Engine
	call       *Call
	generation uint64
}

// Failed returns a request that has already ended with an error, or with success if that is nil.
func Failed(err error) Request {
	if err == nil {
		return Request{}
	}
	return Request{call: &Call{err: err}}
}

// Refusal is the error that Failed was given, and otherwise nil.
func (r Request) Refusal() error {
	if r.call == nil || r.engine != nil {
		return nil
	}
	return r.call.err
}

// ended needs the engine's lock, or to be called by the driver.
func (r *Request) ended() (bool, error) {
	if r.call.generation != r.generation {
		return true, nil
	}
	return r.call.err != nil, r.call.err
}

// Wait returns when the call has ended or the limit has passed, and reports which.
func (r Request) Wait(limit time.Duration) (ended bool, err error) {
	if r.call == nil {
		return true, nil
	}
	if r.engine == nil {
		return r.ended()
	}
	changed := &r.engine.changed
	changed.L.Lock()
	defer changed.L.Unlock()
	if ended, _ = r.ended(); !ended {
		if r.call.Patient && limit > 0 {
			r.call.transfer.Awaited.Store(true)
		}
		limit -= r.help(limit)
	}
	if ended, err = r.ended(); ended {
		return ended, err
	}
	if r.engine.awaited, r.engine.asked = r, true; limit <= 0 {
		return false, nil
	}
	r.engine.waiters++
	defer func() { r.engine.waiters-- }()
	if limit != Forever {
		return r.waitAtMost(changed, limit)
	}
	for !ended {
		changed.Wait()
		ended, err = r.ended()
	}
	return ended, err
}

// help works on calls that have no driver. It is called with the lock, and returns how much of a limit it has used.
func (r Request) help(limit time.Duration) (used time.Duration) {
	e := r.engine
	switch {
	case limit <= 0:
		e.collectAhead(0, Async)
	case !e.collectAhead(0, min(limit, briefly)):
		e.wakeDriverLocked()
	case e.parked:
		e.driving, e.parked = true, false
		e.mu.Unlock()
		start := shm.Now()
		e.drive(&r, limit)
		e.handOver()
		e.mu.Lock()
		if limit != Forever {
			return shm.Now() - start
		}
	}
	return 0
}

func (r Request) waitAtMost(changed *sync.Cond, limit time.Duration) (ended bool, err error) {
	expired := false
	timer := time.AfterFunc(limit, func() {
		changed.L.Lock()
		defer changed.L.Unlock()
		expired = true
		changed.Broadcast()
	})
	defer timer.Stop()
	for !ended && !expired {
		changed.Wait()
		ended, err = r.ended()
	}
	return ended, err
}
