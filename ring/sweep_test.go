package ring

import (
	"bytes"
	"encoding/binary"
	"math"
	"math/bits"
	"math/rand/v2"
	"testing"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
)

func firstStep(topology *plan.Topology, kind plan.Kind, dtype kernel.DType, count int) *Step {
	step := &Step{Signature: plan.Signature{Kind: kind, DType: dtype, Op: kernel.Sum, Count: uint64(count)}}
	step.Plan.Make(topology, &step.Signature)
	step.Data = make([]byte, count*step.Plan.Pieces*dtype.Size())
	return step
}

func TestASweepTakesFewRoundsAndANodeSendsOnlyItsShare(t *testing.T) {
	for nodes := 2; nodes <= 1024; nodes += 1 + nodes/70 {
		topology, err := plan.NewTopology(onePerNode(nodes), nodes/3, 1)
		if err != nil {
			t.Fatal(err)
		}
		if rounds := len(topology.Radices); rounds > (bits.Len(uint(nodes-1))+2)/2 || (nodes >= 12 && nodes <= 16 && rounds != 2) {
			t.Errorf("%d nodes take the rounds %v", nodes, topology.Radices)
		}
		for _, kind := range []plan.Kind{plan.AllGather, plan.ReduceScatter} {
			var p program
			p.build(topology, firstStep(topology, kind, kernel.Int32, 5))
			sent := 0
			for _, moved := range p.transfers {
				if moved.action == send {
					sent += moved.end - moved.start
				}
			}
			if sent != 20*(nodes-1) {
				t.Errorf("in a %v on %d nodes, one sends %d bytes", kind, nodes, sent)
			}
		}
	}
}

func TestAllNodesGetTheSameBitsWhateverTheTiming(t *testing.T) {
	for nodes := 2; nodes <= 70; nodes += 1 + nodes/16 {
		for _, count := range []int{7, 20000} {
			var want []byte
			for timing := range uint64(2) {
				c, values := newCluster(t, rand.New(rand.NewPCG(timing, 0)), onePerNode(nodes), nodes), rand.New(rand.NewPCG(1, 1))
				var outputs [][]byte
				for _, pump := range c.pumps {
					step := firstStep(pump.topology, plan.AllReduce, kernel.Float32, count)
					for i := range count {
						binary.LittleEndian.PutUint32(step.Data[4*i:], math.Float32bits(float32(values.NormFloat64())))
					}
					pump.Add(step)
					outputs = append(outputs, step.Data)
				}
				if finished := c.settle(); finished != nodes {
					t.Fatalf("%d of %d nodes have finished", finished, nodes)
				}
				if want == nil {
					want = outputs[0]
				}
				for node, got := range outputs {
					if !bytes.Equal(got, want) {
						t.Fatalf("%d elements on %d nodes: node %d has other bits", count, nodes, node)
					}
				}
			}
		}
	}
}

func TestWhoeverFinishesAlthoughANodeIsLostIsRight(t *testing.T) {
	kinds, survivals := []plan.Kind{plan.AllReduce, plan.Broadcast, plan.AllGather, plan.ReduceScatter}, 0
	for seed := range uint64(3 * 68) {
		random, nodes := rand.New(rand.NewPCG(seed, 0)), 3+int(seed%68)
		c := newCluster(t, random, onePerNode(nodes), nodes)
		signature := plan.Signature{Kind: kinds[random.IntN(len(kinds))], DType: kernel.Int32, Op: kernel.Sum, Count: random.Uint64N(1 << random.IntN(11))}
		var inputs, buffers [][]byte
		for node := range nodes {
			buffers = append(buffers, c.add(node, signature))
			inputs = append(inputs, bytes.Clone(buffers[node]))
		}
		outputs, lost, turns := make([][]byte, nodes), random.IntN(nodes), random.IntN(30)
		for idle := 0; idle < 100*nodes; idle++ {
			node := random.IntN(nodes)
			if node == lost {
				turns--
			}
			if (node != lost || turns > 0) && c.pumps[node].Advance() {
				idle = 0
			}
			if _, isFinished := c.pumps[node].Finished(); isFinished {
				outputs[node] = buffers[node]
			}
		}
		if !naiveMatches(c.pumps[0].topology, signature, inputs, outputs) {
			t.Fatalf("seed %d: %v on %d nodes is wrong", seed, signature, nodes)
		}
		if outputs[lost] == nil && outputs[(lost+1)%nodes] != nil {
			survivals++
		}
	}
	if survivals == 0 {
		t.Error("no node has finished a call that the lost one had not")
	}
}

func TestAStepAllocatesNothing(t *testing.T) {
	topology, err := plan.NewTopology(onePerNode(12), 5, 1)
	if err != nil {
		t.Fatal(err)
	}
	for _, kind := range []plan.Kind{plan.AllReduce, plan.Broadcast, plan.AllGather} {
		p, step := new(program), firstStep(topology, kind, kernel.Float32, 2)
		if allocations := testing.AllocsPerRun(5, func() { p.build(topology, step) }); allocations > 0 {
			t.Errorf("a %v allocates %v times", kind, allocations)
		}
	}
}
