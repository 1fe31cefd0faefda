package engine

import (
	"context"
	"time"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
)

// quick tries a small all-reduce or a barrier of a one-node group in a straight line, since the queue and its
// stages would cost more than the exchange. The caller holds the lock, and nobody is driving.
//
// It commits to nothing until the verdict is in. If that takes long, or is bad, the pipeline makes the call
// from the start, and posts the same bytes again.
func (e *Engine) quick(ctx context.Context, spec *Spec, count int, patience time.Duration) bool {
	step, bytes := e.issued, spec.In.Len()
	if (spec.Kind != plan.AllReduce && spec.Kind != plan.Barrier) || bytes > plan.SmallBytes || spec.Device != nil || spec.Out.IsHeld() ||
		e.finished >= e.limit || !e.freed(cellFree(step+1)) || ctx.Err() != nil {
		return false
	}
	cell, signature := e.cell(e.Local, step), &e.Self.Recent[e.numbered%shm.History]
	copy(cell.Data(bytes), spec.In.Bytes())
	e.sign(&cell.Signature, spec, count)
	cell.Chunk, cell.Place = 0, shm.InSlot
	cell.Stamp.Store(step + 1)
	e.sign(signature, spec, count)
	shm.Publish(&e.Self.Started, e.numbered+1)
	// Owning the next cell's cache line ahead of time takes one miss off the next call.
	e.cell(e.Local, step+1).Slot = 0
	if bell := &e.Window.RankBell; bell.Armed(shm.Everyone) && e.othersPosted(step) {
		bell.Ring(shm.Everyone)
	}
	for local := range e.sources {
		if local == e.Local {
			continue
		}
		theirs := e.cell(local, step)
		for theirs.Stamp.Load() != step+1 {
			if !e.backoff.Pause() || (patience != Forever && e.backoff.Yielding() && e.backoff.Waited() > patience) {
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
