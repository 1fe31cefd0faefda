package bench

import (
	"fmt"
	"slices"
	"testing"

	"github.com/ringd/ringd/internal/data/kernel"
)

// job holds every rank's pattern and buffers for one call.
type job struct {
	patterns []pattern
	in, out  [][]byte
}

func newJob(o Options, size, bytes, round int) (j job) {
	for rank := range size {
		p := pattern{newCall(o, rank, size, bytes), round}
		inCount, outCount := p.Counts()
		in, out := make([]byte, inCount*o.DType.Size()), make([]byte, outCount*o.DType.Size())
		p.fill(in, out)
		j.patterns, j.in, j.out = append(j.patterns, p), append(j.in, in), append(j.out, out)
	}
	return j
}

// naive is what a rank's output should be.
func (j job) naive(rank int) []byte {
	p := j.patterns[rank]
	piece := func(whole []byte) []byte { return whole[rank*len(whole)/p.Size:][:len(whole)/p.Size] }
	var out []byte
	switch p.Collective {
	case AllReduce, Reduce:
		out = j.reduced()
	case ReduceScatter:
		out = piece(j.reduced())
	case Broadcast:
		out = j.in[Root]
	case Scatter:
		out = piece(j.in[Root])
	case AllGather, Gather:
		out = slices.Concat(j.in...)
	case AllToAll:
		for _, in := range j.in {
			out = append(out, piece(in)...)
		}
	case SendReceive:
		out = j.in[(rank+p.Size-1)%p.Size]
	}
	return slices.Clone(out[:len(j.out[rank])])
}

func (j job) reduced() []byte {
	p, out := j.patterns[0], make([]byte, len(j.in[0]))
	kernel.Fold{In: p.DType, Out: p.DType, Op: p.Op, Divisor: p.Size}.Run(out, nil, j.in)
	return out
}

func checkJudgement(t *testing.T, o Options, size, bytes int) {
	t.Helper()
	j, stale := newJob(o, size, bytes, 1), newJob(o, size, bytes, 0)
	for _, rank := range []int{0, size - 1} {
		p, out := j.patterns[rank], j.naive(rank)
		if wrong := p.countWrong(out); wrong != 0 {
			t.Fatalf("rank %d: %d elements of the right result count as wrong", rank, wrong)
		}
		if len(out) == 0 {
			continue
		}
		out[0] ^= 1
		out[len(out)-1] ^= 1
		if wrong := p.countWrong(out); wrong != 2 {
			t.Errorf("rank %d: counted %d of 2 wrong elements", rank, wrong)
		}
		if size < 8 && (p.countWrong(stale.naive(rank)) == 0 || p.countWrong(j.out[rank]) == 0) {
			t.Errorf("rank %d: an earlier result, or none, passes", rank)
		}
	}
}

func TestEveryCollectiveIsJudged(t *testing.T) {
	for _, name := range Collectives() {
		t.Run(name, func(t *testing.T) {
			checkJudgement(t, Options{Collective: Collective(name), DType: kernel.Float32, Op: kernel.Sum}, 3, 40_000)
		})
	}
	checkJudgement(t, Options{Collective: AllReduce, DType: kernel.Int16, Op: kernel.Sum, Async: 700}, 3, 8)
}

func TestEveryReductionIsExact(t *testing.T) {
	for dtype := kernel.Float32; dtype <= kernel.Int64; dtype++ {
		for op := kernel.Sum; op <= kernel.Xor; op++ {
			if kernel.Check(dtype, op) != nil {
				continue
			}
			for _, size := range []int{1, 3, 300} {
				t.Run(fmt.Sprint(dtype, op, size), func(t *testing.T) {
					checkJudgement(t, Options{Collective: AllReduce, DType: dtype, Op: op}, size, 256)
				})
			}
		}
	}
}
