package epoch

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/daemon/internal/agree"
	"github.com/ringd/ringd/internal/wire"
)

func (c *cluster) allEnter(except ...int) {
	for _, r := range c.ranks {
		if !slices.Contains(except, r.id) {
			r.enter(8)
		}
	}
}

// wantFault checks what has ended the epoch for some ranks.
func (c *cluster) wantFault(t *testing.T, ranks []int, cause wire.Cause, blamed []int, text string) {
	t.Helper()
	for _, id := range ranks {
		fault := c.ranks[id].view.Faults.Ending()
		if fault == nil || fault.Cause != cause || !slices.Equal(fault.Ranks, blamed) || !strings.Contains(fault.Message, text) {
			t.Fatalf("rank %d has %+v; want %s of %v, with %q", id, fault, cause, blamed, text)
		}
	}
}

func (c *cluster) wantNoEnd(t *testing.T) {
	t.Helper()
	for _, r := range c.ranks {
		if fault := r.view.Faults.Ending(); fault != nil {
			t.Fatalf("rank %d has %v", r.id, fault)
		}
	}
}

func TestADepartureStopsOnlyTheCallsThatTheRankHadNotFinished(t *testing.T) {
	c := newCluster(t, 1, 0, 2, 1, 1)
	c.ranks[1].progress = Progress{Started: 5, Finished: 5}
	c.ranks[1].die()
	c.run(time.Second)
	c.wantNoEnd(t)
	for _, r := range c.ranks {
		if r.view.Faults.Limit() != 5 || r.limit != 5 || !slices.Equal(r.view.Left, []int{1}) || len(r.logged) > 0 {
			t.Errorf("rank %d has %+v, and its lanes stop at %d", r.id, r.view, r.limit)
		}
	}
}

func TestRanksThatNeverMeetInTheDataPathGetAMismatch(t *testing.T) {
	c := newCluster(t, 1, 0, 1, 1, 1)
	c.allEnter()
	c.ranks[2].enter(9)
	c.ranks[0].where, c.ranks[2].where = wire.Whereabouts{Site: "a.py:1"}, wire.Whereabouts{Site: "a.py:9", Moved: true}
	c.run(time.Second)
	c.wantFault(t, []int{0, 1, 2}, wire.Mismatch, []int{2}, "rank 2 (node2) called all-reduce of 9 float32")
	c.wantFault(t, []int{1}, wire.Mismatch, []int{2}, "; rank 2 is now at a.py:9; rank 0 called from a.py:1; RINGD_CALL_SITES=1 adds")
	if len(c.nodes[1].logged) != 1 {
		t.Errorf("logged %v", c.nodes[1].logged)
	}
}

func TestALateRankIsNoFaultAndOneNodeLooksIntoIt(t *testing.T) {
	c := newCluster(t, 1, 0, slices.Repeat([]int{1}, 16)...)
	c.allEnter(5)
	c.run(45 * time.Second)
	c.wantNoEnd(t)
	if len(c.warnings) != 3 || !strings.HasSuffix(c.warnings[2], "for rank 5 (node5); culprit: rank 5 (node5) is in no call") || c.surveys > 120 {
		t.Errorf("%d surveys, and the warnings %q", c.surveys, c.warnings)
	}
	c.ranks[9].complain(wire.Timeout, 0)
	c.run(time.Second)
	c.wantFault(t, []int{0, 9}, wire.Timeout, []int{5}, "waiting for rank 5 (node5)")
}

func TestASlowStepStartsNoSurveyUntilAWarningIsDue(t *testing.T) {
	c := newCluster(t, 1, 0, 1, 1)
	c.allEnter()
	trickle := func(span time.Duration) {
		for range span / (50 * time.Millisecond) {
			for _, r := range c.ranks {
				r.progress.Carried++
			}
			c.run(50 * time.Millisecond)
		}
	}
	trickle(c.nodes[0].DeadAfter - time.Second)
	early := c.surveys
	trickle(3 * time.Second)
	if early > 0 || c.surveys == 0 {
		t.Errorf("%d surveys before, and %d in all", early, c.surveys)
	}
}

func TestAStoppedRankIsLostOnlyIfAnotherWaits(t *testing.T) {
	c := newCluster(t, 1, 0, 2, 2)
	c.allEnter()
	for _, r := range c.ranks {
		r.stop()
	}
	c.run(3 * deadAfter)
	for _, r := range c.ranks[:3] {
		r.progress.Stopped = false
	}
	c.run(deadAfter - time.Second)
	c.wantNoEnd(t)
	c.run(3 * time.Second)
	c.wantFault(t, []int{0, 1, 2}, wire.RankLost, []int{3}, "has been stopped for 10s")
	if c.ranks[3].excluded == nil {
		t.Error("the stopped rank is not told when it wakes")
	}
}

func TestAClosedLinkLooksForAnEarlierCause(t *testing.T) {
	for name, scene := range map[string]struct {
		before func(*cluster)
		cause  wire.Cause
		blamed []int
		text   string
	}{
		"none":           {func(*cluster) {}, wire.LinkBroken, nil, "between node0 and node1 broke (reset)"},
		"a dead daemon":  {func(c *cluster) { c.nodes[1].killed = true }, wire.NodeLost, []int{1}, "the daemon on node1 died"},
		"a cut":          {func(c *cluster) { c.nodes[1].cutOff() }, wire.NodeLost, []int{1}, "silent for 10s"},
		"an abort there": {func(c *cluster) { c.ranks[1].complain(wire.Aborted, 0) }, wire.Aborted, []int{1}, "complained"},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t, 1, 0, 1, 1, 1)
			scene.before(c)
			c.nodes[0].tell(func() { c.nodes[0].LinkFailed(0, 1, wire.LinkFault{How: "reset"}, "") })
			c.run(deadAfter + 2*time.Second)
			c.wantFault(t, []int{0, 2}, scene.cause, scene.blamed, scene.text)
		})
	}
}

