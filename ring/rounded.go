package ring

import (
	"slices"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
)

// In a rounded step each node rounds its part of every other node's segment, and sends it straight there. That node adds the
// parts to its own in float32. Unless it alone needs the sum, it rounds that too and sends it to all. So nothing is rounded
// more than twice, however many nodes there are.
//
// The transfers cover rounded bytes, in memory of the step's own. The arithmetic follows them block by block.

const (
	blockBytes = 4 * kernel.BlockElements
	// turnBlocks bounds the work on a segment between two looks at the links.
	turnBlocks = 1024
	// sumBlocks stay in the first-level cache while all parts are added.
	sumBlocks = 32
)

// rounder does the arithmetic of a rounded step.
type rounder struct {
	// segments starts with this node's, and goes on round the ring.
	segments []roundedSegment
	memory   []byte
	sum      [sumBlocks * blockBytes]byte
	part     [sumBlocks * blockBytes]byte
}

type roundedSegment struct {
	own, result []byte
	// rounded holds what this node sends of the segment, and then the sum. carry has the errors of the former, if they are kept.
	rounded, carry []byte
	// These are transfers. written is the local one that fills rounded, part brings that node's part of this node's segment,
	// and summed brings the sum, if this node needs it.
	written, part, summed int
	// restored counts the blocks of the result.
	restored int
}

func (p *program) round(offset segments, root int) {
	if p.rounder == nil {
		p.rounder = new(rounder)
	}
	step, r := p.step, p.rounder
	rounding, kind, bytes := step.Plan.Rounding, step.Plan.Kind, 0
	r.segments = r.segments[:0]
	for places := range p.nodes {
		start, end := offset(p.around(places)), offset(p.around(places)+1)
		s := roundedSegment{own: step.Data[start:end], result: step.Data[start:end], summed: none}
		if step.Memory != nil && start < end {
			s.own, s.result = step.Memory.Range(start, end)
		}
		r.segments, bytes = append(r.segments, s), bytes+rounding.Bytes(end-start)
	}
	if step.Carry != nil && len(*step.Carry) != bytes {
		*step.Carry = make([]byte, bytes)
	}
	own := &r.segments[0]
	partBytes := rounding.Bytes(len(own.own))
	r.memory = slices.Grow(r.memory[:0], bytes+(p.nodes-1)*partBytes)
	p.data = r.memory[:cap(r.memory)]

	for places, at := 0, 0; places < p.nodes; places++ {
		s := &r.segments[places]
		end := at + rounding.Bytes(len(s.own))
		s.written, s.rounded = p.add(local, p.self, at, end, none), p.data[at:end]
		if step.Carry != nil {
			s.carry = (*step.Carry)[at:end]
		}
		if places > 0 {
			p.sendRounded(s, p.around(places))
			s.part = p.add(store, p.around(places), bytes+(places-1)*partBytes, bytes+places*partBytes, none)
		}
		at = end
	}
	takes := func(node int) bool { return kind == plan.AllReduce || (kind == plan.Reduce && node == root) }
	for places := 1; places < p.nodes; places++ {
		if takes(p.around(places)) {
			p.sendRounded(own, p.around(places))
		}
		// The sum may overwrite the part, which its node must have received first.
		if s := &r.segments[places]; takes(p.self) {
			s.summed = p.add(store, p.around(places), p.transfers[s.written].start, p.transfers[s.written].end, none)
		}
	}
	if kind == plan.AllReduce {
		own.summed = own.written // all nodes must get the same bits
	}
}

func (p *program) sendRounded(s *roundedSegment, peer int) {
	p.add(send, peer, p.transfers[s.written].start, p.transfers[s.written].end, s.written)
	p.saved += max(len(s.own)/4*p.step.Plan.DType.Size()-len(s.rounded), 0)
}

// inBlocks is evenly for a rounded step, whose segments start on blocks.
func inBlocks(bytes, nodes int) segments {
	blocks := evenly(bytes+blockBytes-1, blockBytes, nodes)
	return func(node int) int { return min(blocks(node), bytes) }
}

// blocks counts the whole ones that a transfer has moved, or is -1 before its header.
func (p *program) blocks(index int) int {
	if done := p.transfers[index].done; done >= headerBytes {
		return (done - headerBytes) / p.step.Plan.Rounding.BlockBytes()
	}
	return -1
}

// within cuts some blocks out of data, whose last may be short.
func within(data []byte, size, from, to int) []byte {
	return data[min(from*size, len(data)):min(to*size, len(data))]
}

// compute does some of the arithmetic that is due, and reports whether there was any, and whether more is to come.
func (p *program) compute() (worked, hasMore bool) {
	rounding, segments := p.step.Plan.Rounding, p.rounder.segments
	size := rounding.BlockBytes()
	for places := range segments {
		s := &segments[places]
		all := len(s.rounded) / size
		from, to := p.blocks(s.written), all
		if places == 0 {
			// With the headers of all parts, this node has the verdict. So has any node that sends it a sum.
			for _, other := range segments[1:] {
				to = min(to, p.blocks(other.part))
			}
		}
		if from < to {
			from = max(from, 0)
			to = min(to, from+turnBlocks)
			if places == 0 {
				p.sum(from, to)
			} else {
				rounding.Round(within(s.rounded, size, from, to), within(s.own, blockBytes, from, to), within(s.carry, size, from, to))
			}
			p.transfers[s.written].done, worked = headerBytes+to*size, true
		}
		if s.summed != none {
			if to := min(p.blocks(s.summed), s.restored+turnBlocks); s.restored < to {
				rounding.Restore(within(s.result, blockBytes, s.restored, to), within(s.rounded, size, s.restored, to))
				s.restored, worked = to, true
			}
		}
		hasMore = hasMore || p.blocks(s.written) < all || (s.summed != none && s.restored < all)
	}
	return worked, hasMore
}

// sum adds some blocks of this node's segment.
func (p *program) sum(from, to int) {
	r, rounding := p.rounder, p.step.Plan.Rounding
	own, size := &r.segments[0], rounding.BlockBytes()
	isSent := p.step.Plan.Kind == plan.AllReduce || (p.step.Plan.Kind == plan.Reduce && r.segments[1].summed == none)
	for ; from < to; from += sumBlocks {
		end := min(from+sumBlocks, to)
		operands := [2][]byte{within(own.own, blockBytes, from, end)}
		sum := within(own.result, blockBytes, from, end)
		if isSent {
			sum = r.sum[:len(sum)]
		}
		fold := kernel.Fold{In: kernel.Float32, Out: kernel.Float32, Op: p.step.Plan.Op}
		for i, other := range r.segments[1:] {
			if i == p.nodes-2 {
				fold.Divisor = p.divisor
			}
			operands[1] = r.part[:len(sum)]
			rounding.Restore(operands[1], within(p.transfers[other.part].to, size, from, end))
			fold.Run(sum, nil, operands[:])
			operands[0] = sum
		}
		if isSent {
			rounding.Round(within(own.rounded, size, from, end), sum, within(own.carry, size, from, end))
		}
	}
}
