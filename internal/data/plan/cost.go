package plan

import (
	"math/bits"

	"github.com/ringd/ringd/internal/data/kernel"
)

// Algorithm is how a call's chunks move between nodes. The package ring has them.
type Algorithm uint8

const (
	// Doubling has each node trade the whole chunk with one partner in each round.
	Doubling Algorithm = iota
	// Hubs takes two rounds for any number of nodes: all send to the first two, and each of those answers half of them.
	Hubs
	// Sweep is one sweep: the rounds in which every node hears from every other, directly or not.
	Sweep
	// Split cuts the chunk into a segment for each node, and takes two sweeps.
	Split
	// Ring passes the chunk from neighbour to neighbour.
	Ring
)

// The model that chooses among them counts time in the bytes that a link of 25 Gbit/s carries meanwhile: 25 µs for a round's
// way through the network, and 5 µs for the processor's work on sending a message and receiving one. It is fixed, and not
// measured, because the algorithm decides the order of a sum.
const (
	roundBytes   = 80 << 10
	messageBytes = 16 << 10
	// doublingBytes bounds a chunk times its rounds, if all of it is sent in each. A link's inbox must hold as much.
	doublingBytes = 256 << 10
	// bulkBytes is the shortest segment that is worth a frame of its own.
	bulkBytes = 4 << 10
	// mostRadix keeps a node's partners in a round few, since each costs a connection, and all send to its port at once.
	// Only long segments are worth a round with up to mostInOneRound.
	mostRadix, mostInOneRound = 4, 64
	// mostPairwise is the largest group in which every rank may talk to every other. Beyond it, the messages take far longer
	// than a verdict's rounds.
	mostPairwise = 32
)

// chooseRadices plans a sweep. In a round of radix k, a node has k-1 partners on each side, and knows k times as many nodes afterwards.
func chooseRadices(nodes int) (radices []int) {
	rounds := 0
	for power(mostRadix, rounds) < nodes {
		rounds++
	}
	for ; rounds > 0; rounds-- {
		radix := 2
		for power(radix, rounds) < nodes {
			radix++
		}
		radices, nodes = append(radices, radix), (nodes+radix-1)/radix
	}
	return radices
}

func power(base, exponent int) int {
	result := 1
	for range exponent {
		result *= base
	}
	return result
}

// roundingPays is false where each node would get only a few blocks, and where float16 would become no shorter.
func (p *Plan) roundingPays(t *Topology, rounding kernel.Rounding) bool {
	const leastPerNode = 512
	return p.count*p.Kind.InputPieces(t.Size()) >= leastPerNode*t.Nodes() && (p.DType != kernel.Float16 || rounding != kernel.ToBFloat16)
}

func (p *Plan) chooseAlgorithm(t *Topology) {
	if p.Rounding != kernel.Exact {
		p.Bulk, p.SkipsBoard = true, true
		return
	}
	element := p.Pieces * p.Carried.Size()
	bytes, chunk := p.count*element, min(p.count, p.perChunk)*element
	segment := chunk / t.Nodes()
	p.Algorithm = t.choose(p.Kind, bytes, chunk)
	p.Bulk = p.Algorithm == Ring || (!p.Kind.Rooted() && p.Algorithm >= Sweep && segment >= bulkBytes)
	// A segment that lasts as long on the wire as its message takes the processor can go straight to its node.
	p.OneRound = p.Bulk && p.Algorithm != Ring && segment >= messageBytes && t.Nodes() <= mostInOneRound
	// What an all-gather receives into its output waits for the verdict, which short segments would not hide.
	p.SkipsBoard = p.Bulk && (p.Kind != AllGather || segment >= messageBytes || len(t.Radices) == 1)
	p.lends = p.Algorithm == Ring && bytes > LendBytes && t.Lanes == 1
	if p.lends {
		p.Steps++
	}
}

// choose returns the cheapest algorithm for a call of some bytes, of which a step carries chunk.
func (t *Topology) choose(kind Kind, bytes, chunk int) Algorithm {
	nodes, partners := t.Nodes(), 0
	for _, radix := range t.Radices {
		partners += radix - 1
	}
	sweep := len(t.Radices)*roundBytes + partners*messageBytes
	split := 2 * (sweep + chunk*(nodes-1)/nodes)
	// The nodes beyond a power of two add a round, and another if they are more than half as many.
	rounds := bits.Len(uint(nodes - 1))
	if nodes < 1<<rounds && 4*nodes > 3<<rounds {
		rounds++
	}
	doubling := rounds * (roundBytes + messageBytes + chunk)
	hubs := 2*roundBytes + (nodes+nodes/2)*(messageBytes/2+chunk)

	switch {
	// The ring works in the cache. Its many rounds go unnoticed if a segment keeps a link busy until well after the next has
	// begun to arrive. It is worth a little more where it can lend.
	case !kind.Rooted() && (chunk/nodes >= 2*roundBytes || (chunk/nodes >= roundBytes && bytes > LendBytes)):
		return Ring
	case kind == AllGather || kind == ReduceScatter:
		return Sweep
	// For a broadcast or reduce, one sweep would be as quick, but takes twice the messages.
	case chunk <= SmallBytes && hubs < doubling:
		return Hubs
	case kind == AllReduce && doubling <= split && rounds*chunk <= doublingBytes:
		return Doubling
	case kind == AllReduce:
		return Split
	}
	whole := sweep + partners*bytes
	switch split += 2 * (bytes - chunk); {
	case chunk/nodes >= messageBytes && (nodes-1)*(roundBytes+messageBytes)+bytes <= min(whole, split):
		return Ring
	case whole <= split:
		return Sweep
	}
	return Split
}

// PairwisePays reports whether an all-to-all, gather or scatter should have its verdict in one trip, for a message between
// each two ranks. Most all-to-alls have those anyway, and the root of the others has as many to handle, one after the other.
func (t *Topology) PairwisePays(kind Kind) bool {
	return t.Size() <= mostPairwise && (kind == AllToAll || (t.Nodes() > 1 && t.Busiest <= 2))
}
