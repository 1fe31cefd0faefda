package engine

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/shm"
)

// Heap hands out buffers that the node's other ranks can read in place. Offsets are never reused, so
// another rank's mapping of a freed buffer is harmless.
type Heap struct {
	mu        sync.Mutex
	file      *os.File
	next, end int64
	buffers   []heapBuffer
	// users counts the groups that share the heap. The file closes when they and the buffers are gone.
	users int
}

type heapBuffer struct {
	memory []byte
	offset int64
}

// NewHeap takes over the heap's file, and allocates from one range of it.
func NewHeap(file *os.File, heapRange int) *Heap {
	start := int64(heapRange) * shm.HeapRangeBytes
	return &Heap{file: file, next: start, end: start + shm.HeapRangeBytes, users: 1}
}

// Retain adds a user, which must call Release.
func (h *Heap) Retain() *Heap {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.users++
	return h
}

// Release removes a user. Buffers stay valid until they are freed.
func (h *Heap) Release() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.users--
	h.closeIfUnused()
}

func (h *Heap) closeIfUnused() {
	if h.users == 0 && len(h.buffers) == 0 {
		_ = h.file.Close() // nothing to flush
	}
}

// Alloc returns zeroed, page-aligned memory.
func (h *Heap) Alloc(bytes int) ([]byte, error) {
	const largestPage = 64 << 10
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.users == 0:
		return nil, ErrClosed
	case bytes < 0 || int64(bytes) > h.end-h.next:
		return nil, Invalid("alloc", "cannot allocate %d bytes", bytes)
	case bytes == 0:
		return nil, nil
	}
	// Shared memory is not counted against the overcommit limit, so an absurd size would only fail when touched.
	var system unix.Sysinfo_t
	if unix.Sysinfo(&system) == nil && uint64(bytes) > (system.Totalram+system.Totalswap)*uint64(system.Unit) {
		return nil, Invalid("alloc", "%d bytes are more than this node has", bytes)
	}
	memory, err := shm.Map(h.file, h.next, bytes, unix.PROT_READ|unix.PROT_WRITE)
	if err != nil {
		return nil, fmt.Errorf("alloc: %w", err)
	}
	h.buffers = append(h.buffers, heapBuffer{memory, h.next})
	h.next += int64(bytes+largestPage-1) &^ (largestPage - 1)
	return memory, nil
}

// Free releases the buffer that starts where memory does.
func (h *Heap) Free(memory []byte) error {
	if cap(memory) == 0 {
		return nil
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	index := slices.IndexFunc(h.buffers, func(b heapBuffer) bool { return address(b.memory) == address(memory) })
	if index < 0 {
		return Invalid("free", "the buffer was not allocated by this group, or is free already")
	}
	buffer := h.buffers[index]
	h.buffers = slices.Delete(h.buffers, index, index+1)
	page := os.Getpagesize()
	defer h.closeIfUnused()
	return errors.Join(unix.Munmap(buffer.memory), shm.Discard(h.file, buffer.offset, int64((len(buffer.memory)+page-1)/page*page)))
}

// locate returns a zero loan for memory outside the heap.
func (h *Heap) locate(memory []byte) shm.Loan {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, b := range h.buffers {
		if start := address(memory) - address(b.memory); overlap(memory, b.memory) && start <= uintptr(len(b.memory)-len(memory)) {
			return shm.Loan{BufferOffset: b.offset, BufferBytes: int64(len(b.memory)), Start: int64(start)}
		}
	}
	return shm.Loan{}
}

// borrowed caches read-only mappings of other ranks' buffers, by offset.
type borrowed struct{ mappings map[int64][]byte }

// maxBorrowed exceeds the lenders of one step, so that dropping the cache between steps is enough.
const maxBorrowed = 8192

// trim must not be called while a chunk is in use.
func (b *borrowed) trim() {
	if len(b.mappings) > maxBorrowed {
		b.release()
	}
}

func (b *borrowed) chunk(heap *Heap, loan shm.Loan, bytes int) ([]byte, error) {
	memory, mapped := b.mappings[loan.BufferOffset]
	if !mapped {
		var err error
		if memory, err = shm.Map(heap.file, loan.BufferOffset, int(loan.BufferBytes), unix.PROT_READ); err != nil {
			return nil, err
		}
		if b.mappings == nil {
			b.mappings = map[int64][]byte{}
		}
		b.mappings[loan.BufferOffset] = memory
	}
	if loan.Start < 0 || loan.Start > int64(len(memory)-bytes) {
		return nil, shm.ErrScribbled
	}
	return memory[loan.Start:][:bytes], nil
}

func (b *borrowed) release() {
	for _, memory := range b.mappings {
		_ = unix.Munmap(memory) // fails only for memory that is not mapped
	}
	b.mappings = nil
}
