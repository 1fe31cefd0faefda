package engine

import (
	"github.com/ringd/ringd/client/internal/queue"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
)

// A chunk meets five stages, which stand here in that order:
//
//	issue    copies it into the window, once every local rank is done with what was there
//	publish  shows it to the other ranks and to the lane
//	reduce   compares the local signatures, and sums this rank's slice
//	collect  copies the result out, once there is one
//	release  lets its cell and slot be reused
//
// Each stage takes the steps in order, and never blocks. internal/data/shm/protocol.md has the flags that they use.

// pipeline holds the collectives in flight. All ranks number the steps and choose the slots alike, for as long as
// their signatures agree.
type pipeline struct {
	// calls holds the unfinished collectives. The first begun of them have steps in flight.
	calls              queue.Queue[*Call]
	begun              int
	numbered, finished uint64

	steps                                        [shm.Cells]Step
	issued, posted, reduced, collected, released uint64
	// free caches how many steps all local ranks have released. slotFree says what it must reach for each slot.
	free       uint64
	slotFree   []uint64
	nextSlot   int
	traded     bool
	laneCounts [plan.MaxLanes]uint64
}

func (p *pipeline) step(number uint64) *Step { return &p.steps[number%shm.Cells] }

// advanceCollectives gives each stage a turn. Any of them may fail the epoch, which leaves the later ones nothing to do.
func (e *Engine) advanceCollectives() bool {
	if e.finished >= e.limit {
		if calls := e.calls.All(); calls[len(calls)-1].Patient && e.view.Faults.Ending() == nil {
			return false // the rank that has left may have done its part in the backend that carries these calls
		}
		e.stopAt(e.view.Faults.Stopping(e.finished))
		return true
	}
	moved := false
	// Small steps go in batches, so that their frames share a system call.
	for more := true; more; {
		issued := e.issue()
		posted := e.posted < e.issued && e.publish(e.step(e.posted))
		moved, more = moved || issued || posted, issued && posted && e.step(e.posted-1).small
	}
	if e.reduced < e.posted && e.reduce(e.step(e.reduced)) {
		moved = true
	}
	if e.failure == nil && e.advanceLanes() {
		moved = true
	}
	for more := true; more; {
		collected := e.collected < e.reduced && e.collect(e.step(e.collected))
		released := e.released < e.collected && e.release(e.step(e.released))
		moved = e.retire() || moved || collected || released
		more = collected && e.collected < e.posted && e.step(e.collected).small && (e.collected < e.reduced || e.reduce(e.step(e.reduced)))
	}
	return moved
}

// issuing returns the call that the next step belongs to, if there is one.
func (e *Engine) issuing() *Call {
	calls := e.calls.All()
	if e.begun > 0 && calls[e.begun-1].Issued < calls[e.begun-1].Plan.Steps {
		return calls[e.begun-1]
	}
	if e.begun == len(calls) || e.begun == shm.Cells {
		return nil
	}
	c := calls[e.begun]
	for _, earlier := range calls[:e.begun] {
		if c.conflicts(&earlier.Spec) {
			return nil
		}
	}
	c.route = routeFor(c)
	if c.Device != nil {
		if ready, err := c.Device.Ready(c.Member); !e.polled(c, ready, err) {
			return nil
		}
		c.route = c.Device.Route(c, c.route, e.begun == 0)
		if c.route == nil {
			return nil
		}
	}
	e.begun++
	e.Self.Recent[c.Signature.Seq%shm.History] = c.Signature
	e.noteSite(c)
	e.lookAt(&c.Spec, &c.Signature)
	e.Self.Started.Store(c.Signature.Seq + 1)
	c.route.Begin(c)
	return c
}

func (e *Engine) issue() bool {
	c := e.issuing()
	if c == nil || c.Signature.Seq >= e.limit || !c.route.MayIssue(c) {
		return false
	}
	offset, count := c.Plan.Span(c.Issued)
	small := c.Plan.Small(count)
	if !e.freed(cellFree(e.issued)) || (!small && !e.freed(e.slotFree[e.nextSlot])) {
		return false
	}
	s := e.step(e.issued)
	*s = Step{Call: c, number: e.issued, chunk: c.Issued, Offset: offset, Count: count, small: small, slot: e.nextSlot, traded: e.traded}
	c.Issued++
	e.issued++
	if !small {
		e.slotFree[s.slot] = e.issued
		if c.Plan.Ringed() && c.Plan.Lends() {
			e.slotFree[s.slot]++ // a link may read the board until the next step has ended
		}
		e.nextSlot++
		if e.nextSlot == len(e.slotFree) {
			e.nextSlot, e.traded = 0, !e.traded
		}
	}
	if count > 0 || c.Plan.Mailed {
		c.route.Contribute(s)
		s.mark()
	}
	return true
}

