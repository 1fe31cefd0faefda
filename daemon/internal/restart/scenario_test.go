package restart_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/daemon/internal/restart"
	"github.com/ringd/ringd/internal/wire"
)

// These limits are in simulated time.
const afterKill, afterSilence = 2 * time.Second, deadAfter + 4*time.Second

func training(t *testing.T, nodes, spares, maxRestarts int) *cluster {
	c := newCluster(t, 1, nodes, spares, maxRestarts)
	c.await("start", time.Second, func() bool { return c.holders(0) != nil })
	c.run(5*time.Second, nil)
	return c
}

func (c *cluster) expectEnd(code int, cause string) {
	c.Helper()
	c.await("end", 5*time.Second, c.allExited)
	if said := c.nodes[0].machine.Outcome(); c.code() != code || !strings.Contains(said.Cause, cause) {
		c.Errorf("the job has ended with %d and %q; want %d and %q", c.code(), said.Cause, code, cause)
	}
}

func TestTheJobEndsWhenAllHoldersHaveFinished(t *testing.T) {
	c := training(t, 4, 1, 3)
	c.nodes[0].finish()
	c.nodes[2].finish()
	c.run(time.Minute, nil)
	if c.nodes[0].exited || !c.nodes[1].trains() {
		t.Fatal("the last holder was not waited for")
	}
	c.finishAll()
	c.expectEnd(0, "")
}

func TestANodeThatKeepsFailingGivesWay(t *testing.T) {
	c := training(t, 4, 1, 3)
	for generation, holders := range [][]int{{0, 1, 2}, {0, 3, 2}} {
		c.nodes[1].failRank()
		c.awaitGeneration(generation+1, afterKill, holders...)
	}
	c.nodes[3].failRank()
	c.awaitGeneration(3, afterKill, 0, 3, 2)
	if history := c.plans[3].History; len(history) != 3 || history[1] != "restart 2 of 3: a rank on node1 failed; node3 takes the place of node1" {
		t.Errorf("%q", history)
	}
	c.nodes[0].failRank()
	c.expectEnd(7, "a rank on node0 failed; no restart is left (--max-restarts 3), so the job ends; its first failure was: a rank on node1 failed")
}

func TestASaveOutlastsTheLeaseWhileItsNodeReachesOthers(t *testing.T) {
	for _, shape := range [][2]int{{3, 1}, {4, 2}, {7, 3}} {
		for lost := range 2 {
			c := training(t, shape[0], shape[1], 3)
			saver := c.nodes[1-lost]
			saver.savesUntil, c.nodes[lost].side = c.now+time.Minute, 1
			c.await("restart", time.Minute+2*afterSilence, func() bool { return c.holders(1) != nil })
			if saver.torn > 0 {
				t.Errorf("%v: the loss of node %d has torn a save", shape, lost)
			}
		}
	}
}

func TestASaverThatIsCutOffEndsBeforeTheOthersStart(t *testing.T) {
	for wait := time.Duration(0); wait < 4*deadAfter; wait += 700 * time.Millisecond {
		c := training(t, 5, 2, 3)
		c.nodes[1].savesUntil = c.now + time.Hour
		c.nodes[0].failRank()
		c.run(2*deadAfter+wait, nil)
		c.nodes[1].side = 1
		c.run(wait, nil)
		c.nodes[3].killDaemon()
		c.await("restart", 3*afterSilence, func() bool { return c.newest > 0 && c.holders(c.newest) != nil })
	}
}

func TestASpareReplacesACutNodeWhichThenIsTheSpare(t *testing.T) {
	for lost := range 3 {
		t.Run(fmt.Sprint(lost), func(t *testing.T) {
			c, holders := training(t, 4, 1, 3), []int{0, 1, 2}
			c.nodes[lost].side, holders[lost] = 1, 3
			c.await("restart", afterSilence, func() bool { return c.newest == 1 })
			if c.nodes[lost].generation != none {
				t.Error("the cut node has yet to end its ranks")
			}
			c.awaitGeneration(1, time.Second, holders...)
			c.nodes[lost].side = 0
			c.run(2*time.Second, nil)
			if status := c.nodes[holders[0]].machine.Status(); !slices.Equal(status.Spares, []string{fmt.Sprint("node", lost)}) {
				t.Errorf("%+v", status)
			}
			c.nodes[3].frozen, c.nodes[3].side = true, 1
			c.awaitGeneration(2, afterSilence, 0, 1, 2)
			c.finishAll()
			c.run(10*time.Second, nil)
			c.heal()
			c.expectEnd(0, "")
			if !strings.Contains(c.nodes[3].machine.Outcome().Cause, "while node3 was out of touch") {
				t.Error(c.nodes[3].machine.Outcome())
			}
		})
	}
}

