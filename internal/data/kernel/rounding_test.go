package kernel

import (
	"bytes"
	"math"
	"math/rand/v2"
	"testing"
)

func TestQuantizingGivesTheTwinsBitsAndStaysInsideItsSlices(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	from, between, carried, to := guardedPage(t), guardedPage(t), guardedPage(t), guardedPage(t)
	for range 400 {
		plain, edge := 4*rng.IntN(8*BlockElements), pageEdges[rng.IntN(2)]
		size := ToInt8.Bytes(plain)
		wantCarry := make([]byte, size*rng.IntN(2))
		for range 3 {
			data, oldCarry := variedBlocks(rng, Float32, 8)[:plain], bytes.Clone(wantCarry)
			want, wantRestored := make([]byte, size), make([]byte, plain)
			quantizeWith(portable, want, data, wantCarry)
			dequantizeWith(portable, wantRestored, want)
			for _, set := range availableSets() {
				src, got, carry, restored := edge(from, plain), edge(between, size), edge(carried, len(oldCarry)), edge(to, plain)
				copy(src, data)
				copy(carry, oldCarry)
				quantizeWith(set, got, src, carry)
				dequantizeWith(set, restored, got)
				if !bytes.Equal(got, want) || !bytes.Equal(carry, wantCarry) || !bytes.Equal(restored, wantRestored) {
					t.Fatalf("%v turns\n%x into\n%x and\n%x, but the twin into\n%x and\n%x", set, data, got, carry, want, wantCarry)
				}
			}
		}
	}
}

func roundTrip(r Rounding, data, carry []byte) []byte {
	short, restored := make([]byte, r.Bytes(len(data))), make([]byte, len(data))
	r.Round(short, data, carry)
	r.Restore(restored, short)
	return restored
}

func TestRoundingIsCloseAndKeepsWhatIsNotFinite(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 4))
	for range 3000 {
		data := variedBlocks(rng, Float32, 1)[:4*(1+rng.IntN(BlockElements))]
		largest := 0.0
		for i := range len(data) / 4 {
			if value := math.Abs(float64(floatAt(data, i))); value <= math.MaxFloat32 {
				largest = max(largest, value)
			}
		}
		for _, r := range []Rounding{ToBFloat16, ToInt8} {
			restored := roundTrip(r, data, nil)
			for i := range len(data) / 4 {
				want, got := float64(floatAt(data, i)), float64(floatAt(restored, i))
				bound := max(largest/251, leastQuantized)
				if r == ToBFloat16 {
					bound = max(math.Abs(want)/256, 0x1p-134)
				}
				overflows := r == ToBFloat16 && math.Abs(want) > 0x1.FEp127
				if got != want && (!math.IsNaN(got) || !math.IsNaN(want)) && !overflows && !(math.Abs(got-want) <= bound && !math.IsInf(want, 0)) {
					t.Fatalf("%v turns %g into %g, beside %g", r, want, got, largest)
				}
			}
		}
	}
}

func TestCarriedErrorsDoNotAddUp(t *testing.T) {
	const steps = 400
	rng := rand.New(rand.NewPCG(5, 6))
	worst := func(carry []byte) (largest float64) {
		var errors [BlockElements]float64
		for range steps {
			data := normalFloats(rng, Float32, BlockElements)
			putFloat(data, 0, 1+rng.Float32()/2)
			putFloat(data, 1, 0.002) // less than half a step
			restored := roundTrip(ToInt8, data, carry)
			for i := 1; i < BlockElements; i++ {
				errors[i] += float64(floatAt(restored, i) - floatAt(data, i))
				largest = max(largest, math.Abs(errors[i]))
			}
		}
		return largest
	}
	if with, without := worst(make([]byte, quantizedBytes)), worst(nil); with > 1.0/127 || without < 0.002*steps*0.99 {
		t.Errorf("over %d steps the errors add up to %g when carried, and to %g when not", steps, with, without)
	}
}

func TestAnOldErrorDoesNotSwampSmallGradientsOrZeros(t *testing.T) {
	rng := rand.New(rand.NewPCG(7, 8))
	for _, value := range []float32{0, 1e-20} {
		carry, data := make([]byte, quantizedBytes), normalFloats(rng, Float32, BlockElements)
		roundTrip(ToInt8, data, carry)
		for i := range BlockElements {
			putFloat(data, i, value)
		}
		restored := roundTrip(ToInt8, data, carry)
		for i := range BlockElements {
			if got := floatAt(restored, i); got < value*0.99 || got > value*1.01 {
				t.Fatalf("%g came back as %g", value, got)
			}
		}
	}
}
