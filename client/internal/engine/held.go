package engine

import (
	"slices"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
)

// cachedBytes is the largest tensor that is likely to stay in the cache from one pass to the next.
const cachedBytes = 8 << 20

// CopyHeld gives the caller an elastic call's result. It starts with the slices that this rank has summed, before
// other ranks' reads move them out of its cache.
func (m *Member) CopyHeld(out, held []byte, element int) {
	chunkBytes := m.Topology.ChunkBytes
	if len(out) > cachedBytes {
		for at := 0; at < len(out); at += chunkBytes {
			end := min(at+chunkBytes, len(out))
			kernel.CopyStreaming(out[at:end], held[at:end])
		}
		return
	}
	for _, own := range [...]bool{true, false} {
		for at := 0; at < len(out); at += chunkBytes {
			chunk := held[at:min(at+chunkBytes, len(out))]
			start, end := plan.Share(len(chunk)/element, len(m.sources), m.Local)
			start, end = start*element, end*element
			if own {
				copy(out[at+start:], chunk[start:end])
			} else {
				copy(out[at:], chunk[:start])
				copy(out[at+end:], chunk[end:])
			}
		}
	}
}

// MarkHeld publishes for how many elastic calls this rank has stored its part of the result. It reports whether the
// daemon is sure to see that. If a local rank has given up, the daemon may have read the count already.
func (e *Engine) MarkHeld(calls uint64) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return false
	}
	e.Self.Held.Store(calls)
	return !slices.ContainsFunc(e.Window.Ranks, func(rank *shm.Rank) bool { return rank.Withdrawn.Load() != 0 })
}
