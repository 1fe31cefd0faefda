package launch

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/wire"
)

var closed = Departure{Fate: "closed the group", Closed: true}

func TestAGroupFormsOverTwoNodesAndKeepsThemUntilItIsClosed(t *testing.T) {
	c := newCluster(t, "a", "b")
	a, b := c.hosts[0], c.hosts[1]
	second := b.join(c.place(1))
	c.pass(2 * time.Second)
	if forming := b.status(true).Forming; !slices.Equal(forming, []string{"b has not reached the daemon of rank 0 (a): found no leader"}) {
		t.Errorf("%q", forming)
	}
	first := a.join(c.place(0))
	c.pass(2 * tickEvery)
	c.wantGroup(0, first, second)
	if len(c.leaders) > 0 || a.Close() || b.Close() {
		t.Error("once the group has formed, want no claim, and both daemons to stay")
	}
	a.leave(first, closed)
	b.leave(second, closed)
	if !slices.Equal(a.closed, []string{"job"}) {
		t.Errorf("want the launch to close once: %q", a.closed)
	}
	if !a.Close() || !b.Close() {
		t.Error("a daemon stays although its ranks have left")
	}
}

func TestAMissingRankIsNamedAtTheTimeout(t *testing.T) {
	const missing = "2 of 3 ranks joined; missing rank 2; 2 of 3 nodes joined; missing c"
	c := newCluster(t, "a", "b", "c")
	a, b := c.hosts[0], c.hosts[1]
	first := a.join(c.place(0))
	c.pass(time.Second)
	second := b.join(c.place(1))
	c.pass(startTimeout - time.Second)
	if early := c.refusal(first); early != "" {
		t.Errorf("refused before the timeout: %s", early)
	}
	if len(a.warnings) == 0 || !strings.HasSuffix(a.warnings[0], missing) || len(b.warnings) > 0 {
		t.Errorf("want only the node of rank 0 to warn: %q, %q", a.warnings, b.warnings)
	}
	c.pass(tickEvery)
	for _, seat := range []*Seat{first, second} {
		c.wantRefusal(seat, "the group did not form within 20s (--start-timeout): "+missing)
	}
}

func TestAWarningNamesAnObstacleThatIsNewerThanTheLastSearch(t *testing.T) {
	c := newCluster(t, "a", "b")
	h := c.hosts[1]
	h.join(c.place(1))
	c.pass(causeWithin + tickEvery)
	h.obstacle = "seed a: no answer"
	c.pass(tickEvery)
	if len(h.warnings) != 1 || !strings.Contains(h.warnings[0], "found no leader; seed a: no answer") {
		t.Errorf("the warnings are %q", h.warnings)
	}
}

func TestARankThatExitsBeforeItJoinsFailsTheGroup(t *testing.T) {
	const message = "rank 1 (b) has exited before the group formed"
	c := newCluster(t, "a", "b", "c")
	a, b := c.hosts[0], c.hosts[1]
	first := a.join(c.place(0))
	b.exit(nil, wire.Exit{Join: c.place(1)}, 0)
	if early := c.refusal(first); early != "" {
		t.Errorf("a success has failed the group: %s", early)
	}
	b.exit(nil, wire.Exit{Join: c.place(1)}, 3)
	c.wantRefusal(first, message)

	// The launch remembers it while nothing runs, until that very rank starts again.
	c.pass(time.Minute)
	c.wantRefusal(b.join(c.place(2)), message)
	c.wantGroup(0, c.joinAll(func(*wire.Join) {})...)
}

