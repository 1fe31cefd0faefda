package restart_test

import (
	"flag"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/ringd/ringd/daemon/internal/restart"
	"github.com/ringd/ringd/internal/wire"
)

var seeds = flag.Uint64("seeds", 60, "how many random jobs to simulate")

// simulate strikes a job at random, then lets it end. The cluster itself checks that two generations never run at once.
func simulate(t *testing.T, strike func(c *cluster, spares int), check func(c *cluster, hasFinished bool)) {
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed-", seed), func(t *testing.T) {
			nodes := 2 + int(seed%6)
			spares := max(nodes/2-int(seed/6%2), 1)
			c := newCluster(t, seed, nodes, spares, 100)
			c.await("start", time.Second, func() bool { return c.holders(0) != nil })
			c.nodes[0].failRank()
			for range 25 {
				if c.random.IntN(3) == 0 {
					c.nodes[c.random.IntN(nodes)].savesUntil = c.now + time.Duration(c.random.Int64N(int64(5*deadAfter)))
				}
				strike(c, spares)
				c.run(time.Duration(c.random.Int64N(int64(2*deadAfter)))>>c.random.IntN(4), nil)
			}
			c.heal()
			c.run(5*afterSilence, nil)
			c.await("end", giveUpAfter+time.Minute, func() bool {
				if c.holders(c.newest) != nil {
					c.finishAll()
				}
				return c.allExited()
			})
			last := c.plans[len(c.plans)-1]
			check(c, last.End != nil && last.End.Code == 0)
		})
	}
}

func TestAJobFinishesIfFaultsLeaveAMajorityAndEnoughSpares(t *testing.T) {
	simulate(t, func(c *cluster, spares int) {
		// Any rank may fail, but only some nodes. Those begin at a random place, and so may include the leader.
		unlucky := min(spares, (len(c.nodes)-1)/2)
		switch first := int(c.nodes[0].origin); {
		case unlucky == 0 || c.random.IntN(4) == 0:
			c.nodes[c.random.IntN(len(c.nodes))].failRank()
		case c.random.IntN(3) == 0:
			c.heal()
		default:
			c.nodes[(first+c.random.IntN(unlucky))%len(c.nodes)].strike()
		}
		c.loss, c.lag = c.random.Float64()/10, step+time.Duration(c.random.Int64N(int64(deadAfter/20)))
	}, func(c *cluster, hasFinished bool) {
		if !hasFinished || c.code() != 0 || c.newest == 0 {
			c.Errorf("after %d restarts, the job has ended with %d: %+v", c.newest, c.code(), c.plans[len(c.plans)-1].End)
		}
	})
}

func TestAJobThatDoesNotFinishNeverEndsWithZero(t *testing.T) {
	simulate(t, func(c *cluster, _ int) {
		n := c.nodes[c.random.IntN(len(c.nodes))]
		switch c.random.IntN(14) {
		case 0, 1, 2:
			n.failRank()
		case 3, 4, 5, 6:
			n.strike()
		case 7:
			for _, n := range c.nodes {
				n.side = c.random.IntN(2)
			}
		case 8:
			c.loss, c.lag = c.random.Float64()/2, step+time.Duration(c.random.Int64N(int64(deadAfter)))
		default:
			c.heal()
		}
	}, func(c *cluster, hasFinished bool) {
		if !hasFinished && c.code() == 0 {
			c.Error("it has ended with 0")
		}
	})
}

func (n *node) strike() {
	switch n.random.IntN(4) {
	case 0:
		n.killDaemon()
	case 1:
		n.side = 1 + n.index
	case 2:
		n.frozen = true
	case 3:
		n.daemonFrozen = true
	}
}

func (c *cluster) heal() {
	c.loss, c.lag = 0, step
	for _, n := range c.nodes {
		n.side, n.frozen, n.daemonFrozen = 0, false, false
	}
}

func FuzzHear(f *testing.F) {
	for _, l := range slices.Concat(traffic(0), traffic(deadAfter)) {
		f.Add(l)
	}
	f.Fuzz(func(t *testing.T, encoded []byte) {
		var message restart.Message
		if wire.Unmarshal(encoded, &message) != nil {
			return
		}
		c := newCluster(t, 1, 3, 1, 3)
		for _, n := range c.nodes {
			n.machine.Hear(c.nodes[0].daemon, &message)
			n.machine.Tick(tickEvery)
			if plan := n.machine.Plan(); plan.Validate(n.index) != nil {
				t.Errorf("it has taken %+v", plan)
			}
		}
	})
}

// traffic returns what a job sends after its first node has failed, and then been cut off for a time.
func traffic(cutFor time.Duration) (messages [][]byte) {
	c := newCluster(new(testing.T), 1, 3, 1, 3)
	c.run(time.Second, nil)
	c.nodes[0].failRank()
	c.nodes[0].side = 1
	c.run(2*cutFor, nil)
	c.heal()
	c.run(time.Second, func() bool {
		for _, l := range c.mail {
			messages = append(messages, l.encoded)
		}
		return len(messages) > 20
	})
	return messages
}
