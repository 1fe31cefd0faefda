package engine

import (
	"fmt"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

type step struct {
	call   *call
	number uint64
	// offset and count are in elements, of the tensor or of each piece.
	chunk, offset, count int
	small                bool
	slot                 int
	// traded alternates from one use of the slot to the next.
	traded bool
	place  shm.Place
	// ticket stands for device copies that the next stage must wait for.
	ticket uint64
}

// pipeline takes the steps of consecutive collectives through five stages, each in order. All ranks
// number the steps and choose the slots alike, for as long as their signatures agree.
type pipeline struct {
	// calls holds the unfinished collectives. The first begun of them have steps in flight.
	calls              fifo[*call]
	accepted           []*call
	begun              int
	numbered, finished uint64
	failed             error

	steps                                        [shm.Cells]step
	issued, posted, reduced, collected, released uint64
	// free caches how many steps all local ranks have released. slotFree says what it must reach for each slot.
	free       uint64
	slotFree   []uint64
	nextSlot   int
	traded     bool
	laneCounts [plan.MaxLanes]uint64

	sources  [][]byte
	borrowed borrowed
}

func (p *pipeline) step(number uint64) *step { return &p.steps[number%shm.Cells] }

// advanceCollectives lists the stages in the order that a chunk meets them. Any stage may fail the
// epoch, which leaves the later ones nothing to do.
func (e *Engine) advanceCollectives() bool {
	if e.finished >= e.limit {
		e.stopAt(e.view.Faults.Stopping(e.finished))
		return true
	}
	moved := e.issue()
	if e.peer.call != nil && e.advancePeer() {
		moved = true
	}
	if e.posted < e.issued && e.publish(e.step(e.posted)) {
		moved = true
	}
	if e.reduced < e.posted && e.reduce(e.step(e.reduced)) {
		moved = true
	}
	if e.collected < e.reduced && e.collect(e.step(e.collected)) {
		moved = true
	}
	if e.released < e.collected && e.release(e.step(e.released)) {
		moved = true
	}
	return e.retire() || moved
}

// issuing returns the call that the next step belongs to, if there is one.
func (e *Engine) issuing() *call {
	calls := e.calls.all()
	if e.begun > 0 && calls[e.begun-1].issued < calls[e.begun-1].plan.Steps {
		return calls[e.begun-1]
	}
	if e.begun == len(calls) || e.begun == shm.Cells {
		return nil
	}
	c := calls[e.begun]
	for _, earlier := range calls[:e.begun] {
		if c.conflicts(earlier) {
			return nil
		}
	}
	if c.Device != nil && !e.admit(c) {
		return nil
	}
	e.begun++
	e.self.Recent[c.signature.Seq%shm.History] = c.signature
	e.self.Started.Store(c.signature.Seq + 1)
	if e.postsInHold(c) {
		e.window.RankBell.Ring()
	}
	c.loan.BufferBytes = 0
	if c.Kind.Mailed() {
		e.prepareExchange(c)
	} else if c.plan.Mode == plan.Sliced && c.plan.Pieces == 1 && c.Device == nil && e.lends() {
		c.loan = e.heap.locate(c.In)
	}
	return c
}

// issue copies a chunk into the window, once every local rank is done with what was there.
func (e *Engine) issue() bool {
	c := e.issuing()
	if c == nil || c.signature.Seq >= e.limit || (c == e.peer.call && !e.peerMayIssue()) {
		return false
	}
	offset, count := c.plan.Span(c.issued)
	small := c.plan.Small(count)
	if !e.freed(cellFree(e.issued)) || (!small && !e.freed(e.slotFree[e.nextSlot])) {
		return false
	}
	if c.issued == 0 && e.postsInHold(c) && !e.othersStarted(c) {
		return false
	}
	s := e.step(e.issued)
	*s = step{call: c, number: e.issued, chunk: c.issued, offset: offset, count: count, small: small, slot: e.nextSlot, traded: e.traded}
	s.place = e.choosePlace(s)
	c.issued++
	e.issued++
	if !small {
		e.slotFree[s.slot] = e.issued
		if e.nextSlot++; e.nextSlot == len(e.slotFree) {
			e.nextSlot, e.traded = 0, !e.traded
		}
	}
	if count > 0 {
		e.contribute(s)
		if c.Device != nil && !c.Kind.Mailed() {
			s.ticket = c.port.Mark()
		}
	}
	return true
}

// cellFree is how many steps must have been released before a step may use its cell.
func cellFree(step uint64) uint64 { return max(step+1, shm.Cells) - shm.Cells }

func (e *Engine) freed(steps uint64) bool {
	if e.free < steps {
		e.free = e.releasedByAll()
	}
	return e.free >= steps
}

// publish shows the step to the other ranks and the daemon.
func (e *Engine) publish(s *step) bool {
	if !e.reached(s) {
		return false
	}
	c, cell := s.call, e.cell(e.local, s.number)
	cell.Signature, cell.Chunk, cell.Slot, cell.Place = c.signature, uint64(s.chunk), uint32(s.slot), s.place
	if s.place == shm.Lent {
		*cell.Loan() = c.loan
		cell.Loan().Start += int64(s.offset * c.plan.DType.Size())
	}
	e.posted++
	if !e.oneNode && e.local == 0 {
		lane := e.topology.Lane(s.chunk)
		e.window.Lanes[lane].Steps[e.laneCounts[lane]%shm.Cells].Store(e.posted)
		e.laneCounts[lane]++
	}
	cell.Stamp.Store(e.posted)
	// Only the last rank to arrive rings, so a sleeper wakes once however many ranks there are.
	if e.oneNode || c.plan.Mode == plan.Sliced {
		if bell := &e.window.RankBell; bell.Armed() && e.othersPosted(s.number) {
			bell.Ring()
		}
	}
	if !e.oneNode {
		if bell := e.laneBell(s); bell.Armed() && e.othersPosted(s.number) {
			bell.Ring()
		}
	}
	return true
}

// reduce compares the local signatures and sums this rank's slice. Where there is no slice to sum and the
// group spans nodes, the daemon compares them instead.
func (e *Engine) reduce(s *step) bool {
	sliced := s.call.plan.Mode == plan.Sliced
	if (e.oneNode || sliced) && (!e.othersPosted(s.number) || !e.agreed(s)) {
		return false
	}
	if sliced && s.count > 0 && s.call != e.peer.call && !e.sumSlice(s) {
		return false
	}
	e.reduced++
	if sliced {
		e.self.Reduced.Store(e.reduced)
		bell := &e.window.RankBell
		if !e.oneNode {
			bell = e.laneBell(s)
		}
		if bell.Armed() && e.othersReduced(s.number) {
			bell.Ring()
		}
	}
	return true
}

func (e *Engine) agreed(s *step) bool {
	own := &s.call.signature
	for local := range e.window.Ranks {
		if local == e.local || e.cell(local, s.number).Signature == *own {
			continue
		}
		// Earlier calls were agreed, and finish first.
		if own.Seq == e.finished {
			other := e.topology.Ranks[e.topology.Self][local]
			fault := e.layout.Blame(other, wire.Mismatch, "called %v; %s called %v", e.cell(local, s.number).Signature, e.layout.Who(e.rank), *own)
			fault.Message = fmt.Sprintf("%s mismatch: %s", own.Name(), fault.Message)
			e.end(fault)
		}
		return false
	}
	return true
}

// collect copies the result out, once there is one.
func (e *Engine) collect(s *step) bool {
	c := s.call
	if !e.oneNode && e.window.Results[s.number%shm.Cells].Done.Load() != s.number+1 {
		return false
	}
	if e.oneNode && c.plan.Mode == plan.Sliced && !e.othersReduced(s.number) {
		return false
	}
	e.collected++
	if c.Kind.Mailed() {
		e.startExchange(s)
	} else if s.count > 0 && (c.Kind != plan.Reduce || c.Root == e.rank) {
		e.deliver(s)
		if c.Device != nil {
			s.ticket = c.port.Mark()
		}
	}
	return true
}

// release lets the step's cell and slot be reused.
func (e *Engine) release(s *step) bool {
	if !e.reached(s) {
		return false
	}
	s.call.released++
	e.released++
	e.self.Collected.Store(e.released)
	if bell := &e.window.RankBell; bell.Armed() && e.releasedByAll() == e.released {
		bell.Ring()
	}
	return true
}

// retire finishes the oldest call, so that a count says which calls a rank has finished.
func (e *Engine) retire() bool {
	if e.begun == 0 {
		return false
	}
	c := e.calls.all()[0]
	if c.released < c.plan.Steps || !c.delivered() {
		return false
	}
	e.calls.pop()
	e.begun--
	e.finished++
	e.self.Finished.Store(e.finished)
	e.finish(c, nil)
	return true
}

func (e *Engine) laneBell(s *step) *shm.Bell { return &e.window.Lanes[e.topology.Lane(s.chunk)].Bell }
