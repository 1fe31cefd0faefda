package diagnose

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

// group has two ranks on each node. Members that are not listed are in no call.
func group(label string, ids []int, calling map[int]wire.RankReport) wire.GroupStatus {
	g := wire.GroupStatus{Layout: wire.Layout{Name: label}, Label: label, Reports: []wire.NodeReport{{}}}
	for rank, id := range ids {
		g.Layout.Seat(id, wire.Node{Boot: uint64(1 + id/2), Host: fmt.Sprint("n", id/2)}, 0)
		report := calling[id]
		report.Rank = rank
		g.Reports[0].Ranks = append(g.Reports[0].Ranks, report)
	}
	return g
}

func mail(kind plan.Kind, partner int32, awaits wire.Awaits) wire.RankReport {
	return wire.RankReport{Mail: &plan.Signature{Kind: kind, Root: partner}, Stalled: time.Second, Awaits: awaits}
}

func TestWaitsAreFollowedAcrossGroups(t *testing.T) {
	type calls = map[int]wire.RankReport
	blocked, all := in(plan.Barrier, 0), []int{0, 1, 2, 3}
	blocked.Awaits = wire.AwaitsCollective
	dp, tp := group("dp", []int{0, 2}, calls{0: blocked}), group("tp", []int{2, 3}, calls{2: blocked})
	timedOut := group("tp", []int{2, 3}, nil)
	timedOut.Faults = wire.Faults{{Cause: wire.Timeout, Ranks: []int{3}}}
	const third = "; culprit: rank 3 (n1) is in no call"
	for name, c := range map[string]struct {
		groups  []wire.GroupStatus
		joining []wire.Joining
		want    string
	}{
		"a mesh":             {[]wire.GroupStatus{dp, tp}, nil, third},
		"an early receive":   {[]wire.GroupStatus{dp, tp, group("", all, calls{3: mail(plan.Receive, 0, 0)})}, nil, third},
		"an earlier timeout": {[]wire.GroupStatus{dp, timedOut}, nil, third},
		"nobody is held up":  {[]wire.GroupStatus{group("", all, calls{0: in(plan.Barrier, 0)})}, nil, ""},
		"a new subgroup":     {[]wire.GroupStatus{dp, group("", all, nil)}, []wire.Joining{{Members: []int{2, 3}, Waiting: []int{2}, For: time.Second}}, third},
		"a receive from any": {[]wire.GroupStatus{dp, group("", []int{0, 2, 3}, calls{2: mail(plan.Receive, -1, wire.AwaitsMail)})}, nil, third},
		"a cycle": {[]wire.GroupStatus{dp, group("", all, calls{1: mail(plan.Send, 0, wire.AwaitsMail), 2: mail(plan.Receive, 0, wire.AwaitsMail)})}, nil,
			"; deadlock: rank 0 (n0) is waiting in barrier #1 of dp (ranks 0,2) for rank 2; deadlock: rank 2 (n1) is waiting in a receive with tag 0 for rank 0"},
	} {
		if found := NewJob(c.groups, c.joining).Diagnose(); Summary(&found) != c.want {
			t.Errorf("%s: %q, want %q", name, Summary(&found), c.want)
		}
	}
	pair := group("", []int{0, 1}, calls{0: mail(plan.Send, 1, wire.AwaitsMail), 1: mail(plan.Receive, 0, wire.AwaitsMail)})
	if found := NewJob([]wire.GroupStatus{pair}, nil).Diagnose(); found.Culprits != nil || !strings.Contains(Summary(&found), "network: ") {
		t.Errorf("a send and its receive: %+v", found)
	}
}

func TestSinksAreThoseFromWhichNothingElseIsReached(t *testing.T) {
	for seed := range uint64(500) {
		random := rand.New(rand.NewPCG(seed, 0))
		edges := make([][]int, 1+random.IntN(9))
		for range random.IntN(2 * len(edges)) {
			from := random.IntN(len(edges))
			edges[from] = append(edges[from], random.IntN(len(edges)))
		}
		reach := func(start int) []int {
			reached := []int{start}
			for i := 0; i < len(reached); i++ {
				for _, next := range edges[reached[i]] {
					if !slices.Contains(reached, next) {
						reached = append(reached, next)
					}
				}
			}
			return slices.Sorted(slices.Values(reached))
		}
		want := slices.DeleteFunc(reach(0), func(v int) bool {
			return slices.ContainsFunc(reach(v), func(other int) bool { return !slices.Contains(reach(other), v) })
		})
		got := slices.Concat(sinks([]int{0}, func(v int) []int { return edges[v] })...)
		slices.Sort(got)
		if !slices.Equal(got, want) {
			t.Fatalf("seed %d: %v of %v, want %v", seed, got, edges, want)
		}
	}
}
