//go:build cuda

package device

import (
	"cmp"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/gpu/kernels"
	"github.com/ringd/ringd/internal/wire"
)

// The ring takes a tensor in blocks, each cut into a slice per local rank. With L ranks, a block takes L hops to
// be summed and L more to be spread. In each hop a rank reads what its predecessor wrote in the hop before, and
// writes an area of its own staging buffer:
//
//	sum hop h      writes area h:   the slice of rank-1-h, with this rank's input added
//	between nodes  area L-1 goes to the board, and the group's result comes back to area L
//	spread hop h   writes area L+h: the result for the slice of rank-h, which also goes to the output
//
// The host starts a hop only when its inputs are complete, so nothing on a GPU waits for another process.

// blocksInFlight lets one block be summed while the one before is on the network, or is being spread.
const blocksInFlight = 2

// ring is the route of one call on the peer path. Blocks and hops are numbered through the whole epoch.
type ring struct {
	*link
	call *engine.Call
	// The call has blocks first to end-1. All but the last hold perBlock elements.
	first, end         int
	perBlock, perStep  int
	locals, areaBytes  int
	summing, spreading hopper
}

// hopper runs hops one at a time. Its ticket is zero unless hop number done is in flight.
type hopper struct {
	done   int
	ticket buffer.Ticket
}

// partial is the type of an unfinished sum.
func partial(dtype kernel.DType) kernel.DType {
	if dtype.IsHalf() {
		return kernel.Float32
	}
	return dtype
}

func newRing(l *link, c *engine.Call) *ring {
	const alignment = 512 // the 64 elements that plan.Share rounds to, of the widest type
	r := &ring{link: l, call: c, first: l.blocks, locals: c.Topology.Locals()}
	r.areaBytes = l.own.Len() / (blocksInFlight * 2 * r.locals) &^ (alignment - 1)
	r.perBlock = r.areaBytes / partial(c.DType).Size() * r.locals
	if c.OneNode {
		c.Plan.Steps = 0
	} else {
		// No step spans two blocks. A staging buffer holds many times the largest chunk.
		_, r.perStep = c.Plan.Span(0)
		r.perBlock -= r.perBlock % r.perStep
	}
	l.blocks += (int(c.Signature.Count) + r.perBlock - 1) / r.perBlock
	r.end, r.summing.done, r.spreading.done = l.blocks, r.first*r.locals, r.first*r.locals
	return r
}

func (r *ring) Progress(c *engine.Call) (moved, done bool, fault *wire.Fault) {
	summed, sumErr := r.advance(&r.summing, &r.Self.GPU.Summed, r.startSum)
	spread, spreadErr := r.advance(&r.spreading, &r.Self.GPU.Spread, r.startSpread)
	if err := cmp.Or(sumErr, spreadErr); err != nil {
		return true, false, r.Layout.DeviceFailed(r.Rank, c, err)
	}
	// A rank that has finished may exit, so its successor must have read all that it needs.
	return summed || spread, r.port.pins.note(r.bothSpread(r.end)), nil
}

// bothSpread reports whether this rank and its successor are done with the blocks before end.
func (r *ring) bothSpread(end int) bool {
	return r.spreading.done >= end*r.locals && int(r.Window.Ranks[r.Neighbour(1)].GPU.Spread.Load()) >= end*r.locals
}

func (r *ring) advance(h *hopper, published *shm.Counter, start func(block, hop int) bool) (bool, error) {
	if h.ticket == 0 {
		if h.done == r.end*r.locals || !start(h.done/r.locals, h.done%r.locals) {
			return false, nil
		}
		h.ticket = r.port.Mark()
		return true, nil
	}
	if reached, err := r.port.Reached(h.ticket); !reached {
		return false, err
	}
	h.done, h.ticket = h.done+1, 0
	published.Store(uint64(h.done))
	r.Self.Packets.Add(1) // shows the daemon that the call is moving
	r.Window.RankBell.Ring(shm.Sleeper(r.Neighbour(1)) | shm.Sleeper(r.Neighbour(-1)))
	return true, nil
}

func (r *ring) predecessor() *shm.Rank { return r.Window.Ranks[r.Neighbour(-1)] }

// readable reports whether a counter of the predecessor has reached some hops. One that has given up may free its buffer.
func (r *ring) readable(published *shm.Counter, hops int) bool {
	return int(published.Load()) >= hops && r.predecessor().Withdrawn.Load() == 0
}

