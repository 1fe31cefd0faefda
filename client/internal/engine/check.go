package engine

import (
	"cmp"
	"errors"
	"math/bits"
	"slices"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
)

// Check refuses a call that is wrong on its face, and otherwise returns the count for its signature.
func (s *Spec) Check(rank, size int) (int, error) {
	if s.Kind == plan.Barrier {
		return 0, nil
	}
	op := kernel.Sum
	if s.Kind.Reduces() && !s.Watched {
		op = s.Op
	}
	if err := kernel.Check(s.DType, op); err != nil {
		return 0, errs.Invalid(s.Kind, "%v", err)
	}
	if s.Rounding != kernel.Exact {
		if err := plan.CheckRounding(s.Rounding, s.Kind, s.DType, s.Op); err != nil {
			return 0, errs.Invalid(s.Kind, "%v", err)
		}
	}
	if (s.Root < 0 || s.Root >= size) && (s.Kind != plan.Receive || s.Root != AnySource) {
		return 0, errs.Invalid(s.Kind, "there is no rank %d in a group of %d", s.Root, size)
	}
	if s.Watched {
		return int(min(s.Count, plan.MaxCount)), nil
	}
	element := s.DType.Size()
	if (s.In.Len()|s.Out.Len())&(element-1) != 0 {
		return 0, errs.Invalid(s.Kind, "a buffer is not a whole number of %v elements", s.DType)
	}
	piece, err := s.checkBuffers(rank, size)
	if count := piece >> bits.TrailingZeros(uint(element)); count <= plan.MaxCount {
		return count, err
	}
	return 0, errs.Invalid(s.Kind, "more than %d elements", plan.MaxCount)
}

// checkBuffers returns the bytes of the tensor, or of one rank's piece of it.
func (s *Spec) checkBuffers(rank, size int) (int, error) {
	if s.listed() {
		return s.checkLists(rank, size)
	}
	piece, whole, place, pieces := &s.In, &s.Out, rank, size
	switch s.Kind {
	case plan.AllReduce, plan.Broadcast, plan.Reduce:
		place, pieces = 0, 1
	case plan.AllGather, plan.Gather:
	case plan.ReduceScatter, plan.Scatter:
		piece, whole = whole, piece
	case plan.AllToAll:
		if s.In.Overlaps(s.Out) {
			return 0, errs.Invalid(s.Kind, "the input and the output overlap")
		}
		return 0, errors.Join(s.checkCounts("input", s.In, s.InCounts, size), s.checkCounts("output", s.Out, s.OutCounts, size))
	case plan.Send, plan.Receive:
		return 0, nil
	default:
		return 0, errs.Invalid(s.Kind, "no such call")
	}
	if rank != s.Root && (s.Kind == plan.Reduce || s.Kind == plan.Gather || s.Kind == plan.Scatter) {
		return piece.Len(), nil // only the root has the other buffer
	}
	return piece.Len(), s.checkPiece(piece, whole, place, pieces)
}

// checkLists is checkBuffers for a call that lists its pieces.
func (s *Spec) checkLists(rank, size int) (int, error) {
	piece, listed := s.In, s.OutPieces
	if s.InPieces != nil {
		piece, listed = s.Out, s.InPieces
	}
	if len(listed) != size || (s.Kind == plan.AllToAll && len(s.OutPieces) != size) {
		return 0, errs.Invalid(s.Kind, "a list needs a piece for each of %d ranks", size)
	}
	if s.Kind == plan.AllToAll {
		if anyOverlap(s.InPieces, s.OutPieces) {
			return 0, errs.Invalid(s.Kind, "the input and the output overlap")
		}
		return 0, nil
	}
	for place, other := range listed {
		if err := s.checkPiece(&piece, &listed[place], 0, 1); err != nil {
			return 0, err
		}
		if place != rank && piece.Overlaps(other) {
			return 0, errs.Invalid(s.Kind, "the input and the output overlap without being in place")
		}
	}
	return piece.Len(), nil
}

// anyOverlap reports whether a buffer of one list overlaps a buffer of the other.
func anyOverlap(these, those []buffer.Buffer) bool {
	byAddress := func(a, b buffer.Buffer) int { return cmp.Compare(a.Address(), b.Address()) }
	these, those = slices.SortedFunc(slices.Values(these), byAddress), slices.SortedFunc(slices.Values(those), byAddress)
	for len(these) > 0 && len(those) > 0 {
		switch a, b := these[0], those[0]; {
		case a.Overlaps(b):
			return true
		case a.Len() == 0 || (b.Len() > 0 && a.Address() < b.Address()):
			these = these[1:]
		default:
			those = those[1:]
		}
	}
	return false
}

// checkPiece requires whole to hold exactly some pieces, and piece to be outside it or exactly in its place.
func (s *Spec) checkPiece(piece, whole *buffer.Buffer, place, pieces int) error {
	if whole.Len() != piece.Len()*pieces {
		element := s.DType.Size()
		return errs.Invalid(s.Kind, "one buffer has %d elements, so the other needs %d, not %d",
			piece.Len()/element, piece.Len()/element*pieces, whole.Len()/element)
	}
	if piece.Overlaps(*whole) && piece.Address() != whole.Address()+uintptr(place*piece.Len()) {
		return errs.Invalid(s.Kind, "the input and the output overlap without being in place")
	}
	return nil
}

func (s *Spec) checkCounts(side string, whole buffer.Buffer, counts []int, size int) error {
	elements := whole.Len() / s.DType.Size()
	if counts == nil {
		if elements%size != 0 {
			return errs.Invalid(s.Kind, "the %s's %d elements do not divide among %d ranks", side, elements, size)
		}
		return nil
	}
	if len(counts) != size {
		return errs.Invalid(s.Kind, "%d %s counts for %d ranks", len(counts), side, size)
	}
	total := 0
	for rank, count := range counts {
		if count < 0 || count > elements {
			return errs.Invalid(s.Kind, "the %s count for rank %d is %d, in a buffer of %d", side, rank, count, elements)
		}
		total += count
	}
	if total != elements {
		return errs.Invalid(s.Kind, "the %s counts add up to %d, in a buffer of %d", side, total, elements)
	}
	return nil
}
