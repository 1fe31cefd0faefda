package engine

import (
	"runtime"
	"time"

	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
)

// checkEvery is how many moves a busy driver makes between looks at contexts and clocks.
const checkEvery = 64

func (e *Engine) busy() bool { return e.calls.Len() > 0 || e.messages.Len() > 0 }

// drive works until a request has ended, or with none until there is no work. It reports the request's success.
func (e *Engine) drive(until *Request, patience time.Duration) bool {
	var started time.Duration
	if patience != Forever {
		started = shm.Now()
	}
	for moves := 0; ; {
		if e.attention.Load() {
			e.attend()
		}
		if e.advance() {
			e.waitEnded()
			moves++
		} else if e.busy() {
			if e.backoff.Pause() && (until != nil || e.pollsInBackground()) {
				if e.backoff.Outlasts(patience) {
					return false
				}
				if until == nil && e.backoff.Yielding() {
					runtime.Gosched() // the goroutines that submit and wait may have no other thread
				}
				continue
			}
			if patience < nap {
				return false
			}
			e.sleep(until)
			moves = checkEvery
		}
		if moves == checkEvery {
			moves = 0
			e.checkDeadlines()
			if patience != Forever && shm.Now()-started > patience {
				return false
			}
		}
		if until != nil {
			if ended, err := until.ended(); ended {
				return err == nil
			}
		} else if !e.busy() {
			e.waitEnded()
			return false
		}
	}
}

// pollsInBackground is false where the program, or the drivers that can move, need the core more: for the comparison of watched
// calls, for one driver among many, and for a long call whose sockets keep it going while its driver sleeps.
func (e *Engine) pollsInBackground() bool {
	streams := e.direct && e.calls.Len() > 0 && e.calls.All()[0].Plan.Steps > 1
	return !e.comparesBehind && !streams && background.Load() <= mostSleepers
}

func (e *Engine) waitEnded() {
	if waited := e.backoff.Reset(); waited > 0 && !e.comparesBehind {
		e.Self.Waited.Add(uint64(waited))
	}
}

// advance moves every stage that can move, by one step.
func (e *Engine) advance() bool {
	moved := e.calls.Len() > 0 && e.advanceCollectives()
	if e.failure == nil && e.post.Busy() {
		moved = e.advanceMail() || moved
	}
	return moved
}

func (e *Engine) advanceMail() bool {
	moved, fault := e.post.Advance()
	switch {
	case fault != nil:
		e.end(fault)
		return true
	case moved:
		for t := e.post.Finished(); t != nil; t = e.post.Finished() {
			e.retireMessage(t.Name.(*Call))
		}
		return true
	}
	// Collectives from before a fault finish first, as they do on the other ranks.
	if len(e.view.Faults) == 0 || e.messages.Len() == 0 || (e.calls.Len() > 0 && e.finished < e.limit) {
		return false
	}
	if ending := e.view.Faults.Ending(); ending != nil {
		e.fail(ending)
	}
	e.end(e.post.Orphaned(e.view))
	return e.failure != nil
}

func (e *Engine) retireMessage(c *Call) {
	e.messages.Remove(&c.place)
	c.isPending = false
	if c.Source != nil {
		*c.Source = c.transfer.Partner
		if e.Layout.MinRanks > 0 {
			*c.Source = e.Layout.Members[*c.Source].ID // an elastic group knows its ranks by their ids
		}
	}
	e.succeed(c)
}

// attend takes over what other goroutines have left under the lock.
func (e *Engine) attend() {
	e.mu.Lock()
	e.attention.Store(false)
	accepted, stop, closed := e.incoming, e.stop, e.closed
	e.incoming, e.stop, e.view = e.accepted[:0], nil, e.latest
	e.mu.Unlock()
	e.accepted, e.limit = accepted, e.view.Faults.Limit()
	e.links.Tend()
	for _, l := range e.lanes {
		l.Limit(e.limit)
	}
	if e.view.Faults.Ending() != nil {
		e.post.Halt()
	}
	for i, c := range accepted {
		accepted[i] = nil
		e.accept(c)
	}
	if closed {
		e.fail(errs.ErrClosed)
	}
	e.end(stop)
	if e.view.Faults.Ending() != nil && e.finished >= e.limit && !e.busy() {
		e.links.EndRDMA() // no call is left to fail, which would do it
	}
}

// accept numbers a call and queues it.
func (e *Engine) accept(c *Call) {
	switch {
	case e.failure != nil:
		e.failCalls([]*Call{c}, e.failure)
		return
	case c.Kind >= plan.Send:
		e.messages.Push(&c.place, c)
		c.isPending = true
		e.end(e.post.Start(c.message()))
	default:
		e.sign(&c.Signature, &c.Spec, int(c.Signature.Count), e.numbered)
		c.Plan.Make(e.Topology, &c.Signature)
		e.numbered++
		e.calls.Push(c)
	}
	e.comparesBehind = e.comparesBehind || (c.Watched && c.Patient)
	if err := c.ctx.Err(); err != nil && e.failure == nil {
		e.giveUp(c, err)
	}
}

// sign writes the signature of a collective, without the arguments that its kind ignores.
func (e *Engine) sign(s *plan.Signature, spec *Spec, count int, seq uint64) {
	s.Seq, s.Count, s.Kind, s.DType, s.Flags, s.Op, s.Root = seq, uint64(count), spec.Kind, spec.DType, e.flags|plan.Compressed(spec.Rounding), 0, 0
	if spec.Watched {
		s.Flags |= plan.Watched
	}
	if spec.Kind.Reduces() {
		s.Op = spec.Op
	}
	if spec.Kind.Rooted() {
		s.Root = int32(spec.Root)
	}
}
