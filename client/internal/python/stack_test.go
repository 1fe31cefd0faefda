package python

import (
	"encoding/binary"
	"testing"
)

// The Python package's tests compare real stacks with the interpreter's own. Here the memory is as a race may leave it.
func FuzzAnyMemory(f *testing.F) {
	var loop []byte
	for range 64 {
		loop = binary.LittleEndian.AppendUint64(loop, 16)
	}
	f.Add(loop, false)
	f.Add(loop, true)
	f.Fuzz(func(t *testing.T, memory []byte, isOld bool) {
		in := &Interpreter{Main: 8, Innermost: []uint64{8, 0}, Caller: 8, Instruction: 16, Header: 16, CodeType: 16, Bytecode: 64, File: 24, Name: 32,
			FirstLine: 40, LineTable: 48, Bytes: 32, TextMask: 0xff, Texts: []TextForm{{State: 16, Start: 40, Width: 2}}}
		if isOld {
			in.Bytecode = 0
		} else {
			in.Copies = uint64(len(memory)) % 64
		}
		in.read = func(address uint64, into []byte) bool {
			return address < uint64(len(memory)) && copy(into, memory[address:]) == len(into)
		}
		for _, thread := range in.threads() {
			if stack := in.stack(thread); len(stack) > mostFrames {
				t.Fatalf("%d frames", len(stack))
			}
		}
	})
}

func TestAnInterpreterThatIsDescribedWronglyIsRefused(t *testing.T) {
	if err := Adopt(&Interpreter{Main: 8, Trainer: 8, Innermost: []uint64{0}, Here: "a.py:1 in f"}); err == nil || Whereabouts().Stack != nil {
		t.Errorf("%v, %+v", err, Whereabouts())
	}
}

func TestALineIsFoundInAThreadsOwnCopyOfTheBytecode(t *testing.T) {
	const frame, code, table, lines, codeType = 8, 64, 256, 320, 77
	memory := make([]byte, 512)
	for address, word := range map[int]uint64{frame: code, code + 8: codeType, code + 16: 10, code + 24: lines, code + 32: table,
		table: 4, table + 8: code + 40, table + 16: 9000, table + 32: 5000,
		lines + 16: 6, lines + 24: 0xd8_0000_d8} { // each of two instructions is a line further on
		binary.LittleEndian.PutUint64(memory[address:], word)
	}
	in := &Interpreter{Instruction: 8, Header: 16, CodeType: codeType, FirstLine: 16, LineTable: 24, Copies: 32, Bytecode: 40, Bytes: 24}
	in.read = func(address uint64, into []byte) bool {
		return address < uint64(len(memory)) && copy(into, memory[address:]) == len(into)
	}
	for instruction, line := range map[uint64]int{code + 42: 12, 5000: 11, 5002: 12, 9002: 12} {
		binary.LittleEndian.PutUint64(memory[frame+8:], instruction)
		if described, _ := in.describe(frame); described.Line != line {
			t.Errorf("the instruction at %d is on line %d, not %d", instruction, described.Line, line)
		}
	}
}
