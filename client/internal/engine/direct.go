package engine

import (
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
)

// direct is a bulk call of a node's only rank, whose lane works in the caller's memory. Only sums that are not yet
// the result pass through the board.
type direct struct{ verdictOnly }

func (c *Call) mayBeDirect() bool {
	// A node's pieces lie apart in the caller's memory, unless it has only one. An RDMA card reads only the window.
	return c.direct && c.Plan.SkipsBoard && !c.links.UsesRDMA() && c.Plan.Mode == plan.Direct && c.Device == nil && (c.Plan.Pieces == 1 || c.Topology.Busiest == 1)
}

// sumsInOutput reports whether sums may go to the caller's output. An average that the next node reads from there could
// not be divided in place, and only the root of a reduce has an output.
func (s *Step) sumsInOutput() bool {
	return (s.Op != kernel.Avg || s.Plan.DividesInLastFold()) && s.Kind != plan.Reduce
}

// Range implements ring.Memory.
func (s *Step) Range(start, end int) (own, result []byte) {
	at, bytes, size := s.at(), end-start, s.Topology.Size()
	result = s.Board()[start:end]
	switch rank := start / bytes; s.Kind {
	case plan.AllGather:
		return s.In.Bytes()[at:][:bytes], pieceOf(s.Out, s.OutPieces, rank, size).Bytes()[at:][:bytes]
	case plan.ReduceScatter:
		if rank == s.Rank && s.sumsInOutput() {
			result = s.Out.Bytes()[at:][:bytes]
		}
		return pieceOf(s.In, s.InPieces, rank, size).Bytes()[at:][:bytes], result
	}
	if s.Kind == plan.Broadcast || s.sumsInOutput() {
		result = s.Out.Bytes()[at+start : at+end]
	}
	return s.In.Bytes()[at+start : at+end], result
}

func (direct) Deliver(s *Step) {
	switch {
	case s.Kind == plan.AllGather:
		if own := pieceOf(s.Out, s.OutPieces, s.Rank, s.Topology.Size()); !own.Overlaps(s.In) {
			own.StoreOnce(s.at(), s.of(s.In, 0, s.Count).Bytes(), own.Len())
		}
	case s.Kind == plan.Broadcast || s.sumsInOutput():
	case s.Kind == plan.ReduceScatter:
		reduceScatter{}.Deliver(s)
	default:
		reduction{}.Deliver(s)
	}
}
