package agree

import (
	"math/bits"
	"slices"
)

// nodeSet has a bit for each node. Its methods never write to it, so messages can share one.
type nodeSet []byte

func (s nodeSet) has(node int) bool {
	return node/8 < len(s) && s[node/8]&(1<<(node%8)) != 0
}

func (s nodeSet) with(node int) nodeSet {
	grown := make(nodeSet, max(len(s), node/8+1))
	copy(grown, s)
	grown[node/8] |= 1 << (node % 8)
	return grown
}

func (s nodeSet) without(node int) nodeSet {
	if !s.has(node) {
		return s
	}
	shrunk := slices.Clone(s)
	shrunk[node/8] &^= 1 << (node % 8)
	return shrunk
}

func (s nodeSet) union(other nodeSet) nodeSet {
	if len(s) < len(other) {
		s, other = other, s
	}
	if len(other) == 0 {
		return s
	}
	both := slices.Clone(s)
	for i, eight := range other {
		both[i] |= eight
	}
	return both
}

func (s nodeSet) count() int {
	count := 0
	for _, eight := range s {
		count += bits.OnesCount8(eight)
	}
	return count
}

func (s nodeSet) within(nodes int) bool {
	return len(s) <= nodes/8 || len(s) == (nodes+7)/8 && s[nodes/8]>>(nodes%8) == 0
}

// isQuorum says whether the chosen nodes are a majority of those not known to have resigned, or
// exactly half with the lowest of them.
//
// Any two quorums of votes intersect, whatever their counters knew. Let V be the nodes that never
// resign. Only they ever vote, so both quorums lie within V. A counter that knows of every
// resignation applies the rule to V itself. One that knows of fewer needs at least half of a larger
// set, which is more than half of V. Either way the quorum is one of V, and two of those intersect.
func (m *Machine) isQuorum(chosen func(node int) bool) bool {
	voters, votes, hasLowest := 0, 0, false
	for node := range m.nodes {
		if m.resigned.has(node) {
			continue
		}
		voters++
		if chosen(node) {
			votes++
			hasLowest = hasLowest || voters == 1
		}
	}
	return 2*votes > voters || 2*votes == voters && hasLowest
}

// IsQuorum applies that rule where no node resigns.
func IsQuorum(nodes int, chosen func(node int) bool) bool {
	return (&Machine{nodes: nodes}).isQuorum(chosen)
}
