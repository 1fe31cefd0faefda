package engine

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"slices"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
)

// ErrInvalid marks a call that was refused before it started. The group goes on.
var ErrInvalid = errors.New("invalid argument")

// Invalid returns an ErrInvalid that says what is wrong with a call.
func Invalid(what any, format string, arguments ...any) error {
	return fmt.Errorf("%v: %w: %s", what, ErrInvalid, fmt.Sprintf(format, arguments...))
}

// Check refuses a call that is wrong on its face, and otherwise returns the count for its signature.
func (s *Spec) Check(rank, size int) (int, error) {
	if s.Kind == plan.Barrier {
		return 0, nil
	}
	op := kernel.Sum
	if s.Kind.Reduces() {
		op = s.Op
	}
	if err := kernel.Check(s.DType, op); err != nil {
		return 0, Invalid(s.Kind, "%v", err)
	}
	if (s.Root < 0 || s.Root >= size) && (s.Kind != plan.Receive || s.Root != AnySource) {
		return 0, Invalid(s.Kind, "there is no rank %d in a group of %d", s.Root, size)
	}
	element := s.DType.Size()
	if (len(s.In)|len(s.Out))&(element-1) != 0 {
		return 0, Invalid(s.Kind, "a buffer is not a whole number of %v elements", s.DType)
	}
	piece, err := s.checkBuffers(rank, size)
	if count := piece >> bits.TrailingZeros(uint(element)); count <= plan.MaxCount {
		return count, err
	}
	return 0, Invalid(s.Kind, "more than %d elements", plan.MaxCount)
}

// checkBuffers returns the bytes of the tensor, or of one rank's piece of it.
func (s *Spec) checkBuffers(rank, size int) (int, error) {
	if s.listed() {
		return s.checkLists(rank, size)
	}
	root := rank == s.Root
	switch s.Kind {
	case plan.AllReduce, plan.Broadcast:
		return len(s.In), s.checkPiece(s.In, s.Out, 0, 1)
	case plan.Reduce:
		if root {
			return len(s.In), s.checkPiece(s.In, s.Out, 0, 1)
		}
		return len(s.In), nil
	case plan.AllGather, plan.Gather:
		if root || s.Kind == plan.AllGather {
			return len(s.In), s.checkPiece(s.In, s.Out, rank, size)
		}
		return len(s.In), nil
	case plan.ReduceScatter, plan.Scatter:
		if root || s.Kind == plan.ReduceScatter {
			return len(s.Out), s.checkPiece(s.Out, s.In, rank, size)
		}
		return len(s.Out), nil
	case plan.AllToAll:
		if overlap(s.In, s.Out) {
			return 0, Invalid(s.Kind, "the input and the output overlap")
		}
		return 0, errors.Join(s.checkCounts("input", s.In, s.InCounts, size), s.checkCounts("output", s.Out, s.OutCounts, size))
	case plan.Send, plan.Receive:
		return 0, nil
	}
	return 0, Invalid(s.Kind, "no such call")
}

// checkLists is checkBuffers for a call that lists its pieces.
func (s *Spec) checkLists(rank, size int) (int, error) {
	piece, listed := s.In, s.OutPieces
	if s.InPieces != nil {
		piece, listed = s.Out, s.InPieces
	}
	if len(listed) != size || (s.Kind == plan.AllToAll && len(s.OutPieces) != size) {
		return 0, Invalid(s.Kind, "a list needs a piece for each of %d ranks", size)
	}
	if s.Kind == plan.AllToAll {
		if anyOverlap(s.InPieces, s.OutPieces) {
			return 0, Invalid(s.Kind, "the input and the output overlap")
		}
		return 0, nil
	}
	for place, other := range listed {
		if err := s.checkPiece(piece, other, 0, 1); err != nil {
			return 0, err
		}
		if place != rank && overlap(piece, other) {
			return 0, Invalid(s.Kind, "the input and the output overlap without being in place")
		}
	}
	return len(piece), nil
}

// anyOverlap reports whether a buffer of one list overlaps a buffer of the other.
func anyOverlap(these, those [][]byte) bool {
	byAddress := func(a, b []byte) int { return cmp.Compare(address(a), address(b)) }
	these, those = slices.SortedFunc(slices.Values(these), byAddress), slices.SortedFunc(slices.Values(those), byAddress)
	for len(these) > 0 && len(those) > 0 {
		switch a, b := these[0], those[0]; {
		case overlap(a, b):
			return true
		case len(a) == 0 || (len(b) > 0 && address(a) < address(b)):
			these = these[1:]
		default:
			those = those[1:]
		}
	}
	return false
}

// checkPiece requires whole to hold exactly some pieces, and piece to be outside it or exactly in its place.
func (s *Spec) checkPiece(piece, whole []byte, place, pieces int) error {
	if len(whole) != len(piece)*pieces {
		element := s.DType.Size()
		return Invalid(s.Kind, "one buffer has %d elements, so the other needs %d, not %d",
			len(piece)/element, len(piece)/element*pieces, len(whole)/element)
	}
	if overlap(piece, whole) && address(piece) != address(whole[place*len(piece):]) {
		return Invalid(s.Kind, "the input and the output overlap without being in place")
	}
	return nil
}

func (s *Spec) checkCounts(side string, buffer []byte, counts []int, size int) error {
	elements := len(buffer) / s.DType.Size()
	if counts == nil {
		if elements%size != 0 {
			return Invalid(s.Kind, "the %s's %d elements do not divide among %d ranks", side, elements, size)
		}
		return nil
	}
	if len(counts) != size {
		return Invalid(s.Kind, "%d %s counts for %d ranks", len(counts), side, size)
	}
	total := 0
	for rank, count := range counts {
		if count < 0 || count > elements {
			return Invalid(s.Kind, "the %s count for rank %d is %d, in a buffer of %d", side, rank, count, elements)
		}
		total += count
	}
	if total != elements {
		return Invalid(s.Kind, "the %s counts add up to %d, in a buffer of %d", side, total, elements)
	}
	return nil
}
