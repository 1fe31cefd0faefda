package ring

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
)

var (
	roundings   = []kernel.Rounding{kernel.ToBFloat16, kernel.ToInt8}
	roundedKind = []plan.Kind{plan.AllReduce, plan.Reduce, plan.ReduceScatter}
)

// inPlace is a caller's memory that takes its own result.
type inPlace []byte

func (m inPlace) Range(start, end int) (own, result []byte) { return m[start:end], m[start:end] }

func roundedSignature(kind plan.Kind, rounding kernel.Rounding, count int) plan.Signature {
	return plan.Signature{Kind: kind, DType: kernel.Float32, Op: kernel.Sum, Count: uint64(count), Flags: plan.Compressed(rounding)}
}

// addRounded starts a call's last step on one node, and returns the input and where the result goes.
func (c *cluster) addRounded(node int, signature plan.Signature, carry *[]byte) (input, output []byte) {
	step := Step{Number: signature.Seq, Signature: signature, Carry: carry}
	step.Plan.Make(c.pumps[node].topology, &signature)
	step.Chunk = step.Plan.Steps - 1
	_, count := step.Plan.Span(step.Chunk)
	for range count * step.Plan.Pieces {
		input = binary.LittleEndian.AppendUint32(input, math.Float32bits(float32(c.random.NormFloat64())))
	}
	output = bytes.Clone(input)
	step.Data = output
	if c.random.IntN(2) == 0 {
		step.Data, step.Memory = make([]byte, len(input)), inPlace(output)
	}
	c.pumps[node].Add(&step)
	return input, output
}

func throughRounding(r kernel.Rounding, data, carry []byte) []byte {
	short, restored := make([]byte, r.Bytes(len(data))), make([]byte, len(data))
	r.Round(short, data, carry)
	r.Restore(restored, short)
	return restored
}

// naiveRounded returns each node's result, which is nil where it has none. carries has one for each node and segment, if any.
func naiveRounded(t *plan.Topology, signature plan.Signature, inputs [][]byte, carries map[[2]int][]byte) (results [][]byte) {
	rounding, nodes, size := signature.Flags.Rounding(), len(inputs), len(inputs[0])
	offset := inBlocks(size, nodes)
	if signature.Kind == plan.ReduceScatter {
		offset = func(node int) int { return t.First[node] * size / t.Size() }
	}
	through := func(node, segment int, data []byte) []byte {
		if key := [2]int{node, segment}; carries != nil && carries[key] == nil {
			carries[key] = make([]byte, rounding.Bytes(len(data)))
		}
		return throughRounding(rounding, data, carries[[2]int{node, segment}])
	}
	results, root := make([][]byte, nodes), t.NodeOf[signature.Root]
	for owner := range nodes {
		start, end := offset(owner), offset(owner+1)
		operands := [][]byte{inputs[owner][start:end]}
		for places := 1; places < nodes; places++ {
			operands = append(operands, through((owner+places)%nodes, owner, inputs[(owner+places)%nodes][start:end]))
		}
		sum := make([]byte, end-start)
		kernel.Fold{In: kernel.Float32, Out: kernel.Float32, Op: kernel.Sum}.Run(sum, nil, operands)
		switch {
		case signature.Kind == plan.ReduceScatter:
			results[owner] = slices.Concat(inputs[owner][:start], sum, inputs[owner][end:])
		case signature.Kind == plan.Reduce && owner == root:
			results[root] = append(results[root], sum...)
		default:
			results[root] = append(results[root], through(owner, owner, sum)...)
		}
	}
	if signature.Kind == plan.AllReduce {
		return slices.Repeat(results[root:root+1], nodes)
	}
	return results
}

