package kernel

import (
	"encoding/binary"
	"math"
	"unsafe"
)

// tileLen is how many elements the portable twin folds at a time. It copies each tile to
// the stack, which aligns it and lets a destination be one of the sources.
const tileLen = 64

type integer interface {
	int8 | uint8 | int16 | int32 | int64
}

type number interface {
	integer | float32 | float64
}

func (f Fold) runPortable(dst, dst2 []byte, srcs [][]byte) {
	size := f.Out.Size()
	if size == 0 || len(srcs) == 0 {
		return
	}
	count := len(dst) / size
	tiles := (count + tileLen - 1) / tileLen
	for tile := range tiles {
		if size > f.In.Size() {
			// Widening in place must go backward, or it would overwrite input that is still unread.
			tile = tiles - 1 - tile
		}
		start := tile * tileLen
		from, to := start*size, min(start+tileLen, count)*size
		f.foldTile(dst[from:to], srcs, start*f.In.Size())
		if dst2 != nil {
			copy(dst2[from:to], dst[from:to])
		}
	}
}

// foldTile fills dst from the elements that begin offset bytes into each source.
func (f Fold) foldTile(dst []byte, srcs [][]byte, offset int) {
	switch f.In {
	case Float32, Float16, BFloat16:
		f.foldFloat32Tile(dst, srcs, offset)
	case Float64:
		f.foldFloat64Tile(dst, srcs, offset)
	case Int8:
		foldIntegerTile[int8](f, dst, srcs, offset)
	case Uint8:
		foldIntegerTile[uint8](f, dst, srcs, offset)
	case Int16:
		foldIntegerTile[int16](f, dst, srcs, offset)
	case Int32:
		foldIntegerTile[int32](f, dst, srcs, offset)
	case Int64:
		foldIntegerTile[int64](f, dst, srcs, offset)
	}
}

func (f Fold) foldFloat32Tile(dst []byte, srcs [][]byte, offset int) {
	var tiles [2][tileLen]float32
	count := len(dst) / f.Out.Size()
	acc, next := tiles[0][:count], tiles[1][:count]
	widen(acc, srcs[0][offset:], f.In)
	for _, src := range srcs[1:] {
		widen(next, src[offset:], f.In)
		combine(f.Op, acc, next)
	}
	finishFloats(f, acc, math.Float32frombits(nanFloat32))
	narrow(dst, acc, f.Out)
}

func (f Fold) foldFloat64Tile(dst []byte, srcs [][]byte, offset int) {
	var tiles [2][tileLen]float64
	acc, next := tiles[0][:len(dst)/8], tiles[1][:len(dst)/8]
	load(acc, srcs[0][offset:])
	for _, src := range srcs[1:] {
		load(next, src[offset:])
		combine(f.Op, acc, next)
	}
	finishFloats(f, acc, math.Float64frombits(nanFloat64))
	copy(dst, bytesOf(acc))
}

func foldIntegerTile[T integer](f Fold, dst []byte, srcs [][]byte, offset int) {
	var tiles [2][tileLen]T
	count := len(dst) / int(unsafe.Sizeof(T(0)))
	acc, next := tiles[0][:count], tiles[1][:count]
	load(acc, srcs[0][offset:])
	for _, src := range srcs[1:] {
		load(next, src[offset:])
		if f.Op.isBitwise() {
			combineBits(f.Op, acc, next)
		} else {
			combine(f.Op, acc, next)
		}
	}
	if f.divides() {
		for i, sum := range acc {
			acc[i] = T(int64(sum) / int64(f.Divisor)) // the divisor need not fit in T
		}
	}
	copy(dst, bytesOf(acc))
}

func combine[T number](op Op, acc, next []T) {
	acc = acc[:len(next)]
	switch op {
	case Sum, Avg:
		for i, value := range next {
			acc[i] += value
		}
	case Prod:
		for i, value := range next {
			acc[i] *= value
		}
	case Min:
		for i, value := range next {
			acc[i] = min(acc[i], value)
		}
	case Max:
		for i, value := range next {
			acc[i] = max(acc[i], value)
		}
	}
}

func combineBits[T integer](op Op, acc, next []T) {
	for i, value := range next {
		switch op {
		case And:
			acc[i] &= value
		case Or:
			acc[i] |= value
		case Xor:
			acc[i] ^= value
		}
	}
}

func finishFloats[T float32 | float64](f Fold, acc []T, nan T) {
	if f.divides() {
		for i := range acc {
			acc[i] /= T(f.Divisor)
		}
	}
	for i, value := range acc {
		if value != value {
			acc[i] = nan
		}
	}
}

func widen(tile []float32, src []byte, in DType) {
	switch in {
	case Float16:
		for i := range tile {
			tile[i] = Float16ToFloat32(binary.NativeEndian.Uint16(src[2*i:]))
		}
	case BFloat16:
		for i := range tile {
			tile[i] = BFloat16ToFloat32(binary.NativeEndian.Uint16(src[2*i:]))
		}
	default:
		load(tile, src)
	}
}

func narrow(dst []byte, tile []float32, out DType) {
	switch out {
	case Float16:
		for i, value := range tile {
			binary.NativeEndian.PutUint16(dst[2*i:], Float32ToFloat16(value))
		}
	case BFloat16:
		for i, value := range tile {
			binary.NativeEndian.PutUint16(dst[2*i:], Float32ToBFloat16(value))
		}
	default:
		copy(dst, bytesOf(tile))
	}
}

func load[T number](tile []T, src []byte) {
	raw := bytesOf(tile)
	copy(raw, src[:len(raw)])
}

func bytesOf[T number](tile []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(tile))), len(tile)*int(unsafe.Sizeof(T(0))))
}
