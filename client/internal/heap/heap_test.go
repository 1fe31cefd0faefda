package heap

import (
	"errors"
	"testing"
	"unsafe"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/internal/data/shm"
)

func newHeap(t *testing.T) *Heap {
	file, err := shm.Create("heap", 2*shm.HeapRangeBytes)
	if err != nil {
		t.Fatal(err)
	}
	return New(file, 1)
}

func TestOnlyWhatLiesInOneAllocationIsLent(t *testing.T) {
	h := newHeap(t)
	defer h.Release()
	memory, err := h.Alloc(100)
	if err != nil {
		t.Fatal(err)
	}
	copy(memory[10:], "lent")
	borrower := Borrower{Heap: h}
	defer borrower.Release()
	loan := h.Locate(buffer.Host(memory[10:20]))
	if chunk, err := borrower.Chunk(loan, 4); string(chunk) != "lent" {
		t.Errorf("borrowed %q, %v", chunk, err)
	}
	if _, err := borrower.Chunk(loan, 91); !errors.Is(err, shm.ErrScribbled) {
		t.Errorf("beyond the end: %v", err)
	}
	// The page goes on after the allocation.
	for _, outside := range [][]byte{make([]byte, 8), unsafe.Slice(&memory[0], 101), unsafe.Slice(&memory[50], 200)} {
		if loan := h.Locate(buffer.Host(outside)); loan != (shm.Loan{}) {
			t.Errorf("%d bytes are lent as %+v", len(outside), loan)
		}
	}
}

func TestBuffersOutliveTheirGroupsAndAreFreedOnce(t *testing.T) {
	h := newHeap(t)
	for _, bytes := range []int{-1, 1 << 47, 1 << 49} {
		if _, err := h.Alloc(bytes); !errors.Is(err, errs.ErrInvalid) {
			t.Errorf("%d bytes: %v", bytes, err)
		}
	}
	memory, _ := h.Alloc(8)
	h.Release()
	if _, err := h.Alloc(8); !errors.Is(err, errs.ErrClosed) {
		t.Errorf("after the last group: %v", err)
	}
	memory[7] = 1
	if first, second := h.Free(memory), h.Free(memory); first != nil || !errors.Is(second, errs.ErrInvalid) {
		t.Errorf("%v, then %v", first, second)
	}
}
