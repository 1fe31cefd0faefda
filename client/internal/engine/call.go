package engine

import (
	"context"
	"time"
	"unsafe"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
)

// AnySource is the Root of a receive that takes a message from whoever sends first.
const AnySource = -1

// Spec is a call as the caller states it.
type Spec struct {
	Kind  plan.Kind
	DType kernel.DType
	Op    kernel.Op
	// Hold makes an all-reduce write only this rank's slices of Out: host memory that the node's ranks share.
	Hold bool
	// Root is also the peer of a send or receive.
	Root int
	Tag  int64
	// In is what the call reads and Out what it writes; a broadcast sets both to its buffer. With a
	// Device they span device memory, and are never dereferenced.
	In, Out []byte
	Device  Device
	// InPieces or OutPieces stands in for a buffer with a piece for each rank, where those do not lie end to end.
	InPieces, OutPieces [][]byte
	// InCounts and OutCounts give an uneven all-to-all's elements per rank. Nil means even.
	InCounts, OutCounts []int
	// Source, if set, receives the rank that a received message came from.
	Source *int
}

// Buffers yields all the memory that the call reads or writes.
func (s *Spec) Buffers(yield func([]byte) bool) {
	for _, side := range [...][][]byte{{s.In, s.Out}, s.InPieces, s.OutPieces} {
		for _, buffer := range side {
			if len(buffer) > 0 && !yield(buffer) {
				return
			}
		}
	}
}

func (s *Spec) listed() bool { return s.InPieces != nil || s.OutPieces != nil }

// pieceOf finds a rank's bytes in a buffer of even pieces, or in the list that stands in for it.
func pieceOf(whole []byte, listed [][]byte, rank, size int) []byte {
	if listed != nil {
		return listed[rank]
	}
	bytes := len(whole) / size
	return whole[rank*bytes:][:bytes]
}

func totalBytes(whole []byte, listed [][]byte) int {
	bytes := len(whole)
	for _, piece := range listed {
		bytes += len(piece)
	}
	return bytes
}

type call struct {
	Spec
	ctx       context.Context
	signature plan.Signature
	plan      plan.Plan
	// loan locates In if that is a shared buffer.
	loan shm.Loan
	// issued and released count steps.
	issued, released int
	// waited counts from the first patrol that saw the call.
	waited    time.Duration
	patrolled bool
	mail
	// port is set once a call with a Device has one.
	port Port

	// submitted is set only in a job that is traced.
	submitted time.Duration
	// generation grows when the call succeeds and its memory is reused. A failed call is never reused.
	generation uint64
	err        error
}

// load copies input, from an element offset, into the window.
func (c *call) load(window []byte, offset int) { c.loadFrom(window, c.In, offset) }

func (c *call) loadFrom(window, in []byte, offset int) {
	in = in[offset*c.plan.DType.Size():][:len(window)]
	if c.Device != nil {
		c.port.Load(window, in)
	} else {
		copy(window, in)
	}
}

// store copies from the window to the output, at an element offset.
func (c *call) store(offset int, window []byte) { c.storeTo(c.Out, offset, window) }

func (c *call) storeTo(out []byte, offset int, window []byte) {
	out = out[offset*c.plan.DType.Size():][:len(window)]
	if c.Device != nil && !c.Hold {
		c.port.Store(out, window)
	} else {
		copy(out, window)
	}
}

func (c *call) output(offset, bytes int) []byte { return c.Out[offset*c.plan.DType.Size():][:bytes] }

// conflicts reports whether running beside an earlier call could change either's result.
func (c *call) conflicts(earlier *call) bool {
	return c.listed() || earlier.listed() || overlap(c.In, earlier.Out) || overlap(c.Out, earlier.Out) || overlap(c.Out, earlier.In)
}

func address(buffer []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(buffer))) }

func overlap(a, b []byte) bool {
	return len(a) > 0 && len(b) > 0 && address(a) < address(b)+uintptr(len(b)) && address(b) < address(a)+uintptr(len(a))
}

// fifo is a queue that stops allocating once it has been as long as it gets.
type fifo[T any] struct {
	items []T
	head  int
}

func (q *fifo[T]) all() []T { return q.items[q.head:] }

func (q *fifo[T]) len() int { return len(q.items) - q.head }

func (q *fifo[T]) push(item T) {
	if q.head > 0 && len(q.items) == cap(q.items) && q.head >= len(q.items)/2 {
		kept := copy(q.items, q.all())
		clear(q.items[kept:])
		q.items, q.head = q.items[:kept], 0
	}
	q.items = append(q.items, item)
}

func (q *fifo[T]) pop() {
	var zero T
	q.items[q.head] = zero
	if q.head++; q.head == len(q.items) {
		q.items, q.head = q.items[:0], 0
	}
}
