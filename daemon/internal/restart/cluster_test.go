package restart_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/ringd/ringd/daemon/internal/restart"
	"github.com/ringd/ringd/internal/wire"
)

const (
	deadAfter, giveUpAfter = 3 * time.Second, 2 * time.Minute
	step, tickEvery        = 10 * time.Millisecond, 100 * time.Millisecond
	none                   = -1
)

// cluster runs machines in simulated time, with wrappers that keep the rules of the real ones. After each step it checks
// that no two generations run.
type cluster struct {
	*testing.T
	random *rand.Rand
	now    time.Duration
	nodes  []*node
	mail   []letter
	boots  uint64
	// loss is the share of messages that vanish, and lag the longest that one takes.
	loss float64
	lag  time.Duration
	// newest is the highest generation that has run, and plans has each as some node has first seen it.
	newest int
	plans  map[int]*restart.Plan
}

type letter struct {
	from, to wire.Node
	side     int
	encoded  []byte
	due      time.Duration
}

type node struct {
	*cluster
	index   int
	daemon  wire.Node
	machine *restart.Machine
	// side is its part of the network. The clock has its own origin, and runs up to 1% fast.
	side   int
	origin time.Duration
	rate   float64
	// A frozen daemon has a live wrapper. On a frozen node, nothing runs.
	daemonFrozen, frozen, exited bool
	replacedAt, tickedAt, ran    time.Duration
	tasks                        int
	// generation is that of its ranks, which end at stopAt if that is set.
	generation, started, finished int
	lease, stopAt                 time.Duration
	// Until savesUntil its ranks are saving, and end only if their lease runs out. torn counts when that has happened.
	savesUntil time.Duration
	torn       int
}

func newCluster(t *testing.T, seed uint64, nodes, spares, maxRestarts int) *cluster {
	c := &cluster{T: t, random: rand.New(rand.NewPCG(seed, 0)), lag: step, plans: map[int]*restart.Plan{}}
	var listed []restart.Node
	for i := range nodes {
		n := &node{cluster: c, index: i, tasks: 2, generation: none, started: none, finished: none,
			origin: time.Second + time.Duration(c.random.Int64N(int64(time.Hour))), rate: 1 + c.random.Float64()/100}
		n.boot()
		c.nodes, listed = append(c.nodes, n), append(listed, restart.Node{Daemon: n.daemon, Tasks: n.tasks})
	}
	plan, err := restart.First(listed, wire.Enrol{Spares: spares, MaxRestarts: maxRestarts})
	if err != nil {
		t.Fatal(err)
	}
	for _, n := range c.nodes {
		n.start(plan)
	}
	return c
}

func (n *node) boot() {
	n.boots++
	n.daemon = wire.Node{Boot: n.boots, Host: fmt.Sprint("node", n.index)}
}

func (n *node) start(plan *restart.Plan) {
	n.machine = restart.New(restart.Config{Node: n.index, Daemon: n.daemon, DeadAfter: deadAfter, GiveUpAfter: giveUpAfter, Clock: n.clock},
		plan, restart.Local{Tasks: n.tasks}, n.ran)
	n.replacedAt, n.daemonFrozen, n.started, n.finished = 0, false, none, none
}

func (n *node) clock() time.Duration { return n.origin + time.Duration(float64(n.now)*n.rate) }

func (n *node) listens() bool { return !n.frozen && !n.daemonFrozen && !n.exited && n.replacedAt == 0 }

// trains allows for a wrapper that looks at the lease late.
func (n *node) trains() bool {
	return n.generation != none && !n.frozen && n.clock() < n.lease+2*tickEvery
}

func (n *node) isSaving() bool { return n.generation != none && n.stopAt != 0 && n.now < n.savesUntil }

func (n *node) killDaemon() {
	if !n.exited && n.replacedAt == 0 && !n.frozen {
		n.boot()
		n.generation, n.replacedAt = none, n.now+tickEvery
	}
}

func (n *node) failRank() {
	if n.generation == n.machine.Plan().Generation && n.listens() {
		n.machine.Fail(restart.Failure{Certainty: restart.Struck, Node: n.index, Code: 7, Message: "a rank on " + n.daemon.Host + " failed"})
	}
}

func (n *node) finish() {
	if n.trains() && n.stopAt == 0 {
		n.finished, n.generation = n.generation, none
	}
}

