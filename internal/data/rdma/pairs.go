package rdma

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/ringd/ringd/internal/netaddr"
	"github.com/ringd/ringd/internal/wire"
)

// mostTries bounds how long a link takes to find that RDMA does not work.
const mostTries = 3

// pair is a port on each end of a link. index is the place of ours in its list.
type pair struct {
	ours, theirs wire.Port
	index        int
}

func (p pair) String() string { return p.ours.String() + " " + p.theirs.String() }

func (p pair) gigabits() int { return min(p.ours.Gigabits, p.theirs.Gigabits) }

func (p pair) direct() bool { return p.ours.Subnet == p.theirs.Subnet }

func (p pair) mayLeaveSite() bool {
	isPublic := func(port wire.Port) bool { return netaddr.MayLeaveSite(netip.AddrFrom16(port.GID), nil) }
	return !p.ours.InfiniBand && !p.direct() && (isPublic(p.ours) || isPublic(p.theirs))
}

func (p pair) nearEnds() int { return count(p.ours.Near) + count(p.theirs.Near) }

func count(holds bool) int {
	if holds {
		return 1
	}
	return 0
}

func compareClass(a, b pair) int {
	return cmp.Or(cmp.Compare(b.gigabits(), a.gigabits()), cmp.Compare(count(b.direct()), count(a.direct())))
}

// choose returns the pairs that a link should try, from both ends' hellos. The two ends get the same.
//
// The lanes of large chunks take the fastest pairs in turn. Other links stay with those nearest to their two ranks.
func choose(ours, theirs *message, isFirst bool, lane int) []pair {
	first, second := ours, theirs
	if !isFirst {
		first, second = theirs, ours
	}
	pairs := match(first.Ports[:min(len(first.Ports), maxPorts)], second.Ports[:min(len(second.Ports), maxPorts)], isFirst)
	if len(pairs) == 0 {
		return nil
	}
	compare, turn := compareClass, lane-1
	if lane < 1 {
		compare = func(a, b pair) int { return cmp.Or(compareClass(a, b), cmp.Compare(b.nearEnds(), a.nearEnds())) }
		turn = max(first.Local, 0)
	}
	slices.SortStableFunc(pairs, compare)
	best := 1
	for best < len(pairs) && compare(pairs[0], pairs[best]) == 0 {
		best++
	}
	// The last try goes to another class, if there is one, since like ports tend to fail alike.
	rotated := slices.Concat(pairs[turn%best:best], pairs[:turn%best])
	if best < len(pairs) {
		rotated = append(rotated[:min(best, mostTries-1)], pairs[best:]...)
	}
	return rotated[:min(len(rotated), mostTries)]
}

// match pairs each of the first end's ports with the most similar one of the second, since rails may not reach each other.
// No port is used twice.
func match(first, second []wire.Port, isFirst bool) (pairs []pair) {
	isIPv4 := func(p wire.Port) bool { return netip.AddrFrom16(p.GID).Is4In6() }
	partners, taken := slices.Repeat([]int{-1}, len(first)), make([]bool, len(second))
	for _, demand := range []struct{ subnet, name bool }{{true, true}, {true, false}, {false, true}, {false, false}} {
		for i, a := range first {
			for j, b := range second {
				if partners[i] < 0 && !taken[j] && a.InfiniBand == b.InfiniBand && isIPv4(a) == isIPv4(b) &&
					(!demand.subnet || a.Subnet == b.Subnet) && (!demand.name || a.String() == b.String()) {
					partners[i], taken[j] = j, true
				}
			}
		}
	}
	for i, j := range partners {
		if j >= 0 && isFirst {
			pairs = append(pairs, pair{first[i], second[j], i})
		} else if j >= 0 {
			pairs = append(pairs, pair{second[j], first[i], j})
		}
	}
	return pairs
}