func TestAStuckLinkIsBlamedOnlyIfItsNodeLives(t *testing.T) {
	for name, scene := range map[string]struct {
		before func(*cluster)
		cause  wire.Cause
		blamed []int
		text   string
	}{
		"one flow":    {func(*cluster) {}, wire.LinkBroken, nil, "a new connection works"},
		"a wrong MTU": {func(c *cluster) { c.wrongMTU = true }, wire.LinkBroken, nil, "check the MTU"},
		"a cut":       {func(c *cluster) { c.nodes[1].cutOff() }, wire.NodeLost, []int{1}, "silent for 10s"},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t, 1, 0, 1, 1, 1)
			scene.before(c)
			c.run(deadAfter - 500*time.Millisecond)
			c.nodes[0].tell(func() { c.nodes[0].LinkStuck(1, false, "") })
			c.run(2 * time.Second)
			c.wantFault(t, []int{0, 2}, scene.cause, scene.blamed, scene.text)
		})
	}
}

func TestADaemonThatCanOpenNothingFailsOnlyAGroupThatWaits(t *testing.T) {
	c := newCluster(t, 1, 0, 1, 1)
	starve := func() {
		c.run(time.Second)
		c.nodes[1].tell(func() { c.nodes[1].Starved("no descriptors") })
		c.run(time.Second)
	}
	starve()
	c.wantNoEnd(t)
	c.allEnter(1)
	starve()
	c.wantFault(t, []int{0, 1}, wire.Exhausted, nil, "no descriptors")
}

func TestAFaultThatComesWhileAnotherIsExplainedIsKept(t *testing.T) {
	c := newCluster(t, 1, 0, 2, 1)
	c.ranks[0].complain(wire.Timeout, 6)
	c.ranks[1].complain(wire.Timeout, 4)
	c.run(time.Second)
	if limit := c.ranks[2].view.Faults.Limit(); limit != 4 {
		t.Errorf("calls fail from %d on", limit)
	}
}

func TestSurvivorsAndANewcomerGoOnWithTheResultThatAllHold(t *testing.T) {
	c := newCluster(t, 1, 2, 2, 1, 1)
	for _, r := range c.ranks {
		r.progress.Held = 3
	}
	c.ranks[1].progress.Held = 2
	c.ranks[1].die()
	c.nodes[2].killed = true
	c.nodes[0].tell(func() { c.nodes[0].Apply([]agree.Applicant{{Rank: 3, Node: wire.Node{Boot: 9}, Ticket: 9, Lanes: 1}}) })
	c.run(time.Second)
	c.ranks[0].recover()
	if !c.nodes[0].sealed {
		t.Error("a node that has reported may still enter a barrier")
	}
	c.ranks[2].recover()
	c.run(time.Second)
	if next := c.nodes[1].next; next == nil || !slices.Equal(next.IDs(), []int{0, 2, 3}) || next.Committed != 2 || next.Epoch != 1 {
		t.Fatalf("the next epoch is %+v", next)
	}
}

func TestOnlyTheLargerSideOfACutGoesOn(t *testing.T) {
	for minRanks, goesOn := range map[int]bool{2: true, 4: false} {
		c := newCluster(t, 1, minRanks, 1, 1, 1, 1, 1)
		c.recovers = true
		c.nodes[0].cutOff()
		c.nodes[3].cutOff()
		c.run(2 * deadAfter)
		for _, r := range c.ranks {
			want := map[bool]string{true: "too few of the 5 nodes", false: "down to 3 of 5 ranks"}[r.cut]
			if moves := goesOn && !r.cut; r.movedOn != moves || (!moves && !strings.Contains(r.excluded.Message, want)) {
				t.Errorf("with at least %d ranks, rank %d moved on: %v; %v", minRanks, r.id, r.movedOn, r.excluded)
			}
		}
	}
}

func TestAJobThatEndsLeavesNoFaultAndNoMachine(t *testing.T) {
	c := newCluster(t, 1, 0, 2, 2, 2, 2)
	for _, r := range c.ranks {
		r.die()
		c.run(50 * time.Millisecond)
		r.killed = r.retired
	}
	c.run(time.Second)
	for _, n := range c.nodes {
		if !n.retired || len(n.logged) > 0 {
			t.Errorf("node %d has retired: %v; it logged %v", n.index, n.retired, n.logged)
		}
	}
}

func TestLaterNodesOfALargeJobLeaveASlowFirstCallAloneForLonger(t *testing.T) {
	for finished, isSurveyed := range []bool{false, true} {
		c := newCluster(t, 1, 0, slices.Repeat([]int{1}, 128)...)
		last := c.ranks[127]
		last.progress = Progress{Started: uint64(finished + 1), Finished: uint64(finished)}
		c.run(4 * time.Second)
		if (c.surveys > 0) != isSurveyed {
			t.Errorf("%d surveys after %d calls", c.surveys, finished)
		}
		c.run(4 * time.Second)
		if c.surveys == 0 {
			t.Error("the stall is never surveyed")
		}
	}
}
