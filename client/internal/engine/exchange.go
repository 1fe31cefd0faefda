package engine

import (
	"encoding/binary"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

// exchange is an all-to-all, or a gather or scatter that is not flat. Its data goes by mail.
//
// On one node the mail starts after the step, which takes next to no time. An all-to-all then needs none if every rank has
// put equal pieces in its cell. Its counts are not in its signature, so only the cells can show that.
type exchange struct{ verdictOnly }

func (exchange) Begin(c *Call) {
	t := &c.transfer
	t.Kind, t.DType, t.Name, t.Watched, t.Signature, t.Pairwise = c.Kind, c.DType, c, c.Watched, &c.Signature, c.Plan.Pairwise
	t.In = c.split(t.In[:0], c.In, c.InPieces, c.InCounts, c.Kind == plan.Gather)
	t.Out = c.split(t.Out[:0], c.Out, c.OutPieces, c.OutCounts, c.Kind == plan.Scatter)
}

// split appends each rank's part of one side of an exchange. With rootOnly, all of it is the root's.
func (c *Call) split(parts []buffer.Buffer, whole buffer.Buffer, listed []buffer.Buffer, counts []int, rootOnly bool) []buffer.Buffer {
	offset := 0
	for rank := range c.Topology.Size() {
		var part buffer.Buffer
		switch {
		case rootOnly && rank == c.Root:
			part = whole
		case counts != nil:
			part = whole.Slice(offset, counts[rank]*c.DType.Size())
			offset += part.Len()
		case !rootOnly && (c.Kind == plan.AllToAll || c.Rank == c.Root):
			part = pieceOf(whole, listed, rank, c.Topology.Size())
		}
		parts = append(parts, part)
	}
	return parts
}

func (exchange) Contribute(s *Step) {
	if s.Count > 0 {
		binary.LittleEndian.PutUint64(s.target(), s.post.Digest(&s.transfer))
	}
	if !s.OneNode {
		s.post.Exchange(&s.transfer)
	} else if s.Plan.Pairwise {
		bytes := s.flatBytes(&s.Spec)
		s.ownCell(s.number).Posted = uint32(bytes + 1)
		if bytes > 0 {
			s.postFlat(&s.Spec, s.cellData(s.Local, s.number, bytes))
		}
	}
}

func (exchange) Deliver(s *Step) {
	if s.OneNode && s.Plan.Pairwise && s.takeFromCells() {
		s.isFlat = true
		return
	}
	if s.OneNode {
		s.post.Exchange(&s.transfer)
	}
	var digest uint64
	switch {
	case s.Plan.Pairwise:
		return
	case s.Count == 0:
	case s.OneNode:
		for local := range s.sources {
			digest += binary.LittleEndian.Uint64(s.posting(local))
		}
	default:
		digest = binary.LittleEndian.Uint64(s.Board())
	}
	s.transfer.Verdict(digest == 0)
}

func (s *Step) takeFromCells() bool {
	bytes := s.flatBytes(&s.Spec)
	for local := range s.sources {
		if bytes < 0 || int(s.cell(local, s.number).Posted) != bytes+1 {
			return false
		}
		s.sources[local] = s.cellData(local, s.number, bytes)
	}
	s.takeFlat(&s.Spec, nil)
	return true
}

// flatBytes returns the length of an all-to-all whose pieces are equal and fit in a cell, and otherwise -1.
func (m *Member) flatBytes(spec *Spec) int {
	if spec.Kind != plan.AllToAll || spec.Device != nil || !m.Topology.PairwisePays(plan.AllToAll) {
		return -1
	}
	bytes := spec.In.Len() + buffer.Total(spec.InPieces)
	piece := bytes / len(m.sources)
	isEven := bytes <= plan.SmallBytes && bytes == spec.Out.Len()+buffer.Total(spec.OutPieces)
	for _, counts := range [...][]int{spec.InCounts, spec.OutCounts} {
		for _, count := range counts {
			isEven = isEven && count*spec.DType.Size() == piece
		}
	}
	for _, pieces := range [...][]buffer.Buffer{spec.InPieces, spec.OutPieces} {
		for _, listed := range pieces {
			isEven = isEven && listed.Len() == piece
		}
	}
	if !isEven {
		return -1
	}
	return bytes
}

func (exchange) Progress(c *Call) (bool, bool, *wire.Fault) {
	return false, c.Released > 0 && (c.isFlat || c.transfer.Done()), c.transfer.Mismatch
}
