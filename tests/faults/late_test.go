package faults

import (
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/tests/internal/puppet"
	"github.com/ringd/ringd/tests/internal/testjob"
)

func TestAbort(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		c := testjob.Launch(t, layout)
		batch := busy(c.Ranks)
		want := fault{cause: client.Aborted, ranks: []int{2}, host: c.Host(2), says: []string{"loss is NaN"}, since: time.Now(), within: promptly}
		c.Ranks[2].Do("Abort", puppet.Order{Reason: "loss is NaN\x1b[2J"})
		for _, report := range want.check(t, batch) {
			if report.Reason != "loss is NaN?[2J" {
				t.Errorf("the reason is %q", report.Reason)
			}
		}
		recovers(t, c.Ranks)
		if log := c.Log(); strings.Count(log, "loss is NaN") != len(layout) || !strings.Contains(log, "recent.rank3=") {
			t.Errorf("want each daemon to log the fault once, with its ranks' recent calls:\n%s", log)
		}
	})
}

// The ranks that hear first exit, which must not become the cause that a late one is told.
func TestFirstCauseOutlivesItsWitnesses(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		c := testjob.Launch(t, layout)
		c.Ranks[3].Do("Abort", puppet.Order{Reason: "no data"})
		c.Signal(syscall.SIGKILL, c.Ranks[3].Process)
		want := fault{cause: client.Aborted, ranks: []int{3}}
		want.check(t, c.Ranks.Only(0, 2).Start("Call", calling(large)))
		c.Signal(syscall.SIGKILL, c.Ranks.Only(0, 2).Processes()...)
		time.Sleep(5 * settle)
		want.check(t, c.Ranks.Only(1).Start("Call", calling(large)))
	})
}

func TestLateRankIsReportedAndWaitedFor(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		c := testjob.Launch(t, layout, impatient)
		batch := c.Ranks.Without(3).Start("Call", calling(small))
		testjob.Eventually(t, func() string {
			if strings.Count(c.Log(), "in all-reduce #1 for rank 3 ("+c.Host(3)+")") < 2 {
				return "want repeated warnings that name the rank and the call"
			}
			return ""
		})
		append(batch, c.Ranks[3].Start("Call", calling(small))).Must()
	})
}

func TestDeadlineNamesTheMissing(t *testing.T) {
	const deadline = 700 * time.Millisecond
	eachLayout(t, func(t *testing.T, layout []int) {
		for _, order := range []puppet.Order{{Call: small, Within: deadline}, {Call: large}} {
			c := testjob.Launch(t, layout, "RINGD_TIMEOUT=1500ms")
			want := fault{cause: client.Timeout, ranks: []int{1, 3}, host: c.Host(1), says: []string{"all-reduce #1", "waiting for ranks 1,3"},
				since: time.Now(), within: 1500*time.Millisecond + promptly, untouched: true}
			if order.Within > 0 {
				want.within = deadline + promptly
			}
			reports := want.check(t, testjob.Batch{c.Ranks[2].Start("Call", order), c.Ranks[0].Start("Call", calling(order.Call))})
			if reports[0].Expired != (order.Within > 0) || reports[0].At.Sub(want.since) < deadline {
				t.Errorf("after %v got %v", reports[0].At.Sub(want.since), reports[0])
			}
			want.within = 0
			want.check(t, c.Ranks.Only(1, 3).Start("Call", calling(order.Call)))
			recovers(t, c.Ranks)
		}
	})
}

func TestCallReturnsWhenItsContextIsCanceled(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		c := testjob.Launch(t, layout)
		want := fault{cause: client.Canceled, ranks: []int{1}, since: time.Now(), within: settle + promptly}
		reports := want.check(t, append(c.Ranks.Only(1).Start("Call", puppet.Order{Call: large, Within: settle, Cancel: true}),
			c.Ranks.Only(0, 2).Start("Call", calling(large))...))
		if !reports[0].Expired {
			t.Errorf("%v does not wrap the context's error", reports[0])
		}
		recovers(t, c.Ranks)

		if report := c.Ranks[0].Do("Recover", puppet.Order{Within: settle}); !report.Expired {
			t.Errorf("a Recover that nobody joins gave %v", report)
		}
		// Until its daemon has heard that it left, that rank still counts as ready.
		testjob.Eventually(t, func() string {
			if !slices.Contains(c.Ranks[1].Status().Groups[0].Left, 0) {
				return "want rank 0 to have left"
			}
			return ""
		})
		recovers(t, c.Ranks.Without(0))
	})
}

// Whether or not the daemons are stopped too, and although the ranks wake one by one.
func TestStoppedJobIsNotDead(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		c := testjob.Launch(t, layout, impatient)
		for _, daemonsToo := range []bool{false, true} {
			batch := c.Ranks.Without(3).Start("Call", calling(large))
			time.Sleep(settle)
			processes := c.Ranks.Processes()
			if daemonsToo {
				processes = append(processes, c.Ranks[0].Daemon, c.Ranks[2].Daemon, c.Ranks[3].Daemon)
			}
			c.Signal(syscall.SIGSTOP, processes...)
			time.Sleep(deadAfter + time.Second)
			for _, p := range processes {
				c.Signal(syscall.SIGCONT, p)
				time.Sleep(settle / 2)
			}
			append(batch, c.Ranks[3].Start("Call", calling(large))).Must()
		}
	})
}

func TestStalledSubgroupHoldsUpNoOther(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		c := testjob.Launch(t, layout)
		c.Ranks.Without(1).Must("Subgroup", puppet.Order{Group: "stalled", Ranks: []int{0, 2, 3}})
		c.Ranks.Only(0, 3).Must("Subgroup", puppet.Order{Group: "pair", Ranks: []int{3, 0}})
		order := puppet.Order{Group: "stalled", Call: with(large, func(c *puppet.Call) { c.Async = 3 })}
		stalled := c.Ranks.Only(0, 3).Start("Call", order)
		othersWork := func() {
			c.Ranks.Must("Work", puppet.Order{Count: 30})
			c.Ranks.Only(0, 3).Must("Work", puppet.Order{Group: "pair", Count: 30})
		}
		othersWork()
		append(stalled, c.Ranks[2].Start("Call", order)).Must()

		c.Ranks[2].Do("Abort", puppet.Order{Group: "stalled"})
		fault{cause: client.Aborted, ranks: []int{2}}.check(t, c.Ranks.Without(1).Start("Call", order))
		othersWork()
		c.Ranks.Without(1).Must("Recover", order)
		c.Ranks.Without(1).Must("Call", order)
	})
}

func TestAbortEndsTheWaitForASubgroup(t *testing.T) {
	t.Parallel()
	c := testjob.Launch(t, []int{1, 1})
	forming := c.Ranks.Only(0).Start("Subgroup", puppet.Order{Group: "pair", Ranks: []int{0, 1}})
	c.Ranks.Only(1).Must("Abort", puppet.Order{Reason: "no data"})
	fault{cause: client.Aborted, ranks: []int{1}}.check(t, forming)
	recovers(t, c.Ranks)
}
