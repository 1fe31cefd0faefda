package shm

import (
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/plan"
)

// spanCapacity is how many calls a rank can record between two visits of its daemon.
const spanCapacity = 1 << 14

// Span is one call, timed by NodeClock. A send or receive has its tag for Seq and its peer for Root.
type Span struct {
	Call       plan.Signature
	Start, End time.Duration
	Bytes      uint64
	Failed     uint64
}

// Spans is a rank's queue of finished calls. Its pages are never touched in a job that is not traced.
type Spans struct {
	written, taken Counter
	dropped        atomic.Uint64
	spans          [spanCapacity]Span
}

// Spans returns a local rank's queue.
func (w *Window) Spans(local int) *Spans {
	return (*Spans)(unsafe.Pointer(&w.memory[w.layout.spans+local*spansBytes]))
}

const spansBytes = (int(unsafe.Sizeof(Spans{})) + pageBytes - 1) / pageBytes * pageBytes

// Put never waits: a span that finds no room is only counted.
func (q *Spans) Put(span *Span) {
	written := q.written.Load()
	if written-q.taken.Load() >= spanCapacity {
		q.dropped.Add(1)
		return
	}
	q.spans[written%spanCapacity] = *span
	q.written.Store(written + 1)
}

// Take empties the queue, and says how many spans have been dropped since the last time.
func (q *Spans) Take() (spans []Span, dropped uint64) {
	taken, written := q.taken.Load(), q.written.Load()
	spans = make([]Span, min(written-taken, spanCapacity))
	copy(spans[copy(spans, q.spans[taken%spanCapacity:]):], q.spans[:])
	q.taken.Store(written)
	return spans, q.dropped.Swap(0)
}

// NodeClock is Now on a scale that all processes of a node share.
func NodeClock() time.Duration { return Now() + bootToOrigin() }

// bootToOrigin takes the best of a few readings, since any one may be interrupted.
var bootToOrigin = sync.OnceValue(func() (best time.Duration) {
	for range 8 {
		var system unix.Timespec
		_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &system) // Linux always has this clock
		if gap := time.Duration(system.Nano()) - Now(); best == 0 || gap > best {
			best = gap
		}
	}
	return best
})