func TestASubgroupFormsInTheOrderThatItsRanksList(t *testing.T) {
	c := newCluster(t, "a", "b", "c")
	whole := c.joinAll(func(*wire.Join) {})
	pair := wire.Join{Job: "job", Size: 2, Timeout: startTimeout, Subgroup: &wire.Subgroup{Name: "pair", IDs: []int{2, 1}, Leader: c.hosts[1].self}}
	low := c.hosts[1].join(pair)
	if joining := c.hosts[1].find("job").part(3, false).Joining; len(joining) != 1 || !slices.Equal(joining[0].Waiting, []int{1}) {
		t.Errorf("want rank 1 to wait: %+v", joining)
	}
	pair.Rank = 1
	high := c.hosts[2].join(pair)
	c.wantGroup(0, high, low)
	c.wantGroup(0, whole...)
}

func TestAnElasticGroupLosesARankAndAdmitsItAgain(t *testing.T) {
	c := newCluster(t, "a", "b", "c")
	seats := c.joinAll(func(join *wire.Join) { join.MinRanks = 2 })
	recoverAll := func(admit bool) {
		for _, seat := range seats[:2] {
			seat.Group.Tell(func(m *epoch.Machine) { m.Recover(seat.Local, admit) })
			c.settle()
		}
		c.pass(tickEvery) // far less than a registration is held for
	}
	c.hosts[2].leave(seats[2], Departure{Fate: "was killed"})
	recoverAll(false)
	c.wantGroup(1, seats[:2]...)

	seats[2] = c.hosts[2].join(*seats[2].Join)
	recoverAll(true)
	c.wantGroup(2, seats...)
	if closed := c.hosts[0].closed; closed != nil {
		t.Errorf("a recovery has closed %q", closed)
	}
}

// enrolAll starts a job whose last node is a spare.
func (c *cluster) enrolAll() (wrappers []*Seat) {
	for rank, h := range c.hosts {
		wrappers = append(wrappers, c.newSeat(nil))
		h.Enrol(wrappers[rank], &wire.Enrol{Join: c.place(rank), Spares: 1, MaxRestarts: 1})
		c.settle()
	}
	c.pass(time.Second)
	return wrappers
}

func (c *cluster) isStopped(wrapper *Seat) bool {
	return c.newestOrder(wrapper, func(order *wire.Order) bool { return order.Stop }) != nil
}

func TestWhichFaultsEndAGeneration(t *testing.T) {
	type step func(ranks []*Seat)
	raise := func(cause wire.Cause) step {
		return func(ranks []*Seat) {
			ranks[0].Group.Tell(func(m *epoch.Machine) { m.Raised(0, wire.Fault{Cause: cause}) })
		}
	}
	recoverAll := func(ranks []*Seat) {
		for _, seat := range ranks {
			seat.Group.Tell(func(m *epoch.Machine) { m.Recover(0, false) })
		}
	}
	for name, test := range map[string]struct {
		steps              []step
		atOnce, eventually bool
	}{
		"a lost rank":                  {[]step{raise(wire.RankLost)}, true, true},
		"an abort that is ignored":     {[]step{raise(wire.Aborted)}, false, true},
		"a recovery":                   {[]step{raise(wire.Aborted), recoverAll}, false, false},
		"a lost rank after a recovery": {[]step{raise(wire.Aborted), recoverAll, raise(wire.RankLost)}, true, true},
	} {
		c := newCluster(t, "a", "b", "c")
		wrappers := c.enrolAll()
		var ranks []*Seat
		for rank, h := range c.hosts[:2] {
			ranks = append(ranks, h.join(wire.Join{Job: job.Launch("job", 1), Rank: rank, Size: 2, LocalSize: 1, Timeout: startTimeout}))
		}
		for _, step := range test.steps {
			step(ranks)
			c.pass(tickEvery)
		}
		atOnce := c.isStopped(wrappers[1])
		c.pass(2 * deadAfter)
		if eventually := c.isStopped(wrappers[1]); atOnce != test.atOnce || eventually != test.eventually || c.hosts[0].faults == nil {
			t.Errorf("after %s: stopped at once %v, and later %v; logged %v", name, atOnce, eventually, c.hosts[0].faults)
		}
	}
}