func (r *ring) startSum(block, hop int) bool {
	c, last := r.call, r.locals-1
	start, count := r.slice(block, r.Neighbour(-1-hop))
	in := c.In.Slice(start*c.DType.Size(), count*c.DType.Size())
	if hop == 0 {
		if !r.bothSpread(block + 1 - blocksInFlight) {
			return false
		}
		r.port.copy(r.area(r.own, block, 0, in.Len()), in)
		return true
	}
	if !r.readable(&r.predecessor().GPU.Summed, r.summing.done) {
		return false
	}
	fold, area := kernels.Step{A: partial(c.DType), B: c.DType, Out: partial(c.DType), Op: c.Op}, hop
	if hop == 1 {
		fold.A = c.DType
	}
	if hop == last {
		fold.Out = c.Plan.Carried
		if r.OneNode {
			fold.Divisor, area = r.Topology.Size(), last+1
		}
	}
	r.port.fold(fold, r.area(r.own, block, area, count*fold.Out.Size()), r.area(r.previous, block, hop-1, count*fold.A.Size()), in)
	return true
}

func (r *ring) startSpread(block, hop int) bool {
	c := r.call
	start, count := r.slice(block, r.Neighbour(-hop))
	out := c.Out.Slice(start*c.DType.Size(), count*c.DType.Size())
	own, theirs := r.area(r.own, block, r.locals+hop, out.Len()), r.area(r.previous, block, r.locals+hop-1, out.Len())
	switch {
	case hop == 0:
		if !r.isSummed(block) || !r.hasReturned(block) {
			return false
		}
		r.port.copy(out, own)
	case !r.readable(&r.predecessor().GPU.Spread, r.spreading.done):
		return false
	case hop == r.locals-1:
		r.port.copy(out, theirs)
	default:
		r.port.copy(own, theirs)
		r.port.copy(out, own)
	}
	return true
}

func (r *ring) isSummed(block int) bool { return r.summing.done >= (block+1)*r.locals }

// hasReturned reports whether the other nodes' sum of a block is on the GPU. That is also the call's verdict.
func (r *ring) hasReturned(block int) bool {
	returned, _ := r.call.Plan.Span(r.call.Released)
	return r.OneNode || returned >= min((block+1-r.first)*r.perBlock, int(r.call.Signature.Count))
}

func (r *ring) area(staging buffer.Buffer, block, index, bytes int) buffer.Buffer {
	return staging.Slice((block%blocksInFlight*2*r.locals+index)*r.areaBytes, bytes)
}

// slice gives the elements of the tensor that are a local rank's slice of a block.
func (r *ring) slice(block, local int) (start, count int) {
	offset := (block - r.first) * r.perBlock
	start, end := plan.Share(min(r.perBlock, int(r.call.Signature.Count)-offset), r.locals, local)
	return offset + start, end - start
}

// Between nodes the call has the same steps as on the staged path, but each element of a chunk comes from, and
// returns to, only the GPU whose slice it is in.

func (r *ring) Begin(*engine.Call) {}

func (r *ring) MayIssue(c *engine.Call) bool {
	offset, count := c.Plan.Span(c.Issued)
	return !r.OneNode && (count == 0 || r.isSummed(r.first+offset/r.perBlock))
}

func (r *ring) Contribute(s *engine.Step) {
	board, staged := r.ownPart(s, r.locals-1, s.Plan.Carried)
	staged.Load(board, 0)
}

func (r *ring) Sum(*engine.Step) (bool, *wire.Fault) { return true, nil }

func (r *ring) Deliver(s *engine.Step) {
	if board, staged := r.ownPart(s, r.locals, s.DType); len(board) > 0 {
		s.Conclude(staged, board)
	}
}

// ownPart returns where a step meets this rank's slice: on the board, and in an area that holds dtype.
func (r *ring) ownPart(s *engine.Step, area int, dtype kernel.DType) (board []byte, staged buffer.Buffer) {
	block, carried := r.first+s.Offset/r.perBlock, s.Plan.Carried.Size()
	own, count := r.slice(block, r.Local)
	start, end := max(own, s.Offset), min(own+count, s.Offset+s.Count)
	if start >= end {
		return nil, staged
	}
	return s.Board()[(start-s.Offset)*carried : (end-s.Offset)*carried],
		r.area(r.own, block, area, r.areaBytes).Slice((start-own)*dtype.Size(), (end-start)*dtype.Size())
}
