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
