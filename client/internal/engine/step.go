package engine

import (
	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
)

// Step is one chunk's passage through the group, as this rank sees it.
type Step struct {
	*Call
	// Offset and Count are in elements, of the tensor or of each piece.
	Offset, Count int

	number      uint64
	chunk, slot int
	small       bool
	// traded says that two paired ranks have each other's slot. It alternates from one use of the slot to the next.
	traded bool
	place  shm.Place
	// ticket stands for device copies that the next stage must wait for.
	ticket buffer.Ticket
}

func (s *Step) takesLane() bool { return !s.OneNode && !s.Plan.Pairwise }

// Board holds the node's sum, and then the group's.
func (s *Step) Board() []byte {
	return s.Window.Board(s.number, s.small, s.slot, s.Count*s.Plan.Pieces*s.Plan.Carried.Size())
}

// posting is where a local rank puts its chunk when the node has to add.
func (s *Step) posting(local int) []byte {
	bytes := s.Count * s.Plan.Pieces * s.Plan.DType.Size()
	if s.small {
		return s.cellData(local, s.number, bytes)
	}
	return s.slotOf(local, bytes)
}

// target is where this rank's whole chunk goes.
func (s *Step) target() []byte {
	if s.Plan.Mode == plan.Direct {
		return s.Board()
	}
	return s.posting(s.Local)
}

// paired reports whether the node has two ranks. Those swap slots after each use, so that a rank writes the memory
// that it has just read, and has in its cache. Fetching it back from a core on another die would cost twice as much
// as sending the data.
func (m *Member) paired() bool { return len(m.sources) == 2 }

func (s *Step) slotOf(local, bytes int) []byte {
	if s.paired() && s.traded {
		local ^= 1
	}
	return s.Window.Slot(local, s.slot, bytes)
}

// keepsSlices reports whether each rank needs only the slice that it sums itself.
func (s *Step) keepsSlices() bool { return s.OneNode && s.Plan.Kind == plan.ReduceScatter }

// slice bounds the elements of the chunk that a local rank sums.
func (s *Step) slice(local int) (start, end int) {
	if s.keepsSlices() {
		return local * s.Count, (local + 1) * s.Count
	}
	return plan.Share(s.Count*s.Plan.Pieces, len(s.sources), local)
}

// piece is a rank's part of an all-gather's or reduce-scatter's chunk.
func (s *Step) piece(chunk []byte, rank int) []byte {
	bytes := len(chunk) / s.Topology.Size()
	return chunk[s.Topology.Seat(rank)*bytes:][:bytes]
}

// of returns some of the chunk's elements in one of the call's buffers.
func (s *Step) of(b buffer.Buffer, start, end int) buffer.Buffer {
	element := s.Plan.DType.Size()
	return b.Slice((s.Offset+start)*element, (end-start)*element)
}

// at is where the chunk starts in those buffers.
func (s *Step) at() int { return s.Offset * s.Plan.DType.Size() }

// Conclude turns a sum from the board into the output. Between nodes, dividing and rounding are still to do.
func (s *Step) Conclude(out buffer.Buffer, sum []byte) {
	if s.OneNode || (s.Plan.Op != kernel.Avg && s.Plan.Carried == s.Plan.DType) {
		out.Store(0, sum)
	} else {
		fold := kernel.Fold{In: s.Plan.Carried, Out: s.Plan.DType, Op: s.Plan.Op, Divisor: s.Topology.Size()}
		foldInto(out, s.scratch(), fold, append(s.sources[:0], sum))
	}
}

// scratch has room at its end for a sum on its way to a device. The rank's own slot is free by then, except that
// other ranks read a flat step's chunk at its start.
func (s *Step) scratch() []byte {
	switch {
	case s.Device == nil:
		return nil
	case s.small:
		return s.Self.Scratch[s.number%shm.Cells][:]
	}
	return s.slotOf(s.Local, s.Topology.ChunkBytes)
}

// foldInto combines sources into out, through the end of scratch if that is on a device.
func foldInto(out buffer.Buffer, scratch []byte, fold kernel.Fold, sources [][]byte) {
	if !out.OnDevice() {
		fold.Run(out.Bytes(), nil, sources)
		return
	}
	sum := scratch[len(scratch)-out.Len():]
	fold.Run(sum, nil, sources)
	out.Store(0, sum)
}
