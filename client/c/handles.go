//go:build cgo

package main

import (
	"sync"
	"sync/atomic"

	"github.com/ringd/ringd/client/internal/errs"
)

// lastHandle is shared by all tables and never repeats, so a stale or misplaced handle finds nothing.
var lastHandle atomic.Uintptr

// table holds what the host refers to by a number.
type table[T any] struct {
	what    string
	mu      sync.Mutex
	entries map[uintptr]T
}

func newTable[T any](what string) *table[T] { return &table[T]{what: what, entries: map[uintptr]T{}} }

func (t *table[T]) add(entry T) uintptr {
	handle := lastHandle.Add(1)
	t.put(handle, entry)
	return handle
}

func (t *table[T]) put(handle uintptr, entry T) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.entries[handle] = entry
}

func (t *table[T]) get(handle uintptr) (T, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.find(handle)
}

func (t *table[T]) remove(handle uintptr) (T, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	defer delete(t.entries, handle)
	return t.find(handle)
}

func (t *table[T]) find(handle uintptr) (T, error) {
	entry, ok := t.entries[handle]
	if !ok {
		return entry, errs.Invalid(t.what, "%#x is not one, or has been released", handle)
	}
	return entry, nil
}
