package faults

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/testbed"
	"github.com/ringd/ringd/tests/internal/puppet"
	"github.com/ringd/ringd/tests/internal/testjob"
)

func TestKilledTrainer(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		for _, setting := range []string{"RINGD_ENCRYPT=false", "RINGD_ENCRYPT=true"} {
			c := testjob.Launch(t, layout, setting)
			left := c.Ranks
			for _, victim := range []int{0, 2, 1} {
				batch := busy(left).Without(victim)
				fault{cause: client.RankLost, ranks: []int{victim}, host: c.Host(victim),
					since: c.Signal(syscall.SIGKILL, c.Ranks[victim].Process), within: promptly}.check(t, batch)
				left = left.Without(victim)
				recovers(t, left)
			}
		}
	})
}

// Only a wrapper is sure to learn how a process ended, whatever the kernel.
func TestWrapperSaysHowATrainerEnded(t *testing.T) {
	t.Parallel()
	c := testjob.New(t)
	testbed.Command{Args: []string{c.Ringd, "run", "--layout", "2,2", "--", c.Puppet}, Env: c.Env}.Start(t)
	c.Connect(4)
	batch := busy(c.Ranks).Without(3)
	fault{cause: client.RankLost, ranks: []int{3}, host: "local1", says: []string{"signal 9 (SIGKILL)"},
		since: c.Signal(syscall.SIGKILL, c.Ranks[3].Process), within: promptly}.check(t, batch)
	recovers(t, c.Ranks.Without(3))

	want := fault{cause: client.RankLost, ranks: []int{0}, says: []string{"exited with code 7"}, since: time.Now(), within: promptly}
	c.Ranks[0].Start("Exit", puppet.Order{Count: 7})
	want.check(t, c.Ranks.Only(1, 2).Start("Call", calling(small)))
}

func TestKilledDaemon(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		for _, victim := range []int{0, 2} {
			c := testjob.Launch(t, layout)
			batch := busy(c.Ranks)
			want := fault{cause: client.NodeLost, ranks: c.Node(victim), host: c.Host(victim), says: []string{"died"},
				since: c.Signal(syscall.SIGKILL, c.Ranks[victim].Daemon), within: promptly}
			want.check(t, batch)
			want.within = 0
			want.check(t, c.Ranks.Only(want.ranks...).Start("Recover", puppet.Order{}))
			if left := c.Ranks.Without(want.ranks...); len(left) > 0 {
				recovers(t, left)
			}
		}
	})
}

func TestFrozenTrainer(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		// Rank 0 starts the daemon, and must not be mistaken for it.
		c := testjob.Plan(t, layout, impatient)
		c.Spawn(0)
		first := c.Accept(1).Start("Connect", puppet.Order{})
		for id := 1; id < 4; id++ {
			c.Spawn(id)
		}
		time.Sleep(settle)
		append(first, c.Accept(3).Start("Connect", puppet.Order{})...).Must()

		left := c.Ranks
		for _, victim := range []int{0, 3} {
			batch := left.Without(victim).Start("Call", calling(large))
			want := fault{cause: client.RankLost, ranks: []int{victim}, host: c.Host(victim), says: []string{"stopped"},
				since: c.Signal(syscall.SIGSTOP, c.Ranks[victim].Process), within: afterSilence}
			want.check(t, batch)
			left = left.Without(victim)
			recovers(t, left)

			c.Signal(syscall.SIGCONT, c.Ranks[victim].Process)
			fault{cause: client.Excluded, ranks: []int{victim}}.check(t, c.Ranks.Only(victim).Start("Recover", puppet.Order{}))
			left.Must("Call", calling(small))
		}
	})
}

func TestFrozenDaemon(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		c := testjob.Launch(t, layout, impatient)
		want := fault{cause: client.NodeLost, ranks: c.Node(0), host: c.Host(0),
			since: c.Signal(syscall.SIGSTOP, c.Ranks[0].Daemon), within: afterSilence}
		want.check(t, c.Ranks.Without(1).Start("Call", calling(large)))
		left := c.Ranks.Without(want.ranks...)
		if len(left) > 0 {
			recovers(t, left)
		}
		c.Signal(syscall.SIGCONT, c.Ranks[0].Daemon)
		time.Sleep(3 * settle)
		if len(left) > 0 {
			left.Must("Call", calling(large))
		}
	})
}

func TestRankThatClosedEarly(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		c := testjob.Launch(t, layout)
		c.Ranks.Must("Work", puppet.Order{Seed: 3, Count: 3})
		want := fault{cause: client.RankLost, ranks: []int{2}, host: c.Host(2), says: []string{"closed the group"},
			since: time.Now(), within: promptly, untouched: true}
		c.Ranks.Only(2).Must("Close", puppet.Order{})
		want.check(t, c.Ranks.Without(2).Start("Call", calling(small)))
		recovers(t, c.Ranks.Without(2))
	})
}

