package faults

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/tests/internal/puppet"
	"github.com/ringd/ringd/tests/internal/testjob"
)

var allToAll = puppet.Call{Kind: plan.AllToAll, Count: 1000}

func subgroup(ranks testjob.Ranks, name string) testjob.Ranks {
	ranks.Must("Subgroup", puppet.Order{Group: name, Ranks: ranks.IDs()})
	return ranks
}

func TestABlackHoleBreaksTheLink(t *testing.T) {
	t.Parallel()
	for longest, advice := range map[int]string{0: "a new connection works", 1000: "check the MTU"} {
		for _, call := range []puppet.Call{large, {Kind: plan.AllToAll, Count: 100_000}} {
			t.Run(fmt.Sprint(longest, call.Kind), func(t *testing.T) {
				t.Parallel()
				c := testjob.Launch(t, []int{1, 2}, impatient)
				c.Ranks.Must("Call", calling(call))
				c.Ranks[2].Sabotage("DropPackets", longest)
				want := fault{cause: client.LinkBroken, says: []string{"between local0 and local1", advice}, since: time.Now(), within: afterSilence}
				batch := c.Ranks.Start("Call", calling(call))
				want.check(t, batch[1:]) // rank 0 may be done once its socket has the data
				c.Ranks[2].Sabotage("PassPackets", 0)
				recovers(t, c.Ranks)
			})
		}
	}
}

func TestAnElasticJobGoesOnOnlyIfANewConnectionWorks(t *testing.T) {
	t.Parallel()
	c := testjob.Launch(t, []int{1, 1}, elastic, "RINGD_DEAD_AFTER=1s")
	c.Ranks.Must("Call", calling(large))
	c.Ranks[1].Sabotage("DropPackets", 0)
	c.Ranks.Must("Call", calling(large))
	c.Ranks[1].Sabotage("DropPackets", 1000)
	fault{cause: client.LinkBroken, says: []string{"MTU"}, untouched: true}.check(t, c.Ranks.Start("Call", calling(large)))
}

func TestAFullReceiverIsNoFault(t *testing.T) {
	t.Parallel()
	c := testjob.Launch(t, []int{1, 1}, "RINGD_DEAD_AFTER=1s")
	// A rank that is stopped while nobody else has to wait for it is not lost, so both are.
	batch := c.Ranks.Start("Call", calling(puppet.Call{Kind: plan.AllToAll, Count: 16 << 20}))
	awaitData(t, c.Ranks[0])
	c.Signal(syscall.SIGSTOP, c.Ranks[1].Process)
	time.Sleep(settle)
	c.Signal(syscall.SIGSTOP, c.Ranks[0].Process)
	time.Sleep(5 * time.Second)
	c.Signal(syscall.SIGCONT, c.Ranks.Processes()...)
	batch.Must()
}

func TestASendsLinkIsResetAfterAnotherRankHasLeft(t *testing.T) {
	t.Parallel()
	c := testjob.Launch(t, []int{1, 1, 1})
	c.Ranks.Must("Call", calling(allToAll))
	c.Ranks[2].Do("Close", puppet.Order{})
	sending := testjob.Batch{c.Ranks[0].Start("Call", calling(puppet.Call{Kind: plan.Send, Root: 1, Count: 10}))}
	time.Sleep(settle)
	want := fault{cause: client.LinkBroken, since: time.Now(), within: promptly}
	c.Ranks[1].Sabotage("ResetLinks", 1)
	want.check(t, sending)
}

func TestASenderDiesInTheMiddleOfAPacket(t *testing.T) {
	t.Parallel()
	c := testjob.Launch(t, []int{1, 1})
	c.Ranks[0].Start("Call", calling(puppet.Call{Kind: plan.Send, Root: 1, Count: 64 << 20}))
	receiving := testjob.Batch{c.Ranks[1].Start("Call", calling(puppet.Call{Kind: plan.Receive, Count: 64 << 20}))}
	awaitData(t, c.Ranks[0])
	// While the receiver is stopped, the sender fills the socket with no regard for packets.
	c.Signal(syscall.SIGSTOP, c.Ranks[1].Process)
	time.Sleep(settle)
	c.Signal(syscall.SIGKILL, c.Ranks[0].Process)
	fault{cause: client.RankLost, ranks: []int{0}, since: c.Signal(syscall.SIGCONT, c.Ranks[1].Process), within: promptly}.check(t, receiving)
}

// awaitData is patient, since a loaded machine takes long to fill such large tensors.
func awaitData(t *testing.T, sender *testjob.Rank) {
	for start := time.Now(); time.Since(start) < 4*testjob.Patience; time.Sleep(time.Millisecond) {
		if links := sender.Status().Groups[0].Reports[0].Links; len(links) > 0 && links[0].Sent > 1<<20 {
			return
		}
	}
	t.Fatal("no data flows")
}

