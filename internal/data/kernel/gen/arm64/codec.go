package main

import (
	"fmt"
	"slices"

	"github.com/ringd/ringd/internal/data/kernel/gen/codec"
	"github.com/ringd/ringd/internal/data/kernel/gen/spec"
)

var codecRegisters = [...]string{codec.Dst: "R0", codec.Src: "R1", codec.Side: "R2", "R3"}

const firstConstant = 12

// machine is a codec.Machine for one kernel. Its constants are loaded before the loop, and R4 and R5 are scratch.
type machine struct {
	assembly
	constants *codec.Constants
	offsets   []int
}

func codecText() []byte {
	text, constants := new(codec.Text), new(codec.Constants)
	text.WriteString(codec.Preamble)
	for _, kernel := range codec.Kernels() {
		m := &machine{constants: constants}
		m.Label("loop")
		kernel.Write(m)
		m.emit("SUB $1, R3")
		m.emit("CBNZ R3, loop")
		m.Label(codec.Stop)
		m.emit("MOVD R3, ret+40(FP)")
		m.emit("RET")

		text.Begin(kernel.Name, "MOVD", codecRegisters)
		text.Emit("MOVD $codecRows<>(SB), R4")
		for i, offset := range m.offsets {
			text.Emit("FMOVQ %d(R4), F%d", offset, firstConstant+i)
		}
		text.Write(m.Bytes())
	}
	constants.Write(text, 16)
	return text.Bytes()
}

func (*machine) VectorBytes() int { return 16 }

func (m *machine) Constant(words ...uint64) codec.Vector {
	offset := m.constants.Offset(words)
	if !slices.Contains(m.offsets, offset) {
		m.offsets = append(m.offsets, offset)
	}
	return codec.Vector(firstConstant + slices.Index(m.offsets, offset))
}

func memory(at codec.Pointer, offset int) string {
	return fmt.Sprintf("%d(%s)", offset, codecRegisters[at])
}

func (m *machine) Copy(to, from codec.Vector) { m.Do(codec.Or, to, from, from) }

func (m *machine) Load(to codec.Vector, at codec.Pointer, offset int) {
	m.emit("FMOVQ %s, F%d", memory(at, offset), to)
}

func (m *machine) Store(from codec.Vector, at codec.Pointer, offset int) {
	m.emit("FMOVQ F%d, %s", from, memory(at, offset))
}

var (
	arrangements = map[int]string{1: "B16", 2: "H8", 4: "S4", 8: "D2"}
	laneMoves    = map[int]string{1: "MOVBU", 4: "MOVWU"}
)

func (m *machine) LoadLane(lane int, to codec.Vector, at codec.Pointer, offset int) {
	m.emit("%s %s, R4", laneMoves[lane], memory(at, offset))
	m.emit("VDUP R4, V%d.%s", to, arrangements[lane])
}

func (m *machine) StoreLane(lane int, from codec.Vector, at codec.Pointer, offset int) {
	m.emit("VMOV V%d.S[0], R4", from)
	m.emit("%s R4, %s", laneMoves[lane], memory(at, offset))
}

var opcodes = map[codec.Op]opcode{codec.And: and, codec.AndNot: {"bic", 0x4E601C00}, codec.Or: orr, codec.Xor: eor,
	codec.Sub8: sub, codec.Sub32: sub.sized(spec.Int32), codec.Max8: umax, codec.Max32: umax.sized(spec.Int32),
	codec.Add: fadd, codec.Sub: {"fsub", 0x4EA0D400}, codec.Mul: fmul, codec.Div: fdiv, codec.Min: fmin, codec.Max: fmax}

func (m *machine) Do(op codec.Op, to, a, b codec.Vector) {
	if op == codec.AndNot {
		a, b = b, a
	}
	m.vector(opcodes[op], int(to), int(a), int(b))
}

func (m *machine) Shift(how codec.Shift, lane int, to, from codec.Vector, bits int) {
	if how == codec.Arithmetic {
		m.vector(opcode{fmt.Sprintf("sshr #%d", bits), 0x4F000400 | uint32(64-bits)<<16}, int(to), int(from))
		return
	}
	name := [...]string{codec.Left: "VSHL", codec.Right: "VUSHR"}[how]
	m.emit("%s $%d, V%d.%[5]s, V%[4]d.%[5]s", name, bits, from, to, arrangements[lane])
}

func (m *machine) ToFloat(v codec.Vector) { m.vector(opcode{"scvtf", 0x4E21D800}, int(v), int(v)) }

func (m *machine) Exchange(to, from codec.Vector, _ int) {
	m.emit("VEXT $8, V%[1]d.B16, V%[1]d.B16, V%[2]d.B16", from, to)
}

func (m *machine) Spread(op codec.Op, v codec.Vector) {
	umaxv, arrangement := opcode{"umaxv", 0x6E30A800}, arrangements[1]
	if op == codec.Max32 {
		umaxv, arrangement = umaxv.sized(spec.Int32), arrangements[4]
	}
	m.vector(umaxv, int(v), int(v))
	m.emit("VDUP V%[1]d.%.1[2]s[0], V%[1]d.%[2]s", v, arrangement)
}

func (m *machine) Label(name string) { m.WriteString(name + ":\n") }

func (m *machine) Jump(label string) { m.emit("B %s", label) }

func (m *machine) JumpIfAtLeast(v codec.Vector, least uint32, label string) {
	m.emit("VMOV V%d.S[0], R4", v)
	m.emit("MOVD $%d, R5", least)
	m.emit("CMP R5, R4")
	m.emit("BHS %s", label)
}

func (m *machine) Advance(at codec.Pointer, bytes int) {
	m.emit("ADD $%d, %s", bytes, codecRegisters[at])
}

func (m *machine) AdvanceByWords(at codec.Pointer) {
	m.emit("MOVBU %s, R4", memory(codec.Side, 0))
	m.emit("ADD R4<<3, %s", codecRegisters[at])
}
