package wire

import (
	"fmt"
	"slices"
	"time"
)

// These bound what a rank says of its stacks.
const (
	MaxFrames  = 64
	MaxThreads = 8
	// MaxName bounds a group's label, and the name of a file or function.
	MaxName = 256
)

// StackFrame is one level of a Python stack.
type StackFrame struct {
	File     string `msgpack:"file"`
	Line     int    `msgpack:"line"`
	Function string `msgpack:"function"`
	// IsOwn marks the program's own code, as against a library's.
	IsOwn bool `msgpack:"is_own"`
}

func (f StackFrame) String() string { return fmt.Sprintf("%s:%d in %s", f.File, f.Line, f.Function) }

// Inquiry asks a rank's process where it is.
type Inquiry struct {
	ID uint64 `msgpack:"id"`
	// Call is one more than the number of a collective that the question is also about, or zero.
	Call uint64 `msgpack:"call"`
}

// Whereabouts answers an Inquiry. It is empty for a rank that runs no Python and names no sites.
type Whereabouts struct {
	ID uint64 `msgpack:"id"`
	// Stack is that of the thread which trains, innermost first. Threads has the innermost frame of each other thread.
	Stack   []StackFrame `msgpack:"stack"`
	Threads []StackFrame `msgpack:"threads"`
	// Worker is the stack of a loader's worker that Stack waits for.
	Worker []StackFrame `msgpack:"worker"`
	// Site is the file and line of the program's own code. The call was made there, unless Moved says that it is only
	// where the program is now.
	Site  string `msgpack:"site"`
	Moved bool   `msgpack:"moved"`
}

// Clean bounds an answer from outside, and makes it safe to print.
func (w *Whereabouts) Clean() {
	w.Stack, w.Threads, w.Site = w.Stack[:min(len(w.Stack), MaxFrames)], w.Threads[:min(len(w.Threads), MaxThreads)], Name(w.Site)
	w.Worker = w.Worker[:min(len(w.Worker), MaxFrames)]
	for _, frames := range [...][]StackFrame{w.Stack, w.Threads, w.Worker} {
		for i, frame := range frames {
			frames[i] = StackFrame{Name(frame.File), frame.Line, Name(frame.Function), frame.IsOwn}
		}
	}
}

// FromOwn is a stack without the libraries' frames that it is inside, unless it has no others.
func FromOwn(stack []StackFrame) []StackFrame {
	return stack[max(slices.IndexFunc(stack, func(frame StackFrame) bool { return frame.IsOwn }), 0):]
}

// Name is Printable for a name. It keeps the end of a long one, which says most about a file.
func Name(text string) string {
	if len(text) > MaxName {
		text = "..." + text[len(text)-MaxName+3:]
	}
	return Printable(text)
}

// Culprit is a rank at the end of a chain of waits.
type Culprit struct {
	Rank int    `msgpack:"rank"`
	Host string `msgpack:"host"`
	// State completes a sentence about the rank, or about several that are alike.
	State string `msgpack:"state"`
	// Deadlock numbers the cycle that the rank is in, from 1, or is zero.
	Deadlock int         `msgpack:"deadlock"`
	Where    Whereabouts `msgpack:"where"`
}

// Diagnosis is where the waits of one launch end.
type Diagnosis struct {
	Launch   string    `msgpack:"launch"`
	Culprits []Culprit `msgpack:"culprits"`
	// Data describes the waits at the end in which no rank is missing.
	Data []string `msgpack:"data"`
	// For is the longest of the waits.
	For time.Duration `msgpack:"for"`
}

// Joining is a node's ranks that wait for the other members of a new subgroup. Ranks are given by their ids.
type Joining struct {
	Name    string        `msgpack:"name"`
	Members []int         `msgpack:"members"`
	Waiting []int         `msgpack:"waiting"`
	For     time.Duration `msgpack:"for"`
}
