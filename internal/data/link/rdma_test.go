package link

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/rdma"
	"github.com/ringd/ringd/internal/data/rdma/rdmatest"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/testbed/fixture"
	"github.com/ringd/ringd/internal/wire"
	"github.com/ringd/ringd/ring"
)

// cluster is nodes of one lane each, on a fake fabric and socket pairs. A node that has found nothing to do sleeps as
// a real one does, so a lost wake-up is a hang.
type cluster struct {
	*rdmatest.Fabric
	nodes  []*node
	linked map[[2]int]bool
	// impassable is what the first node to ask for a link is told with it.
	impassable wire.Impassable
	sockets    func(testing.TB) (near, far *os.File)
}

type node struct {
	*Set
	cluster  *cluster
	topology *plan.Topology
	pump     *ring.Pump
	window   []byte
	sealed   atomic.Uint64
	routes   []wire.LinkRoute
	errors   []error
	finished int
	// quitsAt is a number of steps after which the node destroys its queue pairs, without a word.
	quitsAt      int
	asleep, gone bool
}

func (n *node) Routed(route wire.LinkRoute)               { n.routes = append(n.routes, route) }
func (n *node) Broken(_ wire.LinkID, _ uint64, err error) { n.errors = append(n.errors, err) }

func (n *node) Ask(id wire.LinkID, _ int) {
	c, self := n.cluster, n.topology.Self
	if pair := [2]int{min(self, id.Peer), max(self, id.Peer)}; !c.linked[pair] {
		c.linked[pair] = true
		near, far := c.sockets(c)
		n.Give(wire.LinkNews{ID: id, State: wire.LinkOpen, Impassable: c.impassable}, near)
		c.nodes[id.Peer].Give(wire.LinkNews{ID: wire.LinkID{Peer: self}, State: wire.LinkOpen}, far)
	}
}

// newCluster gives node n the devices an and bn, on two rails. adjust may take them away.
func newCluster(t testing.TB, random *rand.Rand, nodes int, adjust func(node int, config *rdma.Config)) *cluster {
	return newClusterOf(t, random, fixture.Layout(slices.Repeat([]int{1}, nodes)...), 16<<20, adjust)
}

func newClusterOf(t testing.TB, random *rand.Rand, layout *wire.Layout, windowBytes int, adjust func(node int, config *rdma.Config)) *cluster {
	c := &cluster{Fabric: rdmatest.New(t, random), linked: map[[2]int]bool{}, sockets: fixture.Sockets}
	for self := range layout.Nodes {
		n := &node{cluster: c, topology: fixture.Topology(t, layout, self), window: make([]byte, windowBytes), quitsAt: -1}
		n.Set, layout.Nodes[self].RDMA = NewSet(n, new(atomic.Uint64)), true
		config := rdma.Config{Layout: layout, Node: self, Window: n.window, Sealed: &n.sealed, Counters: new([shm.MaxLinks]shm.LinkCounters), Open: c.Open,
			RDMA: wire.RDMA{DeadAfter: time.Hour, Ports: []wire.Port{rdmatest.Port(fmt.Sprint("a", self), "a"), rdmatest.Port(fmt.Sprint("b", self), "b")}}}
		if adjust != nil {
			adjust(self, &config)
		}
		if layout.Nodes[self].RDMA {
			n.UseRDMA(config)
		}
		n.pump = ring.NewPump(n.topology, 7, n.Network(0))
		t.Cleanup(n.Close)
		c.nodes = append(c.nodes, n)
	}
	return c
}

func withoutRDMA(node int, config *rdma.Config) { config.Layout.Nodes[node].RDMA = false }

// add starts a call's first step, at a place in the window.
func (n *node) add(signature plan.Signature, at int, random *rand.Rand) []byte {
	step := ring.Step{Number: signature.Seq, Signature: signature}
	step.Plan.Make(n.topology, &signature)
	_, count := step.Plan.Span(0)
	step.Data = n.window[at:][:count*step.Plan.Pieces*step.Plan.Carried.Size()]
	if random != nil {
		for i := 0; i < len(step.Data); i += 8 {
			*(*float64)(unsafe.Pointer(&step.Data[i])) = math.Ldexp(random.Float64()-0.5, random.IntN(40))
		}
	}
	n.pump.Add(&step)
	return step.Data
}

func (n *node) advance() bool {
	n.Tend()
	moved := n.pump.Advance()
	for _, ok := n.pump.Finished(); ok; _, ok = n.pump.Finished() {
		n.finished++
		if n.finished == n.quitsAt {
			n.adapter.Close()
			n.gone = true
		}
	}
	return moved
}

