package engine

import "github.com/ringd/ringd/internal/data/shm"

// These leave the rank's own flags alone, since whoever polls them has their cache lines.

func (e *Engine) cell(local int, step uint64) *shm.Cell {
	return &e.window.Ranks[local].Cells[step%shm.Cells]
}

func (e *Engine) othersStarted(c *call) bool {
	for local, rank := range e.window.Ranks {
		if local != e.local && rank.Started.Load() <= c.signature.Seq {
			return false
		}
	}
	return true
}

func (e *Engine) othersPosted(step uint64) bool {
	for local := range e.window.Ranks {
		if local != e.local && e.cell(local, step).Stamp.Load() != step+1 {
			return false
		}
	}
	return true
}

func (e *Engine) othersReduced(step uint64) bool {
	for local, rank := range e.window.Ranks {
		if local != e.local && rank.Reduced.Load() <= step {
			return false
		}
	}
	return true
}

// releasedByAll counts the steps that every local rank is done with.
func (e *Engine) releasedByAll() uint64 {
	steps := e.released
	for local, rank := range e.window.Ranks {
		if local != e.local {
			steps = min(steps, rank.Collected.Load())
		}
	}
	return steps
}
