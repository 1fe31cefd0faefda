package ring

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/ringd/ringd/internal/data/plan"
)

// header leads every transfer. The receiver knows which header must come next and only compares, so
// no length from the network is ever used. All supported machines are little-endian.
type header struct {
	epoch     uint64
	signature plan.Signature
	chunk     uint32
	length    uint32
}

const headerBytes = int(unsafe.Sizeof(header{}))

func (h *header) bytes() []byte { return (*[headerBytes]byte)(unsafe.Pointer(h))[:] }

// ErrUnexpectedFrame means that a peer is in another call than this node.
var ErrUnexpectedFrame = errors.New("unexpected frame")

func (h *header) check(got *header) error {
	if *got == *h {
		return nil
	}
	return fmt.Errorf("%w: expected chunk %d of #%d, %v; got chunk %d of #%d, %v", ErrUnexpectedFrame,
		h.chunk, h.signature.Seq+1, h.signature, got.chunk, got.signature.Seq+1, got.signature)
}
