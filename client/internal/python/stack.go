// Package python reads the stacks of the interpreter in this process, without its lock, a signal or any of its code.
//
// The interpreter may run meanwhile, so all its memory is read through the kernel, which turns a stale pointer into an error.
// faulthandler and _Py_DumpTracebackThreads follow such pointers, and so crash a program whose threads still run.
// Their signal handler is no way out, since it would cut short the system call in which a rank hangs.
package python

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/wire"
)

const (
	mostThreads, mostFrames = 256, 1024
	// tries is how often a stack is read that changes under the reader.
	tries = 8
)

// Interpreter says where things are. The Python package measures it, since every release moves them. Numbers are
// offsets in bytes, unless they are said to be addresses.
type Interpreter struct {
	// Main and Trainer are the addresses of two threads' states: the oldest, and the one that has joined the job.
	Main    uint64 `json:"main"`
	Trainer uint64 `json:"trainer"`
	// Innermost leads from a thread's state, through pointers, to its newest frame.
	Innermost []uint64 `json:"innermost"`
	// In a frame.
	Code        uint64 `json:"code"`
	Caller      uint64 `json:"caller"`
	Instruction uint64 `json:"instruction"`
	// Header is the size of what all objects start with, and CodeType is an address.
	Header   uint64 `json:"header"`
	CodeType uint64 `json:"code_type"`
	// In a code object. Bytecode is zero in Python 3.10, where a frame counts instructions instead of pointing at one.
	Bytecode  uint64 `json:"bytecode"`
	File      uint64 `json:"file"`
	Name      uint64 `json:"name"`
	FirstLine uint64 `json:"first_line"`
	LineTable uint64 `json:"line_table"`
	// Copies is zero unless threads have their own copies of the bytecode. It then leads to their number and addresses.
	Copies uint64 `json:"copies"`
	// Bytes is where a bytes object has its own.
	Bytes uint64 `json:"bytes"`
	// Texts lists the forms of a string. TextMask picks the bits of its state that tell them apart.
	Texts    []TextForm `json:"texts"`
	TextMask uint64     `json:"text_mask"`
	// Libraries holds the starts of the paths that only pass the program's calls on, and Standard is that of Python's own.
	Libraries []string `json:"libraries"`
	Standard  string   `json:"standard"`
	// Here is the innermost frame of Trainer, while it waits for Adopt.
	Here string `json:"here"`

	read func(address uint64, into []byte) bool
}

var adopted atomic.Pointer[Interpreter]

// Adopt makes Whereabouts read an interpreter, if that gives the right answer for its calling thread.
func Adopt(in *Interpreter) error {
	in.read = memoryOf(os.Getpid())
	if stack := in.stack(in.Trainer); len(stack) == 0 || stack[0].String() != in.Here {
		return fmt.Errorf("this interpreter's stacks cannot be read: found %v in place of %s", stack[:min(len(stack), 1)], in.Here)
	}
	adopted.Store(in)
	return nil
}

func memoryOf(pid int) func(address uint64, into []byte) bool {
	return func(address uint64, into []byte) bool {
		local := []unix.Iovec{{Base: unsafe.SliceData(into)}}
		local[0].SetLen(len(into))
		n, err := unix.ProcessVMReadv(pid, local, []unix.RemoteIovec{{Base: uintptr(address), Len: len(into)}}, 0)
		return err == nil && n == len(into)
	}
}

// Whereabouts returns nothing in a process without Python.
func Whereabouts() (found wire.Whereabouts) {
	in := adopted.Load()
	if in == nil {
		return found
	}
	threads := in.threads()
	if index := slices.Index(threads, in.Trainer); index > 0 {
		threads[0], threads[index] = threads[index], threads[0]
	}
	// A thread that is in a call of ringd's has a better claim to the site than the trainer.
	inCall := false
	for i, thread := range threads {
		stack := in.stack(thread)
		if len(stack) == 0 {
			continue
		}
		if i == 0 {
			found.Stack, found.Worker = stack, in.busyWorker(stack)
		} else {
			found.Threads = append(found.Threads, stack[0])
		}
		own := slices.IndexFunc(stack, func(frame wire.StackFrame) bool { return frame.IsOwn })
		if calls := len(in.Libraries) > 0 && strings.HasPrefix(stack[0].File, in.Libraries[0]); own >= 0 && !inCall && (calls || i == 0) {
			found.Site, inCall = fmt.Sprintf("%s:%d", stack[own].File, stack[own].Line), calls
		}
	}
	found.Clean()
	return found
}

// markOwn takes installed packages for the program's own if it has no other code, as when it has been installed itself.
func (in *Interpreter) markOwn(stack []wire.StackFrame) {
	const script = "<module>"
	isInstalled := func(frame wire.StackFrame) bool {
		return strings.Contains(frame.File, "/site-packages/") || strings.Contains(frame.File, "/dist-packages/")
	}
	for _, takesInstalled := range []bool{false, true} {
		hasOwn := false
		for i, frame := range stack {
			isLibrary := slices.ContainsFunc(in.Libraries, func(start string) bool { return strings.HasPrefix(frame.File, start) })
			isStandard := strings.HasPrefix(frame.File, "<frozen ") || (strings.HasPrefix(frame.File, in.Standard) && !isInstalled(frame))
			stack[i].IsOwn = !isLibrary && !isStandard && (takesInstalled || !isInstalled(frame))
			hasOwn = hasOwn || (stack[i].IsOwn && (frame.Function != script || strings.HasSuffix(frame.File, ".py")))
		}
		if hasOwn {
			return
		}
	}
}

// threads follows the link to the next younger one, with which a thread's state starts.
func (in *Interpreter) threads() (states []uint64) {
	for state := in.Main; state != 0 && len(states) < mostThreads && !slices.Contains(states, state); state, _ = in.word(state) {
		states = append(states, state)
	}
	return states
}

func (in *Interpreter) stack(thread uint64) (stack []wire.StackFrame) {
	whole := false
	for try := 0; !whole && try < tries; try++ {
		stack, whole = in.walk(thread)
	}
	in.markOwn(stack)
	return stack
}

func (in *Interpreter) walk(thread uint64) (stack []wire.StackFrame, whole bool) {
	frame, readable := thread, true
	for _, offset := range in.Innermost {
		if frame != 0 {
			frame, readable = in.word(frame + offset)
		}
	}
	for range mostFrames {
		if frame == 0 {
			return stack, readable
		}
		// The interpreter also makes frames for itself, where C calls Python.
		if described, isPython := in.describe(frame); isPython && described.File != "<shim>" {
			stack = append(stack, described)
		}
		frame, readable = in.word(frame + in.Caller)
	}
	return stack, true
}
