package faults

import (
	"fmt"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/testbed"
	"github.com/ringd/ringd/tests/internal/puppet"
	"github.com/ringd/ringd/tests/internal/testjob"
)

const (
	elastic             = "RINGD_MIN_RANKS=2"
	runningAfterSilence = deadAfter + 3*time.Second
)

var (
	average      = puppet.Call{Kind: plan.AllReduce, Op: client.Avg, Count: 100_000}
	smallAverage = puppet.Call{Kind: plan.AllReduce, Op: client.Avg, Count: 100}
	// Train checks each average against its contributors.
	training = puppet.Order{Call: average, Pause: 5 * time.Millisecond}
)

func train(ranks testjob.Ranks) testjob.Batch {
	batch := ranks.Start("Train", training)
	batch.AwaitStep()
	return batch
}

// goesOn checks how soon exactly the batch's ranks take a step.
func goesOn(t *testing.T, batch testjob.Batch, since time.Time, within time.Duration) {
	t.Helper()
	took := batch.AwaitStep().Sub(since)
	t.Logf("running again after %v", took.Round(time.Millisecond))
	if took > within {
		t.Errorf("the survivors ran again after %v, not within %v", took, within)
	}
}

// whole lists a node's processes.
func whole(c *testjob.Job, id int) []*os.Process {
	return append(c.Ranks.Only(c.Node(id)...).Processes(), c.Ranks[id].Daemon)
}

func respawn(c *testjob.Job, batch testjob.Batch, ids ...int) testjob.Batch {
	for _, id := range ids {
		c.Spawn(id)
	}
	batch = batch.Rejoin(c.Accept(len(ids)), training)
	batch.AwaitStep()
	return batch
}

func TestElasticOutlivesEachTrainer(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		c := testjob.Launch(t, layout, elastic)
		batch := train(c.Ranks)
		for victim := range 4 {
			batch = batch.Without(victim)
			goesOn(t, batch, c.Signal(syscall.SIGKILL, c.Ranks[victim].Process), promptly)
			batch = respawn(c, batch, victim)
		}
		batch.Halt()
	})
}

func TestElasticOutlivesEachNode(t *testing.T) {
	t.Parallel()
	c := testjob.Launch(t, []int{2, 1, 1}, elastic, "RINGD_ENCRYPT=true")
	batch := train(c.Ranks)
	for _, victim := range []int{0, 2, 3, 0} {
		batch = batch.Without(c.Node(victim)...)
		goesOn(t, batch, c.Signal(syscall.SIGKILL, whole(c, victim)...), promptly)
		batch = respawn(c, batch, c.Node(victim)...)
	}
	goesOn(t, batch.Without(0, 1), c.Signal(syscall.SIGKILL, c.Ranks[0].Daemon), promptly)
	fault{cause: client.NodeLost, ranks: []int{0, 1}}.check(t, batch.Without(2, 3))
	batch.Without(0, 1).Halt()
}

// Those that wake must neither go on nor disturb the others. They come back as newcomers.
func TestElasticOutlivesSilentNodes(t *testing.T) {
	t.Parallel()
	for _, each := range []struct{ nodes, lost int }{{3, 1}, {5, 2}, {9, 4}} {
		t.Run(fmt.Sprintf("first-%d-of-%d", each.lost, each.nodes), func(t *testing.T) {
			t.Parallel()
			c := testjob.Launch(t, slices.Repeat([]int{1}, each.nodes), elastic, impatient)
			batch, lost := train(c.Ranks), c.Ranks[:each.lost].IDs()
			var frozen []*os.Process
			for _, id := range lost {
				frozen = append(frozen, whole(c, id)...)
			}
			survivors := batch.Without(lost...)
			goesOn(t, survivors, c.Signal(syscall.SIGSTOP, frozen...), runningAfterSilence)
			c.Signal(syscall.SIGCONT, frozen...)
			for _, id := range lost {
				fault{cause: client.Excluded, ranks: []int{id}}.check(t, batch[id:id+1])
			}
			respawn(c, survivors, lost...).Halt()
		})
	}
}

func TestElasticRankThatWakesIsExcluded(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		c := testjob.Launch(t, layout, elastic, impatient)
		batch := train(c.Ranks)
		goesOn(t, batch[1:], c.Signal(syscall.SIGSTOP, c.Ranks[0].Process), runningAfterSilence)
		c.Signal(syscall.SIGCONT, c.Ranks[0].Process)
		want := fault{cause: client.Excluded, ranks: []int{0}, says: []string{"gave it up for dead"}}
		want.check(t, batch[:1])
		want.check(t, c.Ranks.Only(0).Start("Call", calling(small)))
		respawn(c, batch[1:], 0).Halt()
	})
}

