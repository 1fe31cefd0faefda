package engine

import (
	"time"

	"github.com/ringd/ringd/internal/wire"
)

// A watched call's tensors are carried by another backend. The engine only compares its signature, as that of a call
// with no data, and hears from Follow what becomes of it.

// Follow takes word of what kind of call the backend is holding up, if any, and for how long it has. It returns a fault
// that has ended the epoch, although no call may have met it yet.
func (e *Engine) Follow(awaits wire.Awaits, waited time.Duration) error {
	e.mu.Lock()
	failure, ending, overdue := e.failure, e.latest.Faults.Ending(), waited > time.Duration(e.timeout.Load())
	if !e.closed {
		e.Self.InBackend.Store(uint64(awaits))
	}
	e.mu.Unlock()
	switch {
	case failure != nil:
		return failure
	case ending != nil:
		return ending
	case overdue:
		return e.Stop(e.GaveUp("a call that its backend has launched", nil))
	}
	return nil
}

// Uncompared says what kinds of calls have yet to end.
func (e *Engine) Uncompared() (kinds wire.Awaits) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.failure != nil || e.closed {
		return 0
	}
	if len(e.incoming) > 0 || e.attention.Load() || e.Self.Started.Load() > e.Self.Finished.Load() {
		kinds |= wire.AwaitsCollective
	}
	if e.driving || e.parked {
		kinds |= wire.AwaitsMail
	}
	return kinds
}