func TestRoundedStepsMatchANaiveTwin(t *testing.T) {
	for seed := range uint64(120) {
		random := rand.New(rand.NewPCG(seed, 0))
		nodes := 2 + random.IntN(1<<random.IntN(6))
		nodeOf := onePerNode(nodes)
		for range random.IntN(3) {
			nodeOf = append(nodeOf, random.IntN(nodes))
		}
		c := newCluster(t, random, nodeOf, nodes)
		topology := c.pumps[0].topology
		// Some calls end with a chunk of so few elements that most segments are empty.
		count := 512*nodes + random.IntN(1<<random.IntN(19))/nodes
		signature := roundedSignature(roundedKind[seed%3], roundings[random.IntN(2)], count)
		if signature.Kind != plan.ReduceScatter && random.IntN(4) == 0 {
			signature.Count = uint64(topology.ChunkBytes/4 + 1 + random.IntN(200))
		}
		signature.Root = random.Int32N(int32(len(nodeOf)))
		carries, naiveCarries := make([]*[]byte, nodes), map[[2]int][]byte(nil)
		if signature.Flags.Rounding() == kernel.ToInt8 && random.IntN(2) == 0 {
			naiveCarries = map[[2]int][]byte{}
			for node := range carries {
				carries[node] = new([]byte)
			}
		}
		const calls = 3
		var inputs, outputs [calls][][]byte
		for seq := range calls {
			signature.Seq = uint64(seq)
			for node := range nodes {
				input, output := c.addRounded(node, signature, carries[node])
				inputs[seq], outputs[seq] = append(inputs[seq], input), append(outputs[seq], output)
			}
		}
		if finished := c.settle(); finished != calls*nodes || c.errors != nil {
			t.Fatalf("seed %d: %d of %d steps finished: %v", seed, finished, calls*nodes, c.errors)
		}
		for seq := range calls {
			for node, want := range naiveRounded(topology, signature, inputs[seq], naiveCarries) {
				if want != nil && !bytes.Equal(outputs[seq][node], want) {
					t.Fatalf("seed %d: call %d, %v, is wrong on node %d of %d", seed, seq, signature, node, nodes)
				}
			}
		}
	}
}

func TestTheErrorOfRoundingDoesNotGrowWithTheNodes(t *testing.T) {
	for rounding, most := range map[kernel.Rounding]float64{kernel.ToBFloat16: 0.0025, kernel.ToInt8: 0.009} {
		for _, nodes := range []int{2, 8, 70} {
			c := newCluster(t, rand.New(rand.NewPCG(1, 2)), onePerNode(nodes), nodes)
			exact := make([]float64, 512*nodes)
			floatAt := func(data []byte, i int) float64 {
				return float64(math.Float32frombits(binary.LittleEndian.Uint32(data[4*i:])))
			}
			var input, output []byte
			for node := range nodes {
				input, output = c.addRounded(node, roundedSignature(plan.AllReduce, rounding, len(exact)), nil)
				for i := range exact {
					exact[i] += floatAt(input, i)
				}
			}
			c.settle()
			var wrong, all float64
			for i, want := range exact {
				wrong, all = math.Hypot(wrong, floatAt(output, i)-want), math.Hypot(all, want)
			}
			if wrong == 0 || wrong/all > most {
				t.Errorf("%v on %d nodes has a relative error of %.4f", rounding, nodes, wrong/all)
			}
		}
	}
}

func TestNoRoundedStepWritesOrFinishesWhenOneDisagrees(t *testing.T) {
	for _, kind := range roundedKind {
		for nodes := 2; nodes <= 9; nodes++ {
			c := newCluster(t, rand.New(rand.NewPCG(uint64(nodes), 1)), onePerNode(nodes), nodes)
			odd := c.random.IntN(nodes)
			var inputs, outputs [][]byte
			for node := range nodes {
				signature := roundedSignature(kind, kernel.ToInt8, 5000)
				if node == odd {
					signature.Op = kernel.Avg
				}
				input, output := c.addRounded(node, signature, nil)
				inputs, outputs = append(inputs, input), append(outputs, output)
			}
			if c.settle() > 0 || !errors.Is(errors.Join(c.errors...), ErrUnexpectedFrame) || !slices.EqualFunc(inputs, outputs, bytes.Equal) {
				t.Errorf("a node of %d has finished or written in %v: %v", nodes, kind, c.errors)
			}
		}
	}
}