func (n *node) step() {
	if n.replacedAt != 0 && n.now >= n.replacedAt && !n.frozen {
		n.start(n.machine.Plan())
	}
	if n.stopAt != 0 && n.now >= n.stopAt && !n.frozen && (!n.isSaving() || n.clock() >= n.lease) {
		if n.isSaving() {
			n.torn++
		}
		n.generation, n.stopAt, n.savesUntil = none, 0, 0
	}
	if !n.listens() {
		return
	}
	m := n.machine
	if n.now-n.tickedAt >= tickEvery {
		n.ran, n.tickedAt = n.ran+min(n.now-n.tickedAt, 2*tickEvery), n.now
		m.Tick(n.ran)
		for _, watched := range m.Watched() {
			host := n.nodes[slices.IndexFunc(n.nodes, func(other *node) bool { return other.daemon.Host == watched.Host })]
			if host.side == n.side && (host.exited || host.daemon.Boot != watched.Boot) {
				m.Gone(watched.Boot)
			}
		}
	}
	n.command()
	m.Observe(restart.Local{Tasks: n.tasks, Running: n.generation != none, Saving: n.isSaving(), Done: n.finished == m.Plan().Generation})
	for _, envelope := range m.Outbox() {
		encoded, err := wire.Marshal(envelope.Message)
		if err != nil {
			n.Fatal(err)
		}
		if n.random.Float64() >= n.loss {
			n.mail = append(n.mail, letter{n.daemon, envelope.To, n.side, encoded, n.now + time.Duration(n.random.Int64N(int64(n.lag)))})
		}
	}
	n.exited = m.Outcome() != nil && n.generation == none
}

func (n *node) command() {
	m, plan := n.machine, n.machine.Plan()
	if first, seen := n.plans[plan.Generation]; !seen {
		n.plans[plan.Generation] = plan
	} else if first != plan && (!slices.Equal(first.Places, plan.Places) || (first.End == nil) != (plan.End == nil)) {
		n.Fatalf("at %v, generation %d has two plans: %+v and %+v", n.now, plan.Generation, first, plan)
	}
	switch {
	case n.generation == none && n.started != plan.Generation && !m.Ending() && m.Lease() > n.clock():
		n.generation, n.started, n.lease, n.stopAt = plan.Generation, plan.Generation, m.Lease(), 0
	case n.generation == plan.Generation && n.isSaving():
		n.lease = max(n.lease, m.Reprieve())
	case n.generation == none || n.stopAt != 0:
	case n.generation != plan.Generation || m.Ending():
		n.stopAt = n.now + step + time.Duration(n.random.Int64N(int64(time.Second)))
	default:
		n.lease = m.Lease()
	}
}

func (c *cluster) deliver() {
	c.mail = slices.DeleteFunc(c.mail, func(l letter) bool {
		index := slices.IndexFunc(c.nodes, func(n *node) bool { return n.daemon.Boot == l.to.Boot })
		if index < 0 || c.nodes[index].exited || c.nodes[index].side != l.side {
			return true
		}
		if l.due > c.now || !c.nodes[index].listens() {
			return false
		}
		var message restart.Message
		if err := wire.Unmarshal(l.encoded, &message); err != nil {
			c.Fatal(err)
		}
		c.nodes[index].machine.Hear(l.from, &message)
		return true
	})
}

// run returns how long it took until done held, or else the limit.
func (c *cluster) run(limit time.Duration, done func() bool) time.Duration {
	began := c.now
	for c.now-began < limit && (done == nil || !done()) {
		c.now += step
		c.deliver()
		for _, n := range c.nodes {
			n.step()
			if n.trains() {
				c.newest = max(c.newest, n.generation)
			}
		}
		for _, n := range c.nodes {
			if n.trains() && n.generation < c.newest {
				c.Fatalf("at %v, %s runs generation %d, although %d has begun", c.now, n.daemon.Host, n.generation, c.newest)
			}
		}
	}
	return c.now - began
}

func (c *cluster) await(what string, limit time.Duration, done func() bool) {
	c.Helper()
	c.run(limit, done)
	if !done() {
		for _, n := range c.nodes {
			c.Logf("%s: ranks of %d, ending %v, outcome %v, %+v", n.daemon.Host, n.generation, n.machine.Ending(), n.machine.Outcome(), n.machine.Status())
		}
		c.Fatalf("at %v: no %s within %v", c.now, what, limit)
	}
}

// holders lists the nodes of a generation once all of them train.
func (c *cluster) holders(generation int) (nodes []int) {
	if plan := c.plans[generation]; plan != nil {
		for _, place := range plan.Places {
			if n := c.nodes[place.Node]; n.generation != generation || !n.trains() {
				return nil
			}
			nodes = append(nodes, place.Node)
		}
	}
	return nodes
}

func (c *cluster) awaitGeneration(generation int, limit time.Duration, want ...int) {
	c.Helper()
	c.await(fmt.Sprintf("generation %d on %v", generation, want), limit, func() bool { return slices.Equal(c.holders(generation), want) })
}

func (c *cluster) allExited() bool {
	return !slices.ContainsFunc(c.nodes, func(n *node) bool { return !n.exited })
}

func (c *cluster) finishAll() {
	for _, n := range c.nodes {
		n.finish()
	}
}

// code is the launcher's, which takes the highest.
func (c *cluster) code() (code int) {
	for _, n := range c.nodes {
		code = max(code, n.machine.Outcome().Code)
	}
	return code
}
