package kernel

import (
	"bytes"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

var floatTypes = []DType{Float32, Float64, Float16, BFloat16}

// variedBlocks gives each block a kind of its own: random, zero, nearly zero, or with exponents of some spread.
func variedBlocks(rng *rand.Rand, t DType, blocks int) (data []byte) {
	for range blocks {
		block := make([]byte, BlockElements*t.Size())
		switch rng.IntN(5) {
		case 0:
		case 1:
			block[rng.IntN(len(block))] = 1 << rng.IntN(8)
		case 2:
			block = block[:0]
			spread, middle := 1+rng.IntN(1<<rng.IntN(8)), rng.IntN(20)-10
			for range BlockElements {
				block = appendElement(t, block, encodeFloat(t, math.Ldexp(1+rng.Float64(), middle-rng.IntN(spread))))
			}
		default:
			block = randomSources(rng, t, 1, BlockElements)[0]
		}
		data = append(data, block...)
	}
	return data
}

func normalFloats(rng *rand.Rand, t DType, count int) (data []byte) {
	for range count {
		data = appendElement(t, data, encodeFloat(t, rng.NormFloat64()/64))
	}
	return data
}

func packed(set instructionSet, data []byte, size int) []byte {
	room := make([]byte, MostPacked(len(data)))
	return room[:packWith(set, room, data, size)]
}

func TestPackingKeepsEveryBitAndStaysInsideItsSlices(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	from, between, to := guardedPage(t), guardedPage(t), guardedPage(t)
	for range 1000 {
		dtype, edge := floatTypes[rng.IntN(len(floatTypes))], pageEdges[rng.IntN(2)]
		data := variedBlocks(rng, dtype, rng.IntN(7))
		want := packed(portable, data, dtype.Size())
		for _, set := range availableSets() {
			src, room, dst := edge(from, len(data)), edge(between, MostPacked(len(data))), edge(to, len(data))
			copy(src, data)
			if got := room[:packWith(set, room, src, dtype.Size())]; !bytes.Equal(got, want) {
				t.Fatalf("%v packs %v\n%x to\n%x, and not\n%x", set, dtype, data, got, want)
			}
			room = edge(between, len(want)+Slack)
			copy(room, slices.Concat(want, bytes.Repeat([]byte{0xFF}, Slack)))
			copy(dst, bytes.Repeat([]byte{0xAA}, len(dst)))
			if err := unpackWith(set, dst, room[:len(want)], dtype.Size()); err != nil || !bytes.Equal(dst, data) {
				t.Fatalf("%v unpacks %v\n%x as\n%x: %v", set, dtype, data, dst, err)
			}
		}
	}
}

func TestWhatFloatsPackTo(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 4))
	for dtype, most := range map[DType]float64{Float32: 0.88, Float64: 0.91, Float16: 0.95, BFloat16: 0.76} {
		data := normalFloats(rng, dtype, 100*BlockElements)
		if share := float64(len(packed(bestSet, data, dtype.Size()))) / float64(len(data)); share > most {
			t.Errorf("normally distributed %v packs to %.3f, not at most %.2f", dtype, share, most)
		}
		clear(data)
		if got := len(packed(bestSet, data, dtype.Size())); got != 200 {
			t.Errorf("100 blocks of zero %v pack to %d bytes", dtype, got)
		}
	}
}

// FuzzUnpack reads and writes at the end of a page, where a step too far faults.
func FuzzUnpack(f *testing.F) {
	rng := rand.New(rand.NewPCG(5, 6))
	for _, dtype := range floatTypes {
		data := packed(bestSet, variedBlocks(rng, dtype, 3), dtype.Size())
		f.Add(data, uint8(dtype.Size()), uint16(3*BlockElements*dtype.Size()))
		f.Add(data[1:], uint8(dtype.Size()), uint16(3*BlockElements*dtype.Size()))
	}
	from, to := guardedPage(f), guardedPage(f)
	f.Fuzz(func(t *testing.T, data []byte, size uint8, plain uint16) {
		data = data[:min(len(data), len(from)-Slack)]
		src, dst := pageEdges[1](from, len(data)+Slack)[:len(data)], pageEdges[1](to, min(int(plain), len(to)))
		copy(src, data)
		want := make([]byte, len(dst))
		wantErr := unpackWith(portable, want, src, int(size))
		for _, set := range availableSets() {
			if err := unpackWith(set, dst, src, int(size)); (err == nil) != (wantErr == nil) || (err == nil && !bytes.Equal(dst, want)) {
				t.Fatalf("%v gives %x and %v, but the twin %x and %v", set, dst, err, want, wantErr)
			}
		}
	})
}
