package engine

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/queue"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
)

// The short path runs the one step of a collective that fits in a cell, on one node, in a straight line. It does so
// under the lock, while nobody is driving. It moves the data with the flat route's own functions and sets the
// pipeline's flags, so the ranks of one call may take different paths.
//
// Both paths stay, because the pipeline's queue, plan and stages take more than twice the instructions for such a call,
// and because only the pipeline can sleep, keep a deadline and name a fault. So the short path commits to nothing
// until it has seen equal signatures. If that takes long, or they differ, the pipeline makes the call from the start,
// and posts the same bytes again.
//
// An all-to-all's counts are not in its signature. So it must also see that all cells hold as much as its own.

const (
	// mostAhead is how many asynchronous calls are posted before the oldest are collected.
	mostAhead = shm.Cells / 2
	// briefly is how long an asynchronous call waits for room.
	briefly = 50 * time.Microsecond
)

// ahead holds the asynchronous short calls that have been posted. All their buffers lie between low and high.
type ahead struct {
	calls     queue.Queue[*Call]
	low, high uintptr
}

func (e *Engine) mayBeShort(ctx context.Context, spec *Spec, count int) bool {
	return e.OneNode && !e.driving && !e.parked && len(e.incoming) == 0 &&
		(plan.FitsCell(spec.Kind, count*spec.DType.Size(), len(e.sources)) || e.flatBytes(spec) >= 0) &&
		!spec.Watched && spec.Device == nil && e.spans == nil && e.limit == math.MaxUint64 && ctx.Err() == nil
}

// TryShort makes a call if it can be short, and reports whether it has succeeded. If not, the caller must Submit it.
func (e *Engine) TryShort(spec *Spec, patience time.Duration) bool {
	count, err := spec.Check(e.Rank, e.Topology.Size())
	e.mu.Lock()
	defer e.mu.Unlock()
	return err == nil && e.failure == nil && e.mayBeShort(context.Background(), spec, count) && e.runShort(spec, count, patience)
}

// runShort makes a call whose caller waits.
func (e *Engine) runShort(spec *Spec, count int, patience time.Duration) bool {
	if !e.collectAhead(0, patience) || !e.freed(cellFree(e.issued+1)) {
		return false
	}
	cell, bytes := e.ownCell(e.issued), e.postingBytes(spec, count)
	e.fillCell(spec, count, bytes, 0)
	cell.Stamp.Store(e.issued + 1)
	e.announce(spec, count, 0)
	// Owning the next cell's cache lines ahead of time takes their misses off the next call.
	next := e.ownCell(e.issued + 1)
	next.Slot = 0
	if bytes <= shm.TinyBytes || e.paired() {
		return e.collectShort(spec, bytes, patience)
	}
	shm.Share(cell.Data(bytes))
	done := e.collectShort(spec, bytes, patience)
	shm.Own(next.Data(bytes))
	return done
}

// postAhead starts a call whose caller does not wait. Its pieces must not be listed, since those may lie anywhere.
func (e *Engine) postAhead(c *Call) bool {
	a, count := &e.ahead, int(c.Signature.Count)
	low, high := min(c.In.Address(), c.Out.Address()), max(c.In.Address()+uintptr(c.In.Len()), c.Out.Address()+uintptr(c.Out.Len()))
	keep := mostAhead
	if low < a.high && a.low < high && slices.ContainsFunc(a.calls.All(), func(earlier *Call) bool { return c.conflicts(&earlier.Spec) }) {
		keep = 0
	} else if a.calls.Len() == mostAhead {
		keep = mostAhead / 2
	}
	if !e.collectAhead(keep, briefly) || !e.freed(cellFree(e.issued+uint64(a.calls.Len()))) {
		return false
	}
	before := uint64(a.calls.Len())
	if before == 0 {
		a.low, a.high = low, high
	}
	a.low, a.high = min(a.low, low), max(a.high, high)
	cell := e.ownCell(e.issued + before)
	e.fillCell(&c.Spec, count, e.postingBytes(&c.Spec, count), before)
	// Without a fence, a rank that is just falling asleep may be missed. Collecting rings again.
	shm.Publish(&cell.Stamp, e.issued+before+1)
	e.announce(&c.Spec, count, before)
	a.calls.Push(c)
	shm.Own(e.ownCell(e.issued + before + 4).Data(0)) // the line of a stamp that is soon written
	e.startTimerLocked()
	return true
}

// collectAhead finishes the oldest asynchronous calls until at most keep are left, and reports whether it got that far.
func (e *Engine) collectAhead(keep int, patience time.Duration) bool {
	return e.ahead.calls.Len() <= keep || e.collectSomeAhead(keep, patience)
}

func (e *Engine) collectSomeAhead(keep int, patience time.Duration) bool {
	e.Self.Started.Add(0) // the fence that postAhead has left out
	e.Window.RankBell.Ring(shm.Everyone)
	for calls := &e.ahead.calls; calls.Len() > keep; calls.Pop() {
		c := calls.All()[0]
		if !e.collectShort(&c.Spec, e.postingBytes(&c.Spec, int(c.Signature.Count)), patience) {
			return false
		}
		e.recycle(c)
	}
	return true
}

// fillCell posts all but the stamp. before counts the earlier calls that have been posted and not collected.
func (e *Engine) fillCell(spec *Spec, count, bytes int, before uint64) {
	cell := e.ownCell(e.issued + before)
	e.postFlat(spec, e.cellData(e.Local, e.issued+before, bytes))
	e.sign(&cell.Signature, spec, count, e.numbered+before)
	cell.Posted = uint32(bytes + 1)
}

func (e *Engine) postingBytes(spec *Spec, count int) int {
	if spec.Kind == plan.AllToAll {
		return spec.In.Len() + buffer.Total(spec.InPieces)
	}
	return count * spec.DType.Size() * spec.Kind.InputPieces(len(e.sources))
}

// announce shows the daemon a call that has been stamped, and wakes the ranks that have waited only for this one.
func (e *Engine) announce(spec *Spec, count int, before uint64) {
	seq := e.numbered + before
	e.sign(&e.Self.Recent[seq%shm.History], spec, count, seq)
	shm.Publish(&e.Self.Started, seq+1)
	if bell := &e.Window.RankBell; bell.Armed(shm.Everyone) && e.Window.AllPosted(e.issued+before, e.Local) {
		bell.Ring(shm.Everyone)
	}
	e.lookAt(spec, &e.Self.Recent[seq%shm.History]) // while the other ranks' posts are on their way
}

// collectShort finishes the oldest call that has been posted.
func (e *Engine) collectShort(spec *Spec, bytes int, patience time.Duration) bool {
	step, signature := e.issued, &e.Self.Recent[e.numbered%shm.History]
	for local, rank := range e.Window.Ranks {
		cell := &rank.Cells[step%shm.Cells]
		e.sources[local] = e.cellData(local, step, bytes)
		if local == e.Local {
			continue
		}
		for cell.Stamp.Load() != step+1 {
			if patience == Async || !e.backoff.Pause() || e.backoff.Outlasts(patience) {
				return false
			}
		}
		if cell.Signature != *signature || (spec.Kind == plan.AllToAll && int(cell.Posted) != bytes+1) {
			return false
		}
	}
	if bytes > 0 {
		e.takeFlat(spec, nil)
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
