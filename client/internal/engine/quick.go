package engine

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/ringd/ringd/client/internal/queue"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
)

// A small all-reduce or a barrier of a one-node group may run in a straight line, since the queue and its stages
// would cost more than the exchange. That happens under the lock, while nobody is driving.
//
// A quick call commits to nothing until its verdict is in. If that takes long, or is bad, the pipeline makes the call
// from the start, and posts the same bytes again.

const (
	// mostAhead is how many asynchronous calls are posted before the oldest are collected.
	mostAhead = shm.Cells / 2
	// briefly is how long an asynchronous call waits for room.
	briefly = 50 * time.Microsecond
)

// ahead holds the asynchronous quick calls that have been posted. All their buffers lie between low and high.
type ahead struct {
	calls     queue.Queue[*Call]
	low, high uintptr
}

func (e *Engine) mayBeQuick(ctx context.Context, spec *Spec) bool {
	return e.OneNode && !e.driving && !e.parked && len(e.incoming) == 0 && spec.In.Len() <= plan.SmallBytes &&
		(spec.Kind == plan.AllReduce || spec.Kind == plan.Barrier) && !spec.Watched && spec.Device == nil && !spec.Out.IsHeld() &&
		e.spans == nil && e.limit == math.MaxUint64 && ctx.Err() == nil
}

// TryQuick makes a call if it can be quick, and reports whether it has succeeded. If not, the caller must Submit it.
func (e *Engine) TryQuick(spec *Spec, patience time.Duration) bool {
	count, err := spec.Check(e.Rank, e.Topology.Size())
	e.mu.Lock()
	defer e.mu.Unlock()
	return err == nil && e.failure == nil && e.mayBeQuick(context.Background(), spec) && e.quick(spec, count, patience)
}

// quick makes a call whose caller waits.
func (e *Engine) quick(spec *Spec, count int, patience time.Duration) bool {
	if !e.collectAhead(0, patience) || !e.freed(cellFree(e.issued+1)) {
		return false
	}
	e.fillCell(spec, count, 0).Stamp.Store(e.issued + 1)
	e.announce(spec, count, 0)
	// Owning the next cell's cache lines ahead of time takes their misses off the next call.
	next := e.cell(e.Local, e.issued+1)
	next.Slot = 0
	if spec.In.Len() <= shm.TinyBytes {
		return e.collectQuick(spec, patience)
	}
	shm.Share(e.cell(e.Local, e.issued).Data(spec.In.Len()))
	done := e.collectQuick(spec, patience)
	shm.Own(next.Data(spec.In.Len()))
	return done
}

// postAhead starts a call whose caller does not wait.
func (e *Engine) postAhead(c *Call) bool {
	a, count := &e.ahead, int(c.Signature.Count)
	low, high := min(c.In.Address(), c.Out.Address()), max(c.In.Address(), c.Out.Address())+uintptr(c.In.Len())
	keep := mostAhead
	if low < a.high && a.low < high && slices.ContainsFunc(a.calls.All(), func(earlier *Call) bool { return c.conflicts(&earlier.Spec) }) {
		keep = 0
	} else if a.calls.Len() == mostAhead {
		keep = mostAhead / 2
	}
	if !e.collectAhead(keep, briefly) || !e.freed(cellFree(e.issued+uint64(a.calls.Len()))) {
		return false
	}
	if a.calls.Len() == 0 {
		a.low, a.high = low, high
	}
	a.low, a.high = min(a.low, low), max(a.high, high)
	// Without a fence, a rank that is just falling asleep may be missed. Collecting rings again.
	shm.Publish(&e.fillCell(&c.Spec, count, a.calls.Len()).Stamp, e.issued+uint64(a.calls.Len())+1)
	e.announce(&c.Spec, count, a.calls.Len())
	a.calls.Push(c)
	shm.Own(e.cell(e.Local, e.issued+uint64(a.calls.Len())+3).Data(0)) // the stamp's line
	e.startTimerLocked()
	return true
}

// collectAhead reports whether it has left no more than some calls.
func (e *Engine) collectAhead(keep int, patience time.Duration) bool {
	a := &e.ahead
	if a.calls.Len() > keep {
		e.Self.Started.Add(0) // the fence
		e.Window.RankBell.Ring(shm.Everyone)
	}
	for a.calls.Len() > keep {
		c := a.calls.All()[0]
		if !e.collectQuick(&c.Spec, patience) {
			return false
		}
		a.calls.Pop()
		c.reset()
		e.spare = append(e.spare, c)
	}
	return true
}

// fillCell writes all of a call's cell but the stamp. Some calls before it have not been counted yet.
func (e *Engine) fillCell(spec *Spec, count, before int) *shm.Cell {
	cell := e.cell(e.Local, e.issued+uint64(before))
	copy(cell.Data(spec.In.Len()), spec.In.Bytes())
	e.sign(&cell.Signature, spec, count, e.numbered+uint64(before))
	cell.Chunk, cell.Place = 0, shm.InSlot
	return cell
}

// announce follows the stamp.
func (e *Engine) announce(spec *Spec, count, before int) {
	seq := e.numbered + uint64(before)
	e.sign(&e.Self.Recent[seq%shm.History], spec, count, seq)
	shm.Publish(&e.Self.Started, seq+1)
	if bell := &e.Window.RankBell; bell.Armed(shm.Everyone) && e.othersPosted(e.issued+uint64(before)) {
		bell.Ring(shm.Everyone)
	}
}

// collectQuick finishes the oldest call that has been posted.
func (e *Engine) collectQuick(spec *Spec, patience time.Duration) bool {
	step, bytes, signature := e.issued, spec.In.Len(), &e.Self.Recent[e.numbered%shm.History]
	for local := range e.sources {
		if local == e.Local {
			continue
		}
		theirs := e.cell(local, step)
		for theirs.Stamp.Load() != step+1 {
			if patience == Async || !e.backoff.Pause() || (patience != Forever && e.backoff.Yielding() && e.backoff.Waited() > patience) {
				return false
			}
		}
		if theirs.Signature != *signature {
			return false
		}
		e.sources[local] = theirs.Data(bytes)
	}
	if bytes > 0 {
		e.sources[e.Local] = spec.In.Bytes()
		kernel.Fold{In: spec.DType, Out: spec.DType, Op: spec.Op, Divisor: len(e.sources)}.Run(spec.Out.Bytes(), nil, e.sources)
		e.sources[e.Local] = nil
	}
	e.waitEnded()
	step++
	e.issued, e.posted, e.reduced, e.collected, e.released = step, step, step, step, step
	// Whoever waits for this cell needs our next post first, which rings.
	shm.Publish(&e.Self.Released.Uint64, step)
	e.numbered++
	e.finished++
	shm.Publish(&e.Self.Finished, e.finished)
	return true
}
