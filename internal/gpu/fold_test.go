//go:build cuda

package gpu_test

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/gpu"
	"github.com/ringd/ringd/internal/gpu/kernels"
	"github.com/ringd/ringd/internal/gpu/testdriver"
)

// elements mixes random bits, numbers of like size, and the edges of every format: a run of ones
// below the top bit gives the zeros, infinities, NaNs, subnormals and extreme integers.
func elements(random *rand.Rand, dtype kernel.DType, count int) []byte {
	size := dtype.Size()
	width := 8 * size
	infinity := map[kernel.DType]uint64{kernel.Float32: 0xFF << 23, kernel.Float64: 0x7FF << 52, kernel.Float16: 0x7C00, kernel.BFloat16: 0x7F80}[dtype]
	data := make([]byte, count*size+8)
	for i := range count {
		bits, sign := random.Uint64(), random.Uint64N(2)<<(width-1)
		switch random.IntN(8) {
		case 0:
			bits = sign
		case 1:
			bits = sign | (infinity+random.Uint64N(3)-1)&(1<<(width-1)-1)
		case 2:
			high, low := random.IntN(width), random.IntN(width)
			bits = sign | (1<<high - 1<<low)
		case 3, 4, 5:
			bits = sign | 1<<(width-2) | bits>>(64-width/2-3)
		}
		binary.LittleEndian.PutUint64(data[i*size:], bits)
	}
	return data[:count*size]
}

func onCPU(fold kernel.Fold, sources ...[]byte) []byte {
	dst := make([]byte, len(sources[0])/fold.In.Size()*fold.Out.Size())
	fold.Run(dst, nil, sources)
	return dst
}

func stepOnCPU(step kernels.Step, a, b []byte) []byte {
	fold := kernel.Fold{In: step.A, Out: step.Out, Op: step.Op, Divisor: step.Divisor}
	switch step.B {
	case 0:
		return onCPU(fold, a)
	case step.A:
		return onCPU(fold, a, b)
	}
	return onCPU(fold, a, onCPU(kernel.Fold{In: step.B, Out: step.A, Op: kernel.Sum}, b))
}

func allSteps() (steps []kernels.Step) {
	var dtypes []kernel.DType
	for dtype := kernel.Float32; dtype.Size() > 0; dtype++ {
		dtypes = append(dtypes, dtype)
	}
	for _, a := range dtypes {
		shapes := [][3]kernel.DType{{a, a, a}, {a, 0, a}}
		if wide := kernel.Float32; a.IsHalf() {
			shapes = append(shapes, [][3]kernel.DType{{a, a, wide}, {a, 0, wide}, {wide, a, wide}, {wide, a, a}, {wide, wide, a}, {wide, 0, a}}...)
		}
		for _, shape := range shapes {
			for op := kernel.Sum; kernel.Check(a, op) == nil; op++ {
				steps = append(steps, kernels.Step{A: shape[0], B: shape[1], Out: shape[2], Op: op, Divisor: 3})
			}
			for _, divisor := range []int{0, 1, 1000, math.MaxInt32 + 1} {
				steps = append(steps, kernels.Step{A: shape[0], B: shape[1], Out: shape[2], Op: kernel.Avg, Divisor: divisor})
			}
		}
	}
	return steps
}

// bench has three buffers on a GPU, for the operands of one step after another.
type bench struct {
	t       *testing.T
	trainer *testdriver.Trainer
	d       *gpu.Device
	buffers [3]gpu.Ptr
}

func newBench(t *testing.T, size int) bench {
	trainer, d := start(t)
	must(t, d.LoadKernels())
	return bench{t, trainer, d, [3]gpu.Ptr{trainer.Alloc(size + 256), trainer.Alloc(size + 256), trainer.Alloc(size + 256)}}
}

// check shifts dst, a and b off their alignment by some elements, and watches the bytes around dst.
func (bench bench) check(step kernels.Step, a, b []byte, shifts [3]int) {
	const margin = 32
	t, want := bench.t, stepOnCPU(step, a, b)
	t.Helper()
	dst, aAt, bAt := bench.buffers[0]+gpu.Ptr(shifts[0]*step.Out.Size()), bench.buffers[1]+gpu.Ptr(shifts[1]*step.A.Size()), gpu.Ptr(0)
	bench.trainer.Write(dst, filled(0xEE, len(want)+2*margin))
	bench.trainer.Write(aAt, a)
	if step.B != 0 {
		bAt = bench.buffers[2] + gpu.Ptr(shifts[2]*step.B.Size())
		bench.trainer.Write(bAt, b)
	}
	must(t, bench.d.Fold(step, dst+margin, aAt, bAt, len(a)/step.A.Size()))
	drain(t, bench.d)
	want = slices.Concat(filled(0xEE, margin), want, filled(0xEE, margin))
	wantBytes(t, fmt.Sprintf("%+v shifted by %v", step, shifts), bench.trainer.Read(dst, len(want)), want)
}

func TestKernelsGiveTheCPUsBits(t *testing.T) {
	inFreshProcess(t, func() {
		random := rand.New(rand.NewPCG(1, 2))
		bench := newBench(t, 8*5000)
		for _, step := range allSteps() {
			var oneShifted [3]int
			oneShifted[random.IntN(3)] = 1 + random.IntN(3)
			for _, run := range []struct {
				count  int
				shifts [3]int
			}{{4100 + random.IntN(900), [3]int{}}, {1 + random.IntN(40), [3]int{}}, {300 + random.IntN(900), oneShifted}} {
				var b []byte
				if step.B != 0 {
					b = elements(random, step.B, run.count)
				}
				bench.check(step, elements(random, step.A, run.count), b, run.shifts)
			}
		}
	}, "TESTCUDA_DELAY_US=0")
}

func TestEveryHalfAndEveryTieConverts(t *testing.T) {
	bench := newBench(t, 2<<20)
	var halves []byte
	for bits := range 1 << 16 {
		halves = binary.LittleEndian.AppendUint16(halves, uint16(bits))
	}
	for _, half := range []kernel.DType{kernel.Float16, kernel.BFloat16} {
		widen := kernels.Step{A: half, Out: kernel.Float32, Op: kernel.Sum}
		bench.check(widen, halves, nil, [3]int{})

		wide := stepOnCPU(widen, halves, nil)
		var nearTies []byte
		for i := 0; i+8 <= len(wide); i += 4 {
			low, high := binary.LittleEndian.Uint32(wide[i:]), binary.LittleEndian.Uint32(wide[i+4:])
			tie := math.Float32bits(math.Float32frombits(low)/2 + math.Float32frombits(high)/2)
			for _, bits := range []uint32{low, tie - 1, tie, tie + 1, low + 0x0FFF, low + 0x1000} {
				nearTies = binary.LittleEndian.AppendUint32(nearTies, bits)
			}
		}
		bench.check(kernels.Step{A: kernel.Float32, Out: half, Op: kernel.Sum}, nearTies, nil, [3]int{})
	}
}

func TestLargeFoldInPlace(t *testing.T) {
	const size = 5<<20 + 12 // every thread goes round more than once
	bench := newBench(t, size)
	a, b := noise(1, size), noise(2, size)
	for _, dst := range bench.buffers[1:] {
		bench.trainer.Write(bench.buffers[1], a)
		bench.trainer.Write(bench.buffers[2], b)
		must(t, bench.d.Fold(sumFloat32, dst, bench.buffers[1], bench.buffers[2], size/4))
		drain(t, bench.d)
		wantBytes(t, "sum", bench.trainer.Read(dst, size), stepOnCPU(sumFloat32, a, b))
	}
}
