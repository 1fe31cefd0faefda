package engine

import (
	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
)

// flat is the route of a small call on one node. It has one step, in which each rank posts its whole input and then
// takes what it needs from the others' postings. The short path calls postFlat and takeFlat too.
type flat struct{ verdictOnly }

func (flat) Contribute(s *Step) { s.postFlat(&s.Spec, s.posting(s.Local)) }

func (flat) Deliver(s *Step) {
	for local := range s.sources {
		s.sources[local] = s.posting(local)
	}
	s.takeFlat(&s.Spec, s.scratch())
}

// postFlat copies this rank's input to its posting, if any rank needs it.
func (m *Member) postFlat(spec *Spec, posting []byte) {
	switch {
	case (spec.Kind == plan.Broadcast || spec.Kind == plan.Scatter) && spec.Root != m.Rank:
	case spec.InPieces != nil:
		for rank, piece := range spec.InPieces {
			piece.Load(posting[rank*piece.Len():][:piece.Len()], 0)
		}
	case spec.Device != nil:
		spec.In.Load(posting, 0)
	default:
		copy(posting, spec.In.Bytes())
	}
}

// takeFlat writes the output from m.sources, which holds each rank's posting. A sum reaches a device through scratch.
func (m *Member) takeFlat(spec *Spec, scratch []byte) {
	switch {
	case (spec.Kind == plan.Reduce || spec.Kind == plan.Gather) && spec.Root != m.Rank:
	case spec.Kind.Reduces():
		if own := spec.In.Bytes(); own != nil {
			m.sources[m.Local] = own // the posted copy has moved to its reader's cache
		}
		fold := kernel.Fold{In: spec.DType, Out: spec.DType, Op: spec.Op, Divisor: len(m.sources)}
		if spec.Kind == plan.ReduceScatter || !spec.Out.IsHost() {
			foldInto(m.narrowSources(spec), scratch, fold, m.sources)
		} else {
			fold.Run(spec.Out.Bytes(), nil, m.sources)
		}
		m.sources[m.Local] = nil
	case spec.Kind == plan.AllGather || spec.Kind == plan.Gather:
		for rank, piece := range m.sources {
			pieceOf(spec.Out, spec.OutPieces, rank, len(m.sources)).Store(0, piece)
		}
	case spec.Kind == plan.AllToAll:
		for rank, posting := range m.sources {
			piece := pieceOf(spec.Out, spec.OutPieces, rank, len(m.sources))
			piece.Store(0, posting[m.Rank*piece.Len():][:piece.Len()])
		}
	case spec.Kind == plan.Scatter:
		spec.Out.Store(0, m.sources[spec.Root][m.Rank*spec.Out.Len():][:spec.Out.Len()])
	case spec.Root != m.Rank:
		spec.Out.Store(0, m.sources[spec.Root])
	}
}

// narrowSources skips to the elements that this rank sums, and returns where their sum goes. Those are its piece of a
// reduce-scatter, its slice of a held result, or else all.
func (m *Member) narrowSources(spec *Spec) buffer.Buffer {
	out, skipped := spec.Out, 0
	if spec.Kind == plan.ReduceScatter {
		skipped = m.Rank * out.Len()
	} else if out.IsHeld() {
		element := spec.DType.Size()
		start, end := plan.Share(out.Len()/element, len(m.sources), m.Local)
		out, skipped = out.Slice(start*element, (end-start)*element), start*element
	}
	for local, source := range m.sources {
		m.sources[local] = source[skipped:]
	}
	return out
}
