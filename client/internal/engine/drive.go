package engine

import (
	"runtime"
	"time"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
)

const (
	// nap is how late a sleeping call may notice that its context has ended. A long wait's naps grow to longestNap.
	nap, longestNap = 20 * time.Millisecond, 100 * time.Millisecond
	// deviceNap replaces it while a device copy is pending, since a device rings no bell.
	deviceNap = 200 * time.Microsecond
	// patrolEvery is how many moves a busy driver makes between looks at contexts and clocks.
	patrolEvery = 64
)

func (e *Engine) busy() bool { return e.calls.len() > 0 || e.post.busy() }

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
			if e.backoff.Pause() {
				if patience != Forever && e.backoff.Yielding() && e.backoff.Waited() > patience {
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
			e.sleep()
			moves = patrolEvery
		}
		if moves == patrolEvery {
			moves = 0
			e.patrol()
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

func (e *Engine) waitEnded() {
	if waited := e.backoff.Reset(); waited > 0 {
		e.self.Waited.Add(uint64(waited))
	}
}

func (e *Engine) sleep() {
	armed := e.window.RankBell.Arm()
	switch {
	case e.attention.Load():
	case e.advance():
		e.waitEnded()
	case e.posted < e.issued || e.released < e.collected || e.devices.polled():
		e.window.RankBell.Sleep(armed, deviceNap)
	case e.busy():
		e.window.RankBell.Sleep(armed, min(max(nap, e.backoff.Waited()/4), longestNap))
	}
}

// advance moves every stage that can move, by one step.
func (e *Engine) advance() bool {
	moved := e.calls.len() > 0 && e.advanceCollectives()
	if e.post.busy() {
		moved = e.advanceMail() || moved
	}
	return moved
}

// attend takes over what other goroutines have left under the lock.
func (e *Engine) attend() {
	e.mu.Lock()
	e.attention.Store(false)
	accepted, stop, closed, failure := e.incoming, e.stop, e.closed, e.failure
	e.incoming, e.stop, e.view = e.accepted[:0], nil, e.latest
	e.mu.Unlock()
	if failure != nil {
		return
	}
	e.accepted, e.limit = accepted, e.view.Faults.Limit()
	for i, c := range accepted {
		accepted[i] = nil
		e.accept(c)
	}
	switch {
	case closed:
		e.fail(ErrClosed)
	case stop != nil:
		e.end(*stop)
	case e.failed == nil:
		e.post.tending = true
	}
}

// accept numbers a call and queues it.
func (e *Engine) accept(c *call) {
	switch {
	case e.failed != nil:
		e.abandon(&c.Spec)
		e.finish(c, e.failed)
		return
	case c.Kind >= plan.Send:
		e.acceptMail(c)
	default:
		e.sign(&c.signature, &c.Spec, int(c.signature.Count))
		c.plan.Make(e.topology, &c.signature)
		e.numbered++
		e.calls.push(c)
	}
	if c.ctx.Err() != nil {
		e.patrol()
	}
}

// sign writes the signature of the next collective, without the arguments that its kind ignores.
func (e *Engine) sign(s *plan.Signature, spec *Spec, count int) {
	s.Seq, s.Count, s.Kind, s.DType, s.Flags, s.Op, s.Root = e.numbered, uint64(count), spec.Kind, spec.DType, e.flags, 0, 0
	if spec.Kind.Reduces() {
		s.Op = spec.Op
	}
	if spec.Kind.Rooted() {
		s.Root = int32(spec.Root)
	}
}
