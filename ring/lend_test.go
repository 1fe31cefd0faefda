package ring

import (
	"bytes"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
)

// caller runs one bulk call on one node as an engine would, and reuses all memory as early as it may.
type caller struct {
	pump      *Pump
	signature plan.Signature
	plan      plan.Plan
	// in and out hold a piece for each node, or the one tensor.
	in, out, result []byte
	direct          bool
	boards          [][]byte
	finished        int
}

// chunk is a step's place in a caller's memory.
type chunk struct {
	*caller
	at    int
	board []byte
}

func (c chunk) Range(start, end int) (own, result []byte) {
	at := c.at + start
	if c.plan.Pieces > 1 {
		at = c.at + start/(end-start)*4*int(c.signature.Count)
	}
	if c.signature.Kind == plan.ReduceScatter && start/(end-start) != c.pump.topology.Self {
		return c.in[at:][:end-start], c.board[start:end]
	}
	return c.in[at:][:end-start], c.out[at:][:end-start]
}

func (c *caller) advance() bool {
	for len(c.boards) < min(c.plan.Steps, c.finished+2) {
		step := Step{Number: uint64(len(c.boards)), Signature: c.signature, Plan: c.plan, Chunk: len(c.boards), Lend: true}
		offset, count := c.plan.Span(step.Chunk)
		step.Data = make([]byte, 4*count*c.plan.Pieces)
		if c.direct {
			step.Memory = chunk{c, 4 * offset, step.Data}
		} else {
			copy(step.Data, c.in[4*offset:])
		}
		c.boards = append(c.boards, step.Data)
		c.pump.Add(&step)
	}
	moved := c.pump.Advance()
	for step, ok := c.pump.Finished(); ok; step, ok = c.pump.Finished() {
		if offset, _ := c.plan.Span(int(step)); !c.direct {
			copy(c.out[4*offset:], c.boards[step])
		}
		if step > 0 {
			clear(c.boards[step-1])
		}
		c.finished++
		if c.finished == c.plan.Steps {
			c.result = bytes.Clone(c.out)
			c.scribble()
		}
	}
	return moved
}

func (c *caller) scribble() {
	clear(c.in)
	clear(c.out)
}

func randomCallers(t *testing.T, random *rand.Rand) (c *cluster, callers []*caller, inputs [][]byte) {
	nodes := 2 + random.IntN(5)
	c = newCluster(t, random, onePerNode(nodes), nodes)
	kinds := []plan.Kind{plan.AllReduce, plan.AllReduce, plan.Broadcast, plan.AllGather, plan.ReduceScatter}
	signature := plan.Signature{Kind: kinds[random.IntN(len(kinds))], DType: kernel.Int32, Op: kernel.Sum, Root: random.Int32N(int32(nodes))}
	signature.Count = plan.LendBytes/4 + 1000 + random.Uint64N(150_000)
	if signature.Kind >= plan.AllGather {
		signature.Count /= uint64(nodes)
	}
	for _, pump := range c.pumps {
		r := &caller{pump: pump, signature: signature, direct: signature.Kind != plan.AllReduce || random.IntN(3) > 0}
		r.plan.Make(pump.topology, &signature)
		r.in = make([]byte, 4*int(signature.Count)*r.plan.Pieces)
		_, _ = rand.NewChaCha8([32]byte{byte(random.Uint32()), byte(len(callers))}).Read(r.in)
		r.out = r.in
		if signature.Kind != plan.Broadcast && random.IntN(2) == 0 {
			r.out = bytes.Clone(r.in)
		}
		callers, inputs = append(callers, r), append(inputs, bytes.Clone(r.in))
	}
	return c, callers, inputs
}

// One node may give up at any moment and reuse its memory. Whoever finishes must still be right.
func TestLentMemoryIsNeverReadTooLate(t *testing.T) {
	lent := map[plan.Kind]int{}
	for seed := range uint64(60) {
		random := rand.New(rand.NewPCG(seed, 0))
		c, callers, inputs := randomCallers(t, random)
		running, quits := slices.Clone(callers), seed%2 == 1
		for idle := 0; idle < 100*len(callers); idle++ {
			// The first node is slow, so that what it has been lent waits.
			index := max(random.IntN(len(running)), random.IntN(len(running)))
			r := running[index]
			if r.advance() {
				idle = 0
			}
			if quits && r.finished >= r.plan.Steps-1 && r.result == nil && random.IntN(4) == 0 {
				r.scribble()
				running, quits = slices.Delete(running, index, index+1), false
			}
		}
		outputs := make([][]byte, len(callers))
		for node, r := range callers {
			outputs[node] = r.result
			lent[r.signature.Kind] += c.pipe(node, (node+1)%len(callers)).lent
			if r.result == nil && len(running) == len(callers) {
				t.Fatalf("seed %d: node %d has not finished: %v", seed, node, c.errors)
			}
		}
		if signature := callers[0].signature; !naiveMatches(c.pumps[0].topology, signature, inputs, outputs) {
			t.Fatalf("seed %d: %v on %d nodes is wrong", seed, signature, len(callers))
		}
	}
	if len(lent) < 4 || slices.Contains(slices.Collect(maps.Values(lent)), 0) {
		t.Errorf("some kind of call has lent nothing: %v", lent)
	}
}

// The node that disagrees takes another algorithm, so its frames come where others' were to be read straight into the output.
func TestAMismatchWritesNothingToTheCallersMemory(t *testing.T) {
	for _, kind := range []plan.Kind{plan.AllReduce, plan.AllGather, plan.ReduceScatter, plan.Broadcast} {
		for _, segmentBytes := range []uint64{48 << 10, 200 << 10} {
			const nodes = 8
			for odd := range nodes {
				c := newCluster(t, rand.New(rand.NewPCG(1, uint64(odd))), onePerNode(nodes), nodes)
				c.add(odd, plan.Signature{Kind: plan.AllReduce, DType: kernel.Int32, Op: kernel.Sum, Count: 256})
				signature := plan.Signature{Kind: kind, DType: kernel.Int32, Op: kernel.Sum, Count: nodes * segmentBytes / 4}
				if kind >= plan.AllGather {
					signature.Count /= nodes
				}
				var callers []*caller
				for _, pump := range slices.Delete(slices.Clone(c.pumps), odd, odd+1) {
					r := &caller{pump: pump, signature: signature, in: bytes.Repeat([]byte{1}, int(nodes*segmentBytes)), out: make([]byte, nodes*segmentBytes)}
					r.plan.Make(pump.topology, &signature)
					r.direct, callers = r.plan.SkipsBoard, append(callers, r)
					r.advance()
				}
				if finished := c.settle(); finished > 0 || slices.ContainsFunc(callers, func(r *caller) bool { return slices.Max(r.out) > 0 }) {
					t.Errorf("%v with node %d at odds: %d have finished, or output was written", signature, odd, finished)
				}
			}
		}
	}
}