// turn reports whether the node was awake.
func (n *node) turn() bool {
	if n.gone {
		return false
	}
	if n.asleep {
		if ready, _ := unix.Poll(n.polled, 0); ready == 0 && !n.interrupted && !n.hasNews.Load() {
			return false
		}
		n.Wait(0)
	}
	n.asleep = false
	if !n.advance() && !n.gone {
		n.Rearm()
		n.asleep = !n.advance()
		if n.asleep {
			n.Blocked()
		}
	}
	return true
}

// settle runs the nodes and the fabric in random order, until all sleep for good.
func (c *cluster) settle() {
	for _, n := range c.nodes {
		n.asleep = false
	}
	for {
		if pick := c.Random.IntN(len(c.nodes) + 1); pick < len(c.nodes) && c.nodes[pick].turn() {
			continue
		}
		if !c.Step() && !slices.ContainsFunc(c.nodes, (*node).turn) {
			return
		}
	}
}

// run makes seeded calls on all nodes, and returns each node's results by call.
func (c *cluster) run(seed uint64, midway func()) (results [][][]byte) {
	random, at := rand.New(rand.NewPCG(seed, 1)), 0
	results = make([][][]byte, len(c.nodes))
	// Many small calls use up the credit for writes, and large ones that for bytes.
	calls, sizes := 8, []int{1, 600, 4000, 40_000, 250_000}
	if seed%4 == 0 {
		calls, sizes = 600, []int{1, 3, 3, 3, 2100}
	}
	for seq := range calls {
		kind := []plan.Kind{plan.AllReduce, plan.AllReduce, plan.Broadcast, plan.AllGather, plan.ReduceScatter}[random.IntN(5)]
		signature := plan.Signature{Seq: uint64(seq), Kind: kind, DType: kernel.Float64, Op: kernel.Sum, Root: random.Int32N(int32(len(c.nodes))),
			Count: 1 + random.Uint64N(uint64(sizes[random.IntN(len(sizes))]))}
		if kind >= plan.AllGather {
			signature.Count = signature.Count/uint64(len(c.nodes)) + 1
		}
		for self, n := range c.nodes {
			results[self] = append(results[self], n.add(signature, at, random))
		}
		at += len(results[0][seq])
		if seq == calls/2 && midway != nil {
			c.settle()
			midway()
		}
	}
	c.settle()
	return results
}

// check compares the calls that have finished with those over sockets, and reports whether all have.
func (c *cluster) check(seed uint64, midway func()) (whole bool) {
	c.Helper()
	twin := newCluster(c.TB, rand.New(rand.NewPCG(seed, 2)), len(c.nodes), withoutRDMA)
	got, want := c.run(seed, midway), twin.run(seed, nil)
	whole = true
	for self, n := range c.nodes {
		if !slices.EqualFunc(got[self][:n.finished], want[self][:n.finished], bytes.Equal) || twin.nodes[self].finished < len(want[self]) {
			c.Fatalf("seed %d: node %d has other bits than over TCP", seed, self)
		}
		whole = whole && n.finished == len(got[self])
	}
	return whole
}

func (c *cluster) errors() (all []error) {
	for _, n := range c.nodes {
		all = append(all, n.errors...)
	}
	return all
}

func eachSeed(t *testing.T, seeds uint64, test func(t *testing.T, seed uint64, random *rand.Rand)) {
	for seed := range seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { test(t, seed, rand.New(rand.NewPCG(seed, 0))) })
	}
}

func TestRDMAGivesTheBitsOfTCPWhateverIsLate(t *testing.T) {
	eachSeed(t, 24, func(t *testing.T, seed uint64, random *rand.Rand) {
		c := newCluster(t, random, 2+random.IntN(4), func(node int, config *rdma.Config) {
			config.Ports[0].Adaptive = seed%8 < 4
			if node == 2 && seed%3 == 0 {
				withoutRDMA(node, config)
			}
		})
		if !c.check(seed, nil) || len(c.errors()) > 0 || !c.nodes[0].UsesRDMA() {
			t.Fatalf("not all has finished over RDMA: %v", c.errors())
		}
	})
}

func TestLargeChunksLeaveFromTheWindowAndMayBeRoutedAdaptively(t *testing.T) {
	c := newCluster(t, rand.New(rand.NewPCG(1, 0)), 2, func(node int, config *rdma.Config) { config.Ports[0].Adaptive = node == 0 })
	for _, n := range c.nodes {
		n.add(plan.Signature{Kind: plan.AllReduce, DType: kernel.Float64, Op: kernel.Sum, Count: 1 << 18}, 0, nil)
	}
	c.settle()
	if c.InPlace < 4<<20*98/100 {
		t.Errorf("%d of %d bytes were sent in place", c.InPlace, 4<<20)
	}
	if c.Apart < 2<<20*98/100 || c.Apart > 2<<20*101/100 {
		t.Errorf("one node has sent %d bytes where switches route adaptively, and %d were in plain writes", 2<<20, c.Apart)
	}
}

