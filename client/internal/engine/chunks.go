package engine

import (
	"encoding/binary"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
)

// posting is where a local rank puts its chunk when the node has to add.
func (e *Engine) posting(local int, s *step) []byte {
	bytes := s.count * s.call.plan.Pieces * s.call.plan.DType.Size()
	if s.small {
		return e.cell(local, s.number).Data(bytes)
	}
	return e.slot(local, s, bytes)
}

func (e *Engine) board(s *step) []byte {
	return e.window.Board(s.number, s.small, s.slot, s.count*s.call.plan.Pieces*s.call.plan.Carried.Size())
}

// slice bounds the elements of a chunk that this rank sums.
func (e *Engine) slice(s *step) (start, end int) { return e.sliceOf(e.local, s) }

func (e *Engine) sliceOf(local int, s *step) (start, end int) {
	return plan.Share(s.count*s.call.plan.Pieces, len(e.sources), local)
}

// keepsSlice reports whether the rank's own slice never has to pass through the window.
func (s *step) keepsSlice() bool {
	c := s.call
	return c.plan.Mode == plan.Sliced && c.plan.Pieces == 1 && c.Device == nil
}

// piece is a rank's part of an all-gather's or reduce-scatter's chunk.
func (e *Engine) piece(chunk []byte, rank int) []byte {
	bytes := len(chunk) / e.topology.Size()
	return chunk[e.topology.Seat(rank)*bytes:][:bytes]
}

// contribute copies this rank's part of a step into the window.
func (e *Engine) contribute(s *step) {
	c := s.call
	var target []byte
	if c.plan.Mode == plan.Direct {
		target = e.board(s)
	} else {
		target = e.posting(e.local, s)
	}
	switch {
	case c == e.peer.call:
		e.peerContribute(s)
	case c.Kind == plan.AllToAll:
		binary.LittleEndian.PutUint64(target, c.digest)
	case c.Kind == plan.Broadcast && c.Root != e.rank:
	case c.Kind == plan.AllGather:
		c.load(e.piece(target, e.rank), s.offset)
	case c.Kind == plan.ReduceScatter:
		for rank := range e.topology.Size() {
			c.loadFrom(e.piece(target, rank), pieceOf(c.In, c.InPieces, rank, e.topology.Size()), s.offset)
		}
	case s.place == shm.Lent:
	case s.keepsSlice():
		for distance := 1; distance < len(e.sources); distance++ {
			to := e.neighbour(distance)
			if start, end := e.sliceOf(to, s); start < end {
				c.load(e.handOff(s, s.place, e.local, to), s.offset+start)
			}
		}
	default:
		c.load(target, s.offset)
	}
}

// sumSlice adds this rank's slice of all local chunks, in rank order, onto the board. On one node that is
// the result, and it goes to the output in the same pass.
func (e *Engine) sumSlice(s *step) bool {
	c := s.call
	start, end := e.slice(s)
	element, carried := c.plan.DType.Size(), c.plan.Carried.Size()
	borrows := false
	e.borrowed.trim()
	for local := range e.sources {
		if local == e.local && s.keepsSlice() {
			e.sources[local] = c.In[(s.offset+start)*element : (s.offset+end)*element]
		} else if cell := e.cell(local, s.number); cell.Place != shm.Lent {
			e.sources[local] = e.handOff(s, cell.Place, local, e.local)
		} else {
			chunk, err := e.borrowed.chunk(e.heap, *cell.Loan(), s.count*c.plan.Pieces*element)
			if err != nil {
				e.corrupt("a shared buffer that it cannot read (" + err.Error() + ")")
				return false
			}
			e.sources[local], borrows = chunk[start*element:end*element], true
		}
	}
	fold := kernel.Fold{In: c.plan.DType, Out: c.plan.Carried, Op: c.plan.Op}
	sum, also := e.board(s)[start*carried:end*carried], []byte(nil)
	if e.oneNode {
		fold.Divisor = e.topology.Size()
		if c.Hold {
			sum = c.output(s.offset+start, len(sum))
		} else if s.keepsSlice() && (c.Kind == plan.AllReduce || c.Root == e.rank) {
			also = c.output(s.offset+start, len(sum))
		}
	}
	if !borrows || !e.lenderWithdrew(s) {
		fold.Run(sum, also, e.sources)
	}
	e.sources[e.local] = nil
	// A lender whose call has failed owns its buffer again, so the sum may be of anything. Its fault is on its way.
	return !borrows || !e.lenderWithdrew(s)
}

