package kernel

import (
	"encoding/binary"
	"math"
	"sort"
)

// The naive twin shares no arithmetic with the package: it takes one element at a time,
// computes in float64 or int64, and rounds to a half type by searching for the nearest value.

type halfFormat struct {
	fractionBits, bias int
	infinity, nan      uint64
	magnitudes         []float64 // by bit pattern; the one for infinity is the next power of two
}

var halfFormats = map[DType]*halfFormat{
	Float16:  newHalfFormat(10, 15, 0x7C00, 0x7E00),
	BFloat16: newHalfFormat(7, 127, 0x7F80, 0x7FC0),
}

func newHalfFormat(fractionBits, bias int, infinity, nan uint64) *halfFormat {
	format := &halfFormat{fractionBits: fractionBits, bias: bias, infinity: infinity, nan: nan}
	for bits := range int(infinity) + 1 {
		exponent, significand := bits>>fractionBits, bits%(1<<fractionBits)
		if exponent > 0 {
			significand += 1 << fractionBits
		}
		format.magnitudes = append(format.magnitudes, math.Ldexp(float64(significand), max(exponent, 1)-bias-fractionBits))
	}
	return format
}

func (h *halfFormat) decode(bits uint64) float64 {
	sign, magnitude := 1-2*float64(bits>>15), bits&0x7FFF
	switch {
	case magnitude > h.infinity:
		return math.NaN()
	case magnitude == h.infinity:
		return math.Inf(int(sign))
	}
	return math.Copysign(h.magnitudes[magnitude], sign)
}

func (h *halfFormat) encode(value float64) uint64 {
	if math.IsNaN(value) {
		return h.nan
	}
	magnitude := math.Abs(value)
	bits := min(uint64(sort.SearchFloat64s(h.magnitudes, magnitude)), h.infinity)
	if bits > 0 {
		middle := (h.magnitudes[bits-1] + h.magnitudes[bits]) / 2
		if magnitude < middle || magnitude == middle && bits%2 == 1 {
			bits--
		}
	}
	if math.Signbit(value) {
		bits |= 0x8000
	}
	return bits
}

func decodeFloat(t DType, bits uint64) float64 {
	switch t {
	case Float64:
		return math.Float64frombits(bits)
	case Float32:
		return float64(math.Float32frombits(uint32(bits)))
	}
	return halfFormats[t].decode(bits)
}

func encodeFloat(t DType, value float64) uint64 {
	switch {
	case t.IsHalf():
		return halfFormats[t].encode(value)
	case math.IsNaN(value):
		return map[DType]uint64{Float32: 0x7FC00000, Float64: 0x7FF8 << 48}[t]
	case t == Float32:
		return uint64(math.Float32bits(float32(value)))
	}
	return math.Float64bits(value)
}

func element(t DType, buffer []byte, i int) uint64 {
	switch at := buffer[i*t.Size():]; t.Size() {
	case 1:
		return uint64(at[0])
	case 2:
		return uint64(binary.NativeEndian.Uint16(at))
	case 4:
		return uint64(binary.NativeEndian.Uint32(at))
	default:
		return binary.NativeEndian.Uint64(at)
	}
}

func appendElement(t DType, buffer []byte, bits uint64) []byte {
	switch t.Size() {
	case 1:
		return append(buffer, byte(bits))
	case 2:
		return binary.NativeEndian.AppendUint16(buffer, uint16(bits))
	case 4:
		return binary.NativeEndian.AppendUint32(buffer, uint32(bits))
	}
	return binary.NativeEndian.AppendUint64(buffer, bits)
}

func naiveFold(f Fold, srcs [][]byte) []byte {
	var result []byte
	for i := range len(srcs[0]) / f.In.Size() {
		if f.In.IsFloat() {
			result = appendElement(f.Out, result, naiveFloat(f, srcs, i))
		} else {
			result = appendElement(f.Out, result, naiveInteger(f, srcs, i))
		}
	}
	return result
}

func naiveFloat(f Fold, srcs [][]byte, i int) uint64 {
	// float64 is wide enough that rounding its result to float32 equals working in float32.
	round := func(value float64) float64 {
		if f.In == Float64 {
			return value
		}
		return float64(float32(value))
	}
	acc := decodeFloat(f.In, element(f.In, srcs[0], i))
	for _, src := range srcs[1:] {
		switch next := decodeFloat(f.In, element(f.In, src, i)); {
		case math.IsNaN(acc) || math.IsNaN(next):
			acc = math.NaN()
		case f.Op == Min:
			acc = math.Min(acc, next)
		case f.Op == Max:
			acc = math.Max(acc, next)
		case f.Op == Prod:
			acc = round(acc * next)
		default:
			acc = round(acc + next)
		}
	}
	if f.Op == Avg && f.Divisor > 1 {
		acc = round(acc / round(float64(f.Divisor)))
	}
	return encodeFloat(f.Out, acc)
}

func naiveInteger(f Fold, srcs [][]byte, i int) uint64 {
	wrap := func(value int64) int64 {
		if f.In == Uint8 {
			return value & 0xFF
		}
		spare := 64 - 8*f.In.Size()
		return value << spare >> spare
	}
	acc := wrap(int64(element(f.In, srcs[0], i)))
	for _, src := range srcs[1:] {
		next := wrap(int64(element(f.In, src, i)))
		acc = wrap([...]int64{
			Sum: acc + next, Avg: acc + next, Prod: acc * next, Min: min(acc, next), Max: max(acc, next),
			And: acc & next, Or: acc | next, Xor: acc ^ next,
		}[f.Op])
	}
	if f.Op == Avg && f.Divisor > 1 {
		acc /= int64(f.Divisor)
	}
	return uint64(acc)
}
