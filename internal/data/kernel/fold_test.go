package kernel

import (
	"bytes"
	"math"
	"math/rand/v2"
	"testing"
)

func availableSets() []instructionSet {
	switch bestSet {
	case portable:
		return []instructionSet{portable}
	case avx512:
		return []instructionSet{portable, avx2, avx512}
	}
	return []instructionSet{portable, bestSet}
}

func allFolds() []Fold {
	pairs := [][2]DType{{Float16, Float32}, {BFloat16, Float32}, {Float32, Float16}, {Float32, BFloat16}}
	for t := Float32; t <= Int64; t++ {
		pairs = append(pairs, [2]DType{t, t})
	}
	var folds []Fold
	for _, pair := range pairs {
		for op := Sum; op <= Xor; op++ {
			if Check(pair[0], op) == nil {
				folds = append(folds, Fold{In: pair[0], Out: pair[1], Op: op})
			}
		}
	}
	return folds
}

var edgeValues = []float64{
	0, 0, 1, math.Inf(1), math.NaN(), 65504, 65520, 0x1p-14, 0x1p-24, 0x1p-25, 0x1p-126, 0x1p-133, 0x1p-149,
	math.MaxFloat32, math.MaxFloat64, math.SmallestNonzeroFloat64,
}

// randomSources mixes ordinary values with a random share of edge values and raw bits.
func randomSources(rng *rand.Rand, t DType, sources, count int) [][]byte {
	oddShare := []float64{0, 0.005, 0.3, 1}[rng.IntN(4)]
	srcs := make([][]byte, sources)
	for s := range srcs {
		for range count {
			bits := rng.Uint64()
			switch odd := rng.Float64() < oddShare; {
			case !t.IsFloat():
				if !odd {
					bits |= 1 // long products of even numbers are all zero
				}
			case !odd:
				bits = encodeFloat(t, rng.NormFloat64())
			case rng.IntN(2) == 0:
				bits = encodeFloat(t, edgeValues[rng.IntN(len(edgeValues))]) | bits&1<<(8*t.Size()-1)
			}
			srcs[s] = appendElement(t, srcs[s], bits)
		}
	}
	return srcs
}

func requireSame(t *testing.T, set instructionSet, f Fold, srcs [][]byte, got, want []byte) {
	t.Helper()
	if bytes.Equal(got, want) {
		return
	}
	count := len(want) / f.Out.Size()
	for i := range count {
		if element(f.Out, got, i) != element(f.Out, want, i) {
			var inputs []uint64
			for _, src := range srcs[:min(len(srcs), 9)] {
				inputs = append(inputs, element(f.In, src, i))
			}
			t.Fatalf("%s %+v: element %d of %d from %#x is %#x, want %#x",
				set, f, i, count, inputs, element(f.Out, got, i), element(f.Out, want, i))
		}
	}
}

func requireResult(t *testing.T, f Fold, srcs [][]byte, want []byte) {
	t.Helper()
	for _, set := range availableSets() {
		got := make([]byte, len(want))
		f.runWith(set, got, nil, srcs)
		requireSame(t, set, f, srcs, got, want)
	}
}

// checkPlacement runs f with random alignment, a second destination or none, in place or
// not, and checks that nothing but the destinations changed.
func checkPlacement(t *testing.T, rng *rand.Rand, set instructionSet, f Fold, inputs [][]byte, want []byte) {
	t.Helper()
	stride := max(len(want), len(inputs[0])) + 128
	arena := bytes.Repeat([]byte{0xA5}, stride*(len(inputs)+2))
	starts := make([]int, len(inputs)+2)
	for i := range starts {
		starts[i] = i*stride + 32 + rng.IntN(64)
	}
	srcs := make([][]byte, len(inputs))
	for i, input := range inputs {
		srcs[i] = arena[starts[i]:][:len(input)]
		copy(srcs[i], input)
	}
	expected := bytes.Clone(arena)
	var dsts [2][]byte
	for i, slot := range rng.Perm(len(starts))[:1+rng.IntN(2)] {
		dsts[i] = arena[starts[slot]:][:len(want)]
		copy(expected[starts[slot]:], want)
	}
	f.runWith(set, dsts[0], dsts[1], srcs)
	requireSame(t, set, f, inputs, dsts[0], want)
	if !bytes.Equal(arena, expected) {
		t.Fatalf("%s %+v on %d bytes: dst2 is wrong, or a byte outside the destinations changed", set, f, len(want))
	}
}

