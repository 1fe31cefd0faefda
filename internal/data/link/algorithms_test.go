package link

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"testing"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/rdma"
	"github.com/ringd/ringd/internal/testbed/fixture"
	"github.com/ringd/ringd/ring"
)

var mostNodes = flag.Int("most-nodes", 13, "run every algorithm on each number of nodes up to this")

// variant is an algorithm for a kind of call. The test sets it in the plan, so that a few bytes take the way of many.
type variant struct {
	kind             plan.Kind
	algorithm        plan.Algorithm
	bulk, isOneRound bool
}

func variants() (all []variant) {
	for _, kind := range []plan.Kind{plan.AllReduce, plan.Broadcast, plan.Reduce} {
		all = append(all, variant{kind, plan.Hubs, false, false}, variant{kind, plan.Split, false, false}, variant{kind, plan.Ring, true, false})
	}
	for _, kind := range []plan.Kind{plan.AllGather, plan.ReduceScatter} {
		all = append(all, variant{kind, plan.Sweep, false, false}, variant{kind, plan.Sweep, true, false},
			variant{kind, plan.Sweep, true, true}, variant{kind, plan.Ring, true, false})
	}
	return append(all, variant{plan.AllReduce, plan.Doubling, false, false}, variant{plan.AllReduce, plan.Split, true, false},
		variant{plan.AllReduce, plan.Split, true, true},
		variant{plan.Broadcast, plan.Sweep, false, false}, variant{plan.Reduce, plan.Sweep, false, false})
}

// memory is a caller's own. Its out starts as a copy of in.
type memory struct{ in, out []byte }

func (m memory) Range(start, end int) (own, result []byte) { return m.in[start:end], m.out[start:end] }

// call is one of bytes on all nodes, of which some work in their callers' memory.
type call struct {
	variant
	root    int
	inputs  [][]byte
	outputs [][]byte
	direct  []bool
}

// start adds the call. The node odd, if there is one, disagrees about its op.
func (c *cluster) start(v variant, seq, odd int) call {
	size := c.nodes[0].topology.Size()
	signature := plan.Signature{Seq: uint64(seq), Kind: v.kind, DType: kernel.Uint8, Op: kernel.Sum, Count: 1 + c.Random.Uint64N(40), Root: c.Random.Int32N(int32(size))}
	made := call{variant: v, root: c.nodes[0].topology.NodeOf[signature.Root]}
	skipsBoard := v.bulk && (v.algorithm == plan.Ring || c.Random.IntN(4) > 0)
	for self, n := range c.nodes {
		step := ring.Step{Number: signature.Seq, Signature: signature}
		step.Plan.Make(n.topology, &signature)
		step.Plan.Algorithm, step.Plan.Bulk, step.Plan.SkipsBoard = v.algorithm, v.bulk, skipsBoard
		step.Plan.OneRound = v.isOneRound
		if self == odd {
			step.Signature.Op = kernel.Max
		}
		input := make([]byte, int(signature.Count)*step.Plan.Pieces)
		_, _ = rand.NewChaCha8([32]byte{byte(seq), byte(self)}).Read(input)
		output, isDirect := bytes.Clone(input), skipsBoard && c.Random.IntN(3) > 0
		step.Data = output
		if isDirect {
			step.Data, step.Memory = make([]byte, len(input)), memory{bytes.Clone(input), output}
		}
		made.inputs, made.outputs, made.direct = append(made.inputs, input), append(made.outputs, output), append(made.direct, isDirect)
		n.pump.Add(&step)
	}
	return made
}

// isRight compares a node's output with a naive twin's.
func (c call) isRight(t *plan.Topology) bool {
	got, want := c.outputs[t.Self], make([]byte, len(c.inputs[0]))
	piece := len(want) / t.Size()
	for node, input := range c.inputs {
		for i := range input {
			isOwn := c.kind == plan.AllGather && i >= t.First[node]*piece && i < t.First[node+1]*piece
			if c.kind.Reduces() || isOwn || (c.kind == plan.Broadcast && node == c.root) {
				want[i] += input[i]
			}
		}
	}
	if start, end := t.First[t.Self]*piece, t.First[t.Self+1]*piece; c.kind == plan.ReduceScatter {
		got, want = got[start:end], want[start:end]
	}
	return bytes.Equal(got, want) || (c.kind == plan.Reduce && t.Self != c.root)
}

