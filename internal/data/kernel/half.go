package kernel

import "math"

// Every NaN that a fold produces is the positive quiet one with no payload, because
// processors disagree on the sign and payload that an operation leaves behind.
const (
	nanFloat64  = 0x7FF8_0000_0000_0000
	nanFloat32  = 0x7FC0_0000
	nanFloat16  = 0x7E00
	nanBFloat16 = 0x7FC0
)

// BFloat16ToFloat32 returns the value of a bfloat16, exactly.
func BFloat16ToFloat32(bits uint16) float32 { return math.Float32frombits(uint32(bits) << 16) }

// Float32ToBFloat16 rounds to the nearest bfloat16, ties to even. Any NaN gives 0x7FC0.
func Float32ToBFloat16(value float32) uint16 {
	if value != value {
		return nanBFloat16
	}
	bits := math.Float32bits(value)
	return uint16((bits + 0x7FFF + bits>>16&1) >> 16)
}

// exponentShift is the difference between the exponent biases of float32 and float16, in place.
const exponentShift = (127 - 15) << 23

// Float16ToFloat32 returns the value of an IEEE 754 binary16, exactly.
func Float16ToFloat32(bits uint16) float32 {
	magnitude := uint32(bits & 0x7FFF)
	switch {
	case magnitude >= 0x7C00: // infinity or NaN
		magnitude = magnitude<<13 | 0x7F80_0000
	case magnitude >= 0x0400:
		magnitude = magnitude<<13 + exponentShift
	default: // zero or subnormal
		magnitude = math.Float32bits(float32(magnitude) * 0x1p-24)
	}
	return math.Float32frombits(uint32(bits&0x8000)<<16 | magnitude)
}

// Float32ToFloat16 rounds to the nearest IEEE 754 binary16, ties to even. Any NaN gives 0x7E00.
func Float32ToFloat16(value float32) uint16 {
	bits := math.Float32bits(value)
	sign, magnitude := uint16(bits>>16)&0x8000, bits&0x7FFF_FFFF
	switch {
	case magnitude > 0x7F80_0000:
		return nanFloat16
	case magnitude >= 0x4780_0000: // 65536 and up; the carry below takes 65520 and up to infinity too
		return sign | 0x7C00
	case magnitude >= 0x3880_0000: // 2^-14, the least normal value
		return sign | uint16((magnitude-exponentShift+0x0FFF+magnitude>>13&1)>>13)
	}
	// Above 0.5, float32 has the spacing of float16's subnormals, so the addition does the rounding.
	return sign | uint16(math.Float32bits(math.Float32frombits(magnitude)+0.5))
}
