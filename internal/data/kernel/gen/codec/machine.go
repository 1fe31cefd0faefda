// Package codec describes the kernels that pack and quantize, once for all instruction sets.
//
// Their formats are made of rows of 64 bytes, and nearly all work is lane by lane. So a row may be one vector, two or four.
package codec

import "math"

const rowBytes = 64

// A Vector is a register's number, or what Machine.Constant has returned.
type Vector int

// Pointer names an argument of the signature that all kernels share: func(dst, src, side *byte, blocks int, set uint8) int.
// Each returns how many blocks it has left undone.
type Pointer int

const (
	Dst Pointer = iota
	Src
	Side
)

// Op combines two vectors. Those that name no lane work on bits, or on float32.
type Op int

const (
	And Op = iota
	// AndNot clears in its second operand the bits of its first.
	AndNot
	Or
	Xor
	Sub8
	Sub32
	// Max8 and Max32 are unsigned.
	Max8
	Max32
	Add
	Sub
	Mul
	Div
	Min
	Max
)

// Shift is a direction. Arithmetic goes right and keeps the sign, on 32-bit lanes only.
type Shift int

const (
	Left Shift = iota
	Right
	Arithmetic
)

// Stop is a label that ends the kernel, before the present block is counted.
const Stop = "stop"

// Machine writes the body of a loop over blocks. It may use the vectors from 12 on for itself. Lanes are given in bytes.
type Machine interface {
	VectorBytes() int
	// Constant repeats some words to fill a vector. It may only be the last operand of Do or Copy.
	Constant(words ...uint64) Vector
	Copy(to, from Vector)
	Load(to Vector, at Pointer, offset int)
	Store(from Vector, at Pointer, offset int)
	// LoadLane fills all lanes from one in memory, and StoreLane writes the lowest.
	LoadLane(lane int, to Vector, at Pointer, offset int)
	StoreLane(lane int, from Vector, at Pointer, offset int)
	Do(op Op, to, a, b Vector)
	Shift(how Shift, lane int, to, from Vector, bits int)
	// ToFloat converts int32 lanes.
	ToFloat(v Vector)
	// Exchange swaps each 64-bit word with the one at a distance.
	Exchange(to, from Vector, distance int)
	// Spread fills all lanes with their Max8 or Max32.
	Spread(op Op, v Vector)
	Label(name string)
	Jump(label string)
	// JumpIfAtLeast compares the lowest 32 bits, unsigned.
	JumpIfAtLeast(v Vector, least uint32, label string)
	Advance(at Pointer, bytes int)
	// AdvanceByWords takes their number from the byte at Side.
	AdvanceByWords(at Pointer)
}

// Kernel is a function's name and the body of its loop.
type Kernel struct {
	Name  string
	Write func(Machine)
}

// Kernels lists them all.
func Kernels() []Kernel {
	return []Kernel{
		{"pack16", packing(2).pack}, {"pack32", packing(4).pack}, {"pack64", packing(8).pack},
		{"unpack16", packing(2).unpack}, {"unpack32", packing(4).unpack}, {"unpack64", packing(8).unpack},
		{"quantize", func(m Machine) { quantize(m, false) }},
		{"quantizeCarrying", func(m Machine) { quantize(m, true) }},
		{"dequantize", dequantize},
	}
}

// inEachLane repeats a lane's value over a word.
func inEachLane(lane int, value uint64) (word uint64) {
	for shift := 0; shift < 64; shift += 8 * lane {
		word |= value << shift
	}
	return word
}

func integer(m Machine, value uint32) Vector { return m.Constant(inEachLane(4, uint64(value))) }

func float(m Machine, value float32) Vector { return integer(m, math.Float32bits(value)) }

// gather combines some bytes at Src into one vector, after an optional change to each part.
func gather(m Machine, op Op, to, temp Vector, bytes int, change func(Vector)) {
	for offset := 0; offset < bytes; offset += m.VectorBytes() {
		part := temp
		if offset == 0 {
			part = to
		}
		m.Load(part, Src, offset)
		if change != nil {
			change(part)
		}
		if part != to {
			m.Do(op, to, to, part)
		}
	}
}