// A late rank holds the recovery open while its leader, and then the next one, is lost.
func TestElasticOutlivesLossesDuringARecovery(t *testing.T) {
	t.Parallel()
	c := testjob.Launch(t, []int{2, 1, 1, 1, 1}, elastic)
	batch := c.Ranks.Without(1, 5).Start("Call", calling(average)).Without(0, 2)
	for _, victims := range [][]*os.Process{{c.Ranks[1].Process}, {c.Ranks[0].Daemon}, {c.Ranks[2].Daemon}} {
		c.Signal(syscall.SIGKILL, victims...)
		time.Sleep(3 * settle)
	}
	contributed(t, append(batch, c.Ranks[5].Start("Call", calling(average))), 3, 4, 5)
}

// stopInCall stops a rank that has given its part of a small call. The others can then get the result, and put it
// by, but wait for this rank to have done so too. On three nodes that is so of rank 1, which runs no lane, and of
// rank 2, whose node only hands its part to the first.
func stopInCall(c *testjob.Job, id int) testjob.Batch {
	c.Ranks.Must("Call", calling(smallAverage)) // it opens the links
	batch := c.Ranks.Only(id).Start("Call", calling(smallAverage))
	time.Sleep(5 * settle)
	c.Signal(syscall.SIGSTOP, c.Ranks[id].Process)
	time.Sleep(5 * settle) // on a busy machine, a signal takes a while to stop every thread
	batch = append(batch, c.Ranks.Without(id).Start("Call", calling(smallAverage))...)
	time.Sleep(5 * settle)
	return batch
}

func contributed(t *testing.T, batch testjob.Batch, ids ...int) {
	t.Helper()
	for i, report := range batch.Must() {
		if !slices.Equal(report.Contributors, ids) {
			t.Errorf("rank %d got %v; want the contributors %v", batch[i].Rank.ID, report, ids)
		}
	}
}

func TestElasticResultThatAllSurvivorsHoldIsKept(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		c := testjob.Launch(t, layout, elastic)
		batch := stopInCall(c, 2).Without(2)
		c.Signal(syscall.SIGKILL, c.Ranks[2].Process)
		if len(layout) == 1 {
			contributed(t, batch, 0, 1, 3) // the node's copy lacks the dead rank's slice
		} else {
			contributed(t, batch, 0, 1, 2, 3)
		}
		contributed(t, c.Ranks.Without(2).Start("Call", calling(average)), 0, 1, 3)
	})
}

func TestElasticCallThatOnlySomeHaveFinished(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		c := testjob.Launch(t, layout, elastic)
		batch := stopInCall(c, 1)
		c.Signal(syscall.SIGSTOP, c.Ranks[2].Process)
		time.Sleep(settle)
		c.Signal(syscall.SIGCONT, c.Ranks[1].Process)
		contributed(t, batch.Without(2), 0, 1, 2, 3)

		// The next call cannot be repeated, so it must also fail on the rank that has not come to it yet.
		gather := calling(puppet.Call{Kind: plan.AllGather, Count: 10})
		c.Signal(syscall.SIGKILL, c.Ranks[3].Process)
		next := c.Ranks.Only(0, 1).Start("Call", gather)
		time.Sleep(3 * settle)
		c.Signal(syscall.SIGCONT, c.Ranks[2].Process)
		contributed(t, batch.Without(0, 1, 3), 0, 1, 2, 3)
		fault{cause: client.RankLost, ranks: []int{3}}.check(t, append(next, c.Ranks[2].Start("Call", gather)))
		contributed(t, c.Ranks.Without(3).Start("Call", gather), 0, 1, 2)
	})
}