func (e *Engine) lenderWithdrew(s *step) bool {
	for local, rank := range e.window.Ranks {
		if e.cell(local, s.number).Place == shm.Lent && rank.Withdrawn.Load() != 0 {
			return true
		}
	}
	return false
}

// deliver copies a step's result to the output.
func (e *Engine) deliver(s *step) {
	c := s.call
	switch c.Kind {
	case plan.Broadcast:
		if c.Root != e.rank {
			c.store(s.offset, e.board(s))
		}
	case plan.AllGather:
		for rank := range e.topology.Size() {
			if out := pieceOf(c.Out, c.OutPieces, rank, e.topology.Size()); !overlap(c.In, out) {
				c.storeTo(out, s.offset, e.piece(e.board(s), rank))
			}
		}
	case plan.ReduceScatter:
		e.deliverBoard(s, e.piece(e.board(s), e.rank), 0, s.count)
	default:
		e.deliverSum(s)
	}
}

func (e *Engine) deliverSum(s *step) {
	c := s.call
	start, end := 0, s.count
	if c.Hold {
		start, end = e.slice(s)
	}
	switch {
	case c == e.peer.call:
		e.peerDeliver(s)
	case e.oneNode && c.plan.Mode == plan.Flat:
		element := c.plan.DType.Size()
		for local := range e.sources {
			e.sources[local] = e.posting(local, s)[start*element:]
		}
		if c.Device == nil {
			e.sources[e.local] = c.In[(s.offset+start)*element:] // the posted copy has moved to its reader's cache
		}
		e.conclude(s, start, end, e.sources)
		e.sources[e.local] = nil
	case e.oneNode && c.Hold:
	case !e.oneNode || !s.keepsSlice():
		e.deliverBoard(s, e.board(s), start, end)
	default:
		ownStart, ownEnd := e.slice(s)
		e.deliverBoard(s, e.board(s), 0, ownStart)
		e.deliverBoard(s, e.board(s), ownEnd, s.count)
	}
}

// deliverBoard delivers some elements of a sum. Between nodes, dividing and rounding are still to do.
func (e *Engine) deliverBoard(s *step, sum []byte, start, end int) {
	p := &s.call.plan
	sum = sum[start*p.Carried.Size() : end*p.Carried.Size()]
	if e.oneNode || (p.Op != kernel.Avg && p.Carried == p.DType) {
		s.call.store(s.offset+start, sum)
	} else {
		e.conclude(s, start, end, append(e.sources[:0], sum))
	}
}

// conclude folds sources into some elements of the output.
func (e *Engine) conclude(s *step, start, end int, sources [][]byte) {
	c := s.call
	fold := kernel.Fold{In: c.plan.Carried, Out: c.plan.DType, Op: c.plan.Op, Divisor: e.topology.Size()}
	bytes := (end - start) * c.plan.DType.Size()
	if c.Device == nil || c.Hold {
		fold.Run(c.output(s.offset+start, bytes), nil, sources)
		return
	}
	scratch := e.self.Scratch[s.number%shm.Cells][:]
	if !s.small {
		// The rank's own slot is free by now, except that others read a flat step's chunk at its start.
		scratch = e.slot(e.local, s, e.topology.ChunkBytes)[e.topology.ChunkBytes-bytes:]
	}
	fold.Run(scratch[:bytes], nil, sources)
	c.store(s.offset+start, scratch[:bytes])
}
