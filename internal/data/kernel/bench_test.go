package kernel

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"testing"
)

// benchmarkFold counts the bytes of one source.
func benchmarkFold(b *testing.B, set instructionSet, f Fold, sources, size int) {
	srcs := make([][]byte, sources)
	for i := range srcs {
		srcs[i] = bytes.Repeat([]byte{0x3C}, size) // a normal number in every float type
	}
	dst := bytes.Repeat([]byte{1}, size/f.In.Size()*f.Out.Size())
	b.SetBytes(int64(size))
	for b.Loop() {
		f.runWith(set, dst, nil, srcs)
	}
}

func BenchmarkSum(b *testing.B) {
	for _, size := range []int{4 << 10, 128 << 10, 256 << 10, 32 << 20} {
		for _, sources := range []int{2, 4, 8} {
			for _, set := range availableSets() {
				for _, t := range []DType{Float32, BFloat16, Float16} {
					b.Run(fmt.Sprintf("bytes=%d/sources=%d/%s/%s", size, sources, set, t), func(b *testing.B) {
						benchmarkFold(b, set, Fold{In: t, Out: t, Op: Sum}, sources, size)
					})
				}
			}
		}
	}
}

func BenchmarkLatency(b *testing.B) {
	for _, t := range []DType{Float32, Float64, BFloat16, Int64} {
		for _, size := range []int{8, 16, 24, 64} {
			b.Run(fmt.Sprintf("%s/bytes=%d", t, size), func(b *testing.B) {
				f, dst, srcs := Fold{In: t, Out: t, Op: Sum}, make([]byte, size), [][]byte{make([]byte, size), make([]byte, size)}
				for range b.N {
					f.Run(dst, nil, srcs)
				}
			})
		}
	}
}

func BenchmarkEveryFold(b *testing.B) {
	for _, f := range allFolds() {
		f.Divisor = 2
		b.Run(fmt.Sprintf("%s/%s/%s", f.In, f.Out, f.Op), func(b *testing.B) { benchmarkFold(b, bestSet, f, 2, 128<<10) })
	}
}

func BenchmarkCopy(b *testing.B) {
	dst, src := bytes.Repeat([]byte{1}, 256<<20), bytes.Repeat([]byte{2}, 256<<10)
	for name, copyChunk := range map[string]func(dst, src []byte){
		"streaming": CopyStreaming,
		"plain":     func(dst, src []byte) { copy(dst, src) },
	} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(dst)))
			for b.Loop() {
				for offset := 0; offset < len(dst); offset += len(src) {
					copyChunk(dst[offset:], src)
				}
			}
		})
	}
}

// BenchmarkCodec counts the bytes of the floats, which are taken in pieces of 64 KiB from a buffer in the cache or beyond it.
func BenchmarkCodec(b *testing.B) {
	const piece = 64 << 10
	for _, size := range []int{256 << 10, 64 << 20} {
		for _, set := range availableSets() {
			run := func(name string, dtype DType, prepare func(sample []byte) func(plain []byte)) {
				b.Run(fmt.Sprintf("bytes=%d/%s/%s/%s", size, set, name, dtype), func(b *testing.B) {
					sample := normalFloats(rand.New(rand.NewPCG(1, 2)), dtype, piece/dtype.Size())
					data, work := bytes.Repeat(sample, size/piece), prepare(sample)
					b.SetBytes(piece)
					for at := 0; b.Loop(); at = (at + piece) % size {
						work(data[at:][:piece])
					}
				})
			}
			short := make([]byte, MostPacked(piece))
			for _, t := range []DType{Float32, BFloat16, Float64} {
				run("pack", t, func([]byte) func([]byte) { return func(plain []byte) { packWith(set, short, plain, t.Size()) } })
				run("unpack", t, func(sample []byte) func([]byte) {
					src := packed(set, sample, t.Size())
					return func(plain []byte) { _ = unpackWith(set, plain, src, t.Size()) }
				})
			}
			for name, carry := range map[string][]byte{"quantize": nil, "quantize-carrying": make([]byte, ToInt8.Bytes(piece))} {
				run(name, Float32, func([]byte) func([]byte) { return func(plain []byte) { quantizeWith(set, short, plain, carry) } })
			}
			run("dequantize", Float32, func(sample []byte) func([]byte) {
				quantizeWith(set, short, sample, nil)
				return func(plain []byte) { dequantizeWith(set, plain, short) }
			})
		}
	}
}
