package epoch

import (
	"cmp"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/testbed/fixture"
	"github.com/ringd/ringd/internal/wire"
)

const (
	deadAfter = 10 * time.Second
	tickEvery = 100 * time.Millisecond
)

// cluster runs the machines of one epoch in simulated time.
type cluster struct {
	layout *wire.Layout
	nodes  []*node
	ranks  []*rank
	chance *rand.Rand
	now    time.Duration
	timers []timer
	// recovers makes ranks ask for the next epoch as soon as they hear of a fault.
	recovers bool
	warnings []string
	surveys  int
	wrongMTU bool
}

type timer struct {
	at  time.Duration
	run func()
}

type node struct {
	*Machine
	*cluster
	index int
	// killed refuses connections. A node that is cut off has been so since cutAt.
	killed, cut bool
	cutAt       time.Duration
	watched     map[int]liveness.State
	limit       uint64
	sealed      bool
	logged      []wire.Fault
	next        *wire.Layout
}

type rank struct {
	*node
	id, local int
	progress  Progress
	call      *plan.Signature
	view      wire.View
	excluded  *wire.Fault
	movedOn   bool
	where     wire.Whereabouts
}

func newCluster(t testing.TB, seed uint64, minRanks int, ranksPerNode ...int) *cluster {
	c := &cluster{layout: fixture.Layout(ranksPerNode...), chance: rand.New(rand.NewPCG(seed, 0))}
	c.layout.MinRanks = minRanks
	for index, locals := range ranksPerNode {
		n, first := &node{cluster: c, index: index, watched: map[int]liveness.State{}, limit: math.MaxUint64}, len(c.ranks)
		for local := range locals {
			c.ranks = append(c.ranks, &rank{node: n, id: first + local, local: local})
		}
		n.Machine = New(Config{Layout: c.layout, Topology: fixture.Topology(t, c.layout, index), DeadAfter: deadAfter, MayWarn: func() bool { return true },
			Progress: func(local int) Progress { return c.ranks[first+local].progress }}, 0, slices.Repeat([]bool{true}, locals))
		c.nodes = append(c.nodes, n)
	}
	for _, n := range c.nodes {
		n.tell(n.tick)
	}
	return c
}

func (c *cluster) after(delay time.Duration, run func()) {
	index, _ := slices.BinarySearchFunc(c.timers, c.now+delay+1, func(t timer, at time.Duration) int { return cmp.Compare(t.at, at) })
	c.timers = slices.Insert(c.timers, index, timer{c.now + delay, run})
}

func (c *cluster) run(duration time.Duration) {
	end := c.now + duration
	for len(c.timers) > 0 && c.timers[0].at <= end {
		next := c.timers[0]
		c.timers, c.now = c.timers[1:], next.at
		next.run()
	}
	c.now = end
}

func (n *node) later(delay time.Duration, event func()) { n.after(delay, func() { n.tell(event) }) }

func (n *node) latency() time.Duration {
	return time.Duration(1+n.chance.IntN(3000)) * time.Microsecond
}

func (n *node) reaches(other *node) bool { return other == n || (!other.killed && n.cut == other.cut) }

func (n *node) tick() {
	n.Tick(n.cluster.now)
	for _, index := range slices.Sorted(maps.Keys(n.watched)) {
		other, found := n.nodes[index], liveness.Alive
		if other.killed && n.cut == other.cut {
			found = liveness.Gone
		} else if !n.reaches(other) && n.cluster.now-max(n.cutAt, other.cutAt) >= deadAfter {
			found = liveness.Silent
		}
		if found != n.watched[index] {
			n.watched[index] = found
			n.Judged(index, found)
		}
	}
	n.later(tickEvery, n.tick)
}

func (n *node) localRanks() []*rank {
	first := n.Topology.First[n.index]
	return n.ranks[first : first+n.Topology.Locals()]
}

func (n *node) tell(event func()) {
	if n.killed {
		return
	}
	event()
	for action := n.Next(); action != nil; action = n.Next() {
		n.perform(action)
	}
}

func (n *node) deliver(to *node, message Message) {
	n.after(n.latency(), func() {
		if n.cut == to.cut {
			to.tell(func() { to.Hear(n.index, &message) })
		}
	})
}