// cellFree is how many steps must have been released before a step may use its cell.
func cellFree(step uint64) uint64 { return max(step+1, shm.Cells) - shm.Cells }

func (e *Engine) freed(steps uint64) bool {
	if e.free < steps {
		e.free = e.othersReleased(e.released)
	}
	return e.free >= steps
}

func (e *Engine) publish(s *Step) bool {
	if s.ticket != 0 && !e.reached(s) {
		return false
	}
	cell := e.ownCell(s.number)
	cell.Signature, cell.Chunk, cell.Slot, cell.Place, cell.Buffer = s.Signature, uint32(s.chunk), uint16(s.slot), s.place, s.Buffer
	if s.place == shm.Lent {
		*cell.Loan() = s.loan
		cell.Loan().Start += int64(s.at())
	}
	e.posted++
	if s.takesLane() && e.Local == 0 {
		lane := e.Topology.Lane(&s.Plan, s.chunk)
		e.Window.Lanes[lane].Steps[e.laneCounts[lane]%shm.Cells].Store(e.posted)
		e.laneCounts[lane]++
	}
	cell.Stamp.Store(e.posted)
	// Only the last rank to arrive rings, so a sleeper wakes once however many ranks there are.
	bell, who := &e.Window.RankBell, shm.Everyone
	if s.takesLane() && s.Plan.Mode != plan.Sliced {
		bell, who = e.driverOf(s)
	}
	if bell.Armed(who) && e.Window.AllPosted(s.number, e.Local) {
		bell.Ring(who)
	}
	return true
}

// reduce leaves the signatures to the lane, where there is one, and no slice to sum.
func (e *Engine) reduce(s *Step) bool {
	sliced := s.Plan.Mode == plan.Sliced
	if (!s.takesLane() || sliced) && (!e.Window.AllPosted(s.number, e.Local) || !e.agreed(s)) {
		return false
	}
	if !sliced {
		e.reduced++
		return true
	}
	if s.Count > 0 {
		if summed, fault := s.route.Sum(s); !summed {
			e.end(fault)
			return false
		}
	}
	e.reduced++
	e.Self.Reduced.Store(e.reduced)
	bell, who := &e.Window.RankBell, shm.Everyone
	if !e.OneNode {
		bell, who = e.driverOf(s)
	}
	if bell.Armed(who) && e.Window.AllReduced(s.number, e.Local) {
		bell.Ring(who)
	}
	return true
}

func (e *Engine) agreed(s *Step) bool {
	for local := range e.Window.Ranks {
		theirs := &e.cell(local, s.number).Signature
		if local == e.Local || *theirs == s.Signature {
			continue
		}
		// Earlier calls were agreed, and finish first.
		if s.Signature.Seq == e.finished {
			e.end(e.Layout.Mismatch(e.RankOf(local), *theirs, e.Rank, s.Signature))
		}
		return false
	}
	return true
}

func (e *Engine) collect(s *Step) bool {
	if s.takesLane() && e.Window.Results[s.number%shm.Cells].Done.Load() != s.number+1 {
		return false
	}
	if e.OneNode && s.Plan.Mode == plan.Sliced && !s.keepsSlices() && !e.Window.AllReduced(s.number, e.Local) {
		return false
	}
	e.collected++
	if s.Count > 0 || s.Plan.Mailed {
		s.route.Deliver(s)
		s.mark()
	}
	return true
}

func (e *Engine) release(s *Step) bool {
	if s.ticket != 0 && !e.reached(s) {
		return false
	}
	s.Released++
	e.released++
	e.Self.Released.Store(e.released)
	if bell := &e.Window.RankBell; bell.Armed(shm.Everyone) && e.othersReleased(e.released) == e.released {
		bell.Ring(shm.Everyone)
	}
	return true
}

// retire finishes the oldest call, so that a count says which calls a rank has finished.
func (e *Engine) retire() bool {
	if e.begun == 0 {
		return false
	}
	c := e.calls.All()[0]
	moved, done, fault := c.route.Progress(c)
	if fault != nil || !done || c.Released < c.Plan.Steps {
		e.end(fault)
		return moved
	}
	e.calls.Pop()
	e.begun--
	e.finished++
	e.Self.Finished.Store(e.finished)
	e.succeed(c)
	return true
}

// mark notes the device copies that a stage has queued.
func (s *Step) mark() {
	if s.Device != nil && !s.Plan.Mailed {
		s.ticket = s.Device.Mark()
	}
}

func (e *Engine) reached(s *Step) bool {
	done, err := s.Device.Reached(s.ticket)
	return e.polled(s.Call, done, err)
}

// polled takes a device's answer. An error ends the epoch.
func (e *Engine) polled(c *Call, done bool, err error) bool {
	if err != nil {
		e.end(e.Layout.DeviceFailed(e.Rank, c, err))
	}
	return done && err == nil
}
