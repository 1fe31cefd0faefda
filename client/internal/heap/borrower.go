package heap

import (
	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/shm"
)

// maxMappings exceeds the lenders of one step, so that dropping the cache between steps is enough.
const maxMappings = 8192

// Borrower reads what other ranks lend. It caches read-only mappings of their buffers, by offset.
type Borrower struct {
	Heap     *Heap
	mappings map[int64][]byte
	// kept counts the bytes that the last sweep left mapped, and added those that have been mapped since.
	kept, added int
}

// Trim unmaps buffers that their owners have freed. It must not be called while a chunk is in use.
func (b *Borrower) Trim() {
	if len(b.mappings) > maxMappings {
		b.Release()
	}
	if b.added <= b.kept/4 {
		return
	}
	b.kept, b.added = 0, 0
	for offset, memory := range b.mappings {
		if shm.Discarded(b.Heap.file, offset, int64(len(memory))) {
			_ = unix.Munmap(memory) // fails only for memory that is not mapped
			delete(b.mappings, offset)
		} else {
			b.kept += len(memory)
		}
	}
}

// Chunk returns the bytes of a loan.
func (b *Borrower) Chunk(loan shm.Loan, bytes int) ([]byte, error) {
	memory, mapped := b.mappings[loan.BufferOffset]
	if !mapped {
		var err error
		memory, err = shm.Map(b.Heap.file, loan.BufferOffset, int(loan.BufferBytes), unix.PROT_READ)
		if err != nil {
			return nil, err
		}
		if b.mappings == nil {
			b.mappings = map[int64][]byte{}
		}
		b.mappings[loan.BufferOffset], b.added = memory, b.added+len(memory)
	}
	if loan.Start < 0 || loan.Start > int64(len(memory)-bytes) {
		return nil, shm.ErrScribbled
	}
	return memory[loan.Start:][:bytes], nil
}

// Release drops all mappings.
func (b *Borrower) Release() {
	for _, memory := range b.mappings {
		_ = unix.Munmap(memory) // fails only for memory that is not mapped
	}
	b.mappings, b.kept, b.added = nil, 0, 0
}