func TestElasticCallsThatCannotGoOn(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		c := testjob.Launch(t, layout, elastic)
		c.Signal(syscall.SIGKILL, c.Ranks[3].Process)
		left := c.Ranks.Without(3)
		lost := fault{cause: client.RankLost, ranks: []int{3}}
		gather := calling(puppet.Call{Kind: plan.AllGather, Count: 10})
		lost.check(t, left.Start("Call", gather))
		left.Must("Call", gather)
		lost.check(t, left.Start("Call", calling(puppet.Call{Kind: plan.Broadcast, Count: 10, Root: 3})))

		// A mistake is no loss, and is never retried.
		fault{cause: client.Mismatch, ranks: []int{1}, untouched: true}.check(t,
			append(left.Without(1).Start("Call", calling(small)), left[1].Start("Call", calling(average))))
		left.Must("Recover", puppet.Order{})

		c.Signal(syscall.SIGKILL, c.Ranks[0].Process)
		left.Without(0).Must("Call", calling(puppet.Call{Kind: plan.Broadcast, Count: 100_000, Root: 2}))
		fault{cause: client.Excluded, ranks: []int{2}, says: []string{"--min-ranks is 2"}, untouched: true,
			since: c.Signal(syscall.SIGKILL, c.Ranks[1].Process), within: promptly}.check(t, left.Only(2).Start("Call", calling(average)))
	})
}

func TestElasticHalvesNeverBothGoOn(t *testing.T) {
	t.Parallel()
	for victim := range 2 {
		c := testjob.Launch(t, []int{2, 2}, elastic)
		batch := train(c.Ranks)
		c.Signal(syscall.SIGKILL, whole(c, 2*victim)...)
		if victim == 1 {
			batch[:2].AwaitStep()
			continue
		}
		for id := 2; id < 4; id++ {
			fault{cause: client.Excluded, ranks: []int{id}, says: []string{"too few of the 2 nodes", "local0"}}.check(t, batch[id:id+1])
		}
	}
}

func TestElasticRestartsByTheWrapper(t *testing.T) {
	t.Parallel()
	for _, layout := range []string{"3", "2,1", "1,1,1"} {
		c := testjob.New(t)
		wrapper := testbed.Command{Args: []string{c.Ringd, "run", "--layout", layout, "--min-ranks", "2", "--max-restarts", "2", "--", c.Puppet}, Env: c.Env}.Start(t)
		c.Connect(3)
		batch := train(c.Ranks)
		for _, victim := range []int{0, 2, 0, 1} {
			c.Signal(syscall.SIGKILL, c.Ranks[victim].Process)
			newcomer := c.Accept(1)
			newcomer.Must("Connect", puppet.Order{})
			if report := newcomer[0].Do("Call", calling(small)); !report.Invalid {
				t.Fatalf("a call before Admit gave %v", report)
			}
			batch = append(batch.Without(victim), newcomer.Start("Train", training)...)
			batch.AwaitStep()
		}
		batch.Halt()
		c.Ranks.Start("Exit", puppet.Order{})
		if result := wrapper.Wait(); result.Code != 0 {
			t.Error(result)
		}
	}
}

// Rank 2 leaves. Rank 1 runs into that before rank 0 aborts, or after.
func TestElasticAbortIsNotMaskedByALoss(t *testing.T) {
	t.Parallel()
	for _, lossFirst := range []bool{true, false} {
		c := testjob.Launch(t, []int{1, 1, 1}, elastic)
		c.Ranks.Only(2).Must("Close", puppet.Order{})
		var batch testjob.Batch
		if lossFirst {
			batch = c.Ranks.Only(1).Start("Call", calling(average))
		}
		time.Sleep(3 * settle)
		c.Ranks.Only(0).Must("Abort", puppet.Order{Reason: "the loss is NaN"})
		if !lossFirst {
			time.Sleep(3 * settle)
			batch = c.Ranks.Only(1).Start("Call", calling(average))
		}
		recovering := c.Ranks.Only(0).Start("Recover", puppet.Order{})
		fault{cause: client.Aborted, ranks: []int{0}, says: []string{"the loss is NaN"}, untouched: true}.check(t, batch)
		append(recovering, c.Ranks[1].Start("Recover", puppet.Order{})).Must()
		contributed(t, c.Ranks.Without(2).Start("Call", calling(average)), 0, 1)
	}
}

func TestElasticCallBehindARecoveryKeepsItsDeadline(t *testing.T) {
	t.Parallel()
	c := testjob.Launch(t, []int{3}, elastic)
	first := c.Ranks[0].Start("Call", calling(average))
	c.Signal(syscall.SIGKILL, c.Ranks[2].Process)
	time.Sleep(5 * settle)
	if report := c.Ranks[0].Do("Call", puppet.Order{Call: average, Within: settle}); !report.Expired {
		t.Errorf("the second call gave %v", report)
	}
	if report := first.Wait(); report.Cause != client.Timeout {
		t.Errorf("the first call gave %v", report)
	}
}
