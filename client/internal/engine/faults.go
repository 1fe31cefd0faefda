package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// explainWithin is how long a failing call waits for the daemon to find out who else is involved.
	explainWithin = 800 * time.Millisecond
	// longestGap caps what one patrol adds to a call's wait, so that a suspended job does not time out.
	longestGap = 2 * longestNap
)

// patrol ends the epoch if a pending call's context or deadline has ended.
func (e *Engine) patrol() {
	now := shm.Now()
	elapsed := min(now-e.lastPatrol, longestGap)
	e.lastPatrol = now
	for _, calls := range [...][]*call{e.calls.all(), e.post.calls} {
		for _, c := range calls {
			if c.patrolled {
				c.waited += elapsed
			}
			c.patrolled = true
			if err := c.ctx.Err(); err != nil || c.waited > time.Duration(e.timeout.Load()) {
				e.end(e.GaveUp(e.describe(c)+c.where(), err))
				return
			}
		}
	}
}

// GaveUp is the fault of a call whose context ended with err, or whose own deadline passed if that is nil.
func (e *Engine) GaveUp(call string, err error) wire.Fault {
	fault := e.layout.Blame(e.rank, wire.Timeout, "timed out in %s", call)
	if errors.Is(err, context.Canceled) {
		fault = e.layout.Blame(e.rank, wire.Canceled, "canceled %s", call)
	}
	fault.Local = err
	return fault
}

func (e *Engine) describe(c *call) string {
	switch {
	case c.Kind < plan.Send:
		return c.signature.Name()
	case c.Kind == plan.Send:
		return fmt.Sprintf("a send to %s with tag %d", e.layout.Who(c.Root), c.Tag)
	case c.Root == AnySource:
		return fmt.Sprintf("a receive from any rank with tag %d", c.Tag)
	}
	return fmt.Sprintf("a receive from %s with tag %d", e.layout.Who(c.Root), c.Tag)
}

// end ends the epoch because of something that this rank found, unless an earlier cause is known.
func (e *Engine) end(fault wire.Fault) {
	if e.failed != nil {
		return
	}
	e.self.Withdrawn.Store(1)
	fault.From, fault.Latent = e.finished, false
	fault.Clean()
	// A rank that merely left is no cause until a collective needs it, here or elsewhere.
	known := e.View().Faults
	if first := known.Stopping(e.finished); first != nil && (known.Ending() != nil || e.calls.len() > 0) {
		e.stopAt(first)
		return
	}
	e.raise(fault)
	if fault.Cause == wire.Mismatch || fault.Cause == wire.Timeout {
		if explained := e.AwaitFault(wire.Faults.Ending); explained != nil {
			explained.Local = fault.Local
			fault = *explained
		}
	}
	e.fail(&fault)
}

// AwaitFault gives the daemon a moment to report a fault that pick accepts. It returns nil if no word comes.
func (e *Engine) AwaitFault(pick func(wire.Faults) *wire.Fault) *wire.Fault {
	expired := time.NewTimer(explainWithin)
	defer expired.Stop()
	for {
		if fault := pick(e.View().Faults); fault != nil {
			return fault
		}
		select {
		case <-e.viewed:
		case <-expired.C:
			return nil
		}
	}
}

// stopAt fails the pending calls with a fault from the daemon. A departure that a call runs into ends the epoch.
func (e *Engine) stopAt(fault *wire.Fault) {
	if fault.Latent {
		fault.Latent = false
		e.raise(*fault)
	}
	e.fail(fault)
}

// fail ends every pending and later call.
func (e *Engine) fail(err error) {
	if e.failed != nil {
		return
	}
	e.self.Withdrawn.Store(1)
	pending := slices.Concat(e.calls.all(), e.post.calls)
	e.settle(pending)
	e.failed, e.calls, e.begun = err, fifo[*call]{}, 0
	e.issued, e.posted, e.reduced, e.collected = e.released, e.released, e.released, e.released
	e.post.clear()
	e.mu.Lock()
	defer e.mu.Unlock()
	e.traceFailed(pending)
	for _, c := range append(pending, e.incoming...) {
		e.abandon(&c.Spec)
		c.err = err
	}
	e.failure, e.incoming = err, nil
	e.changed.Broadcast()
}

func (e *Engine) corrupt(what string) {
	e.end(e.layout.Blame(e.rank, wire.Corrupt, "found %s: some process on that node writes where it should not", what))
}

// reached polls a device copy.
func (e *Engine) reached(s *step) bool { return s.ticket == 0 || e.passed(s.call, &s.ticket) }
