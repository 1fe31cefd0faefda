package launch

import (
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/daemon/internal/journal"
	"github.com/ringd/ringd/internal/wire"
)

func withReport(join *wire.Join) { join.Report = "/r.json" }

// drift has some ranks tell of their weights, which differ on the last.
func (c *cluster) drift(seats []*Seat, ranks ...int) {
	for _, rank := range ranks {
		c.hosts[rank].Noted(seats[rank], &wire.Note{Replica: &wire.Replica{Size: len(seats), Step: 1, Weights: []float32{float32(rank / (len(seats) - 1))}}})
	}
}

func (c *cluster) said() (warnings, summaries string) {
	for _, h := range c.hosts {
		warnings, summaries = warnings+strings.Join(h.warnings, "\n"), summaries+strings.Join(h.summary, "\n")
	}
	return warnings, summaries
}

func (h *host) finish(seat *Seat) {
	h.leave(seat, Departure{Closed: true})
	h.Emptied()
	h.cluster.pass(tickEvery)
}

func TestAFindingIsLoggedOnceAndEveryNodeShowsIt(t *testing.T) {
	c := newCluster(t, "a", "b", "c")
	seats := c.joinAll(func(*wire.Join) {})
	for range 3 {
		c.drift(seats, 0, 1, 2)
		c.pass(5 * time.Second)
	}
	if warnings, _ := c.said(); strings.Count(warnings, "on rank 2 (c) is not") != 1 {
		t.Error(warnings)
	}
	for _, h := range c.hosts {
		if findings := h.status(true).Findings; len(findings) != 1 || len(h.reports) > 0 {
			t.Errorf("%s shows %+v, and has written %d reports", h.Host, findings, len(h.reports))
		}
	}
}

func TestInWhateverOrderTheNodesEndTheLastSumsUp(t *testing.T) {
	for _, order := range [][3]int{{0, 1, 2}, {0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}, {2, 1, 0}} {
		c := newCluster(t, "a", "b", "c")
		seats := c.joinAll(withReport)
		for _, rank := range order {
			c.drift(seats, rank)
			c.hosts[rank].finish(seats[rank])
		}
		last := c.hosts[order[2]]
		warnings, summaries := c.said()
		if strings.Count(warnings, "replicas differ") != 1 || strings.Count(summaries, "on rank 2 (c) is not") != 1 || len(last.summary) != 2 {
			t.Fatalf("%v: %q, %q", order, warnings, summaries)
		}
		if report := last.reports[len(last.reports)-1]; report.State != journal.Finished || len(report.Journal.Ranks) != 3 {
			t.Errorf("%v: %+v", order, report.Journal)
		}
	}
}

func TestAFailureIsNotLostAsTheReporterLeaves(t *testing.T) {
	for seed := range uint64(300) {
		c, random := newCluster(t, "a", "b", "c", "d"), rand.New(rand.NewPCG(seed, 0))
		seats := c.joinAll(withReport)
		c.pass(5 * time.Second)
		c.callDelay = func() time.Duration { return time.Duration(random.IntN(20)) * time.Millisecond }
		for _, rank := range random.Perm(len(seats)) {
			c.hosts[rank].Leave(seats[rank], Departure{Closed: true})
			c.hosts[rank].exit(c.newSeat(nil), wire.Exit{Join: c.place(rank), Final: true}, rank/3)
			c.hosts[rank].Emptied()
			c.pass(2 * c.callDelay())
		}
		c.pass(2 * time.Second)
		if _, summaries := c.said(); strings.Count(summaries, "the job has failed. Its first cause: rank 3 (d)") != 1 {
			t.Errorf("seed %d: %q", seed, summaries)
		}
	}
}

func TestANodeThatIsCutOffBlamesNobodyAndLeavesTheReportAlone(t *testing.T) {
	c := newCluster(t, "a", "b", "c")
	seats := c.joinAll(withReport)
	c.pass(time.Minute)
	c.hosts[0].die()
	c.hosts[1].die()
	c.pass(time.Second)
	c.hosts[2].finish(seats[2])
	if _, summaries := c.said(); !strings.HasPrefix(summaries, "the job has failed") || strings.Contains(summaries, "--exclude") || c.hosts[2].reports != nil {
		t.Error(summaries, c.hosts[2].reports)
	}
}

func TestAFirstNodeThatIsBackFromACutSaysNothingWithoutANewPlan(t *testing.T) {
	c := newCluster(t, "a", "b", "c")
	c.enrolAll()
	// The first node's own beats are lost, and the first to reach it again are from before the cut.
	first := c.hosts[0]
	first.recorders["job"].path, first.lag = "/r.json", time.Hour
	c.hosts[1].lag, c.hosts[2].lag = 2*deadAfter, 2*deadAfter
	c.pass(deadAfter + 2*time.Second)
	wasCutOff := first.restarter.machine.CutOff()
	first.reports = nil
	c.pass(deadAfter)
	if m := first.restarter.machine; !wasCutOff || m.CutOff() || m.Plan().Generation != 0 {
		t.Fatalf("want it back with its old plan; it was cut off: %v, and now has %+v", wasCutOff, m.Status())
	}
	first.Emptied()
	c.pass(time.Second)
	if first.reports != nil || first.summary != nil {
		t.Error(first.reports, first.summary)
	}
}

func TestANodeThatACancellationReachesFirstIsNotExcluded(t *testing.T) {
	c := newCluster(t, "a", "b", "c")
	wrappers := c.enrolAll()
	c.hosts[1].Withdraw(wrappers[1])
	c.hosts[1].exit(wrappers[1], wire.Exit{Ordered: true}, 143)
	c.pass(time.Second)
	c.hosts[0].exit(wrappers[0], wire.Exit{Ordered: true}, 143)
	c.pass(3 * deadAfter)
	if j := &c.hosts[0].recorders["job"].journal; j.Restarts != 1 || j.Exclude() != nil {
		t.Error(j.Summary())
	}
}

func TestTheNextNodeGoesOnWithTheReportOfOneThatIsLost(t *testing.T) {
	c := newCluster(t, "a", "b", "c")
	seats := c.joinAll(withReport)
	c.pass(time.Hour)
	c.hosts[0].die()
	c.pass(time.Second)
	c.hosts[2].finish(seats[2])
	c.hosts[1].finish(seats[1])
	reports := c.hosts[1].reports
	if _, summaries := c.said(); len(reports) == 0 || !strings.HasPrefix(summaries, "the job has failed") || strings.Count(summaries, "--exclude=a") != 1 {
		t.Fatal(summaries)
	}
	for id, rank := range reports[len(reports)-1].Journal.Ranks {
		if rank.Time < time.Hour-mostWritePause {
			t.Errorf("rank %d has only %v", id, rank.Time)
		}
	}
}

func TestAnEvaluationIsNoUsualStep(t *testing.T) {
	var p pulse
	run := func(steps, ticksEach int, isInCall bool) {
		for tick := range steps * ticksEach {
			if p.isInCall = isInCall; tick%ticksEach == ticksEach-1 {
				p.optimizerSteps++
			}
			p.sample(tickEvery)
		}
	}
	run(21, 3, false)
	run(1, 600, true)
	run(20, 3, false)
	want := wire.RankVitals{All: wire.Span{Time: 723 * tickEvery, InCalls: 600 * tickEvery}, FirstSteps: 1, Steps: 41, StepTime: 720 * tickEvery,
		Usual: wire.Span{Time: 120 * tickEvery}, HasOptimizer: true}
	if got := p.take(); got != want {
		t.Errorf("%+v", got)
	}
}