func TestALeaderThatComesBackFromACutLosesNoHealthyNode(t *testing.T) {
	c := training(t, 6, 2, 3)
	// The others cannot decide before they have waited for the frozen spare too, and by then the leader is back.
	c.nodes[0].side, c.nodes[5].frozen = 1, true
	c.run(deadAfter+time.Second, nil)
	c.nodes[0].side, c.nodes[3].side, c.nodes[4].side = 0, 1, 1
	c.run(deadAfter/4, nil)
	c.nodes[3].side, c.nodes[4].side = 0, 0
	c.awaitGeneration(1, afterSilence, 0, 1, 2, 3)
}

func TestALostSpareDelaysNothing(t *testing.T) {
	c := training(t, 5, 2, 3)
	c.nodes[3].side = 1
	c.run(20*time.Second, nil)
	if c.holders(0) == nil {
		t.Fatal("the ranks have ended with a spare")
	}
	c.nodes[0].side = 2
	c.awaitGeneration(1, afterSilence, 4, 1, 2)
	c.nodes[1].failRank()
	c.awaitGeneration(2, afterKill, 4, 1, 2)
}

func TestADeadDaemonsNodeComesBack(t *testing.T) {
	c := training(t, 3, 1, 3)
	c.nodes[0].killDaemon()
	c.awaitGeneration(1, afterKill, 2, 1)
	c.nodes[1].killDaemon()
	c.awaitGeneration(2, afterKill, 2, 1)
	c.nodes[1].side = 1
	c.awaitGeneration(3, afterSilence, 2, 0)
}

func TestASparesNewDaemonGetsItsVote(t *testing.T) {
	for lost := range 2 {
		c, holders := training(t, 3, 1, 3), []int{0, 1}
		c.nodes[2].killDaemon()
		c.run(2*time.Second, nil)
		c.awaitGeneration(0, 0, holders...)
		c.nodes[lost].side, holders[lost] = 1, 2
		c.awaitGeneration(1, afterSilence, holders...)
	}
}

func TestASpareThatMissesTheEndDoesNotFailTheJob(t *testing.T) {
	c := training(t, 3, 1, 3)
	c.nodes[2].daemonFrozen = true
	c.finishAll()
	c.run(afterSilence, nil)
	c.nodes[2].killDaemon()
	c.expectEnd(0, "")
}

func TestWithNoSpareLeftTheJobEnds(t *testing.T) {
	c := training(t, 3, 0, 3)
	c.nodes[1].side = 1
	c.run(afterSilence, nil)
	c.nodes[1].side = 0
	c.expectEnd(1, "node1 is frozen, down or cut off; no spare is left")
}

func TestAJobInPiecesGivesUp(t *testing.T) {
	c := training(t, 3, 1, 3)
	c.nodes[1].side, c.nodes[2].side = 1, 2
	c.run(giveUpAfter, nil)
	c.run(afterSilence, nil)
	c.expectEnd(1, "has not reached most of the job")
}

func TestTheDeathOfAllDaemonsIsAFailure(t *testing.T) {
	c := training(t, 3, 1, 3)
	for _, n := range c.nodes {
		n.killDaemon()
	}
	c.expectEnd(1, "too many have died")
}

func TestASuspendedJobGoesOn(t *testing.T) {
	c := training(t, 4, 1, 3)
	for _, frozen := range []bool{true, false} {
		for _, n := range c.nodes {
			n.frozen = frozen
			c.run(300*time.Millisecond, nil)
		}
		c.run(time.Minute, nil)
	}
	c.awaitGeneration(0, 0, 0, 1, 2)
}

func TestAShortOutageIsNoFailure(t *testing.T) {
	c := training(t, 4, 1, 3)
	c.nodes[0].side = 1
	c.run(deadAfter-time.Second, nil)
	c.awaitGeneration(0, 0, 0, 1, 2)
	c.nodes[0].side = 0
	c.run(time.Minute, nil)
	c.awaitGeneration(0, 0, 0, 1, 2)
}

func TestASignalThatSpreadsStartsNothing(t *testing.T) {
	c := training(t, 4, 1, 3)
	for _, n := range c.nodes {
		n.tasks, n.generation = 0, none
		c.run(300*time.Millisecond, nil)
	}
	c.run(time.Minute, nil)
	if c.newest != 0 {
		t.Errorf("generation %d has run", c.newest)
	}
}

func TestSparesMustBeFewAndLarge(t *testing.T) {
	nodes := []restart.Node{{Daemon: wire.Node{Host: "a"}, Tasks: 2}, {Daemon: wire.Node{Host: "b"}, Tasks: 2}, {Daemon: wire.Node{Host: "c"}, Tasks: 1}}
	for spares, want := range map[int]string{1: "the spare c could not replace a", 2: "at most half"} {
		if _, err := restart.First(nodes, wire.Enrol{Spares: spares, MaxRestarts: 1}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%d spares: %v", spares, err)
		}
	}
}
