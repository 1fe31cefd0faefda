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

// The cluster itself checks that two generations never run at once. Once all is well again, the job must end on all nodes.
func TestRandomFailures(t *testing.T) {
	restarts, finished := 0, 0
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed-", seed), func(t *testing.T) {
			nodes := 2 + int(seed%6)
			c := newCluster(t, seed, nodes, max(nodes/2-int(seed/6%2), 1), 100)
			for range 25 {
				c.strike()
				c.run(time.Duration(c.random.Int64N(int64(2*deadAfter)))>>c.random.IntN(4), nil)
			}
			c.heal()
			c.run(3*afterSilence, nil)
			c.await("end", giveUpAfter+time.Minute, func() bool {
				if c.holders(c.newest) != nil {
					c.finishAll()
				}
				return c.allExited()
			})
			last := c.plans[len(c.plans)-1]
			if succeeded := last.End != nil && last.End.Code == 0; succeeded {
				finished++
			} else if c.code() == 0 {
				t.Error("a job that has not finished has ended with 0")
			}
			restarts += c.newest
		})
	}
	t.Logf("%d restarts; %d of %d jobs have finished", restarts, finished, *seeds)
	if restarts < int(*seeds) || finished < int(*seeds)/5 {
		t.Error("too few jobs have got far enough to show anything")
	}
}

func (c *cluster) strike() {
	n := c.nodes[c.random.IntN(len(c.nodes))]
	switch c.random.IntN(14) {
	case 0, 1, 2:
		n.failRank()
	case 3:
		n.killDaemon()
	case 4:
		n.side = 1 + n.index
	case 5:
		for _, n := range c.nodes {
			n.side = c.random.IntN(2)
		}
	case 6:
		n.frozen = true
	case 7:
		n.daemonFrozen = true
	case 8:
		c.loss, c.lag = c.random.Float64()/2, step+time.Duration(c.random.Int64N(int64(deadAfter)))
	default:
		c.heal()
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
