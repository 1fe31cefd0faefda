package plan

import "github.com/ringd/ringd/internal/data/kernel"

// SmallBytes is the most that travels in a step's own cell, beside its flag.
const SmallBytes = 4096

// flatBytes bounds what each rank of a one-node group reads when it sums a whole chunk by itself.
const flatBytes = 32 << 10

// LendBytes is the most that is sent with a copy. While a tensor is in the cache, that costs less than pinning its pages.
const LendBytes = 2 << 20

// Mode says how a node's ranks combine their chunks.
type Mode uint8

const (
	// Flat: each rank posts its chunk, and then takes or adds what it needs from all of them. One wait.
	Flat Mode = iota
	// Sliced: each rank posts its chunk, then sums one slice onto the node's board.
	Sliced
	// Direct: there is nothing to add inside the node, so ranks post straight onto the board.
	Direct
)

// Plan is how a call's data moves. It differs from the signature for calls whose steps carry no tensor.
type Plan struct {
	Kind Kind
	// DType is the ranks' type and Carried the type between nodes.
	DType, Carried kernel.DType
	Op             kernel.Op
	Mode           Mode
	// Algorithm does not count in a call with a Rounding, which has one of its own.
	Algorithm Algorithm
	Rounding  kernel.Rounding
	// Bulk says that each segment travels by itself. If the call SkipsBoard too, nodes may send from, and receive into, their
	// callers' memory.
	Bulk, SkipsBoard bool
	// OneRound says that the call's sweeps have all other nodes for partners, in place of the topology's rounds.
	OneRound bool
	// Mailed says that the call's data travels pair by pair, beside a step that only gives the verdict. In a Pairwise call
	// every rank sends to every other, if only its signature. That is the verdict, and so the step stays on its node.
	Mailed, Pairwise bool
	// Pieces is 1, or the group's size where a chunk has a piece for each rank.
	Pieces int
	// Steps is at least one, so that every call has a verdict.
	Steps int

	count, perChunk int
	lends           bool
}

// Lends reports whether nodes may send without a copy. Such a call ends with a closing step, which shows that all
// that was sent has been read while its sender was still in the call.
func (p *Plan) Lends() bool { return p.lends }

// Closes reports whether a step is the closing one.
func (p *Plan) Closes(chunk int) bool { return p.lends && chunk == p.Steps-1 }

// Ringed reports whether the call is an all-reduce round the ring. Then a step's end also shows that all that the step before
// has sent has been read.
func (p *Plan) Ringed() bool { return p.Algorithm == Ring && p.Kind == AllReduce }

// DividesInLastFold reports whether a lane that works in the caller's memory also divides an average, which saves a pass over it.
// That sum goes no further, and unless it is of a half type, it gets the same bits.
func (p *Plan) DividesInLastFold() bool { return p.Kind == ReduceScatter && !p.DType.IsHalf() }

// OnLinks is the type that the bytes between nodes are most like. Of int8, only runs of zeros can be packed.
func (p *Plan) OnLinks() kernel.DType {
	if p.Rounding == kernel.ToBFloat16 {
		return kernel.BFloat16
	}
	return p.Carried
}

// FitsCell reports whether each rank's whole input to a collective fits in a cell. bytes are those of the
// signature's count. On one node such a call is one Flat step.
func FitsCell(kind Kind, bytes, size int) bool {
	return kind != AllToAll && kind < Send && bytes*kind.InputPieces(size) <= SmallBytes
}

// Make plans a call whose signature has passed Check.
func (p *Plan) Make(t *Topology, s *Signature) {
	*p = Plan{Kind: s.Kind, DType: s.DType, Op: s.Op, count: int(s.Count), Pieces: 1, Steps: 1}
	oneNode, hasData := t.Nodes() == 1, s.Count > 0 && s.Flags&Watched == 0
	if oneNode && hasData && FitsCell(s.Kind, p.count*s.DType.Size(), t.Size()) {
		p.Mode, p.Carried, p.Pieces, p.perChunk = Flat, s.DType, s.Kind.InputPieces(t.Size()), p.count
		return
	}
	p.Mailed = s.Kind == AllToAll || s.Kind == Gather || s.Kind == Scatter
	p.Pairwise = p.Mailed && s.Flags&Watched == 0 && t.PairwisePays(s.Kind)
	switch {
	case s.Kind == AllToAll && !p.Pairwise:
		// The step sums a digest of the counts, which is zero when every pair agrees.
		p.Kind, p.DType, p.Op, p.count = AllReduce, kernel.Int64, kernel.Sum, 1
	case s.Kind == Barrier || p.Mailed || !hasData:
		p.Kind, p.DType, p.Op, p.count = AllReduce, kernel.Uint8, kernel.Sum, 0
	}
	p.Carried = p.DType
	if rounding := s.Flags.Rounding(); rounding != kernel.Exact && !oneNode && p.roundingPays(t, rounding) {
		p.Rounding = rounding
	}
	// A float16 sum overflows long before its average does.
	widens := s.Flags&RoundOnce != 0 || p.Rounding != kernel.Exact || (p.Op == kernel.Avg && p.DType == kernel.Float16)
	if !oneNode && widens && p.Kind.Reduces() && p.DType.IsHalf() {
		p.Carried = kernel.Float32
	}
	if p.Kind == AllGather || p.Kind == ReduceScatter {
		p.Pieces = t.Size()
	}
	p.perChunk = p.count
	chunkBytes := t.ChunkBytes
	if oneNode && p.Kind == Broadcast { // the others can only copy a chunk out once the root has copied it in
		chunkBytes = min(max(p.count*p.Carried.Size()/4+64, 2*SmallBytes), chunkBytes)
	}
	if p.count*p.Carried.Size() > chunkBytes || p.Pieces > 1 {
		p.perChunk = (chunkBytes / p.Pieces &^ 63) / p.Carried.Size()
		p.Steps = (p.count + p.perChunk - 1) / p.perChunk
	}
	if !oneNode {
		p.chooseAlgorithm(t)
	}

	bytes := p.count * p.DType.Size()
	switch {
	case !p.Kind.Reduces():
		p.Mode = Direct
	case p.Kind != ReduceScatter && (bytes <= SmallBytes || (oneNode && bytes <= flatBytes && bytes*t.Locals() <= flatBytes)):
		p.Mode = Flat
	case !oneNode && t.Locals() == 1 && p.Carried == p.DType:
		p.Mode = Direct
	default:
		p.Mode = Sliced
	}
}

// Widen plans a call again, with chunks that fill their slots. All ranks must do so, before its first step.
func (p *Plan) Widen(t *Topology, s *Signature) {
	wide := *t
	wide.ChunkBytes = t.SlotBytes
	p.Make(&wide, s)
}

// Span gives the elements that a step covers: of the tensor, or of each piece. A closing step covers none.
func (p *Plan) Span(chunk int) (offset, count int) {
	offset = min(chunk*p.perChunk, p.count)
	return offset, min(p.perChunk, p.count-offset)
}

// Small reports whether a step of count elements fits in its cell.
func (p *Plan) Small(count int) bool { return count*p.Pieces*p.DType.Size() <= SmallBytes }

// Share cuts count elements into parts that start on cache lines, and returns the bounds of one.
func Share(count, parts, part int) (start, end int) {
	const line = 64
	each := (count + parts*line - 1) / (parts * line) * line
	return min(part*each, count), min((part+1)*each, count)
}