// overTCP has the links take the loopback interface.
func (c *cluster) overTCP() {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		c.Fatal(err)
	}
	c.Cleanup(func() { _ = listener.Close() })
	fileOf := func(conn *net.TCPConn, err error) (file *os.File) {
		if err == nil {
			_ = conn.SetLinger(0) // thousands of ports would otherwise stay taken
			file, err = conn.File()
			err = errors.Join(err, conn.Close())
		}
		if err != nil {
			c.Fatal(err)
		}
		return file
	}
	c.sockets = func(testing.TB) (near, far *os.File) {
		return fileOf(net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))), fileOf(listener.AcceptTCP())
	}
}

func unevenCluster(t *testing.T, nodes int, isTCP bool) *cluster {
	random, ranks := rand.New(rand.NewPCG(uint64(nodes), 0)), slices.Repeat([]int{1}, nodes)
	for range random.IntN(5) {
		ranks[random.IntN(nodes)]++
	}
	c := newClusterOf(t, random, fixture.Layout(ranks...), 4096, func(node int, config *rdma.Config) {
		config.Layout.Nodes[node].RDMA, config.Quota = !isTCP, new(rdma.Quota)
	})
	if isTCP {
		c.overTCP()
	}
	return c
}

// A cluster can fail only once. So each runs every variant, and then one of them into a mismatch or a loss.
func TestEveryAlgorithmOnEveryNumberOfNodes(t *testing.T) {
	all := variants()
	for nodes := 2; nodes <= *mostNodes; nodes++ {
		for turn, transport := range []string{"TCP", "RDMA"} {
			t.Run(fmt.Sprint(nodes, transport), func(t *testing.T) {
				c := unevenCluster(t, nodes, transport == "TCP")
				var calls []call
				for seq, v := range all {
					calls = append(calls, c.start(v, seq, -1))
				}
				c.until(func() bool { return !slices.ContainsFunc(c.nodes, func(n *node) bool { return n.finished < len(all) }) })
				if c.nodes[0].UsesRDMA() != (transport == "RDMA") || len(c.errors()) > 0 {
					t.Fatal(c.errors(), c.nodes[0].routes)
				}
				if last := all[nodes%len(all)]; (nodes+turn)%2 == 0 {
					c.mismatch(last, len(all))
				} else {
					calls = append(calls, c.lose(last, len(all)))
				}
				for self, n := range c.nodes {
					for _, made := range calls[:n.finished] {
						if !made.isRight(n.topology) {
							t.Fatalf("%+v is wrong on node %d", made.variant, self)
						}
					}
				}
			})
		}
	}
}

func (c *cluster) mismatch(v variant, seq int) {
	made := c.start(v, seq, c.Random.IntN(len(c.nodes)))
	c.until(func() bool { return errors.Is(errors.Join(c.errors()...), ring.ErrUnexpectedFrame) })
	c.settle()
	for self, n := range c.nodes {
		if n.finished > seq || (made.direct[self] && !bytes.Equal(made.outputs[self], made.inputs[self])) {
			c.Fatalf("in %+v, node %d has finished or written output, although one disagrees", v, self)
		}
	}
}

// lose closes one node's links after it has had a few turns.
func (c *cluster) lose(v variant, seq int) call {
	made, lost := c.start(v, seq, -1), c.nodes[c.Random.IntN(len(c.nodes))]
	for range 1 + c.Random.IntN(6) {
		for _, n := range c.nodes {
			n.advance()
			c.Step()
		}
	}
	lost.Close()
	lost.gone = true
	c.settle()
	return made
}
