package plan

import "math/bits"

// The model that chooses the algorithms between nodes counts time in the bytes that a link would carry meanwhile, at 25 Gbit/s:
// 10 µs for a round's way through the network, and 5 µs for the processor's work on a message. It is fixed, and not measured,
// because the algorithm decides the order of a sum.
const (
	roundBytes   = 32 << 10
	messageBytes = 16 << 10
	// doublingBytes bounds a chunk times its rounds, if all of it is sent in each. A link's inbox must hold as much.
	doublingBytes = 256 << 10
	// bulkBytes is where sparing a call its copies saves more than a step for the verdict costs.
	bulkBytes = 256 << 10
)

// A sweep is the rounds in which every node hears from every other, directly or not. In a round of radix k, a node has k-1
// partners on each side, and knows k times as many nodes afterwards.

// chooseSweep returns the radices of the cheapest sweep.
func chooseSweep(nodes int) (best []int) {
	for rounds := 1; 1<<(rounds-1) < nodes; rounds++ {
		if radices := evenRadices(nodes, rounds); best == nil || sweepCost(radices) < sweepCost(best) {
			best = radices
		}
	}
	return best
}

// sweepCost leaves out the data.
func sweepCost(radices []int) int { return len(radices)*roundBytes + partners(radices)*messageBytes }

func partners(radices []int) (count int) {
	for _, radix := range radices {
		count += radix - 1
	}
	return count
}

// evenRadices returns nearly equal numbers whose product is at least nodes.
func evenRadices(nodes, rounds int) (radices []int) {
	for ; rounds > 0 && nodes > 1; rounds-- {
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

// SplitPays reports whether a chunk of an all-reduce, broadcast or reduce is better off cut into a segment for each node,
// which takes two sweeps, than whole. An all-reduce then goes by doubling, and the others in one sweep.
func (t *Topology) SplitPays(kind Kind, bytes int) bool {
	nodes := t.Nodes()
	if kind.Rooted() {
		return partners(t.Radices)*bytes > sweepCost(t.Radices)+2*bytes*(nodes-1)/nodes
	}
	// The nodes beyond a power of two add a round before the others, and one after.
	rounds := bits.Len(uint(nodes)) - 1
	if nodes&(nodes-1) != 0 {
		rounds += 2
	}
	return rounds*bytes > doublingBytes
}

// ringPays reports whether a call is better off in the ring, which can spare it its copies, but takes a round for each node.
// Those go unnoticed if a segment keeps a link busy until the next begins to arrive. A chain needs no large chunks for that.
func (t *Topology) ringPays(kind Kind, bytes int) bool {
	if !kind.Rooted() {
		bytes = min(bytes, t.ChunkBytes)
	}
	return t.Nodes() <= 3 || bytes/t.Nodes() >= 2*roundBytes
}