// The rank exits the moment that its call returns, while the others may be far from done.
func TestExitFailsOnlyUnfinishedCalls(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		for _, kind := range []plan.Kind{plan.AllReduce, plan.Broadcast, plan.Reduce, plan.Scatter, plan.Gather, plan.AllToAll} {
			c := testjob.Launch(t, layout)
			call := puppet.Call{Kind: kind, Op: client.Sum, Count: 500_000, Root: 3, Shared: true}
			if kind == plan.Gather || kind == plan.Reduce {
				call.Root = 0
			}
			c.Ranks[3].Start("Call", puppet.Order{Call: call, Exit: true})
			c.Ranks.Without(3).Must("Call", calling(call))
			fault{cause: client.RankLost, ranks: []int{3}, since: time.Now(), within: promptly}.check(t, c.Ranks.Without(3).Start("Call", calling(small)))
		}
	})
}

func TestMailOutlivesItsSender(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		c := testjob.Launch(t, layout)
		send, receive := puppet.Call{Kind: plan.Send, Count: 1 << 20}, puppet.Call{Kind: plan.Receive, Count: 1 << 20, Root: 3}
		c.Ranks[3].Start("Call", puppet.Order{Call: send, Exit: true})
		c.Ranks.Only(0).Must("Call", calling(receive))

		// The others need nothing from it, until one expects more.
		time.Sleep(3 * settle)
		testjob.Batch{c.Ranks[2].Start("Call", calling(send)),
			c.Ranks[0].Start("Call", calling(with(receive, func(c *puppet.Call) { c.Root = 2 })))}.Must()
		fault{cause: client.RankLost, ranks: []int{3}, since: time.Now(), within: promptly}.check(t, c.Ranks.Only(0).Start("Call", calling(receive)))
		recovers(t, c.Ranks.Without(3))
	})
}

func TestDeathDuringRecover(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		c := testjob.Launch(t, layout)
		waiting := c.Ranks.Without(3).Start("Recover", puppet.Order{}).Without(0)
		time.Sleep(settle)
		c.Signal(syscall.SIGKILL, c.Ranks[0].Process)
		time.Sleep(3 * settle)
		c.Signal(syscall.SIGKILL, c.Ranks[3].Process)
		waiting.Must()
		c.Ranks.Only(1, 2).Must("Work", puppet.Order{Count: 20})
	})
}

// Slurm kills a node's daemon as soon as the last task there has ended.
func TestCloseLeavesTheDaemonNothingToDo(t *testing.T) {
	t.Parallel()
	c := testjob.Launch(t, []int{1, 1})
	gather := calling(puppet.Call{Kind: plan.Gather, Count: 1 << 20, Root: 1})
	root := c.Ranks.Only(1).Start("Call", gather)
	c.Ranks.Only(0).Must("Call", gather)
	c.Ranks.Only(0).Must("Close", puppet.Order{})
	_ = c.Ranks[0].Daemon.Kill() // it may have exited
	root.Must()
	fault{cause: client.RankLost, ranks: []int{0}, says: []string{"closed the group"}}.check(t, c.Ranks.Only(1).Start("Call", calling(small)))
	recovers(t, c.Ranks.Only(1))
}

func TestBuffersOfARankThatClosedGoWithItsProcess(t *testing.T) {
	t.Parallel()
	const bytes = 1 << 20
	c := testjob.Launch(t, []int{2})
	descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", c.Ranks[0].Daemon.Pid)) // the pattern is well formed
	heap := slices.IndexFunc(descriptors, func(path string) bool {
		target, _ := os.Readlink(path) // it may have been closed
		return strings.Contains(target, "ringd-heap")
	})
	holds := func(want int64) func() string {
		return func() string {
			var heapFile syscall.Stat_t
			if err := syscall.Stat(descriptors[heap], &heapFile); err != nil || heapFile.Blocks*512 != want {
				return fmt.Sprintf("the heap holds %d bytes, not %d (error %v)", heapFile.Blocks*512, want, err)
			}
			return ""
		}
	}
	c.Ranks.Must("Hoard", puppet.Order{Count: bytes})
	c.Ranks.Only(1).Must("Close", puppet.Order{})
	time.Sleep(5 * settle)
	testjob.Eventually(t, holds(2*bytes))
	c.Signal(syscall.SIGKILL, c.Ranks[1].Process)
	testjob.Eventually(t, holds(bytes))
}