func TestSubgroupRanksInAnotherOrder(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		c := testjob.Launch(t, layout)
		want := fault{cause: client.Mismatch, ranks: []int{2}, says: []string{"listed [0 2 3]", "listed [3 2 0]"}, since: time.Now(), within: promptly}
		want.check(t, append(c.Ranks.Only(0, 3).Start("Subgroup", puppet.Order{Group: "odd", Ranks: []int{0, 2, 3}}),
			c.Ranks[2].Start("Subgroup", puppet.Order{Group: "odd", Ranks: []int{3, 2, 0}})))
		subgroup(c.Ranks.Without(1), "even").Must("Work", puppet.Order{Group: "even", Count: 3})
	})
}

func TestATimeoutBlamesTheEndOfTheChain(t *testing.T) {
	t.Parallel()
	c := testjob.Launch(t, []int{2, 2}, "RINGD_DEAD_AFTER=1s")
	subgroup(c.Ranks.Only(0, 2), "across")
	subgroup(c.Ranks.Only(2, 3), "inside")
	c.Ranks[2].Start("Call", puppet.Order{Group: "inside", Call: small})
	const culprit = "for rank 2 (local1); culprit: rank 3 (local1) is in no call"
	fault{cause: client.Timeout, ranks: []int{3}, host: "local1", says: []string{culprit}}.check(t,
		testjob.Batch{c.Ranks[0].Start("Call", puppet.Order{Group: "across", Call: small, Within: 3 * time.Second})})
	if !strings.Contains(c.Log(), "of the subgroup of ranks 0,2 "+culprit) {
		t.Errorf("no warning says so:\n%s", c.Log())
	}
}

func TestATimeoutShowsADeadlock(t *testing.T) {
	t.Parallel()
	c := testjob.Launch(t, []int{1, 1, 1})
	c.Ranks[1].Start("Call", calling(puppet.Call{Kind: plan.Send, Root: 2, Count: 1}))
	c.Ranks[2].Start("Call", calling(puppet.Call{Kind: plan.Send, Root: 1, Count: 1}))
	says := []string{"deadlock: rank 1 (local1) is waiting in a send with tag 0 for rank 2", "deadlock: rank 2 (local2) is waiting in a send with tag 0 for rank 1"}
	fault{cause: client.Timeout, ranks: []int{1, 2}, says: says}.check(t, testjob.Batch{c.Ranks[0].Start("Call", puppet.Order{Call: small, Within: time.Second})})
}

func TestRunningOutOfDescriptors(t *testing.T) {
	t.Parallel()
	for _, who := range []string{"rank 1 (local1)", "the daemon on local0", "the daemon on local1"} {
		for _, order := range []string{"Call", "Subgroup"} {
			t.Run(who+" in "+order, func(t *testing.T) {
				t.Parallel()
				c := testjob.Launch(t, []int{1, 1})
				c.Ranks.Must("Subgroup", puppet.Order{Group: "first", Ranks: []int{0, 1}})
				want := fault{cause: client.Exhausted, says: []string{who + " has run out of descriptors (ulimit -n is 3)"}, within: promptly}
				starved := map[string]*os.Process{"the daemon on local0": c.Ranks[0].Daemon, "the daemon on local1": c.Ranks[1].Daemon}[who]
				if starved == nil {
					starved, want.ranks = c.Ranks[1].Process, []int{1}
				}
				restore := c.Limit(starved, unix.RLIMIT_NOFILE, 3)
				want.since = time.Now()
				if order == "Call" {
					want.check(t, c.Ranks.Start("Call", calling(small)))
					restore()
					recovers(t, c.Ranks)
					return
				}
				// A rank that has got its place hears in its first call.
				batch := c.Ranks.Start("Subgroup", puppet.Order{Group: "second", Ranks: []int{0, 1}})
				for id, report := range batch.Wait() {
					if report.Error == "" {
						batch[id] = c.Ranks[id].Start("Call", puppet.Order{Group: "second", Call: small})
					}
				}
				want.check(t, batch)
			})
		}
	}
}

func TestAThousandSubgroupsCostNoThreadsAndNoSockets(t *testing.T) {
	c := testjob.Plan(t, []int{1, 1, 1, 1})
	c.Wrapper = []string{"prlimit", "--nofile=1024"}
	for id := range 4 {
		c.Spawn(id)
	}
	c.Connect(4)
	count := func(what string) (total int) {
		for _, rank := range c.Ranks {
			for _, p := range []*os.Process{rank.Process, rank.Daemon} {
				entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/%s", p.Pid, what))
				total += len(entries)
				if err != nil {
					t.Fatal(err)
				}
			}
		}
		return total
	}
	threads, files := count("task"), count("fd")
	for i := range 1000 {
		subgroup(c.Ranks, fmt.Sprint(i))
	}
	if moreThreads, moreFiles := count("task")-threads, count("fd")-files; moreThreads > 32 || moreFiles > 64 {
		t.Errorf("eight processes took %d more threads and %d more descriptors", moreThreads, moreFiles)
	}
	for _, call := range []puppet.Call{allToAll, small} {
		for i := range 1000 {
			c.Ranks.Must("Call", puppet.Order{Group: fmt.Sprint(i), Call: call})
		}
	}
	if groups := len(c.Ranks[0].Status().Groups); groups < 900 {
		t.Errorf("status shows %d groups", groups)
	}
}
