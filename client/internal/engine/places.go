package engine

import (
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
)

// Where a node has two ranks, memory is written by the one that read it last, which has its cache lines at hand.
// Taking them back from a core on another die first would cost twice as much as sending the data does.

// cachedBytes is the largest tensor that is likely to stay in the cache from one pass to the next.
const cachedBytes = 8 << 20

func (e *Engine) paired() bool { return len(e.sources) == 2 }

// lends is false for a group of two, which is faster if it posts.
func (e *Engine) lends() bool { return !e.oneNode || !e.paired() }

// slot lets a pair of ranks trade their slots after each use.
func (e *Engine) slot(local int, s *step, bytes int) []byte {
	if e.paired() && s.traded {
		local ^= 1
	}
	return e.window.Slot(local, s.slot, bytes)
}

// choosePlace says where this rank puts its chunk.
func (e *Engine) choosePlace(s *step) shm.Place {
	switch c := s.call; {
	case s.small || !s.keepsSlice():
		return shm.InSlot
	case c.loan.BufferBytes > 0:
		return shm.Lent
	case e.postsInHold(c):
		return shm.InHold
	case e.paired() && c.plan.Carried == c.plan.DType:
		return shm.OnBoard
	}
	return shm.InSlot
}

// postsInHold reports whether a call must wait for the other rank to start it too, and so be done with the result
// that was held before.
func (e *Engine) postsInHold(c *call) bool {
	return c.Hold && e.oneNode && e.paired() && c.plan.Mode == plan.Sliced
}

// handOff is where one local rank leaves the slice that another sums.
func (e *Engine) handOff(s *step, place shm.Place, from, to int) []byte {
	start, end := e.sliceOf(to, s)
	element := s.call.plan.DType.Size()
	switch {
	case place == shm.OnBoard:
		return e.board(s)[start*element : end*element]
	case place == shm.InHold && s.call.Hold:
		return s.call.output(s.offset+start, (end-start)*element)
	}
	return e.posting(from, s)[start*element : end*element]
}

// CopyHeld gives the caller an elastic call's result. It starts with the slices that this rank has put by, before
// others take them from its cache.
func (e *Engine) CopyHeld(out, held []byte, element int) {
	chunkBytes := e.topology.ChunkBytes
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
			start, end := plan.Share(len(chunk)/element, len(e.sources), e.local)
			if start, end = start*element, end*element; own {
				copy(out[at+start:], chunk[start:end])
			} else {
				copy(out[at:], chunk[:start])
				copy(out[at+end:], chunk[end:])
			}
		}
	}
}
