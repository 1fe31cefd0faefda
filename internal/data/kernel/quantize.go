package kernel

import (
	"encoding/binary"
	"math"
)

// A quantized block is a float32 scale, and then a signed byte for each element. The byte of element 16k+i is at 4i+k.
// A negative scale marks a block with infinities or NaNs, which take the codes that its finite elements leave free.
//
// The errors that are carried to the next time have the same layout. Their unit is 1/254 of their scale.

const (
	quantizedBytes = 4 + BlockElements
	// A block whose elements are all below leastQuantized becomes zeros. So no result is subnormal, which a rank may flush.
	leastQuantized = 0x1p-100

	mostFiniteCode, infiniteCode, nanCode = 126, 127, -128
)

func codeAt(element int) int { return 4 + element%16*4 + element/16 }

func floatAt(data []byte, element int) float32 {
	return math.Float32frombits(binary.LittleEndian.Uint32(data[4*element:]))
}

func putFloat(data []byte, element int, value float32) {
	binary.LittleEndian.PutUint32(data[4*element:], math.Float32bits(value))
}

func nearest(value float32) float32 { return float32(math.RoundToEven(float64(value))) }

func quantizeWith(set instructionSet, dst, src, carry []byte) {
	for len(src) > 0 {
		// The vectors stop at a block that is short, or not finite.
		blocks, bytes := quantizeVectors(set, dst, src, carry), 0
		if blocks > 0 {
			bytes = blocks * 4 * BlockElements
		} else {
			blocks, bytes = 1, min(len(src), 4*BlockElements)
			quantizeBlock(dst[:quantizedBytes], src[:bytes], carry[:min(len(carry), quantizedBytes)])
		}
		dst, src, carry = dst[blocks*quantizedBytes:], src[bytes:], carry[min(len(carry), blocks*quantizedBytes):]
	}
}

func dequantizeWith(set instructionSet, dst, src []byte) {
	for len(dst) > 0 {
		blocks := dequantizeVectors(set, dst, src)
		if blocks == 0 {
			blocks = 1
			dequantizeBlock(dst[:min(len(dst), 4*BlockElements)], src)
		}
		dst, src = dst[min(len(dst), blocks*4*BlockElements):], src[blocks*quantizedBytes:]
	}
}

// quantizeBlock converts each product by itself, which keeps the compiler from fusing it with a sum.
func quantizeBlock(dst, src, carry []byte) {
	largest, isFinite := float32(0), true
	for i := range len(src) / 4 {
		if value := floatAt(src, i); value-value == 0 {
			largest = max(largest, value, -value)
		} else {
			isFinite = false
		}
	}
	clear(dst)
	if !isFinite {
		clear(carry)
		quantizeNotFinite(dst, src, largest)
		return
	}
	var scale, inverse, ratio float32
	if largest >= leastQuantized {
		scale = largest * (1.0 / 127)
		inverse = 1 / scale
	}
	putFloat(dst, 0, scale)
	if len(carry) > 0 {
		ratio = min(floatAt(carry, 0)*inverse*(1.0/254), 1)
		putFloat(carry, 0, scale)
	}
	for i := range len(src) / 4 {
		value := float32(floatAt(src, i) * inverse)
		if len(carry) > 0 {
			// The old error counts for at most one step, so that it cannot swamp a gradient that has become small.
			value = max(min(value+max(min(float32(float32(int8(carry[codeAt(i)]))*ratio), 1), -1), 127), -127)
			carry[codeAt(i)] = byte(int8(nearest((value - nearest(value)) * 254)))
		}
		dst[codeAt(i)] = byte(int8(nearest(value)))
	}
}

func quantizeNotFinite(dst, src []byte, largest float32) {
	// A scale that is a little too small keeps the largest result finite.
	scale := math.Nextafter32(max(largest, leastQuantized)/mostFiniteCode, 0)
	putFloat(dst, 0, -scale)
	for i := range len(src) / 4 {
		code := int8(nanCode)
		if value := floatAt(src, i); value == value {
			code = int8(nearest(max(min(value/scale, infiniteCode), -infiniteCode)))
		}
		dst[codeAt(i)] = byte(code)
	}
}

func dequantizeBlock(dst, src []byte) {
	scale := floatAt(src, 0)
	isFinite := !math.Signbit(float64(scale))
	for i := range len(dst) / 4 {
		switch code := int8(src[codeAt(i)]); {
		case isFinite:
			putFloat(dst, i, float32(code)*scale)
		case code == nanCode:
			putFloat(dst, i, math.Float32frombits(nanFloat32))
		case code == infiniteCode || code == -infiniteCode:
			putFloat(dst, i, float32(math.Inf(int(code))))
		default:
			putFloat(dst, i, float32(code)*-scale)
		}
	}
}
