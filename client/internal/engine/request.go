package engine

import (
	"time"

	"github.com/ringd/ringd/internal/data/shm"
)

// Request follows a submitted call. The zero Request has succeeded.
type Request struct {
	engine *Engine
	call   *Call
	uses   uint64
}

// Failed returns a request that has already ended with an error, or with success if that is nil.
func Failed(err error) Request {
	if err == nil {
		return Request{}
	}
	return Request{call: &Call{err: err}}
}

// ended needs the engine's lock, or to be called by the driver.
func (r *Request) ended() (bool, error) {
	if r.call.uses != r.uses {
		return true, nil
	}
	return r.call.err != nil, r.call.err
}

// Wait returns when the call has ended or the limit has passed, and reports which.
func (r Request) Wait(limit time.Duration) (ended bool, err error) {
	if r.call == nil {
		return true, nil
	}
	return r.wait(limit)
}

// wait is apart from Wait, so that a call which has succeeded at once pays for none of it.
func (r Request) wait(limit time.Duration) (bool, error) {
	e := r.engine
	if e == nil {
		return r.ended()
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if ended, err := r.ended(); ended {
		return true, err
	}
	if r.call.Patient && limit > 0 {
		r.call.transfer.Awaited.Store(true)
	}
	limit -= r.help(limit)
	if ended, err := r.ended(); ended {
		return true, err
	}
	e.awaited, e.asked = r, true
	if limit <= 0 {
		return false, nil
	}
	return r.block(limit)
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

// block is called with the lock, and waits for the driver to end the call.
func (r Request) block(limit time.Duration) (ended bool, err error) {
	e, start := r.engine, shm.Now()
	e.waiters++
	defer func() { e.waiters-- }()
	if limit != Forever {
		defer time.AfterFunc(limit, func() {
			e.mu.Lock()
			defer e.mu.Unlock()
			e.changed.Broadcast()
		}).Stop()
	}
	for !ended && shm.Now()-start < limit {
		e.changed.Wait()
		ended, err = r.ended()
	}
	return ended, err
}
