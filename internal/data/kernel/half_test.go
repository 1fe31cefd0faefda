package kernel

import (
	"math"
	"testing"
)

var halfConversions = map[DType]struct {
	widen func(uint16) float32
	round func(float32) uint16
}{
	Float16:  {Float16ToFloat32, Float32ToFloat16},
	BFloat16: {BFloat16ToFloat32, Float32ToBFloat16},
}

func everyHalf() (all []byte) {
	for bits := range uint64(1 << 16) {
		all = appendElement(Float16, all, bits)
	}
	return all
}

func TestEveryHalfWidensExactly(t *testing.T) {
	for half, convert := range halfConversions {
		for bits := range uint64(1 << 16) {
			got, want := float64(convert.widen(uint16(bits))), decodeFloat(half, bits)
			if encodeFloat(Float64, got) != encodeFloat(Float64, want) {
				t.Fatalf("%s %#x widens to %g, want %g", half, bits, got, want)
			}
		}
		for _, out := range []DType{half, Float32} {
			f, srcs := Fold{In: half, Out: out, Op: Sum}, [][]byte{everyHalf()}
			requireResult(t, f, srcs, naiveFold(f, srcs))
		}
	}
}

// Every half, every midpoint between two neighbours, and the float32 on each side of those.
func TestEveryRoundingBoundary(t *testing.T) {
	for half, convert := range halfConversions {
		var src []byte
		magnitudes := halfFormats[half].magnitudes
		for i, magnitude := range magnitudes {
			for _, value := range []float64{magnitude, (magnitude + magnitudes[max(i-1, 0)]) / 2} {
				bits := encodeFloat(Float32, value)
				for _, near := range []uint64{bits - 1, bits, bits + 1} {
					src = appendElement(Float32, appendElement(Float32, src, near), near^1<<31)
				}
			}
		}
		f, srcs := Fold{In: Float32, Out: half, Op: Sum}, [][]byte{src}
		want := naiveFold(f, srcs)
		requireResult(t, f, srcs, want)
		for i := range len(src) / 4 {
			value := math.Float32frombits(uint32(element(Float32, src, i)))
			if got := convert.round(value); uint64(got) != element(half, want, i) {
				t.Fatalf("%g rounds to %s %#x, want %#x", value, half, got, element(half, want, i))
			}
		}
	}
}

// Adding a half to its neighbour and halving the sum lands on a tie every time.
func TestEveryTieInAnAverage(t *testing.T) {
	all := everyHalf()
	srcs := [][]byte{all[2:], all[:len(all)-2]}
	for half := range halfConversions {
		f := Fold{In: half, Out: half, Op: Avg, Divisor: 2}
		requireResult(t, f, srcs, naiveFold(f, srcs))
	}
}
