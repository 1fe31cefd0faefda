package launch

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/wire"
)

func TestAFrozenDaemonHidesNoOtherFromASurvey(t *testing.T) {
	var names []string
	for i := range 4*fanOut + 1 {
		names = append(names, fmt.Sprint("n", i))
	}
	c := newCluster(t, names...)
	c.joinAll(func(*wire.Join) {})
	// The first three were to pass the question on to the fourth.
	c.hosts[1].isFrozen, c.hosts[2].isDead, c.hosts[3].isFrozen = true, true, true
	began := c.now
	status := c.hosts[0].status(false)
	if silent := diagnose.New(&status.Groups[0]).Silent; !slices.Equal(silent, []int{1, 2, 3}) || c.now-began > statusWithin {
		t.Errorf("after %v, the ranks %v are silent", c.now-began, silent)
	}
}

func TestASurveyThatIsOverdueAsksNobodyElse(t *testing.T) {
	var names []string
	for i := range 2*fanOut + 1 {
		names = append(names, fmt.Sprint("n", i))
	}
	c := newCluster(t, names...)
	c.joinAll(func(*wire.Join) {})
	c.hosts[1].isFrozen = true
	c.hosts[0].Status(false, func(*wire.Status) {})
	c.settle()
	// The asker gets no processor until its time is up.
	clock := c.hosts[0].Clock
	c.hosts[0].Clock = func() time.Duration { return clock() + statusWithin }
	c.pass(statusWithin)
	if c.hosts[2].asked > 0 {
		t.Error("the second node of the share was asked")
	}
}

func TestNobodyIsDiagnosedForAnAskerThatHasGivenUp(t *testing.T) {
	c := chain(t)
	c.pass(time.Second)
	h, culprits := c.hosts[0], []int{}
	for _, delay := range []time.Duration{0, 2 * behindWithin} {
		h.Asked(h.self, &Question{Behind: &Behind{"job", []int{1}}}, func(a *Answer) { culprits = append(culprits, len(a.Diagnosis.Culprits)) })
		// The answers to other groups take this long.
		clock := h.Clock
		h.Clock = func() time.Duration { return clock() + delay }
		c.pass(time.Second)
	}
	if !slices.Equal(culprits, []int{1, 0}) {
		t.Errorf("the answers name %v culprits", culprits)
	}
}

// chain has rank 0 wait for rank 1 in one subgroup, and rank 1 for rank 2 in another.
func chain(t *testing.T) *cluster {
	c := newCluster(t, "a", "b", "c")
	c.joinAll(func(*wire.Join) {})
	for first := range 2 {
		pair := wire.Join{Job: "job", Size: 2, Timeout: startTimeout,
			Subgroup: &wire.Subgroup{Name: fmt.Sprint("pair", first), IDs: []int{first, first + 1}, Leader: c.hosts[first].self}}
		c.inBarrier[c.hosts[first].join(pair)] = true
		pair.Rank = 1
		c.hosts[first+1].join(pair)
	}
	return c
}

const culprit = "; culprit: rank 2 (c) is in no call, at train.py:2"

func TestStatusFollowsWaitsThroughGroupsThatTheNodeIsNotIn(t *testing.T) {
	c := chain(t)
	c.pass(time.Second)
	status := c.hosts[0].status(false)
	if len(status.Groups) != 3 || len(status.Diagnoses) != 1 || diagnose.Summary(&status.Diagnoses[0]) != culprit {
		t.Errorf("%d groups; %+v", len(status.Groups), status.Diagnoses)
	}
	if local := c.hosts[0].status(true); len(local.Groups) != 2 || local.Diagnoses != nil {
		t.Errorf("a local status has %d groups; %+v", len(local.Groups), local.Diagnoses)
	}
}

func TestGroupsThatHangTogetherShareOneSurvey(t *testing.T) {
	c := chain(t)
	c.pass(deadAfter + time.Second)
	for _, h := range c.hosts[:2] {
		if len(h.warnings) != 1 || !strings.HasSuffix(h.warnings[0], culprit) {
			t.Errorf("%s has warned %q", h.Host, h.warnings)
		}
	}
	if asked := c.hosts[2].asked; asked != 1 {
		t.Errorf("the launch was surveyed %d times", asked)
	}
}

func TestManyStalledSubgroupsTakeTurns(t *testing.T) {
	const groups, span = 500, deadAfter + 3*time.Second
	c := newCluster(t, "a", "b")
	c.joinAll(func(*wire.Join) {})
	for i := range groups {
		pair := wire.Join{Job: "job", Size: 2, Timeout: startTimeout, Subgroup: &wire.Subgroup{Name: fmt.Sprint(i), IDs: []int{0, 1}, Leader: c.hosts[0].self}}
		c.inBarrier[c.hosts[0].join(pair)] = true
		pair.Rank = 1
		c.hosts[1].join(pair)
	}
	c.pass(span)
	if asked := c.hosts[1].askedOfGroups; asked < 2*groups || asked > int(span/tickEvery)*callsPerTick {
		t.Errorf("the other node was asked %d times", asked)
	}
	if warnings := c.hosts[0].warnings; len(warnings) != mostWarnings+1 {
		t.Errorf("%d warnings", len(warnings))
	}
}

func TestAMismatchNamesTheLineOfARankThatHasLeftWithItsOwnDaemonsFault(t *testing.T) {
	c := newCluster(t, "a", "b")
	seats := c.joinAll(func(*wire.Join) {})
	complain := func(seat *Seat) {
		seat.Group.Tell(func(m *epoch.Machine) {
			m.Raised(0, wire.Fault{Cause: wire.Mismatch, Ranks: []int{0, 1}, Message: "odd"})
		})
	}
	c.hosts[1].lag = time.Second
	complain(seats[1])
	for len(c.hosts[1].faults) == 0 {
		c.pass(time.Millisecond)
	}
	complain(seats[0])
	c.hosts[1].leave(seats[1], Departure{Closed: true})
	c.pass(2 * time.Second)
	if got, want := c.hosts[0].faults[0].Message, "odd; rank 0 called from train.py:0; rank 1 called from train.py:1"; got != want {
		t.Errorf("the fault is %q", got)
	}
}
