package plan

import (
	"math/rand/v2"
	"testing"

	"github.com/ringd/ringd/internal/data/kernel"
)

func TestStepsCoverATensorOnceAndFitTheirSlots(t *testing.T) {
	for seed := range uint64(2000) {
		random := rand.New(rand.NewPCG(seed, 0))
		nodes, locals := 1+random.IntN(1<<random.IntN(7)), 1+random.IntN(1<<random.IntN(7))
		var nodeOf []int
		for rank := range nodes * locals {
			nodeOf = append(nodeOf, rank%nodes)
		}
		topology, err := NewTopology(nodeOf, 0, 1)
		if err != nil {
			t.Fatal(err)
		}
		signature := Signature{Kind: Broadcast + Kind(random.IntN(5)), DType: kernel.DType(1 + random.IntN(9)), Op: kernel.Sum,
			Count: random.Uint64N(1 << random.IntN(22)), Flags: Flags(random.IntN(2))}
		if signature.Kind == AllToAll {
			signature.Kind = AllReduce
		}
		var p Plan
		p.Make(topology, &signature)
		covered := 0
		for chunk := range p.Steps {
			offset, count := p.Span(chunk)
			if offset != covered || count*p.Pieces*p.Carried.Size() > topology.ChunkBytes {
				t.Fatalf("seed %d: chunk %d of %v has %d elements at %d", seed, chunk, signature, count, offset)
			}
			covered += count
		}
		if covered != int(signature.Count) || p.Steps == 0 {
			t.Fatalf("seed %d: %d steps cover %d elements of %v", seed, p.Steps, covered, signature)
		}
	}
}

func TestSharesCoverAChunkOnce(t *testing.T) {
	for parts := 1; parts <= 70; parts++ {
		for _, count := range []int{0, 1, 63, 64, 65, 4097, 65536} {
			covered := 0
			for part := range parts {
				start, end := Share(count, parts, part)
				if start != covered || end < start {
					t.Fatalf("part %d of %d of %d is %d-%d", part, parts, count, start, end)
				}
				covered = end
			}
			if covered != count {
				t.Fatalf("%d parts cover %d of %d", parts, covered, count)
			}
		}
	}
}

func TestNodesMustStandInRankOrder(t *testing.T) {
	for _, nodeOf := range [][]int{nil, {1, 0}, {0, 2}, {0, -1}, make([]int, MaxLocalRanks+1)} {
		if _, err := NewTopology(nodeOf, 0, 1); err == nil {
			t.Errorf("%v was accepted", nodeOf)
		}
	}
}
