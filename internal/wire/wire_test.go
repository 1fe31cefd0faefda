package wire

import (
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"
)

func TestADepartureStopsLaterCallsAndEndsNothing(t *testing.T) {
	var faults Faults
	if faults.Limit() != math.MaxUint64 || faults.First() != nil {
		t.Errorf("without faults the limit is %d and the first is %v", faults.Limit(), faults.First())
	}
	faults = Faults{{Message: "left", Ranks: []int{2}, From: 5, Latent: true}}
	if faults.Limit() != 5 || faults.Stopping(4) != nil || faults.Stopping(5) == nil || faults.Ending() != nil {
		t.Errorf("the limit is %d, and the epoch is ended by %v", faults.Limit(), faults.Ending())
	}
}

func TestTheFirstFaultThatFitsIsTheAnswer(t *testing.T) {
	faults := Faults{{Message: "left", Ranks: []int{2}, From: 5, Latent: true}, {Message: "died", Ranks: []int{1, 2}, From: 3}, {Message: "aborted", From: 1}}
	var got []string
	for _, fault := range []*Fault{faults.First(), faults.Ending(), faults.Stopping(1), faults.Stopping(4), faults.Stopping(9), faults.Blaming(1), faults.Blaming(2)} {
		got = append(got, fault.Error())
	}
	if want := []string{"left", "died", "aborted", "died", "left", "died", "left"}; !slices.Equal(got, want) || faults.Blaming(0) != nil {
		t.Errorf("the answers are %q, want %q; rank 0 is blamed by %v", got, want, faults.Blaming(0))
	}
}

func TestAFaultIsNewsIfItStopsAnotherCallOrEndsTheEpoch(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	for range 500 {
		var all Faults
		for range 1 + random.IntN(4) {
			all = append(all, Fault{From: random.Uint64N(4), Latent: random.IntN(3) > 0})
		}
		known := all[:len(all)-1]
		news := (known.Ending() == nil) != (all.Ending() == nil)
		for seq := range uint64(4) {
			news = news || (known.Stopping(seq) == nil) != (all.Stopping(seq) == nil)
		}
		if known.Adds(&all[len(known)]) != news {
			t.Fatalf("the last of %#v is news: %v", all, news)
		}
	}
}

// survivors has ranks 1, 3 and 4 of five, with the middle one on another node.
func survivors() *Layout {
	layout := &Layout{Size: 5, MinRanks: 1, Lanes: 1, Committed: 2}
	layout.Seat(1, Node{Boot: 9, Host: "a"}, 0)
	layout.Seat(3, Node{Boot: 7, Host: "b"}, 0)
	layout.Seat(4, Node{Boot: 9, Host: "a"}, 0)
	return layout
}

func TestALayoutNamesRanksAsTheyWereLaunched(t *testing.T) {
	layout := survivors()
	if topology, err := layout.Topology(0); err != nil || !slices.Equal(topology.NodeOf, []int{0, 1, 0}) || !slices.Equal(layout.IDs(), []int{1, 3, 4}) {
		t.Errorf("%+v has the topology %+v (%v)", layout, topology, err)
	}
	if fault := layout.Blame(1, Aborted, "aborted: %s", "why"); fault.Message != "rank 3 (b) aborted: why" || fault.Host != "b" || !slices.Equal(fault.Ranks, []int{3}) {
		t.Errorf("the fault is %#v", fault)
	}
}

func TestOnlyACommittedCallFinishesInTheNextEpoch(t *testing.T) {
	if layout := survivors(); !layout.Finishes(1) || layout.Finishes(2) {
		t.Errorf("of two committed calls, the second finishes: %v, and a third: %v", layout.Finishes(1), layout.Finishes(2))
	}
}

func TestAnInconsistentLayoutHasNoTopology(t *testing.T) {
	for name, damage := range map[string]func(*Layout){
		"no members":            func(l *Layout) { l.Members = nil },
		"an unlisted node":      func(l *Layout) { l.Nodes = l.Nodes[:1] },
		"a node with no rank":   func(l *Layout) { l.Members = l.Members[:1] },
		"a negative id":         func(l *Layout) { l.Members[0].ID = -1 },
		"an id beyond the size": func(l *Layout) { l.Size = 4 },
		"an enormous size":      func(l *Layout) { l.Size = math.MaxInt },
	} {
		layout := survivors()
		damage(layout)
		if _, err := layout.Topology(0); err == nil {
			t.Errorf("%s is accepted", name)
		}
	}
}

func TestTextIsShortAndSafeToPrint(t *testing.T) {
	var evens []int
	for i := range 35 {
		evens = append(evens, 2*i)
	}
	for _, c := range [][2]string{
		{Printable("naïve\ttext\r\n\x1b[2J\u009b\u202e"), "naïve text  ?[2J??"},
		{Printable(strings.Repeat("x", MaxText)), strings.Repeat("x", MaxText)},
		{Printable(strings.Repeat("é", MaxText)), strings.Repeat("é", MaxText/2-2) + "..."},
		{RankList([]int{3}), "rank 3"},
		{RankList([]int{7, 0, 2, 1, 6, 4}), "ranks 0-2,4,6-7"},
		{Ranges(evens), Ranges(evens[:32]) + " and 3 more"},
		{HostList(strings.Fields("a b c d e f g h")), "a, b, c, d, e, f, g, h"},
		{HostList(strings.Fields("a b c d e f g h i j")), "a, b, c, d, e, f, g, h and 2 more"},
	} {
		if c[0] != c[1] {
			t.Errorf("%.200q, want %.200q", c[0], c[1])
		}
	}
}

func TestRangesLoseNoNumber(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	for range 200 {
		numbers := random.Perm(40)[:1+random.IntN(40)]
		var read []int
		for part := range strings.SplitSeq(Ranges(numbers), ",") {
			ends := strings.Split(part, "-")
			first, _ := strconv.Atoi(ends[0])
			for last, _ := strconv.Atoi(ends[len(ends)-1]); first <= last; first++ {
				read = append(read, first)
			}
		}
		if !slices.Equal(read, slices.Sorted(slices.Values(numbers))) {
			t.Fatalf("%v is written %q", numbers, Ranges(numbers))
		}
	}
}
