// Package diagnose reads surveys, and says who disagrees, who is frozen, who waits for whom, and where the waits end.
package diagnose

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

// Survey holds the reports of a group's present ranks.
type Survey struct {
	layout *wire.Layout
	// Ranks ascends. Silent lists the present ranks whose node did not answer.
	Ranks  []wire.RankReport
	Silent []int

	stopped []int
	links   []link
	// place follows a call's name, to say which subgroup it is in.
	place string
}

type link struct {
	wire.LinkReport
	from, to string
}

// GroupName is what messages call a subgroup.
func GroupName(group *wire.GroupStatus) string {
	if group.Label != "" {
		return fmt.Sprintf("%s (%s)", group.Label, wire.RankList(group.Layout.IDs()))
	}
	return "the subgroup of " + wire.RankList(group.Layout.IDs())
}

// New drops the reports that fit no present rank. The layout must be valid.
func New(group *wire.GroupStatus) *Survey {
	s := &Survey{layout: &group.Layout}
	byRank := map[int]wire.RankReport{}
	// A watched call is never compared once a rank has left or has lost count. Its backend may finish it all the same.
	uncomparable := uint64(math.MaxUint64)
	if group.Faults.Ending() == nil {
		uncomparable = group.Faults.Limit()
	}
	for _, node := range group.Reports {
		for _, report := range node.Ranks {
			if report.Uncounted && report.Pending == nil {
				uncomparable = min(uncomparable, report.Finished)
			}
		}
	}
	for _, node := range group.Reports {
		for _, report := range node.Ranks {
			if p := report.Pending; p != nil && p.Flags&plan.Watched != 0 && p.Seq >= uncomparable {
				report.Pending = nil
			}
			byRank[report.Rank] = report
		}
		for _, l := range node.Links {
			if nodes := group.Layout.Nodes; min(node.Node, l.Peer) >= 0 && max(node.Node, l.Peer) < len(nodes) {
				s.links = append(s.links, link{l, nodes[node.Node].Host, nodes[l.Peer].Host})
			}
		}
	}
	if group.Layout.Name != "" {
		s.place = " of " + GroupName(group)
	}
	left := slices.Sorted(slices.Values(group.Left))
	for rank := range group.Layout.Members {
		if _, gone := slices.BinarySearch(left, rank); gone {
			continue
		}
		if report, ok := byRank[rank]; ok {
			s.Ranks = append(s.Ranks, report)
		} else {
			s.Silent = append(s.Silent, rank)
		}
	}
	s.stopped = s.where(func(r *wire.RankReport) bool { return r.Stopped > 0 })
	return s
}

func (s *Survey) ids(ranks []int) []int {
	ids := make([]int, len(ranks))
	for i, rank := range ranks {
		ids[i] = s.layout.Members[rank].ID
	}
	return ids
}

// name writes "rank 5 (node02)" or "ranks 4-7 (node02, node03)".
func (s *Survey) name(ranks []int) string {
	hosts := map[string]bool{}
	for _, rank := range ranks {
		hosts[s.layout.Host(rank)] = true
	}
	return fmt.Sprintf("%s (%s)", wire.RankList(s.ids(ranks)), wire.HostList(slices.Sorted(maps.Keys(hosts))))
}

func (s *Survey) where(match match) (ranks []int) {
	for i := range s.Ranks {
		if match(&s.Ranks[i]) {
			ranks = append(ranks, s.Ranks[i].Rank)
		}
	}
	return ranks
}

// Mismatch finds the first collective that ranks disagree about, and blames all but its largest side. It also
// returns the id of one rank of each side.
func (s *Survey) Mismatch() (*wire.Fault, []int) {
	calls := map[plan.Signature][]int{}
	for _, report := range s.Ranks {
		if report.Pending != nil {
			calls[*report.Pending] = append(calls[*report.Pending], report.Rank)
		}
	}
	bySeq := map[uint64][]side{}
	for call, ranks := range calls {
		bySeq[call.Seq] = append(bySeq[call.Seq], side{call.String(), ranks})
	}
	for _, seq := range slices.Sorted(maps.Keys(bySeq)) {
		if len(bySeq[seq]) > 1 {
			return s.blameSides(bySeq[seq], seq, func(largest int) string { return s.of(largest).Pending.Name() + s.place })
		}
	}
	return s.mpiMismatch()
}

// side is the ranks that have made one call.
type side struct {
	call  string
	ranks []int
}

// blameSides is the end of Mismatch. The fault's title is that of a rank on the largest side.
func (s *Survey) blameSides(sides []side, seq uint64, title func(rank int) string) (*wire.Fault, []int) {
	slices.SortFunc(sides, func(a, b side) int { return cmp.Or(len(a.ranks)-len(b.ranks), b.ranks[0]-a.ranks[0]) })
	const mostSides = 6
	var odd, firsts []int
	var said []string
	for i, side := range sides {
		if i < len(sides)-1 {
			odd = append(odd, side.ranks...)
		}
		if i < mostSides || i == len(sides)-1 {
			firsts = append(firsts, side.ranks[0])
			said = append(said, fmt.Sprintf("%s called %s", s.name(side.ranks), side.call))
		}
	}
	slices.Sort(odd)
	return &wire.Fault{Cause: wire.Mismatch, Ranks: s.ids(odd), Host: s.layout.Host(odd[0]), From: seq,
		Message: fmt.Sprintf("%s mismatch: %s", title(firsts[len(firsts)-1]), strings.Join(said, "; "))}, s.ids(firsts)
}

// LongestStall is the longest that a running rank has waited without progress.
func (s *Survey) LongestStall() (longest time.Duration) {
	for _, report := range s.Ranks {
		longest = max(longest, report.Stalled)
	}
	return longest
}

// Frozen lists the ranks that have been stopped for a time in which another was running and waiting.
// So a job that is suspended as a whole has none, even if its daemons run on.
func (s *Survey) Frozen(limit time.Duration) (frozen []wire.RankReport) {
	if s.LongestStall() < limit {
		return nil
	}
	for _, report := range s.Ranks {
		if report.Stopped >= limit {
			frozen = append(frozen, report)
		}
	}
	return frozen
}
