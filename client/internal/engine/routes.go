package engine

import (
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

// A Route says what one kind of collective does with its data at each stage. The stages do all the waiting and signalling.
type Route interface {
	// Begin is called once the other local ranks can see that the call has started.
	Begin(*Call)
	// MayIssue can hold the call's next step back.
	MayIssue(*Call) bool
	// Contribute copies this rank's part into the window. Like Deliver, it is called for a step with no elements only if the call's
	// data goes by mail.
	Contribute(*Step)
	// Sum adds this rank's slice in a Sliced step that has elements. It returns false to be called again.
	Sum(*Step) (bool, *wire.Fault)
	// Deliver takes the result.
	Deliver(*Step)
	// Progress is polled for the oldest call, which ends once it is done and its steps are released.
	Progress(*Call) (moved, done bool, fault *wire.Fault)
}

func routeFor(c *Call) Route {
	switch {
	case c.Watched && c.Kind != plan.AllToAll:
		return verdictOnly{}
	case c.Plan.Mailed:
		return exchange{}
	case c.Signature.Count == 0:
		return verdictOnly{}
	case c.OneNode && c.Plan.Mode == plan.Flat:
		return flat{}
	case c.mayBeDirect():
		return direct{}
	case c.Kind == plan.Broadcast:
		return broadcast{}
	case c.Kind == plan.AllGather:
		return allGather{}
	case c.Kind == plan.ReduceScatter:
		return reduceScatter{}
	case c.Plan.Mode == plan.Sliced && !c.In.OnDevice():
		return slicedReduction{}
	}
	return reduction{}
}

// verdictOnly is a barrier, or a call with no elements. The other routes take from it what they do not change.
type verdictOnly struct{}

func (verdictOnly) Begin(*Call)                              {}
func (verdictOnly) MayIssue(*Call) bool                      { return true }
func (verdictOnly) Contribute(*Step)                         {}
func (verdictOnly) Sum(s *Step) (bool, *wire.Fault)          { return s.sumSlice(nil, nil) }
func (verdictOnly) Deliver(*Step)                            {}
func (verdictOnly) Progress(*Call) (bool, bool, *wire.Fault) { return false, true, nil }

type broadcast struct{ verdictOnly }

func (broadcast) Contribute(s *Step) {
	if s.Root == s.Rank {
		s.In.Load(s.Board(), s.at())
	}
}

func (broadcast) Deliver(s *Step) {
	if s.Root != s.Rank {
		s.Out.Store(s.at(), s.Board())
	}
}

type allGather struct{ verdictOnly }

func (allGather) Contribute(s *Step) { s.In.Load(s.piece(s.Board(), s.Rank), s.at()) }

func (allGather) Deliver(s *Step) {
	for rank := range s.Topology.Size() {
		if out := pieceOf(s.Out, s.OutPieces, rank, s.Topology.Size()); !s.In.Overlaps(out) {
			out.Store(s.at(), s.piece(s.Board(), rank))
		}
	}
}

type reduceScatter struct{ verdictOnly }

func (reduceScatter) Contribute(s *Step) {
	for rank := range s.Topology.Size() {
		pieceOf(s.In, s.InPieces, rank, s.Topology.Size()).Load(s.piece(s.target(), rank), s.at())
	}
}

func (reduceScatter) Deliver(s *Step) {
	s.Conclude(s.of(s.Out, 0, s.Count), s.piece(s.Board(), s.Rank))
}