func TestEveryImplementationMatchesTheNaiveTwin(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for _, f := range allFolds() {
		for range 40 {
			f.Divisor = []int{-3, 0, 1, 2, 3, 7, 300, 1<<24 + 1}[rng.IntN(8)]
			srcs := randomSources(rng, f.In, 1+rng.IntN(6), rng.IntN(1+[]int{20, 450}[rng.IntN(2)]))
			want := naiveFold(f, srcs)
			for _, set := range availableSets() {
				checkPlacement(t, rng, set, f, srcs, want)
			}
		}
	}
}

func TestManySources(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 4))
	for _, f := range allFolds() {
		if f.Op == Avg {
			f.Divisor = 1100
			srcs := make([][]byte, f.Divisor)
			for i := range srcs {
				for range 203 {
					srcs[i] = appendElement(f.In, srcs[i], rng.Uint64()>>(64-8*f.In.Size()+2)) // finite
				}
			}
			requireResult(t, f, srcs, naiveFold(f, srcs))
		}
	}
}

func TestKnownResults(t *testing.T) {
	negativeZero := math.Copysign(0, -1)
	for _, test := range []struct {
		fold   Fold
		inputs []float64
		want   float64
	}{
		{Fold{BFloat16, BFloat16, Sum, 0}, []float64{256, 1, 1, 1, 1, 1, 1, 1, 1}, 264},
		{Fold{BFloat16, Float32, Sum, 0}, []float64{256, 1}, 257},
		{Fold{Float32, Float32, Sum, 0}, []float64{16777216, 1, -16777216}, 0},
		{Fold{Float32, Float32, Sum, 0}, []float64{16777216, -16777216, 1}, 1},
		{Fold{Float16, Float16, Avg, 2}, []float64{65504, 65504}, 65504},
		{Fold{Float16, Float16, Sum, 2}, []float64{65504, 65504}, math.Inf(1)},
		{Fold{Float64, Float64, Avg, 49}, []float64{49}, 1}, // a reciprocal gives 0.9999999999999999
		{Fold{Float32, Float32, Min, 0}, []float64{0, negativeZero, 0}, negativeZero},
		{Fold{Float32, Float32, Max, 0}, []float64{negativeZero, 0, negativeZero}, 0},
		{Fold{Float32, Float32, Max, 0}, []float64{1, math.NaN(), math.Inf(1)}, math.NaN()},
	} {
		repeated := func(t DType, value float64) []byte {
			return bytes.Repeat(appendElement(t, nil, encodeFloat(t, value)), 203)
		}
		var srcs [][]byte
		for _, value := range test.inputs {
			srcs = append(srcs, repeated(test.fold.In, value))
		}
		requireResult(t, test.fold, srcs, repeated(test.fold.Out, test.want))
	}
}

func TestRunKeepsItsArgumentsOnTheStack(t *testing.T) {
	for _, f := range allFolds() {
		f.Divisor = 2
		allocations := testing.AllocsPerRun(5, func() {
			var a, b, dst, dst2 [800]byte
			if Check(f.In, f.Op) == nil {
				f.Run(dst[:100*f.Out.Size()], dst2[:], [][]byte{a[:], b[:]})
			}
		})
		if allocations != 0 {
			t.Errorf("%+v allocates %v times", f, allocations)
		}
	}
}

func TestShortSliceIsNeverOverrun(t *testing.T) {
	full, short := make([]byte, 64), make([]byte, 63)
	for _, set := range availableSets() {
		for name, slices := range map[string][2][]byte{"source": {short, full}, "dst2": {full, short}} {
			func() {
				defer func() {
					if recover() == nil {
						t.Errorf("%s: a short %s passed the bounds check", set, name)
					}
				}()
				Fold{In: Int32, Out: Int32, Op: Sum}.runWith(set, full, slices[1], [][]byte{full, slices[0]})
			}()
		}
	}
}
