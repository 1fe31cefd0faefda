package engine

import (
	"time"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/mail"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
)

// AnySource is the Root of a receive that takes a message from whoever sends first.
const AnySource = mail.AnySource

// Spec is a call as the caller states it.
type Spec struct {
	Kind  plan.Kind
	DType kernel.DType
	Op    kernel.Op
	// Rounding shortens a sum between nodes, and Buffer says whose errors it carries over.
	Rounding kernel.Rounding
	Buffer   plan.BufferID
	// Root is also the partner of a send or receive.
	Root int
	Tag  int64
	// In is what the call reads and Out what it writes; a broadcast sets both to its buffer.
	In, Out buffer.Buffer
	// Device is nil unless the caller's buffers are on one.
	Device Device
	// InPieces or OutPieces stands in for a buffer with a piece for each rank, where those do not lie end to end.
	InPieces, OutPieces []buffer.Buffer
	// InCounts and OutCounts give an uneven all-to-all's elements per rank. Nil means even.
	InCounts, OutCounts []int
	// Source, if set, receives the rank that a received message came from.
	Source *int
	// Fit says which sends a receive takes.
	Fit mail.Fit
	// Patient is for a call that its program may never wait for. It has no deadline. If its partner closes the group,
	// it fails only once somebody waits for it.
	Patient bool
	// Watched says that another backend carries the call, whose buffers are absent here. Count is then a collective's
	// elements, and MadeAt is when the program made a call that is compared later.
	Watched bool
	Count   uint64
	MadeAt  time.Duration
	// Timeout, if set, takes the place of the group's.
	Timeout time.Duration
	// Site is where the program made the call, or Unnoted. It is nil for a call whose caller stays there until it ends.
	Site *string
}

// Buffers yields all the memory that the call reads or writes.
func (s *Spec) Buffers(yield func(buffer.Buffer) bool) {
	for _, side := range [...][]buffer.Buffer{{s.In, s.Out}, s.InPieces, s.OutPieces} {
		for _, b := range side {
			if b.Len() > 0 && !yield(b) {
				return
			}
		}
	}
}

func (s *Spec) listed() bool { return s.InPieces != nil || s.OutPieces != nil }

// conflicts reports whether running beside an earlier call could change either's result.
func (s *Spec) conflicts(earlier *Spec) bool {
	return s.listed() || earlier.listed() || s.In.Overlaps(earlier.Out) || s.Out.Overlaps(earlier.Out) || s.Out.Overlaps(earlier.In)
}

// pieceOf finds a rank's bytes in a buffer of even pieces, or in the list that stands in for it.
func pieceOf(whole buffer.Buffer, listed []buffer.Buffer, rank, size int) buffer.Buffer {
	if listed != nil {
		return listed[rank]
	}
	bytes := whole.Len() / size
	return whole.Slice(rank*bytes, bytes)
}
