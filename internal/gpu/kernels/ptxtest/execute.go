package ptxtest

import (
	"cmp"
	"encoding/binary"
	"errors"
	"math"
	"strconv"
)

var errUnknown = errors.New("the interpreter lacks this instruction")

// kind is a type such as f32, s8 or pred.
type kind string

func (k kind) bits() uint64 {
	bits, err := strconv.Atoi(string(k[1:]))
	if err != nil {
		return 1
	}
	return uint64(bits)
}

// extend cuts a register to the type, and widens that to 64 bits.
func (k kind) extend(raw uint64) uint64 {
	spare := 64 - k.bits()
	if k[0] == 's' {
		return uint64(int64(raw<<spare) >> spare)
	}
	return raw << spare >> spare
}

func (k kind) float(raw uint64) float64 {
	if k == "f32" {
		return float64(math.Float32frombits(uint32(raw)))
	}
	return math.Float64frombits(raw)
}

// round is exact for the sum, product or quotient of two f32 that was taken in f64. A GPU has NaNs of its own.
func (k kind) round(value float64) uint64 {
	switch {
	case k == "f32" && math.IsNaN(value):
		return 0x7FFFFFFF
	case k == "f32":
		return uint64(math.Float32bits(float32(value)))
	case math.IsNaN(value):
		return 0xFFF8 << 48
	}
	return math.Float64bits(value)
}

func (t *thread) execute(in *instruction) {
	k := kind(in.parts[len(in.parts)-1])
	switch opcode := in.parts[0]; {
	case opcode == "ld" && in.parts[1] == "global":
		t.access(in.operands[1], in.operands[0], k, func(register string, element []byte) {
			var wide [8]byte
			copy(wide[:], element)
			t.registers[register] = k.extend(binary.LittleEndian.Uint64(wide[:]))
		})
	case opcode == "st" && in.parts[1] == "global":
		t.access(in.operands[0], in.operands[1], k, func(register string, element []byte) {
			copy(element, binary.LittleEndian.AppendUint64(nil, t.read(register)))
		})
	case opcode == "mov" && len(in.operands[0])+len(in.operands[1]) > 2:
		t.repack(in.operands[0], in.operands[1], k.bits())
	default:
		var sources [3]uint64
		for i, source := range in.operands[1:] {
			sources[i] = t.read(source[0])
		}
		result, err := compute(in.parts, k, sources[0], sources[1], sources[2])
		t.registers[in.operands[0][0]], t.err = result, cmp.Or(t.err, err)
	}
}

func (t *thread) access(terms, registers []string, k kind, move func(register string, element []byte)) {
	var address uint64
	for _, term := range terms {
		address += t.read(term)
	}
	size := int(k.bits() / 8)
	memory, err := t.memory.at(address, size*len(registers))
	t.err = cmp.Or(t.err, err)
	if t.err == nil {
		for i, register := range registers {
			move(register, memory[i*size:][:size])
		}
	}
}

// repack joins the halves of a word, or takes them apart.
func (t *thread) repack(to, from []string, bits uint64) {
	var whole uint64
	for i, part := range from {
		width := bits / uint64(len(from))
		whole |= t.read(part) & (1<<width - 1) << (uint64(i) * width)
	}
	for i, part := range to {
		width := bits / uint64(len(to))
		t.registers[part] = whole >> (uint64(i) * width) & (1<<width - 1)
	}
}

func compute(parts []string, k kind, a, b, c uint64) (uint64, error) {
	switch parts[0] {
	case "ld", "mov", "cvta":
		return k.extend(a), nil
	case "selp":
		return [2]uint64{b, a}[c&1], nil
	case "cvt":
		return convert(kind(parts[len(parts)-2]), k, k.extend(a))
	case "setp":
		return compare(parts[1], k, k.extend(a), k.extend(b))
	case "prmt":
		var picked uint64
		for i := range uint64(4) {
			picked |= (k.extend(b)<<32 | k.extend(a)) >> (c >> (4 * i) & 7 * 8) & 0xFF << (8 * i)
		}
		if c&0x8888 != 0 {
			return 0, errUnknown
		}
		return picked, nil
	}
	if k[0] == 'f' {
		x, y := k.float(a), k.float(b)
		if result, known := map[string]float64{"add": x + y, "mul": x * y, "div": x / y}[parts[0]]; known && parts[1] == "rn" {
			return k.round(result), nil
		}
		return 0, errUnknown
	}
	result, err := computeInteger(parts[0], k, k.extend(a), b, c)
	if parts[1] == "wide" {
		return result, err
	}
	return k.extend(result), err
}

func computeInteger(opcode string, k kind, a, rawB, c uint64) (uint64, error) {
	b, shift, signed := k.extend(rawB), uint32(rawB), k[0] == 's'
	switch {
	case opcode == "add":
		return a + b, nil
	case opcode == "mul":
		return a * b, nil
	case opcode == "div" && b == 0:
		return 0, errors.New("a division by zero")
	case opcode == "div" && signed:
		return uint64(int64(a) / int64(b)), nil
	case opcode == "div":
		return a / b, nil
	case opcode == "min" || opcode == "max":
		if (order(k, a, b) < 0) == (opcode == "min") {
			return a, nil
		}
		return b, nil
	case opcode == "and":
		return a & b, nil
	case opcode == "or":
		return a | b, nil
	case opcode == "xor":
		return a ^ b, nil
	case opcode == "not":
		return ^a, nil
	case opcode == "shl":
		return a << shift, nil
	case opcode == "shr" && signed:
		return uint64(int64(a) >> shift), nil
	case opcode == "shr":
		return a >> shift, nil
	case opcode == "bfe" && !signed:
		return a >> shift & (1<<c - 1), nil
	}
	return 0, errUnknown
}

func order(k kind, a, b uint64) int {
	switch k[0] {
	case 'f':
		return cmp.Compare(k.float(a), k.float(b))
	case 's':
		return cmp.Compare(int64(a), int64(b))
	}
	return cmp.Compare(a, b)
}

func compare(test string, k kind, a, b uint64) (uint64, error) {
	sign, nan := order(k, a, b), k[0] == 'f' && (math.IsNaN(k.float(a)) || math.IsNaN(k.float(b)))
	holds, known := map[string]bool{"eq": sign == 0, "ne": sign != 0, "lt": sign < 0, "le": sign <= 0, "gt": sign > 0, "ge": sign >= 0, "nan": false}[test]
	switch {
	case !known:
		return 0, errUnknown
	case (holds && !nan) || (nan && test == "nan"):
		return 1, nil
	}
	return 0, nil
}

func convert(to, from kind, value uint64) (uint64, error) {
	switch {
	case from[0] == 'f' || (to[0] == 'f' && from == "u64"):
		return 0, errUnknown
	case to == "f32":
		return uint64(math.Float32bits(float32(int64(value)))), nil
	case to == "f64":
		return math.Float64bits(float64(int64(value))), nil
	}
	return to.extend(value), nil
}
