package engine

import (
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// Unnoted is the Site of an asynchronous call whose caller has not said where it made it.
var Unnoted = new(string)

func (e *Engine) noteSite(c *Call) {
	if site := &e.sites[c.Signature.Seq%shm.History]; site.Load() != c.Site {
		site.Store(c.Site)
	}
}

// Site returns where the program has made a collective that has started and not finished.
func (e *Engine) Site(seq uint64) *string { return e.sites[seq%shm.History].Load() }

// showWait tells the daemon that the driver is alive, and which call holds the program up.
// until is the request that the driver itself waits for, or nil in the background. It reports whether any caller waits.
func (e *Engine) showWait(until *Request, onDevice bool) (isAwaited bool) {
	if until == nil {
		e.mu.Lock()
		if e.asked || e.waiters > 0 {
			until = new(e.awaited)
		}
		e.asked = false
		e.mu.Unlock()
	}
	var awaits wire.Awaits
	switch {
	case until == nil:
	case until.call.uses == until.uses && until.call.Kind < plan.Send:
		awaits = wire.AwaitsCollective
	case until.call.uses == until.uses && until.call.isPending:
		awaits = wire.AwaitsMail
		e.post.Show(&until.call.transfer)
	default: // several callers wait, and the last to ask is done
		awaits = wire.AwaitsCollective | wire.AwaitsMail
	}
	if onDevice {
		awaits |= wire.AwaitsDevice
	}
	if e.links.AwaitsConnection() {
		awaits |= wire.AwaitsConnection
	}
	e.Self.Awaits.Store(uint64(awaits))
	e.Self.Naps.Add(1)
	return until != nil
}

// ShowSteps tells the daemon how many the optimizer has made.
func (e *Engine) ShowSteps(steps uint64) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.closed {
		e.Self.Steps.Store(steps)
	}
}

// lookAt tells of a sum in host memory whose input is not finite. It comes before the call, which may overwrite that.
func (e *Engine) lookAt(spec *Spec, signature *plan.Signature) {
	if (signature.Op != kernel.Sum && signature.Op != kernel.Avg) || spec.Watched || spec.Device != nil {
		return
	}
	found := kernel.SeemsNotFinite(spec.DType, spec.In.Bytes())
	for _, piece := range spec.InPieces {
		found = found || kernel.SeemsNotFinite(spec.DType, piece.Bytes())
	}
	if found {
		e.NotFinite(*signature)
	}
}
