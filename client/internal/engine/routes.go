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
	case c.Kind == plan.ReduceScatter && c.OneNode && c.Device == nil:
		return sumOfPieces{}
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
		s.Out.StoreOnce(s.at(), s.Board(), s.Out.Len())
	}
}

type allGather struct{ verdictOnly }

func (allGather) Contribute(s *Step) { s.In.Load(s.gathered(s.Rank), s.at()) }

func (allGather) Deliver(s *Step) {
	size := s.Topology.Size()
	for distance := range size {
		rank := (s.Rank + distance) % size
		out, piece := pieceOf(s.Out, s.OutPieces, rank, size), s.gathered(rank)
		if rank == s.Rank && s.In.IsHost() {
			piece = s.of(s.In, 0, s.Count).Bytes() // the posted copy has moved to its readers' caches
		}
		if !s.In.Overlaps(out) {
			out.StoreOnce(s.at(), piece, size*out.Len())
		}
	}
}

// gathered is where a rank puts its piece of an all-gather.
func (s *Step) gathered(rank int) []byte {
	if s.OneNode {
		return s.posting(rank)[:s.Count*s.Plan.DType.Size()]
	}
	return s.piece(s.Board(), rank)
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

// sumOfPieces is a reduce-scatter from host memory on one node. A rank's slice is its own piece, which it sums straight into
// its output.
type sumOfPieces struct{ verdictOnly }

func (sumOfPieces) Contribute(s *Step) {
	for distance := 1; distance < len(s.sources); distance++ {
		rank := s.Neighbour(distance)
		pieceOf(s.In, s.InPieces, rank, len(s.sources)).Load(s.piece(s.target(), rank), s.at())
	}
}

func (sumOfPieces) Sum(s *Step) (bool, *wire.Fault) {
	own := pieceOf(s.In, s.InPieces, s.Rank, len(s.sources))
	return s.sumSlice(s.of(own, 0, s.Count).Bytes(), s.of(s.Out, 0, s.Count).Bytes())
}