func TestAFailedWriteIsReportedAndGivesNoWrongSum(t *testing.T) {
	eachSeed(t, 8, func(t *testing.T, seed uint64, random *rand.Rand) {
		c := newCluster(t, random, 2+random.IntN(3), nil)
		if c.check(seed, func() { c.Dead["a1"] = true }) || !slices.ContainsFunc(c.errors(), func(err error) bool {
			return errors.Is(err, rdmatest.ErrRetries) && strings.Contains(err.Error(), "a1:1")
		}) {
			t.Fatal(c.errors())
		}
	})
}

func TestANodeThatDiesTakesNoFinishedStepWithIt(t *testing.T) {
	eachSeed(t, 12, func(t *testing.T, seed uint64, random *rand.Rand) {
		c := newCluster(t, random, 2, nil)
		c.nodes[0].quitsAt = 1 + random.IntN(7)
		c.check(seed, nil)
		if c.nodes[1].finished < c.nodes[0].quitsAt {
			t.Fatalf("one node has finished %d steps, and the other %d: %v", c.nodes[0].quitsAt, c.nodes[1].finished, c.errors())
		}
	})
}

func (c *cluster) barrier(seq uint64) {
	for _, n := range c.nodes {
		n.add(plan.Signature{Seq: seq, Kind: plan.Barrier}, 0, nil)
	}
	c.settle()
}

func TestAGoodbyeStandsInForALostAnswer(t *testing.T) {
	c := newCluster(t, rand.New(rand.NewPCG(1, 0)), 2, nil)
	c.barrier(0)
	c.LosesAnswers = true
	c.barrier(1)
	if c.nodes[1].finished != 1 {
		t.Fatal("a step has finished with no answer")
	}
	regions := c.Regions()
	c.nodes[0].EndRDMA()
	c.nodes[0].gone = true
	c.settle()
	if c.nodes[1].finished != 2 || c.Regions() != regions/2 {
		t.Errorf("%d steps have finished, and %d of %d regions are left", c.nodes[1].finished, c.Regions(), regions)
	}
}

func TestASealedNodeSendsNothing(t *testing.T) {
	c := newCluster(t, rand.New(rand.NewPCG(1, 0)), 2, nil)
	c.barrier(0)
	c.nodes[0].sealed.Store(1)
	c.barrier(1)
	if c.nodes[1].finished != 1 {
		t.Errorf("its peer has finished %d steps", c.nodes[1].finished)
	}
}

// until lets the nodes' sleeps run out.
func (c *cluster) until(happened func() bool) {
	for start := time.Now(); !happened(); c.settle() {
		time.Sleep(time.Millisecond)
		if time.Since(start) > time.Minute {
			c.Fatal("it has not happened")
		}
	}
}

func TestWritesThatGetNoAnswerTimeOut(t *testing.T) {
	c := newCluster(t, rand.New(rand.NewPCG(1, 0)), 2, nil)
	c.barrier(0)
	c.Silent["a1"], c.nodes[0].adapter.DeadAfter = true, 20*time.Millisecond
	c.barrier(1)
	c.until(func() bool { return len(c.errors()) > 0 })
	if got := c.errors()[0].Error(); got != "RDMA from node0's a0:1 to node1's a1:1: no answer for 20ms" {
		t.Error(got)
	}
}

