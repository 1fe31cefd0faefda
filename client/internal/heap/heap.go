// Package heap hands out buffers that the node's other ranks can read in place, and maps theirs.
package heap

import (
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/internal/data/shm"
)

// Heap is one process's range of the node's heap file. Offsets are never reused, so another rank's mapping of a
// freed buffer is harmless.
type Heap struct {
	mu        sync.Mutex
	file      *os.File
	next, end int64
	buffers   []allocation
	// The file closes once the heap is released and the buffers are gone.
	released bool
}

type allocation struct {
	memory []byte
	offset int64
}

// New takes over the heap's file, and allocates from one range of it.
func New(file *os.File, heapRange int) *Heap {
	start := int64(heapRange) * shm.HeapRangeBytes
	return &Heap{file: file, next: start, end: start + shm.HeapRangeBytes}
}

// Release ends allocation. Buffers stay valid until they are freed.
func (h *Heap) Release() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.released = true
	h.closeIfUnused()
}

func (h *Heap) closeIfUnused() {
	if h.released && len(h.buffers) == 0 {
		_ = h.file.Close() // nothing to flush
	}
}

// Alloc returns zeroed, page-aligned memory.
func (h *Heap) Alloc(bytes int) ([]byte, error) {
	const largestPage = 64 << 10
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.released:
		return nil, errs.ErrClosed
	case bytes < 0 || int64(bytes) > h.end-h.next:
		return nil, errs.Invalid("alloc", "cannot allocate %d bytes", bytes)
	case bytes == 0:
		return nil, nil
	}
	// Shared memory is not counted against the overcommit limit, so an absurd size would only fail when touched.
	var system unix.Sysinfo_t
	if unix.Sysinfo(&system) == nil && uint64(bytes) > (system.Totalram+system.Totalswap)*uint64(system.Unit) {
		return nil, errs.Invalid("alloc", "%d bytes are more than this node has", bytes)
	}
	memory, err := shm.Map(h.file, h.next, bytes, unix.PROT_READ|unix.PROT_WRITE)
	if err != nil {
		return nil, err
	}
	h.buffers = append(h.buffers, allocation{memory, h.next})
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
	index := slices.IndexFunc(h.buffers, func(b allocation) bool { return &b.memory[0] == &memory[:1][0] })
	if index < 0 {
		return errs.Invalid("free", "the buffer was not allocated by this group, or is free already")
	}
	freed := h.buffers[index]
	h.buffers = slices.Delete(h.buffers, index, index+1)
	page := os.Getpagesize()
	defer h.closeIfUnused()
	if shm.Discard(h.file, freed.offset, int64((len(freed.memory)+page-1)/page*page)) != nil {
		_ = unix.Madvise(freed.memory, unix.MADV_REMOVE) // under gVisor the pages may stay until the job ends
	}
	return unix.Munmap(freed.memory)
}

// Locate returns a zero loan for memory that does not lie wholly in one allocation.
func (h *Heap) Locate(memory buffer.Buffer) shm.Loan {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, b := range h.buffers {
		whole := buffer.Host(b.memory)
		if start := int(memory.Address() - whole.Address()); start >= 0 && start <= whole.Len()-memory.Len() {
			return shm.Loan{BufferOffset: b.offset, BufferBytes: int64(whole.Len()), Start: int64(start)}
		}
	}
	return shm.Loan{}
}
