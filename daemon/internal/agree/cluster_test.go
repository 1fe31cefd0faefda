package agree

import (
	"cmp"
	"reflect"
	"slices"
	"testing"
)

// cluster is the stage for the scenarios. Node i has the one rank i, and time passes only on request.
type cluster struct {
	t        *testing.T
	machines []*Machine
	lost     func(from int, envelope Envelope) bool
	dead     []int
	sent     int
}

func newCluster(t *testing.T, nodes int) *cluster {
	c := &cluster{t: t}
	for node := range nodes {
		c.machines = append(c.machines, New(node, nodes))
	}
	return c
}

func upTo(count int) []int {
	nodes := make([]int, count)
	for i := range nodes {
		nodes[i] = i
	}
	return nodes
}

func (c *cluster) report(node int, report Report) {
	c.t.Helper()
	if err := c.machines[node].Ready(report); err != nil {
		c.t.Fatal(err)
	}
}

func (c *cluster) ready(nodes ...int) {
	c.t.Helper()
	for _, node := range nodes {
		c.report(node, Report{Ranks: []int{node}})
	}
}

// kill stops nodes, and tells the others at once.
func (c *cluster) kill(nodes ...int) {
	c.dead = append(c.dead, nodes...)
	for _, machine := range c.machines {
		for _, node := range nodes {
			machine.Suspect(node)
		}
	}
}

// hop delivers the messages that are under way, but not the answers. It says whether there were any.
func (c *cluster) hop() bool {
	c.t.Helper()
	type posted struct {
		Envelope
		from int
	}
	var underWay []posted
	for from, machine := range c.machines {
		for _, envelope := range machine.Outbox() {
			underWay = append(underWay, posted{envelope, from})
		}
	}
	// A prepare overtakes a rival's accept, which is the order that keeps a duel going.
	slices.SortStableFunc(underWay, func(a, b posted) int { return cmp.Compare(a.Message.Kind, b.Message.Kind) })
	for _, p := range underWay {
		if slices.Contains(c.dead, p.from) || slices.Contains(c.dead, p.To) || c.lost != nil && c.lost(p.from, p.Envelope) {
			continue
		}
		if err := c.machines[p.To].Step(p.from, p.Message); err != nil {
			c.t.Fatal(err)
		}
	}
	c.sent += len(underWay)
	return len(underWay) > 0
}

func (c *cluster) deliver() {
	c.t.Helper()
	for hops := 0; c.hop(); hops++ {
		if hops > 100 {
			c.t.Fatal("the machines never fall silent")
		}
	}
}

func (c *cluster) tick() {
	for _, machine := range c.machines {
		machine.Tick()
	}
}

func (c *cluster) wait(ticks int) {
	c.t.Helper()
	for range ticks {
		c.tick()
		c.deliver()
	}
}

func (c *cluster) expect(want Decision, nodes ...int) {
	c.t.Helper()
	for _, node := range nodes {
		if got, decided := c.machines[node].Decided(); !decided || !reflect.DeepEqual(got, want) {
			c.t.Fatalf("node %d: Decided() = %+v, %v; want %+v", node, got, decided, want)
		}
	}
}

func (c *cluster) expectUndecided(nodes ...int) {
	c.t.Helper()
	for _, node := range nodes {
		if got, decided := c.machines[node].Decided(); decided {
			c.t.Fatalf("node %d has decided on %+v", node, got)
		}
	}
}

func (c *cluster) expectNodes(what string, got []int, want ...int) {
	c.t.Helper()
	if !slices.Equal(got, want) {
		c.t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func survivors(nodes ...int) Decision {
	var decision Decision
	for _, node := range nodes {
		decision.Survivors = append(decision.Survivors, Survivor{Node: node, Ranks: []int{node}})
	}
	return decision
}
