// Package plan cuts a collective call into steps, in the same way on every rank and daemon.
//
// A call moves its tensor in chunks. A step is one chunk's passage through the group. Inside a node a
// chunk is divided into slices, one per rank; between nodes, into segments, one per node.
package plan

import (
	"errors"
	"fmt"

	"github.com/ringd/ringd/internal/data/kernel"
)

// Kind names a call.
type Kind uint8

// Send and Receive are not collective, and never have a plan.
const (
	AllReduce Kind = iota + 1
	Barrier
	Broadcast
	Reduce
	AllGather
	ReduceScatter
	AllToAll
	Gather
	Scatter
	Send
	Receive
)

var kindNames = [...]string{"", "all-reduce", "barrier", "broadcast", "reduce", "all-gather", "reduce-scatter",
	"all-to-all", "gather", "scatter", "send", "receive"}

func (k Kind) String() string {
	if k == 0 || int(k) >= len(kindNames) {
		return fmt.Sprintf("unknown call %d", uint8(k))
	}
	return kindNames[k]
}

// Reduces reports whether the call does arithmetic.
func (k Kind) Reduces() bool { return k == AllReduce || k == Reduce || k == ReduceScatter }

// Rooted reports whether the call has a root.
func (k Kind) Rooted() bool { return k == Broadcast || k == Reduce || k == Gather || k == Scatter }

// InputPieces is how many times the signature's count an input holds, in a group of some size.
func (k Kind) InputPieces(size int) int {
	if k == ReduceScatter || k == Scatter {
		return size
	}
	return 1
}

// Flags are the modes that ranks must agree on.
type Flags uint8

const (
	// RoundOnce carries half types between nodes as float32.
	RoundOnce Flags = 1 << iota
	// Restarted marks a rank that gave up the call that failed in the epoch before. It must never
	// be summed with one that repeats that call.
	Restarted
	// Watched marks a call whose tensors another backend carries.
	Watched
	// The next two bits hold a kernel.Rounding.
	roundingShift = iota
)

// Compressed gives the flags of a sum that is to be rounded between nodes.
func Compressed(r kernel.Rounding) Flags { return Flags(r) << roundingShift }

// Rounding is the inverse of Compressed.
func (f Flags) Rounding() kernel.Rounding { return kernel.Rounding(f >> roundingShift) }

// CheckRounding says why a call cannot be rounded, or returns nil if it can.
func CheckRounding(r kernel.Rounding, kind Kind, t kernel.DType, op kernel.Op) error {
	switch {
	case r > kernel.ToInt8:
		return fmt.Errorf("%d is no kind of compression", r)
	case r != kernel.Exact && (!kind.Reduces() || (op != kernel.Sum && op != kernel.Avg) || (t != kernel.Float32 && !t.IsHalf())):
		return errors.New("only a sum or an average of float32, float16 or bfloat16 can be compressed")
	}
	return nil
}

// BufferID names a buffer that comes again, whose rounding errors are carried over. Zero names none. A buffer displaces
// the one whose number has the same lowest 16 bits.
type BufferID uint32

// MaxCount bounds a call's elements, so that no byte count overflows.
const MaxCount = 1 << 44

// Signature is what all ranks must agree on about a call. It is copied into shared memory and frames as it
// is; the group and the epoch are those of the window or link that it travels on.
type Signature struct {
	Seq uint64
	// Count is per rank for all-gather, reduce-scatter, gather and scatter, and zero for all-to-all.
	Count uint64
	Root  int32
	Kind  Kind
	DType kernel.DType
	Op    kernel.Op
	Flags Flags
}

// Check rejects a signature that no collective in a group of this size can have.
func (s *Signature) Check(size int) error {
	switch {
	case s.Kind == 0 || s.Kind >= Send:
		return fmt.Errorf("%v is not a collective", s.Kind)
	case s.Count > MaxCount:
		return fmt.Errorf("%d elements exceed the limit of %d", s.Count, uint64(MaxCount))
	case s.Root < 0 || int(s.Root) >= size:
		return fmt.Errorf("root %d is not a rank of a group of %d", s.Root, size)
	case s.Flags&Watched != 0: // that backend knows what it can do
	case s.Flags.Rounding() != kernel.Exact:
		return CheckRounding(s.Flags.Rounding(), s.Kind, s.DType, s.Op)
	case s.Kind.Reduces():
		return kernel.Check(s.DType, s.Op)
	case s.Kind != Barrier:
		return kernel.Check(s.DType, kernel.Sum)
	}
	return nil
}

// Name gives the call and its number, as in "all-reduce #412".
func (s Signature) Name() string { return fmt.Sprintf("%v #%d", s.Kind, s.Seq+1) }

// String gives the call with all its arguments.
func (s Signature) String() string {
	text := s.Kind.String()
	switch s.Kind {
	case Barrier:
	case AllToAll:
		text += fmt.Sprintf(" of %v", s.DType)
	default:
		text += fmt.Sprintf(" of %d %v", s.Count, s.DType)
	}
	if s.Kind.Reduces() {
		text += fmt.Sprintf(" (%v)", s.Op)
	}
	if s.Kind.Rooted() {
		text += fmt.Sprintf(" with root %d", s.Root)
	}
	if s.Flags&RoundOnce != 0 {
		text += " with --round-once"
	}
	if rounding := s.Flags.Rounding(); rounding != kernel.Exact {
		text += fmt.Sprintf(" with --compress %v", rounding)
	}
	if s.Flags&Restarted != 0 {
		text += " after a recovery"
	}
	return text
}
