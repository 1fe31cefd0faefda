package diagnose

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

type reports = []wire.RankReport

// survey has two ranks on each node, with ids from 10 so that an index is never taken for one. Ranks past the reports are silent.
func survey(size int, ranks reports, left ...int) *Survey {
	group := wire.GroupStatus{Left: left, Reports: []wire.NodeReport{{Ranks: ranks}}}
	for rank := range size {
		group.Layout.Seat(10+rank, wire.Node{Boot: uint64(1 + rank/2), Host: fmt.Sprint("n", rank/2)}, 0)
	}
	for rank := range ranks {
		ranks[rank].Rank = rank
	}
	return New(&group)
}

func in(kind plan.Kind, seq uint64) wire.RankReport {
	return wire.RankReport{Finished: seq, Pending: &plan.Signature{Kind: kind, Seq: seq}, Stalled: time.Second}
}

func TestAMismatchBlamesAllButTheLargestSideOfTheFirstCall(t *testing.T) {
	barrier, gather, scatter := in(plan.Barrier, 3), in(plan.Gather, 3), in(plan.Scatter, 3)
	for name, c := range map[string]struct {
		ranks reports
		want  string
	}{
		"agreement":              {reports{barrier, barrier, {}}, ""},
		"a rank that is ahead":   {reports{barrier, in(plan.Gather, 4)}, ""},
		"one against the rest":   {reports{gather, barrier, barrier}, "[10] on n0 from 3"},
		"a tie":                  {reports{gather, barrier, barrier, gather}, "[11 12] on n0 from 3"},
		"three sides":            {reports{barrier, barrier, scatter, gather}, "[12 13] on n1 from 3"},
		"two calls that diverge": {reports{barrier, gather, in(plan.Barrier, 2), in(plan.Gather, 2)}, "[13] on n1 from 2"},
	} {
		got := ""
		if fault, _ := survey(4, c.ranks).Mismatch(); fault != nil {
			got = fmt.Sprint(fault.Ranks, " on ", fault.Host, " from ", fault.From)
		}
		if got != c.want {
			t.Errorf("%s: %q, want %q", name, got, c.want)
		}
	}
}

func TestAMismatchQuotesAFewSidesAndAlwaysTheLargest(t *testing.T) {
	ranks := reports{in(plan.Barrier, 3), in(plan.Barrier, 3)}
	for count := range uint64(10) {
		ranks = append(ranks, wire.RankReport{Pending: &plan.Signature{Kind: plan.Gather, Seq: 3, Count: count}})
	}
	fault, _ := survey(len(ranks), ranks).Mismatch()
	if fault.Cause != wire.Mismatch || len(fault.Ranks) != 10 || strings.Count(fault.Message, " called ") != 7 ||
		!strings.HasPrefix(fault.Message, "barrier #4 mismatch: rank 21 (n5) called gather of 9 ") || !strings.HasSuffix(fault.Message, "; ranks 10-11 (n0) called barrier") {
		t.Errorf("the fault is %#v", fault)
	}
}

func TestAStoppedRankIsFrozenOnlyOnceAnotherHasWaitedAsLong(t *testing.T) {
	const limit = 10 * time.Second
	for name, c := range map[string]struct {
		ranks  reports
		frozen int
	}{
		"both for the limit": {reports{{Stalled: limit}, {Stopped: limit}, {}}, 1},
		"a shorter stop":     {reports{{Stalled: limit}, {Stopped: limit - 1}}, 0},
		"a shorter wait":     {reports{{Stalled: limit - 1}, {Stopped: limit}}, 0},
		"a suspended job":    {reports{{Stopped: time.Hour}, {Stopped: time.Hour}}, 0},
	} {
		if frozen := survey(len(c.ranks), c.ranks).Frozen(limit); len(frozen) != c.frozen || len(frozen) > 0 && frozen[0].Rank != 1 {
			t.Errorf("%s: %+v", name, frozen)
		}
	}
}

