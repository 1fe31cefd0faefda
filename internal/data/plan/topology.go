package plan

import (
	"fmt"
)

const (
	// MaxRanks keeps a chunk large enough to hold a cache line for every rank.
	MaxRanks = 32768
	// MaxLocalRanks bounds a window, whose mailboxes grow with the square of it.
	MaxLocalRanks = 1024
	// MaxLanes bounds the sockets that one group's ring is striped over, with one more for small calls.
	MaxLanes = 9
)

// Topology says where a group's ranks are, as seen from one node.
type Topology struct {
	// Self is this node. Nodes stand in ring order, which is the order of their lowest ranks.
	Self int
	// Ranks lists each node's ranks, ascending.
	Ranks [][]int
	// NodeOf and LocalOf give each rank's node and its index there.
	NodeOf, LocalOf []int
	// First[n] counts the ranks on the nodes before n. It has one more entry than there are nodes.
	First []int
	// Busiest is the largest number of ranks on a node.
	Busiest int
	// ChunkBytes depends only on the placement, so that the order of summation does too.
	ChunkBytes int
	// SlotBytes is more on a single node, whose sums are in rank order whatever the chunk. A GPU needs larger copies than a cache holds.
	SlotBytes int
	Lanes     int
	// Radices has those of the rounds of a sweep.
	Radices []int
}

// NewTopology takes each rank's node.
func NewTopology(nodeOf []int, self, lanes int) (*Topology, error) {
	if len(nodeOf) == 0 || len(nodeOf) > MaxRanks {
		return nil, fmt.Errorf("a group has 1 to %d ranks, not %d", MaxRanks, len(nodeOf))
	}
	t := &Topology{Self: self, NodeOf: nodeOf, LocalOf: make([]int, len(nodeOf)), First: []int{0}, Lanes: lanes}
	for rank, node := range nodeOf {
		if node == len(t.Ranks) {
			t.Ranks = append(t.Ranks, nil)
		}
		if node < 0 || node >= len(t.Ranks) {
			return nil, fmt.Errorf("rank %d is on node %d, out of rank order", rank, node)
		}
		t.LocalOf[rank] = len(t.Ranks[node])
		t.Ranks[node] = append(t.Ranks[node], rank)
	}
	for node, ranks := range t.Ranks {
		t.First = append(t.First, t.First[node]+len(ranks))
		t.Busiest = max(t.Busiest, len(ranks))
	}
	switch {
	case t.Busiest > MaxLocalRanks:
		return nil, fmt.Errorf("%d ranks on one node exceed the limit of %d", t.Busiest, MaxLocalRanks)
	case self < 0 || self >= t.Nodes():
		return nil, fmt.Errorf("node %d is not one of %d", self, t.Nodes())
	case lanes < 1 || lanes > MaxLanes:
		return nil, fmt.Errorf("a ring has 1 to %d lanes, not %d", MaxLanes, lanes)
	}
	t.Radices = chooseRadices(t.Nodes())
	t.ChunkBytes = chunkBytes(t.Nodes(), t.Busiest)
	const deviceChunkBytes, mostGPUs = 1 << 20, 16
	t.SlotBytes = t.ChunkBytes
	if t.Nodes() == 1 && t.Busiest <= mostGPUs {
		t.SlotBytes = max(t.ChunkBytes, deviceChunkBytes)
	}
	return t, nil
}

// chunkBytes keeps a chunk in cache, but lets it grow until a slice is worth a flag and a segment a system call.
func chunkBytes(nodes, busiest int) int {
	const slice, smallest, segment, largest = 32 << 10, 128 << 10, 256 << 10, 2 << 20
	switch {
	case nodes == 1:
		return min(max(busiest*slice, smallest), largest)
	case busiest == 1:
		return min(nodes, 4) << 20 // nothing is summed inside a node
	}
	return min(max(busiest*slice, nodes*segment), largest)
}

// Size counts the group's ranks.
func (t *Topology) Size() int { return len(t.NodeOf) }

// Nodes counts the group's nodes.
func (t *Topology) Nodes() int { return len(t.Ranks) }

// Locals counts this node's ranks.
func (t *Topology) Locals() int { return len(t.Ranks[t.Self]) }

// Seat is a rank's position when ranks are listed node by node, as pieces are in a chunk.
func (t *Topology) Seat(rank int) int { return t.First[t.NodeOf[rank]] + t.LocalOf[rank] }

// Lane says which lane carries a chunk of a call. Where there are several, the first has only the calls of one step, so
// that a rank can run it and leave the others to spare cores.
func (t *Topology) Lane(p *Plan, chunk int) int {
	if t.Lanes == 1 || p.Steps == 1 {
		return 0
	}
	return 1 + chunk%(t.Lanes-1)
}
