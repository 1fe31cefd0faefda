package engine

import (
	"context"

	"github.com/ringd/ringd/internal/kernel"
	"github.com/ringd/ringd/internal/plan"
	"github.com/ringd/ringd/internal/shm"
)

// quick tries a small all-reduce or a barrier of a one-node group in a straight line, since the queue and its
// stages would cost more than the exchange. The caller holds the lock, and nobody is driving.
//
// It commits to nothing until the verdict is in. If that takes long, or is bad, the pipeline makes the call
// from the start, and posts the same bytes again.
func (e *Engine) quick(ctx context.Context, spec *Spec, count int) bool {
	step, bytes := e.issued, len(spec.In)
	if (spec.Kind != plan.AllReduce && spec.Kind != plan.Barrier) || bytes > plan.SmallBytes || spec.Device != nil || spec.Hold ||
		e.finished >= e.limit || !e.freed(cellFree(step+1)) || ctx.Err() != nil {
		return false
	}
	var signature plan.Signature
	e.sign(&signature, spec, count)
	cell := &e.self.Cells[step%shm.Cells]
	copy(cell.Data(bytes), spec.In)
	cell.Signature, cell.Chunk, cell.Lent = signature, 0, 0
	cell.Stamp.Store(step + 1)
	e.self.Recent[e.numbered%shm.History] = signature
	e.self.Started.Store(e.numbered + 1)
	// Owning the next cell's cache line ahead of time takes one miss off the next call.
	e.self.Cells[(step+1)%shm.Cells].Slot = 0
	if bell := &e.window.RankBell; bell.Armed() && e.window.AllPosted(step) {
		bell.Ring()
	}
	for local, rank := range e.window.Ranks {
		theirs := &rank.Cells[step%shm.Cells]
		for theirs.Stamp.Load() != step+1 {
			if !e.backoff.Pause() {
				return false
			}
		}
		if theirs.Signature != signature {
			return false
		}
		e.sources[local] = theirs.Data(bytes)
	}
	if bytes > 0 {
		kernel.Fold{In: spec.DType, Out: spec.DType, Op: spec.Op, Divisor: len(e.sources)}.Run(spec.Out, nil, e.sources)
	}
	e.waitEnded()
	step++
	e.issued, e.posted, e.reduced, e.collected, e.released = step, step, step, step, step
	e.announceRelease()
	e.numbered++
	e.finished++
	e.self.Finished.Store(e.finished)
	return true
}
