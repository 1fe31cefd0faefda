package engine

import (
	"time"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// Another backend carries a watched call's tensors. The engine only compares the call, as one with no data.

// Uncompared counts the watched calls that were launched without a verdict, and still have none.
type Uncompared struct{ Collectives, Messages int }

func (u *Uncompared) add(spec *Spec, calls int) {
	switch {
	case !spec.Watched || !spec.Patient:
	case spec.Kind < plan.Send:
		u.Collectives += calls
	default:
		u.Messages += calls
	}
}

// Uncompared counts the calls that may still get a verdict: none after a fault, and no collective that a departure stops.
func (e *Engine) Uncompared() (left Uncompared) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.failure != nil || e.closed {
		return left
	}
	left = e.uncompared
	if e.Self.Finished.Load() >= e.latest.Faults.Limit() {
		left.Collectives = 0
	}
	return left
}

// HasLaunchedUnchecked reports whether any watched call lacks its verdict, even if a fault has ended it.
func (e *Engine) HasLaunchedUnchecked() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.uncompared != Uncompared{}
}

// Backend is what the daemon is shown of a watched backend.
type Backend struct {
	// Made counts the collectives that the program has made, or is wire.Uncounted.
	Made uint64
	// Awaits is the kind of call that has held the program up for a while, and Waited is added to the rank's waits.
	Awaits wire.Awaits
	Waited time.Duration
	// IsBusy says that it had any call unfinished when it was last asked.
	IsBusy bool
}

// Show writes a backend's state to the window, which stays mapped while the lock is held.
func (e *Engine) Show(b Backend) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.closed {
		e.Self.Made.Store(b.Made)
		e.Self.InBackend.Store(uint64(b.Awaits))
		e.Self.Waited.Add(uint64(b.Waited))
		e.Self.IsBusy.Store(b.IsBusy)
	}
}

// OldestPending names the call that the other ranks have been missing from for longest, or returns "".
func (e *Engine) OldestPending() string {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return ""
	}
	if finished := e.Self.Finished.Load(); e.Self.Started.Load() > finished {
		return e.Self.Recent[finished%shm.History].Name()
	}
	if kind := e.Self.MailKind.Load(); kind != 0 {
		return "a " + plan.Kind(kind).String()
	}
	return ""
}
