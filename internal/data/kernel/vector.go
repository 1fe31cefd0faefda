//go:build (amd64 || arm64) && !purego

package kernel

import (
	"encoding/binary"
	"math"
	"math/bits"
	"unsafe"
)

// tinySum is the size in bytes up to which a float32 sum is over before a kernel has started.
const tinySum = 16

func (f Fold) runWith(set instructionSet, dst, dst2 []byte, srcs [][]byte) {
	if len(dst) > tinySum || f.In != Float32 || f.Out != Float32 || f.Op != Sum || len(srcs) == 0 || set == portable {
		f.runKernel(set, dst, dst2, srcs)
		return
	}
	first, rest := srcs[0], srcs[1:]
	for at := 0; at+4 <= len(dst); at += 4 {
		sum := math.Float32frombits(binary.NativeEndian.Uint32(first[at : at+4 : at+4]))
		for _, src := range rest {
			sum += math.Float32frombits(binary.NativeEndian.Uint32(src[at : at+4 : at+4]))
		}
		result := math.Float32bits(sum)
		if sum != sum {
			result = nanFloat32
		}
		binary.NativeEndian.PutUint32(dst[at:at+4:at+4], result)
		if dst2 != nil {
			binary.NativeEndian.PutUint32(dst2[at:at+4:at+4], result)
		}
	}
}

// runKernel calls each kernel by name: a call through a table would move srcs to the heap.
func (f Fold) runKernel(set instructionSet, dst, dst2 []byte, srcs [][]byte) {
	count := len(dst) >> (bits.TrailingZeros(uint(f.Out.Size())) & 63)
	if count == 0 || len(srcs) == 0 {
		return
	}
	// No vector unit divides integers.
	if set == portable || f.divides() && !f.In.IsFloat() {
		f.runPortable(dst, dst2, srcs)
		return
	}

	// The assembly checks no bounds.
	last := count*f.In.Size() - 1
	for _, src := range srcs {
		_ = src[last]
	}
	if dst2 != nil {
		_ = dst2[count*f.Out.Size()-1]
	}

	out, out2, op, divisor := unsafe.SliceData(dst), unsafe.SliceData(dst2), f.Op, 1
	if op == Avg {
		op, divisor = Sum, f.Divisor
	}
	if f.In != f.Out {
		switch {
		case f.Out == Float16:
			foldFloat32ToFloat16(out, out2, srcs, count, op, set, divisor)
		case f.Out == BFloat16:
			foldFloat32ToBFloat16(out, out2, srcs, count, op, set, divisor)
		case startsAtAny(out, srcs) || startsAtAny(out2, srcs):
			f.runPortable(dst, dst2, srcs) // only the twin can widen in place
		case f.In == Float16:
			foldFloat16ToFloat32(out, out2, srcs, count, op, set, divisor)
		default:
			foldBFloat16ToFloat32(out, out2, srcs, count, op, set, divisor)
		}
		return
	}
	if op.isBitwise() {
		foldUint8(out, out2, srcs, last+1, op, set, divisor)
		return
	}
	switch f.In {
	case Float32:
		foldFloat32(out, out2, srcs, count, op, set, divisor)
	case Float64:
		foldFloat64(out, out2, srcs, count, op, set, divisor)
	case Float16:
		foldFloat16(out, out2, srcs, count, op, set, divisor)
	case BFloat16:
		foldBFloat16(out, out2, srcs, count, op, set, divisor)
	case Int8:
		foldInt8(out, out2, srcs, count, op, set, divisor)
	case Uint8:
		foldUint8(out, out2, srcs, count, op, set, divisor)
	case Int16:
		foldInt16(out, out2, srcs, count, op, set, divisor)
	case Int32:
		foldInt32(out, out2, srcs, count, op, set, divisor)
	case Int64:
		foldInt64(out, out2, srcs, count, op, set, divisor)
	}
}

func startsAtAny(start *byte, srcs [][]byte) bool {
	for _, src := range srcs {
		if unsafe.SliceData(src) == start {
			return true
		}
	}
	return false
}

// Each kernel takes Sum, Prod, Min and Max; foldUint8 also takes the bitwise operations.
// The float kernels divide when divisor is above 1. dst2 may be nil.

//go:noescape
func foldFloat32(dst, dst2 *byte, srcs [][]byte, count int, op Op, set instructionSet, divisor int)

//go:noescape
func foldFloat64(dst, dst2 *byte, srcs [][]byte, count int, op Op, set instructionSet, divisor int)

//go:noescape
func foldFloat16(dst, dst2 *byte, srcs [][]byte, count int, op Op, set instructionSet, divisor int)

//go:noescape
func foldBFloat16(dst, dst2 *byte, srcs [][]byte, count int, op Op, set instructionSet, divisor int)

//go:noescape
func foldFloat16ToFloat32(dst, dst2 *byte, srcs [][]byte, count int, op Op, set instructionSet, divisor int)

//go:noescape
func foldBFloat16ToFloat32(dst, dst2 *byte, srcs [][]byte, count int, op Op, set instructionSet, divisor int)

//go:noescape
func foldFloat32ToFloat16(dst, dst2 *byte, srcs [][]byte, count int, op Op, set instructionSet, divisor int)

//go:noescape
func foldFloat32ToBFloat16(dst, dst2 *byte, srcs [][]byte, count int, op Op, set instructionSet, divisor int)

//go:noescape
func foldInt8(dst, dst2 *byte, srcs [][]byte, count int, op Op, set instructionSet, divisor int)

//go:noescape
func foldUint8(dst, dst2 *byte, srcs [][]byte, count int, op Op, set instructionSet, divisor int)

//go:noescape
func foldInt16(dst, dst2 *byte, srcs [][]byte, count int, op Op, set instructionSet, divisor int)

//go:noescape
func foldInt32(dst, dst2 *byte, srcs [][]byte, count int, op Op, set instructionSet, divisor int)

//go:noescape
func foldInt64(dst, dst2 *byte, srcs [][]byte, count int, op Op, set instructionSet, divisor int)
