package ring

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"math/rand/v2"
	"testing"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
)

// pipe is a socket buffer that moves a random number of bytes at a time. What is lent is read only as it leaves.
type pipe struct {
	parts                 [][]byte
	queued, carried, lent int
}

func (p *pipe) put(part []byte) int {
	p.parts, p.queued, p.carried = append(p.parts, part), p.queued+len(part), p.carried+len(part)
	return len(part)
}

type fakeLink struct {
	in, out *pipe
	random  *rand.Rand
}

func (l fakeLink) budget() int { return l.random.IntN(1 << l.random.IntN(18)) }

func (l fakeLink) Send(buffers [][]byte) (sent int, _ error) {
	const socketBytes = 32 << 10
	budget := max(min(l.budget(), socketBytes-l.out.queued), 0)
	for _, buffer := range buffers {
		sent += l.out.put(bytes.Clone(buffer[:min(len(buffer), budget-sent)]))
	}
	return sent, nil
}

// Lend takes any amount, so that the sender can get far ahead.
func (l fakeLink) Lend(header, data []byte) (int, error) {
	sent, _ := l.Send([][]byte{header})
	if sent == len(header) {
		lent := l.out.put(data[:min(len(data), 4*l.budget())])
		sent, l.out.lent = sent+lent, l.out.lent+lent
	}
	return sent, nil
}

func (l fakeLink) Receive(buffers [][]byte) (received int, _ error) {
	budget := l.budget()
	for _, buffer := range buffers {
		for buffer = buffer[:min(len(buffer), budget-received)]; len(buffer) > 0 && len(l.in.parts) > 0; {
			n := copy(buffer, l.in.parts[0])
			l.in.parts[0] = l.in.parts[0][n:]
			if len(l.in.parts[0]) == 0 {
				l.in.parts = l.in.parts[1:]
			}
			buffer, received, l.in.queued = buffer[n:], received+n, l.in.queued-n
		}
	}
	return received, nil
}

type cluster struct {
	random *rand.Rand
	pipes  map[[2]int]*pipe
	pumps  []*Pump
	errors []error
}

type fakeNetwork struct {
	*cluster
	self int
}

func (c *cluster) pipe(from, to int) *pipe {
	key := [2]int{from, to}
	if c.pipes[key] == nil {
		c.pipes[key] = new(pipe)
	}
	return c.pipes[key]
}

func (n fakeNetwork) Link(node int) Link {
	return fakeLink{n.pipe(node, n.self), n.pipe(n.self, node), n.random}
}

func (n fakeNetwork) Broken(_ int, _ uint64, err error) { n.errors = append(n.errors, err) }

func newCluster(t testing.TB, random *rand.Rand, nodeOf []int, nodes int) *cluster {
	c := &cluster{random: random, pipes: map[[2]int]*pipe{}}
	for node := range nodes {
		topology, err := plan.NewTopology(nodeOf, node, 1)
		if err != nil {
			t.Fatal(err)
		}
		c.pumps = append(c.pumps, NewPump(topology, 7, fakeNetwork{c, node}))
	}
	return c
}

func onePerNode(nodes int) (nodeOf []int) {
	for node := range nodes {
		nodeOf = append(nodeOf, node)
	}
	return nodeOf
}

// add starts the last step of a call that has data, on one node, with random data.
func (c *cluster) add(node int, signature plan.Signature) []byte {
	var call plan.Plan
	call.Make(c.pumps[node].topology, &signature)
	if call.Lends() {
		return c.addStep(node, signature, call.Steps-2)
	}
	return c.addStep(node, signature, call.Steps-1)
}

func (c *cluster) addStep(node int, signature plan.Signature, chunk int) []byte {
	step := Step{Number: signature.Seq, Signature: signature, Chunk: chunk}
	step.Plan.Make(c.pumps[node].topology, &signature)
	_, count := step.Plan.Span(step.Chunk)
	for range count * step.Plan.Pieces {
		step.Data = binary.LittleEndian.AppendUint32(step.Data, c.random.Uint32())
	}
	c.pumps[node].Add(&step)
	return step.Data
}

// settle runs the nodes in random order until nothing moves, and counts the steps that finished.
func (c *cluster) settle() (finished int) {
	for idle := 0; idle < 100*len(c.pumps); idle++ {
		pump := c.pumps[c.random.IntN(len(c.pumps))]
		if pump.Advance() {
			idle = 0
		}
		for _, ok := pump.Finished(); ok; _, ok = pump.Finished() {
			finished++
		}
	}
	return finished
}

func naiveSum(inputs [][]byte) []byte {
	sum := make([]byte, len(inputs[0]))
	for _, input := range inputs {
		for i := 0; i < len(sum); i += 4 {
			binary.LittleEndian.PutUint32(sum[i:], binary.LittleEndian.Uint32(sum[i:])+binary.LittleEndian.Uint32(input[i:]))
		}
	}
	return sum
}

func naiveMatches(topology *plan.Topology, signature plan.Signature, inputs, outputs [][]byte) bool {
	sum, root := naiveSum(inputs), topology.NodeOf[signature.Root]
	piece := len(sum) / topology.Size()
	seats := func(data []byte, node int) []byte {
		return data[topology.First[node]*piece : topology.First[node+1]*piece]
	}
	for node, got := range outputs {
		if got == nil {
			continue
		}
		want := sum
		switch signature.Kind {
		case plan.Broadcast:
			want = inputs[root]
		case plan.Reduce:
			got = outputs[root]
		case plan.ReduceScatter:
			got, want = seats(got, node), seats(sum, node)
		case plan.AllGather:
			want = nil
			for from, input := range inputs {
				want = append(want, seats(input, from)...)
			}
		}
		if !bytes.Equal(got, want) {
			return false
		}
	}
	return true
}

