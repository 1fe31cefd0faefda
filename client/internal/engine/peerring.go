package engine

import (
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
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

// peerRing numbers blocks and hops through the whole epoch.
type peerRing struct {
	// The call has blocks first to end-1. All but the last hold perBlock elements.
	first, end         int
	perBlock, perStep  int
	areaBytes          int
	summing, spreading hopper
}

// hopper runs hops one at a time. Its ticket is zero unless hop number done is in flight.
type hopper struct {
	done   int
	ticket uint64
}

// hop is one rank's part in one hop.
type hop struct{ block, index int }

// partial is the type of an unfinished sum.
func partial(dtype kernel.DType) kernel.DType {
	if dtype.IsHalf() {
		return kernel.Float32
	}
	return dtype
}

func (e *Engine) startRing() {
	const alignment = 512 // the 64 elements that plan.Share rounds to, of the widest type
	p, locals := &e.peer, e.topology.Locals()
	c := p.call
	p.areaBytes = len(p.link.own) / (blocksInFlight * 2 * locals) &^ (alignment - 1)
	p.perBlock = p.areaBytes / partial(c.DType).Size() * locals
	if e.oneNode {
		c.plan.Steps = 0
	} else {
		// No step spans two blocks. A staging buffer holds many times the largest chunk.
		_, p.perStep = c.plan.Span(0)
		p.perBlock -= p.perBlock % p.perStep
	}
	p.first, p.end = p.end, p.end+(int(c.signature.Count)+p.perBlock-1)/p.perBlock
	p.running, c.unmatched = true, true
}

func (e *Engine) advanceRing() bool {
	p, self := &e.peer, &e.self.GPU
	moved := e.advanceHops(&p.summing, &self.Summed, e.startSum)
	if p.call == nil {
		return true
	}
	moved = e.advanceHops(&p.spreading, &self.Spread, e.startSpread) || moved
	// A rank that has finished may exit, so its successor must have read all that it needs.
	if p.call != nil && e.bothSpread(p.end) {
		p.call.unmatched, p.call = false, nil
		return true
	}
	return moved
}

// bothSpread reports whether this rank and its successor are done with the blocks before end.
func (e *Engine) bothSpread(end int) bool {
	hops := end * e.topology.Locals()
	return e.peer.spreading.done >= hops && int(e.window.Ranks[e.neighbour(1)].GPU.Spread.Load()) >= hops
}

func (e *Engine) advanceHops(h *hopper, published *shm.Counter, start func(hop) bool) bool {
	c, locals := e.peer.call, e.topology.Locals()
	if h.ticket == 0 {
		if h.done == e.peer.end*locals || !start(hop{h.done / locals, h.done % locals}) {
			return false
		}
		h.ticket = c.port.Mark()
		return true
	}
	if !e.passed(c, &h.ticket) {
		return false
	}
	h.done++
	published.Store(uint64(h.done))
	e.self.Packets.Add(1) // shows the daemon that the call is moving
	e.window.RankBell.Ring()
	return true
}

// readable reports whether the predecessor has finished a number of hops. One that has given up may free its buffer.
func (e *Engine) readable(published func(*shm.GPU) *shm.Counter, hops int) bool {
	before := e.window.Ranks[e.neighbour(-1)]
	return int(published(&before.GPU).Load()) >= hops && before.Withdrawn.Load() == 0
}

func summed(gpu *shm.GPU) *shm.Counter { return &gpu.Summed }
func spread(gpu *shm.GPU) *shm.Counter { return &gpu.Spread }

func (e *Engine) startSum(h hop) bool {
	p, last := &e.peer, e.topology.Locals()-1
	c := p.call
	start, count := e.blockSlice(h.block, e.neighbour(-1-h.index))
	in := c.In[start*c.DType.Size():][:count*c.DType.Size()]
	if h.index == 0 {
		if !e.bothSpread(h.block + 1 - blocksInFlight) {
			return false
		}
		c.port.Copy(e.area(p.link.own, h.block, 0)[:len(in)], in)
		return true
	}
	if !e.readable(summed, p.summing.done) {
		return false
	}
	fold, area := kernel.Fold{In: partial(c.DType), Out: partial(c.DType), Op: c.Op}, h.index
	if h.index == 1 {
		fold.In = c.DType
	}
	if h.index == last {
		if fold.Out = c.plan.Carried; e.oneNode {
			fold.Divisor, area = e.topology.Size(), last+1
		}
	}
	c.port.Fold(fold, c.DType, e.area(p.link.own, h.block, area)[:count*fold.Out.Size()], e.area(p.link.previous, h.block, h.index-1), in)
	return true
}

func (e *Engine) startSpread(h hop) bool {
	p, locals := &e.peer, e.topology.Locals()
	c := p.call
	start, count := e.blockSlice(h.block, e.neighbour(-h.index))
	out := c.output(start, count*c.DType.Size())
	own := e.area(p.link.own, h.block, locals+h.index)[:len(out)]
	switch {
	case h.index == 0:
		if !e.blockSummed(h.block) || !e.blockReturned(h.block) {
			return false
		}
		c.port.Copy(out, own)
	case !e.readable(spread, p.spreading.done):
		return false
	case h.index == locals-1:
		c.port.Copy(out, e.area(p.link.previous, h.block, locals+h.index-1))
	default:
		c.port.Copy(own, e.area(p.link.previous, h.block, locals+h.index-1))
		c.port.Copy(out, own)
	}
	return true
}

func (e *Engine) blockSummed(block int) bool {
	return e.peer.summing.done >= (block+1)*e.topology.Locals()
}

// blockReturned reports whether the other nodes' sum of a block is on the GPU. That is also the call's verdict.
func (e *Engine) blockReturned(block int) bool {
	p := &e.peer
	return e.oneNode || p.call.released >= min((block+1-p.first)*p.perBlock/p.perStep, p.call.plan.Steps)
}

func (e *Engine) area(staging []byte, block, index int) []byte {
	bytes := e.peer.areaBytes
	return staging[(block%blocksInFlight*2*e.topology.Locals()+index)*bytes:][:bytes]
}

// blockSlice gives the elements of the tensor that are a local rank's slice of a block.
func (e *Engine) blockSlice(block, local int) (start, count int) {
	p := &e.peer
	offset := (block - p.first) * p.perBlock
	start, end := plan.Share(min(p.perBlock, int(p.call.signature.Count)-offset), e.topology.Locals(), local)
	return offset + start, end - start
}

// Between nodes the call has the same steps as on the staged path, but each element of a chunk comes from, and
// returns to, only the GPU whose slice it is in.

// peerMayIssue reports whether the call's next step is known to be due.
func (e *Engine) peerMayIssue() bool {
	p := &e.peer
	return p.running && !e.oneNode && e.blockSummed(p.first+p.call.issued*p.perStep/p.perBlock)
}

// ownPart returns where a step meets this rank's slice: on the board, and in an area that holds dtype.
func (e *Engine) ownPart(s *step, area int, dtype kernel.DType) (board, staged []byte) {
	p, carried := &e.peer, s.call.plan.Carried.Size()
	block := p.first + s.offset/p.perBlock
	own, count := e.blockSlice(block, e.local)
	start, end := max(own, s.offset), min(own+count, s.offset+s.count)
	if start >= end {
		return nil, nil
	}
	return e.board(s)[(start-s.offset)*carried : (end-s.offset)*carried],
		e.area(p.link.own, block, area)[(start-own)*dtype.Size() : (end-own)*dtype.Size()]
}

func (e *Engine) peerContribute(s *step) {
	s.call.port.Load(e.ownPart(s, e.topology.Locals()-1, s.call.plan.Carried))
}

func (e *Engine) peerDeliver(s *step) {
	c := s.call
	result, staged := e.ownPart(s, e.topology.Locals(), c.DType)
	if len(staged) > 0 && (c.Op == kernel.Avg || c.plan.Carried != c.DType) {
		fold := kernel.Fold{In: c.plan.Carried, Out: c.DType, Op: c.Op, Divisor: e.topology.Size()}
		scratch := e.self.Scratch[s.number%shm.Cells][:]
		if !s.small {
			scratch = e.slot(e.local, s, len(staged))
		}
		fold.Run(scratch[:len(staged)], nil, append(e.sources[:0], result))
		result = scratch[:len(staged)]
	}
	c.port.Store(staged, result)
}