func (n *node) perform(action Action) {
	switch a := action.(type) {
	case Send:
		n.deliver(n.nodes[n.layout.NodeIndex(a.To.Boot)], a.Message)
	case Watch:
		maps.DeleteFunc(n.watched, func(index int, _ liveness.State) bool { return !slices.Contains(a.Nodes, index) })
		for _, index := range a.Nodes {
			n.watched[index] = max(n.watched[index], liveness.Alive)
		}
	case Show:
		for _, r := range n.localRanks() {
			r.view = *a.View
			if n.recovers && len(a.View.Faults) > 0 {
				n.after(n.latency(), r.recover)
			}
		}
	case Expel:
		n.localRanks()[a.Local].excluded = a.Fault
	case Limit:
		n.limit = min(n.limit, a.Seq)
	case Seal:
		n.sealed = true
	case Faulted:
		n.logged = append(n.logged, *a.Fault)
	case Warn:
		n.warnings = append(n.warnings, a.Text)
	case After:
		n.later(a.Delay, a.Then)
	case Survey:
		n.surveys++
		n.later(n.latency(), func() { a.Then(n.survey(a.OfStall)) })
	case Probe:
		switch other := n.nodes[a.Node]; {
		case n.cut != other.cut:
			n.later(a.Within, func() { a.Then(liveness.Silent, nil) })
		case other.killed:
			n.later(n.latency(), func() { a.Then(liveness.Gone, nil) })
		default:
			n.later(n.latency(), func() { a.Then(liveness.Alive, other.State()) })
		}
	case Examine:
		reached := n.reaches(n.nodes[a.Node])
		n.later(a.Within, func() { a.Then(reached, reached && !n.wrongMTU) })
	case Diagnose:
		found := diagnose.NewJob([]wire.GroupStatus{*n.Status(n.survey(false))}, nil).Behind(a.Ranks)
		n.later(n.latency(), func() { a.Then(&found) })
	case Inquire:
		var answers []wire.Whereabouts
		for _, id := range a.Ranks {
			answers = append(answers, n.ranks[id].where)
		}
		n.later(n.latency(), func() { a.Then(answers) })
	case Flush:
		n.later(n.latency(), a.Then)
	case Install:
		n.next = a.Layout
		for _, r := range n.localRanks() {
			r.movedOn = slices.Contains(a.Layout.IDs(), r.id) && r.isPresent() && n.MoveOn(r.local)
		}
		a.Then()
	case Resign:
		for _, index := range a.Neighbours {
			n.deliver(n.nodes[index], Message{State: a.State})
		}
	case Retire:
		clear(n.watched)
	}
}

func (n *node) survey(ofStall bool) (reports []wire.NodeReport) {
	for _, other := range n.nodes {
		if !n.reaches(other) || other.retired {
			continue
		}
		if ofStall {
			other.SurveyedBy(n.index)
		}
		report := wire.NodeReport{Node: other.index}
		for _, r := range other.localRanks() {
			if r.isPresent() {
				report.Ranks = append(report.Ranks, r.report())
			}
		}
		reports = append(reports, report)
	}
	return reports
}

func (r *rank) isPresent() bool { return r.members[r.local].present }

func (r *rank) report() wire.RankReport {
	report := wire.RankReport{Finished: r.progress.Finished, Pending: r.call}
	r.Complete(r.local, &report)
	return report
}

// act is an event that only a rank which is still there can cause.
func (r *rank) act(event func()) {
	if r.isPresent() && !r.progress.Stopped {
		r.tell(event)
	}
}

func (r *rank) enter(count uint64) {
	r.call = &plan.Signature{Seq: r.progress.Finished, Kind: plan.AllReduce, DType: kernel.Float32, Op: kernel.Sum, Count: count}
	r.progress.Started = r.progress.Finished + 1
}

func (r *rank) stop() { r.progress.Stopped = true }

func (r *rank) die() { r.act(func() { r.Departed(r.local, "was killed", false) }) }

func (r *rank) complain(cause wire.Cause, from uint64) {
	fault := r.layout.Blame(r.id, cause, "complained")
	fault.From = from
	r.act(func() { r.Raised(r.local, fault) })
}

// recover does as a client would: the fault that it has met ends the epoch first.
func (r *rank) recover() {
	if first := r.view.Faults.First(); first != nil && !r.members[r.local].recovering {
		r.act(func() {
			r.Raised(r.local, *first)
			r.Recover(r.local, true)
		})
	}
}

func (n *node) cutOff() { n.cut, n.cutAt = true, n.cluster.now }
