package main

import (
	"fmt"

	"github.com/ringd/ringd/internal/data/kernel/gen/codec"
)

var codecRegisters = [...]string{codec.Dst: "DI", codec.Src: "SI", codec.Side: "DX", "CX"}

// machine is a codec.Machine for AVX2 or AVX-512. A constant is an operand in memory, and its Vector is negative.
type machine struct {
	*codec.Text
	constants *codec.Constants
	// letter is that of the registers, and also keeps the two loops' labels apart.
	letter string
}

func codecText() []byte {
	text, constants := new(codec.Text), new(codec.Constants)
	text.WriteString(codec.Preamble)
	for _, kernel := range codec.Kernels() {
		text.Begin(kernel.Name, "MOVQ", codecRegisters)
		text.Emit("CMPB set+32(FP), $%d", setAVX512)
		text.Emit("JEQ loopZ")
		for _, letter := range []string{"Y", "Z"} {
			m := machine{text, constants, letter}
			m.Label("loop")
			kernel.Write(m)
			m.Emit("DECQ CX")
			m.Emit("JNZ loop%s", letter)
			m.Label(codec.Stop)
			m.Emit("MOVQ CX, ret+40(FP)")
			m.Emit("VZEROUPPER")
			m.Emit("RET")
		}
	}
	constants.Write(text, 64)
	return text.Bytes()
}

func (m machine) VectorBytes() int { return map[string]int{"Y": 32, "Z": 64}[m.letter] }

// evex adds what AVX-512 has at the end of some names.
func (m machine) evex(name, suffix string) string {
	if m.letter == "Z" {
		return name + suffix
	}
	return name
}

func (m machine) operand(v codec.Vector) string {
	if v < 0 {
		return fmt.Sprintf("codecRows<>+%d(SB)", ^v)
	}
	return fmt.Sprintf("%s%d", m.letter, v)
}

func memory(at codec.Pointer, offset int) string {
	return fmt.Sprintf("%d(%s)", offset, codecRegisters[at])
}

func (m machine) Constant(words ...uint64) codec.Vector {
	return ^codec.Vector(m.constants.Offset(words))
}

func (m machine) move(from, to string) { m.Emit("%s %s, %s", m.evex("VMOVDQU", "32"), from, to) }

func (m machine) Copy(to, from codec.Vector) { m.move(m.operand(from), m.operand(to)) }

func (m machine) Load(to codec.Vector, at codec.Pointer, offset int) {
	if at != codec.Dst && offset%cacheLine < m.VectorBytes() {
		m.Emit("PREFETCHT0 %s", memory(at, offset+prefetchDistance))
	}
	m.move(memory(at, offset), m.operand(to))
}

func (m machine) Store(from codec.Vector, at codec.Pointer, offset int) {
	m.move(m.operand(from), memory(at, offset))
}

var laneLetters = map[int]string{1: "B", 2: "W", 4: "D", 8: "Q"}

func (m machine) LoadLane(lane int, to codec.Vector, at codec.Pointer, offset int) {
	m.Emit("VPBROADCAST%s %s, %s", laneLetters[lane], memory(at, offset), m.operand(to))
}

func (m machine) StoreLane(lane int, from codec.Vector, at codec.Pointer, offset int) {
	m.Emit("VPEXTR%s $0, X%d, %s", laneLetters[lane], from, memory(at, offset))
}

var mnemonics = map[codec.Op]string{codec.And: "VPAND", codec.AndNot: "VPANDN", codec.Or: "VPOR", codec.Xor: "VPXOR",
	codec.Sub8: "VPSUBB", codec.Sub32: "VPSUBD", codec.Max8: "VPMAXUB", codec.Max32: "VPMAXUD",
	codec.Add: "VADDPS", codec.Sub: "VSUBPS", codec.Mul: "VMULPS", codec.Div: "VDIVPS", codec.Min: "VMINPS", codec.Max: "VMAXPS"}

func (m machine) Do(op codec.Op, to, a, b codec.Vector) {
	name := mnemonics[op]
	if op <= codec.Xor {
		name = m.evex(name, "D")
	}
	m.Emit("%s %s, %s, %s", name, m.operand(b), m.operand(a), m.operand(to))
}

func (m machine) Shift(how codec.Shift, lane int, to, from codec.Vector, bits int) {
	name := [...]string{codec.Left: "VPSLL", codec.Right: "VPSRL", codec.Arithmetic: "VPSRA"}[how]
	m.Emit("%s%s $%d, %s, %s", name, laneLetters[lane], bits, m.operand(from), m.operand(to))
}

func (m machine) ToFloat(v codec.Vector) { m.Emit("VCVTDQ2PS %[1]s, %[1]s", m.operand(v)) }

func (m machine) Exchange(to, from codec.Vector, distance int) {
	format := map[int]string{1: "VPSHUFD $0x4e, %s, %s", 2: "VPERMQ $0x4e, %s, %s", 4: "VSHUFI64X2 $0x4e, %[1]s, %[1]s, %[2]s"}[distance]
	m.Emit(format, m.operand(from), m.operand(to))
}

func (m machine) Spread(op codec.Op, v codec.Vector) {
	if m.letter == "Z" {
		m.Emit("VEXTRACTI64X4 $1, Z%d, Y15", v)
		m.Emit("%s Y15, Y%[2]d, Y%[2]d", mnemonics[op], v)
	}
	halvings, lane := []string{"VEXTRACTI128 $1, Y", "VPSHUFD $0x4e, X", "VPSRLQ $32, X", "VPSRLQ $16, X", "VPSRLQ $8, X"}, 1
	if op == codec.Max32 {
		halvings, lane = halvings[:3], 4
	}
	for _, upperHalf := range halvings {
		m.Emit("%s%d, X15", upperHalf, v)
		m.Emit("%s X15, X%[2]d, X%[2]d", mnemonics[op], v)
	}
	m.Emit("VPBROADCAST%s X%d, %s", laneLetters[lane], v, m.operand(v))
}

func (m machine) Label(name string) { m.WriteString(name + m.letter + ":\n") }

func (m machine) Jump(label string) { m.Emit("JMP %s%s", label, m.letter) }

func (m machine) JumpIfAtLeast(v codec.Vector, least uint32, label string) {
	m.Emit("VMOVD X%d, AX", v)
	m.Emit("CMPL AX, $%d", int32(least))
	m.Emit("JCC %s%s", label, m.letter)
}

func (m machine) Advance(at codec.Pointer, bytes int) {
	m.Emit("ADDQ $%d, %s", bytes, codecRegisters[at])
}

func (m machine) AdvanceByWords(at codec.Pointer) {
	m.Emit("MOVBQZX %s, AX", memory(codec.Side, 0))
	m.Emit("LEAQ (%[1]s)(AX*8), %[1]s", codecRegisters[at])
}