func TestPipelinedStepsMatchANaiveTwin(t *testing.T) {
	kinds := []plan.Kind{plan.AllReduce, plan.AllReduce, plan.Broadcast, plan.Reduce, plan.AllGather, plan.ReduceScatter}
	for seed := range uint64(3 * 69) {
		random := rand.New(rand.NewPCG(seed, 0))
		nodes, countBits := 2+random.IntN(10), 19
		if seed < 2*69 {
			nodes, countBits = 2+int(seed%69), 13
		}
		nodeOf := onePerNode(nodes)
		for range random.IntN(5) {
			nodeOf = append(nodeOf, random.IntN(nodes))
		}
		c := newCluster(t, random, nodeOf, nodes)
		const calls = 4
		var signatures [calls]plan.Signature
		var inputs, outputs [calls][][]byte
		for seq := range signatures {
			signatures[seq] = plan.Signature{Seq: uint64(seq), Kind: kinds[random.IntN(len(kinds))], DType: kernel.Int32,
				Op: kernel.Sum, Count: random.Uint64N(1 << random.IntN(countBits)), Root: random.Int32N(int32(len(nodeOf)))}
			for node := range nodes {
				data := c.add(node, signatures[seq])
				inputs[seq], outputs[seq] = append(inputs[seq], bytes.Clone(data)), append(outputs[seq], data)
			}
		}
		if finished := c.settle(); finished != calls*nodes || c.errors != nil {
			t.Fatalf("seed %d: %d of %d steps finished: %v", seed, finished, calls*nodes, c.errors)
		}
		for seq, signature := range signatures {
			if !naiveMatches(c.pumps[0].topology, signature, inputs[seq], outputs[seq]) {
				t.Fatalf("seed %d: %v on %d nodes is wrong", seed, signature, nodes)
			}
		}
	}
}

func TestNoNodeFinishesWhenOneDisagrees(t *testing.T) {
	for _, kind := range []plan.Kind{plan.AllReduce, plan.AllGather, plan.ReduceScatter, plan.Broadcast, plan.Reduce} {
		for _, count := range []uint64{0, 3, 20000} {
			for nodes := 2; nodes <= 70 && (count == 3 || nodes <= 13); nodes++ {
				c := newCluster(t, rand.New(rand.NewPCG(count, 1)), onePerNode(nodes), nodes)
				odd := c.random.IntN(nodes)
				for node := range nodes {
					signature := plan.Signature{Kind: kind, DType: kernel.Int32, Op: kernel.Sum, Count: count}
					if node == odd {
						signature.Op = kernel.Max
					}
					c.addStep(node, signature, 0)
				}
				if finished := c.settle(); finished > 0 || !errors.Is(errors.Join(c.errors...), ErrUnexpectedFrame) {
					t.Errorf("%v of %d on %d nodes: %d finished, errors %v", kind, count, nodes, finished, c.errors)
				}
			}
		}
	}
}

func TestEachCollectiveMovesOnlyWhatItNeeds(t *testing.T) {
	const nodes, bytes = 5, 640 << 10
	copies := map[plan.Kind]int{plan.AllReduce: 2, plan.Broadcast: 1, plan.Reduce: 1, plan.AllGather: 1, plan.ReduceScatter: 1}
	for kind, copies := range copies {
		c := newCluster(t, rand.New(rand.NewPCG(1, 2)), onePerNode(nodes), nodes)
		signature := plan.Signature{Kind: kind, DType: kernel.Int32, Op: kernel.Sum, Count: bytes / 4}
		if kind == plan.AllGather || kind == plan.ReduceScatter {
			signature.Count /= nodes
		}
		for node := range nodes {
			c.add(node, signature)
		}
		c.settle()
		carried := 0
		for _, pipe := range c.pipes {
			carried += pipe.carried
		}
		if least := copies * (nodes - 1) * bytes; carried < least || carried > least+4096 {
			t.Errorf("%v moved %d bytes, and needs %d", kind, carried, least)
		}
	}
}

func TestAllReduceNeedsLogarithmicLinks(t *testing.T) {
	const nodes = 1000
	c := newCluster(t, rand.New(rand.NewPCG(1, 3)), onePerNode(nodes), 3)
	for node, pump := range c.pumps {
		for count := uint64(1); count < 1<<20; count *= 2 {
			c.add(node, plan.Signature{Kind: plan.AllReduce, DType: kernel.Int32, Op: kernel.Sum, Count: count})
		}
		if len(pump.peers) > 4*bits.Len(nodes) {
			t.Errorf("node %d of %d has %d links", node, nodes, len(pump.peers))
		}
	}
}

func FuzzFrames(f *testing.F) {
	signature := plan.Signature{Kind: plan.AllReduce, DType: kernel.Int32, Op: kernel.Sum, Count: 2}
	valid := (&header{epoch: 7, signature: signature, length: 8}).bytes()
	f.Add(fmt.Appendf(nil, "%s12345678", valid))
	f.Add(bytes.Repeat([]byte{0xff}, 100))
	f.Fuzz(func(t *testing.T, stream []byte) {
		c := newCluster(t, rand.New(rand.NewPCG(1, 4)), onePerNode(2), 1)
		c.pipe(1, 0).put(stream)
		c.add(0, signature)
		wellFormed := bytes.HasPrefix(stream, valid) && len(stream) >= headerBytes+8
		if finished := c.settle() == 1; finished != wellFormed {
			t.Fatalf("finished: %v, well-formed: %v", finished, wellFormed)
		}
	})
}