func TestARestartBlamesACrashAlthoughItsVictimsExitIsHeardFirst(t *testing.T) {
	c := newCluster(t, "a", "b", "c")
	wrappers := c.enrolAll()
	var ranks []*Seat
	for rank, h := range c.hosts[:2] {
		ranks = append(ranks, h.join(wire.Join{Job: job.Launch("job", 1), Rank: rank, Size: 2, LocalSize: 1, Timeout: startTimeout}))
	}
	c.hosts[0].leave(ranks[0], Departure{Fate: "was killed"})
	c.pass(tickEvery)
	c.hosts[1].exit(wrappers[1], wire.Exit{}, 1)
	c.pass(tickEvery)
	c.hosts[0].exit(wrappers[0], wire.Exit{Ordered: true}, 137)
	c.pass(deadAfter)
	if history := c.hosts[0].status(true).Restarts.History; len(history) != 1 || !strings.Contains(history[0], "rank 0 (a) was killed") {
		t.Errorf("the restarts were %q", history)
	}
}

func TestARestartedRankLearnsThatItsJobHasEnded(t *testing.T) {
	c := newCluster(t, "a", "b")
	a, b := c.hosts[0], c.hosts[1]
	seats := c.joinAll(func(join *wire.Join) { join.MinRanks = 1 })
	b.leave(seats[1], Departure{Fate: "was killed"})
	a.leave(seats[0], closed)
	a.die()
	late := b.join(*seats[1].Join)
	c.pass(deadAfter + HoldFor)
	c.wantRefusal(late, "the job has ended, so there is no group to join: the daemon on a has exited")
}

func TestASpareTakesThePlaceOfALostNode(t *testing.T) {
	c := newCluster(t, "a", "b", "c")
	wrappers := c.enrolAll()
	isStart := func(order *wire.Order) bool { return order.Start != nil }
	wantStarted := func(restarts int, hosts ...string) {
		t.Helper()
		for i, h := range c.hosts {
			order := c.newestOrder(wrappers[i], isStart)
			runs := order != nil && order.Start.Restarts == restarts
			if runs != slices.Contains(hosts, h.Host) || (runs && !slices.Equal(order.Start.Hosts, hosts)) {
				t.Fatalf("want ranks on %v after %d restarts; %s was last told %+v", hosts, restarts, h.Host, order)
			}
		}
	}
	wantStarted(0, "a", "b")

	c.hosts[1].die()
	c.pass(wire.TermWithin / 2)
	if !c.isStopped(wrappers[0]) {
		t.Fatal("the rank on a was not stopped")
	}
	c.hosts[0].exit(wrappers[0], wire.Exit{Ordered: true}, 0)
	c.pass(3 * deadAfter)
	wantStarted(1, "a", "c")

	for _, i := range []int{0, 2} {
		c.hosts[i].exit(wrappers[i], wire.Exit{}, 0)
	}
	c.pass(deadAfter)
	for _, i := range []int{0, 2} {
		if order := c.newestOrder(wrappers[i], func(order *wire.Order) bool { return order.End != nil }); order == nil || order.End.Code != 0 {
			t.Errorf("the wrapper on %s was let go with %+v", c.hosts[i].Host, order)
		}
	}
}

func TestOnlyAWrapperEnrolsAndOnlyOnce(t *testing.T) {
	c := newCluster(t, "a", "b")
	a, wrapper := c.hosts[0], c.newSeat(nil)
	a.Enrol(wrapper, &wire.Enrol{Join: c.place(0)})
	c.settle()
	if refusal := c.refusal(wrapper); refusal != "" {
		t.Fatal(refusal)
	}
	for _, seat := range []*Seat{wrapper, c.newSeat(new(c.place(1)))} {
		a.Enrol(seat, &wire.Enrol{Join: c.place(1)})
		c.settle()
		c.wantRefusal(seat, "this daemon cannot restart the job")
	}
}
