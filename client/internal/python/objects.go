package python

import (
	"encoding/binary"
	"slices"

	"github.com/ringd/ringd/internal/wire"
)

const (
	longestText, longestTable = 4096, 1 << 20
	mostCopies                = 4096
	// tagBits of a frame's pointer to its code say how the reference is counted.
	tagBits = 3
)

// TextForm is one way in which a string holds its characters.
type TextForm struct {
	State uint64 `json:"state"`
	Start uint64 `json:"start"`
	Width uint64 `json:"width"`
}

// word reports whether the memory can be read. at returns zero if not.
func (in *Interpreter) word(address uint64) (uint64, bool) {
	var word [8]byte
	if !in.read(address, word[:]) {
		return 0, false
	}
	return binary.LittleEndian.Uint64(word[:]), true
}

func (in *Interpreter) at(address uint64) uint64 {
	word, _ := in.word(address)
	return word
}

func (in *Interpreter) describe(frame uint64) (described wire.StackFrame, isPython bool) {
	code := in.at(frame+in.Code) &^ tagBits
	if code == 0 || in.at(code+in.Header-8) != in.CodeType {
		return described, false
	}
	described = wire.StackFrame{File: in.text(in.at(code + in.File)), Function: in.text(in.at(code + in.Name)), Line: int(int32(in.at(code + in.FirstLine)))}
	table, instruction := in.bytes(in.at(code+in.LineTable)), in.at(frame+in.Instruction)
	if in.Bytecode == 0 {
		described.Line += lineFromPairs(table, 2*int64(int32(instruction)))
	} else {
		described.Line += lineFromLocations(table, int64(instruction-in.bytecodeOf(code, instruction)))
	}
	return described, true
}

// bytecodeOf returns the start of the copy that an instruction is in, which is the nearest below it.
func (in *Interpreter) bytecodeOf(code, instruction uint64) (start uint64) {
	if in.Copies == 0 {
		return code + in.Bytecode
	}
	table := in.at(code + in.Copies)
	copies := make([]byte, 8*min(in.at(table), mostCopies))
	if !in.read(table+8, copies) {
		return 0
	}
	for word := range slices.Chunk(copies, 8) {
		if address := binary.LittleEndian.Uint64(word); address <= instruction {
			start = max(start, address)
		}
	}
	return start
}

func (in *Interpreter) bytes(object uint64) []byte {
	data := make([]byte, min(in.at(object+in.Header), longestTable))
	if !in.read(object+in.Bytes, data) {
		return nil
	}
	return data
}

// text reads a string, which starts with its length, its hash and its state.
func (in *Interpreter) text(object uint64) string {
	length, state := min(in.at(object+in.Header), longestText), in.at(object+in.Header+16)&in.TextMask
	index := slices.IndexFunc(in.Texts, func(form TextForm) bool { return form.State == state && form.Width >= 1 && form.Width <= 4 })
	if index < 0 {
		return "?"
	}
	data := make([]byte, length*in.Texts[index].Width)
	if !in.read(object+in.Texts[index].Start, data) {
		return "?"
	}
	var characters []rune
	for unit := range slices.Chunk(data, int(in.Texts[index].Width)) {
		var widened [4]byte
		copy(widened[:], unit)
		characters = append(characters, rune(binary.LittleEndian.Uint32(widened[:])))
	}
	return string(characters)
}

// The next two say how many lines below its function's first an instruction is, given its offset in bytes. They
// return zero for one that the table does not cover.

// lineFromPairs reads Python 3.10's table: a number of bytes, then a signed number of lines.
func lineFromPairs(table []byte, offset int64) (line int) {
	const noLine = -128
	for ; len(table) >= 2 && offset >= 0; table = table[2:] {
		if step := int8(table[1]); step != noLine {
			line += int(step)
		}
		offset -= int64(table[0])
		if offset < 0 {
			return line
		}
	}
	return 0
}

// lineFromLocations reads the table of later releases. Only an entry's first byte has its top bit set. It holds the
// entry's form, and the number of two-byte units that it covers.
func lineFromLocations(table []byte, offset int64) (line int) {
	const oneLine, noColumns, long = 10, 13, 14
	for i, first := range table {
		if first < 0x80 || offset < 0 {
			continue
		}
		switch form := int(first >> 3 & 15); {
		case form == noColumns || form == long:
			line += signedVarint(table[i+1:])
		case form >= oneLine && form < noColumns:
			line += form - oneLine
		}
		offset -= 2 * int64(first&7+1)
		if offset < 0 {
			return line
		}
	}
	return 0
}

// signedVarint has six bits in a byte, the lowest first, and its sign in the lowest bit of all.
func signedVarint(data []byte) int {
	const more, longest = 0x40, 5
	value := 0
	for i, part := range data[:min(len(data), longest)] {
		value |= int(part&(more-1)) << (6 * i)
		if part&more == 0 {
			break
		}
	}
	return value >> 1 * (1 - 2*(value&1))
}
