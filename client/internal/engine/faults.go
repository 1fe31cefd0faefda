package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/ringd/ringd/client/internal/queue"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// explainWithin is how long a failing call waits for the daemon to find out who else is involved.
	// A timeout's explanation takes in the whole job, and gets longer.
	explainWithin, traceWithin = 800 * time.Millisecond, 1500 * time.Millisecond
	// longestGap caps what one check adds to a call's wait, so that a suspended job does not time out.
	longestGap = 2 * longestNap
	// scanPace, for each pending call, passes between two looks at all of them. So those take a fixed share of the time.
	scanPace = 2 * time.Microsecond
	// settleWithin bounds the wait for a failed call's device copies. Only a hung GPU needs that long.
	settleWithin = 2 * time.Second
)

// checkDeadlines ends the epoch if a pending call's context or deadline has ended. A collective's deadline counts only
// the time in which it is the oldest and does not move, so neither a long queue nor a slow link uses it up.
func (e *Engine) checkDeadlines() {
	now, moves := shm.Now(), e.released
	elapsed := min(now-e.lastCheck, longestGap)
	e.lastCheck, e.unscanned = now, e.unscanned+elapsed
	if e.calls.Len() > 0 {
		oldest := e.calls.All()[0]
		if oldest.Plan.Mailed {
			moves += e.Self.Packets.Load()
		}
		if moves != e.lastMoves {
			oldest.waited, oldest.checked = 0, false
		}
		e.check(oldest, elapsed)
	}
	e.lastMoves = moves
	if e.unscanned < scanPace*time.Duration(e.calls.Len()+e.messages.Len()) {
		return
	}
	for _, c := range e.calls.All() {
		e.check(c, 0)
	}
	for c := range e.messages.All {
		e.check(c, e.unscanned)
	}
	e.unscanned = 0
}

// check counts some more time against a call, unless it is new.
func (e *Engine) check(c *Call, elapsed time.Duration) {
	if e.failure != nil {
		return
	}
	if c.checked && !c.Patient {
		c.waited += elapsed
	}
	c.checked = true
	if err := c.ctx.Err(); err != nil || c.waited > cmp.Or(c.Timeout, time.Duration(e.timeout.Load())) {
		e.giveUp(c, err)
	}
}

func (e *Engine) giveUp(c *Call, err error) {
	name := c.String()
	if c.Device != nil {
		name += " on " + c.Device.String()
	}
	// A patient call has no deadline here. Its caller may keep one, and then cancels with this cause.
	if errors.Is(context.Cause(c.ctx), context.DeadlineExceeded) {
		err = context.DeadlineExceeded
	}
	e.end(new(e.GaveUp(name, err)))
}

// GaveUp is the fault of a call whose context ended with err, or whose own deadline passed if that is nil.
func (m *Member) GaveUp(call string, err error) wire.Fault {
	fault := m.Layout.Blame(m.Rank, wire.Timeout, "timed out in %s", call)
	if errors.Is(err, context.Canceled) {
		fault = m.Layout.Blame(m.Rank, wire.Canceled, "canceled %s", call)
	}
	fault.Local = err
	return fault
}

// end ends the epoch if this rank has found a fault, unless an earlier cause is known.
func (e *Engine) end(found *wire.Fault) {
	if found == nil || e.failure != nil {
		return
	}
	fault := *found
	e.Self.Withdrawn.Store(1)
	fault.From, fault.Latent = e.finished, false
	fault.Clean()
	// A rank that has merely left becomes the cause only once a collective needs it, on this rank or another.
	known := e.View().Faults
	if first := known.Stopping(e.finished); first != nil && (known.Ending() != nil || e.calls.Len() > 0) {
		e.stopAt(first)
		return
	}
	e.raise(fault)
	if fault.Cause == wire.Mismatch || fault.Cause == wire.Timeout {
		within := explainWithin
		if fault.Cause == wire.Timeout {
			within = traceWithin
		}
		if explained := e.awaitFault(wire.Faults.Ending, within); explained != nil {
			explained.Local = fault.Local
			fault = *explained
		}
	}
	e.fail(&fault)
}

// AwaitFault gives the daemon a moment to report a fault that pick accepts. It returns nil if no word comes.
func (e *Engine) AwaitFault(pick func(wire.Faults) *wire.Fault) *wire.Fault {
	return e.awaitFault(pick, explainWithin)
}

func (e *Engine) awaitFault(pick func(wire.Faults) *wire.Fault, within time.Duration) *wire.Fault {
	expired := time.After(within)
	for {
		if fault := pick(e.View().Faults); fault != nil {
			return fault
		}
		select {
		case <-e.viewed:
		case <-expired:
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
	if e.failure != nil {
		return
	}
	e.Self.Withdrawn.Store(1)
	pending := slices.AppendSeq(slices.Clone(e.calls.All()), e.messages.All)
	e.calls, e.begun, e.messages = queue.Queue[*Call]{}, 0, queue.List[*Call]{}
	e.issued, e.posted, e.reduced, e.collected = e.released, e.released, e.released, e.released
	e.recallLoans(pending)
	e.links.EndRDMA()
	ctx, cancel := context.WithTimeout(context.Background(), settleWithin)
	defer cancel()
	for _, c := range pending {
		if c.Device != nil {
			c.Device.Settle(ctx)
		}
		c.trace(1)
	}
	e.failCalls(pending, err)
}

// recallLoans keeps the kernel from reading the memory of calls that have failed. That resets links, so the daemon
// must have the true cause first.
func (e *Engine) recallLoans(failed []*Call) {
	lends := func(c *Call) bool {
		return c.Kind == plan.Send || (c.Kind < plan.Send && c.Plan.Mailed) || (c.route == direct{} && c.Plan.Lends())
	}
	if !slices.ContainsFunc(failed, lends) || !e.links.HoldsLoans() {
		return
	}
	if e.View().Faults.Ending() == nil {
		fault := e.Layout.Blame(e.Rank, wire.RankLost, "closed the group in %v", failed[0])
		fault.From = e.finished
		e.raise(fault)
		_ = e.AwaitFault(wire.Faults.Ending) // the calls have their error already
	}
	e.links.Recall()
}

// failCalls also fails the calls that have yet to be accepted, and has Submit refuse later ones.
func (e *Engine) failCalls(calls []*Call, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, c := range append(calls, e.incoming...) {
		// An elastic group may repeat a collective.
		if c.Device != nil && (e.Layout.MinRanks == 0 || c.Kind >= plan.Send) {
			c.Device.Discard()
		}
		c.err = err
	}
	e.failure, e.incoming = err, nil
	e.changed.Broadcast()
}
