package main

// #include "bridge.h"
import "C"

import (
	"slices"
	"unsafe"

	"github.com/ringd/ringd/client/internal/errs"
)

func missing(call, what string) error { return errs.Invalid(call, "%s is NULL", what) }

// maxStructBytes tells a struct of some later release from one whose size was never set.
const maxStructBytes = 4096

// readSized copies a struct that starts with its size. NULL reads as zero, and so do the fields that an older
// caller lacks. A newer caller's are refused unless they are zero. An older caller's padding may hold anything, so a
// new field must start beyond the struct's old size.
func readSized[T any](name string, given *T) (T, error) {
	var known T
	if given == nil {
		return known, nil
	}
	from, err := sizedBytes(name, given)
	if err != nil {
		return known, err
	}
	copied := copy(unsafe.Slice((*byte)(unsafe.Pointer(&known)), unsafe.Sizeof(known)), from)
	if slices.ContainsFunc(from[copied:], func(b byte) bool { return b != 0 }) {
		return known, errs.Invalid(name, "it sets a field that this libringd.so does not know; install a later one")
	}
	return known, nil
}

func sizedBytes[T any](name string, given *T) ([]byte, error) {
	size := *(*C.size_t)(unsafe.Pointer(given))
	if size < C.sizeof_size_t || size > maxStructBytes || size%C.sizeof_size_t != 0 {
		return nil, errs.Invalid(name, "struct_size is %d; start from the struct's RINGD_*_INIT", size)
	}
	return unsafe.Slice((*byte)(unsafe.Pointer(given)), size), nil
}

// readRanks returns nil for an empty list.
func readRanks(listed *C.int, count C.size_t) (ranks []int) {
	for _, rank := range unsafe.Slice(listed, count) {
		ranks = append(ranks, int(rank))
	}
	return ranks
}

// rankList is a caller's room for a list of ranks.
type rankList struct {
	ranks    *C.int
	capacity C.size_t
	count    *C.size_t
}

func (l rankList) check(call string) error {
	if l.count == nil || (l.ranks == nil && l.capacity > 0) {
		return missing(call, "the list or its count")
	}
	return nil
}

func (l rankList) give(call string, ranks []int) error {
	err := l.check(call)
	if err == nil {
		l.fill(ranks)
	}
	return err
}

func (l rankList) fill(ranks []int) {
	*l.count = C.size_t(len(ranks))
	room := unsafe.Slice(l.ranks, min(l.capacity, *l.count))
	for i := range room {
		room[i] = C.int(ranks[i])
	}
}