func TestWaitsSayWhoWaitsForWhom(t *testing.T) {
	calling, late, done := in(plan.Barrier, 3), wire.RankReport{Finished: 3}, wire.RankReport{Finished: 4}
	longer, stopped, recovering, inert := calling, calling, calling, calling
	inert.Inert = time.Minute
	longer.Stalled, stopped.Stopped, recovering.Recovering = 12440*time.Millisecond, time.Second, true
	receiving := wire.RankReport{Mail: &plan.Signature{Kind: plan.Receive, Root: 2}, MailTag: 7, Stalled: time.Second}
	for _, c := range []struct {
		survey *Survey
		want   []string
	}{
		{survey(2, reports{late, late}), nil},
		{survey(4, reports{calling, longer, late, calling}), []string{"ranks 10-11,13 waited 12.4s in barrier #4 for rank 12 (n1)"}},
		{survey(2, reports{in(plan.Barrier, 2), calling}), []string{"rank 11 waited 1s in barrier #4 for rank 10 (n0)",
			"rank 10 waited 1s in barrier #3 for data that no link holds, which is a fault if it lasts"}},
		{withLink(survey(4, reports{calling, done, done, done}), wire.LinkReport{Undelivered: 99}),
			[]string{"rank 10 waited 1s in barrier #4 for the link from n1 to n0, which has yet to deliver 99 bytes"}},
		{withLink(survey(4, reports{calling, done, done, done}), wire.LinkReport{Opening: true}),
			[]string{"rank 10 waited 1s in barrier #4 for a connection from n1 to n0"}},
		{survey(2, reports{calling, inert}), []string{"rank 10 waited 1s in barrier #4 for rank 11 (n0)"}},
		{survey(3, reports{calling, late, late}, 1), []string{"rank 10 waited 1s in barrier #4 for rank 12 (n1)"}},
		{survey(2, reports{calling, stopped}), []string{"rank 10 waited 1s in barrier #4 for rank 11 (n0); stopped: rank 11"}},
		{survey(3, reports{calling, late}), []string{"rank 10 waited 1s in barrier #4 for ranks 11-12 (n0, n1); no answer from the daemon of rank 12 (n1)"}},
		{survey(3, reports{receiving, recovering, calling}), []string{"rank 12 waited 1s in barrier #4 for ranks 10-11 (n0)",
			"rank 11 waited 1s in Recover for ranks 10,12 (n0, n1)", "rank 10 waited 1s in a receive with tag 7 for rank 12 (n1)"}},
	} {
		var got []string
		for _, wait := range c.survey.Waits() {
			got = append(got, wait.Text)
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%q, want %q", got, c.want)
		}
	}
}

func withLink(s *Survey, report wire.LinkReport) *Survey {
	s.links = []link{{report, "n1", "n0"}}
	return s
}

func TestAStandstillIsAFaultOnlyIfNothingElseExplainsIt(t *testing.T) {
	calling, onDevice, quiet := in(plan.Barrier, 3), in(plan.Barrier, 3), wire.LinkReport{Quiet: time.Minute}
	asking := calling
	onDevice.Awaits, asking.Awaits = wire.AwaitsDevice, wire.AwaitsConnection
	for name, c := range map[string]struct {
		survey *Survey
		fault  bool
	}{
		"all in the call":   {withLink(survey(2, reports{calling, calling}), quiet), true},
		"a late rank":       {survey(2, reports{calling, {Finished: 3}}), false},
		"a slow link":       {withLink(survey(2, reports{calling, calling}), wire.LinkReport{}), false},
		"a busy daemon":     {survey(2, reports{calling, asking}), false},
		"a busy GPU":        {survey(2, reports{onDevice, onDevice}), false},
		"a rank that moves": {survey(2, reports{calling, {Finished: 3, Pending: calling.Pending}}), false},
	} {
		if fault := c.survey.Standstill(time.Second); (fault != nil) != c.fault {
			t.Errorf("%s: %v", name, fault)
		}
	}
}