func TestALinkFallsBackBeforeAnyData(t *testing.T) {
	for name, test := range map[string]struct {
		adjust func(*rdma.Config)
		spoil  func(*cluster)
		// want is a reason for TCP, or else the port to take.
		want string
	}{
		"a dead rail":    {spoil: func(c *cluster) { c.Dead["a1"] = true }, want: "b"},
		"two dead rails": {spoil: func(c *cluster) { c.Dead["a1"], c.Dead["b0"] = true, true }, want: "a test write failed: transport retry"},
		"silent rails": {spoil: func(c *cluster) { c.Silent["a1"], c.Silent["b1"] = true, true }, want: "node1 cannot reach node0's a0:1 from a1:1",
			adjust: func(config *rdma.Config) { config.DeadAfter = 50 * time.Millisecond }},
		"no port":     {adjust: func(config *rdma.Config) { config.Ports, config.Lack = nil, "has none" }, want: "node1 has none"},
		"other layer": {adjust: func(config *rdma.Config) { config.Ports = []wire.Port{{InfiniBand: true}} }, want: "has InfiniBand or IPv4 where"},
		// The links of these tests are socket pairs, as a tunnel's are.
		"another site": {want: "only --encrypt=false allows", adjust: func(config *rdma.Config) {
			config.Ports = []wire.Port{{Device: "a1", Subnet: "far", GID: netip.MustParseAddr("2001:db8::1").As16()}}
		}},
		"no memory": {want: "node1 lacks it", spoil: func(c *cluster) {
			c.Refuse = func(device string, bytes int) error {
				if device == "a1" && bytes == 1<<20 {
					return rdma.Lack("lacks it")
				}
				return nil
			}
		}},
	} {
		for _, required := range []bool{false, true} {
			t.Run(fmt.Sprint(name, " ", required), func(t *testing.T) {
				c := newCluster(t, rand.New(rand.NewPCG(1, 0)), 2, func(node int, config *rdma.Config) {
					config.Required = required
					if node == 1 && test.adjust != nil {
						test.adjust(config)
					}
				})
				if test.spoil != nil {
					test.spoil(c)
				}
				c.barrier(0)
				c.until(func() bool {
					return !slices.ContainsFunc(c.nodes, func(n *node) bool { return n.finished+len(n.errors) == 0 })
				})
				for _, n := range c.nodes {
					switch {
					case test.want == "b":
						if n.finished != 1 || n.routes[0].WhyTCP != "" || n.routes[0].Port != 1 {
							t.Error(n.routes, n.errors)
						}
					case required:
						if n.finished != 0 || !strings.Contains(n.errors[0].Error(), test.want) {
							t.Error(n.routes, n.errors)
						}
					case n.finished != 1 || !strings.Contains(n.routes[0].WhyTCP, test.want) || c.Regions() > 0:
						t.Error(n.routes, n.errors, c.Regions())
					}
				}
			})
		}
	}
}

func TestPortsThatHaveFailedOneLinkCostTheNextNoTry(t *testing.T) {
	first := newCluster(t, rand.New(rand.NewPCG(1, 0)), 2, nil)
	first.Dead["a1"], first.Dead["b1"] = true, true
	first.barrier(0)
	found := first.nodes[0].routes[0]

	next := newCluster(t, rand.New(rand.NewPCG(1, 0)), 2, nil)
	next.impassable = found.Impassable
	next.nodes[0].Ask(wire.LinkID{Peer: 1}, 0)
	next.barrier(0)
	for _, n := range next.nodes {
		if n.finished != 1 || n.routes[0].WhyTCP != found.WhyTCP || len(next.Paths) > 0 {
			t.Errorf("%d tries: %v, %v", len(next.Paths), n.routes, n.errors)
		}
	}
}

func TestALinkWaitsUntilADeadlineForItsNeighboursAddress(t *testing.T) {
	for timeouts, deadAfter := range map[int]time.Duration{20: time.Hour, math.MaxInt: 30 * time.Millisecond} {
		c := newCluster(t, rand.New(rand.NewPCG(1, 0)), 2, func(_ int, config *rdma.Config) { config.DeadAfter, config.ServiceLevel = deadAfter, 5 })
		c.Unresolved = timeouts
		c.barrier(0)
		c.until(func() bool { return c.nodes[0].finished == 1 })
		route := c.nodes[0].routes[0]
		if timeouts == 20 && (route.WhyTCP != "" || route.Port != 0 || c.Paths[0].ServiceLevel != 5) {
			t.Error(route, c.Paths)
		} else if timeouts > 20 && !strings.Contains(route.WhyTCP, "timed out") {
			t.Error(route)
		}
	}
}

// BenchmarkRDMA runs two nodes on one core, over a fabric that takes no time. It reports what one node's lane spends,
// less the fabric's large copies.
func BenchmarkRDMA(b *testing.B) {
	for _, bytes := range []int{8, 4 << 10, 512 << 10, 2 << 20} {
		b.Run(fmt.Sprint(bytes, "B"), func(b *testing.B) {
			c := newCluster(b, nil, 2, nil)
			call := func(seq int) {
				for _, n := range c.nodes {
					n.add(plan.Signature{Seq: uint64(seq), Kind: plan.AllReduce, DType: kernel.Float32, Op: kernel.Sum, Count: uint64(bytes / 4)}, seq%4*bytes, nil)
				}
				for c.nodes[0].finished <= seq || c.nodes[1].finished <= seq {
					c.nodes[0].advance()
					c.nodes[1].advance()
				}
			}
			call(0)
			c.Copying = 0
			for seq := 1; b.Loop(); seq++ {
				call(seq)
			}
			// In a ring of two, each node sends as many bytes as the chunk has.
			each := (b.Elapsed() - c.Copying).Seconds() / float64(2*b.N)
			b.ReportMetric(each*1e9, "ns/lane")
			b.ReportMetric(float64(bytes)/each/1e9, "GB/s/lane")
		})
	}
}
