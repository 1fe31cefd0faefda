package engine

import (
	"slices"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

// A watched call's tensors are carried by another backend. The engine only compares its signature, as that of a call
// with no data, and hears from Follow what becomes of it.

// A rank may leave with its part of a call done, while the call still runs here. These say how long the call then gets.
const afterCrash, afterGoodbye = 300 * time.Millisecond, 10 * time.Second

// Holdup is what a backend is doing to the program.
type Holdup struct {
	// Awaits is the kind of call that has run for Waited, if any.
	Awaits wire.Awaits
	Waited time.Duration
	// Broken says that the backend has failed a call.
	Broken bool
}

// Follow returns a fault that has ended the epoch, although no call may have met it yet. It ends the epoch itself if the
// holdup is overdue, or is the work of a rank that has left.
func (e *Engine) Follow(h Holdup) error {
	e.mu.Lock()
	failure, faults := e.failure, e.latest.Faults
	if !e.closed {
		e.Self.InBackend.Store(uint64(h.Awaits))
	}
	departure := faults.First()
	if index := slices.IndexFunc(faults, func(f wire.Fault) bool { return !f.Goodbye }); index >= 0 {
		departure = new(faults[index])
	}
	if departure == nil || h.Awaits == 0 {
		e.heldInCompany = h.Waited
	}
	forsaken := h.Waited - e.heldInCompany
	e.mu.Unlock()
	switch {
	case failure != nil:
		return failure
	case faults.Ending() != nil:
		return faults.Ending()
	case departure != nil && (h.Broken || (!departure.Goodbye && forsaken >= afterCrash) || (h.Awaits == wire.AwaitsCollective && forsaken >= afterGoodbye)):
		return e.Stop(*departure)
	case h.Waited > time.Duration(e.timeout.Load()):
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
