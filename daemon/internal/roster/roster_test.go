package roster

import (
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

var nodeA, nodeB = wire.Node{Boot: 1, Host: "a"}, wire.Node{Boot: 2, Host: "b"}

func holding(size int, ranks ...int) Registration {
	registration := Registration{Job: "job", Size: size, Lanes: 2, Version: 1}
	for _, rank := range ranks {
		registration.Entries = append(registration.Entries, Entry{Rank: rank, ID: 100 + rank, Ticket: uint64(200 + rank)})
	}
	return registration
}

func TestTheLayoutDependsOnWhereRanksAreAndNotOnWhenTheyCame(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		size, r, fewestLanes := 1+random.IntN(12), New(), plan.MaxLanes
		bootOf, joined := make([]uint64, size), map[uint64][]int{}
		for _, rank := range random.Perm(size) {
			if r.Ended() {
				t.Fatalf("seed %d: it ended without rank %d: %q", seed, rank, r.Failure)
			}
			boot := 1 + random.Uint64N(4)
			bootOf[rank], joined[boot] = boot, append(joined[boot], rank)
			registration := holding(size, joined[boot]...)
			registration.Version, registration.Lanes, fewestLanes = uint64(len(joined[boot])), int(boot), min(fewestLanes, int(boot))
			r.Register(wire.Node{Boot: boot}, registration)
		}
		if r.Layout == nil || len(r.Layout.Members) != size || r.Layout.Lanes != fewestLanes {
			t.Fatalf("seed %d: the outcome is %+v, %q", seed, r.Layout, r.Failure)
		}
		for rank, member := range r.Layout.Members {
			if member.ID != 100+rank || member.Ticket != uint64(200+rank) || r.Layout.Nodes[member.Node].Boot != bootOf[rank] {
				t.Fatalf("seed %d: rank %d is misplaced in %+v", seed, rank, r.Layout)
			}
		}
	}
}

func TestAGroupThatCannotFormSaysWhy(t *testing.T) {
	for want, second := range map[string]Registration{
		"the ranks on b say that the size is 4, those on a that it is 3": holding(4, 1),
		"--min-ranks is 2 on b and 0 on a":                               {Size: 3, MinRanks: 2},
		"two processes say that they are rank 0":                         holding(3, 0),
		"b has rank 3, in a group of 3":                                  holding(3, 3),
		"b has rank -1, in a group of 3":                                 holding(3, -1),
		"a group has 1 to 32768 ranks, not 0":                            holding(0),
		"a group has 1 to 32768 ranks, not 32769":                        holding(plan.MaxRanks + 1),
		"rank 1 died?[2J":                                                {Size: 3, Failure: "rank 1 died\x1b[2J"},
	} {
		r := New()
		r.Register(nodeA, holding(3, 0))
		r.Register(nodeB, second)
		if !r.Ended() || r.Layout != nil || !strings.Contains(r.Failure, want) {
			t.Errorf("the failure is %q, want %q", r.Failure, want)
		}
	}
}

func TestAnOlderVersionCountsOnlyInANewAttempt(t *testing.T) {
	r := New()
	for _, step := range []struct {
		attempt, version uint64
		rank, missing    int
	}{{0, 2, 0, 1}, {0, 1, 1, 1}, {0, 2, 1, 1}, {0, 3, 1, 0}, {1, 1, 0, 1}} {
		registration := holding(2, step.rank)
		registration.Attempt, registration.Version = step.attempt, step.version
		r.Register(nodeA, registration)
		if attempt, known := r.Attempt(nodeA.Boot); !known || attempt != step.attempt || !slices.Equal(r.Progress(nil).Missing, []int{step.missing}) {
			t.Fatalf("after %+v: attempt %d, %+v", step, attempt, r.Progress(nil))
		}
	}
}

func TestANodeCanBeReplacedUntilThereIsAnOutcome(t *testing.T) {
	r, restarted := New(), wire.Node{Boot: 3, Host: "a"}
	r.Register(nodeA, holding(2, 0))
	r.Forget(nodeA.Boot)
	r.Register(restarted, holding(2, 0))
	r.Register(nodeB, holding(2, 1))
	formed := r.Layout
	if formed == nil || formed.Nodes[0].Boot != restarted.Boot {
		t.Fatalf("the outcome is %+v, %q", formed, r.Failure)
	}
	r.Forget(nodeB.Boot)
	r.Register(nodeA, holding(5, 0))
	if _, known := r.Attempt(nodeB.Boot); !known || r.Layout != formed || r.Failure != "" {
		t.Errorf("b is known: %v, and the outcome became %+v, %q", known, r.Layout, r.Failure)
	}
}

func TestProgressNamesTheMissingRanksAndNodes(t *testing.T) {
	r := New()
	r.Register(wire.Node{Boot: 1, Host: "a.cluster"}, holding(6, 0, 1))
	r.Register(nodeB, holding(6, 3))
	const ranks = "3 of 6 ranks joined; missing ranks 2,4-5"
	for expected, want := range map[string]string{"": ranks, "a b.cluster": ranks, "a b c d": ranks + "; 2 of 4 nodes joined; missing c, d"} {
		if got := r.Progress(strings.Fields(expected)).Describe(6); got != want {
			t.Errorf("expecting %q: %q, want %q", expected, got, want)
		}
	}
}

func TestASubgroupTakesTheOrderThatAllItsRanksListed(t *testing.T) {
	form := func(lists ...[]int) *Roster {
		r, registration := New(), holding(3, 0, 1, 2)
		for i, list := range lists {
			registration.Entries[i].Order = OrderOf(list, 100+i)
		}
		r.Register(nodeA, registration)
		return r
	}
	turned, ascending := []int{102, 100, 101}, []int{100, 101, 102}
	if r := form(turned, turned, turned); r.Layout == nil || !slices.Equal(r.Layout.IDs(), turned) {
		t.Errorf("%+v, %q", r.Layout, r.Failure)
	}
	const want = "subgroup mismatch: ranks 100,102 (a) listed [102 100 101]; rank 101 (a) listed [100 101 102]"
	if r := form(turned, ascending, turned); r.Layout != nil || r.Failure != want || !slices.Equal(r.Odd, []int{101}) {
		t.Errorf("%q blames %v", r.Failure, r.Odd)
	}
}

func TestTheLeadersWorkForANodeDoesNotGrowWithTheJob(t *testing.T) {
	const size = 1024
	r := New()
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for rank := range size / 2 {
		r.Register(wire.Node{Boot: uint64(rank + 1), Host: "host"}, holding(size, rank))
	}
	runtime.ReadMemStats(&after)
	if each := (after.TotalAlloc - before.TotalAlloc) / (size / 2); each > 2048 {
		t.Errorf("a registration allocates %d bytes", each)
	}
	progress := r.Progress(nil)
	encoded, _ := wire.Marshal(progress)
	if got := progress.Describe(size); len(encoded) > 512 || got != "512 of 1024 ranks joined; missing ranks 512-543 and 480 more" {
		t.Errorf("%d bytes say %q", len(encoded), got)
	}
}
