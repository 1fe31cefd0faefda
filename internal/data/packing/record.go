// Package packing shrinks the floats in a stream of bytes without loss, while that makes the stream faster.
//
// The stream is a series of records, each of which is packed or plain. A plain one may be announced before its bytes exist, and
// passes straight through. So a fast link only pays for a header every few megabytes.
package packing

import (
	"encoding/binary"
	"fmt"

	"github.com/ringd/ringd/internal/data/kernel"
)

const (
	// firstRun is the length of the plain record that starts each stream, with no header.
	firstRun = 256 << 10
	// batchBytes bounds what is packed at a time, and so a packed record. It stays in the cache until the kernel has copied it.
	batchBytes  = 64 << 10
	headerBytes = 8
)

// header leads a record. It has four bytes for plain, three for packed, and one for element.
type header struct {
	// plain is the length of what the record stands for.
	plain int
	// packed is its own length, and element the size of its floats. Both are zero in a plain record.
	packed, element int
}

func (h header) appendTo(out []byte) []byte {
	return binary.LittleEndian.AppendUint64(out, uint64(h.plain)|uint64(h.packed)<<32|uint64(h.element)<<56)
}

func readHeader(in []byte) (header, error) {
	word := binary.LittleEndian.Uint64(in)
	h := header{plain: int(uint32(word)), packed: int(word >> 32 & 0xFF_FFFF), element: int(word >> 56)}
	isPacked := h.element != 0
	if h.plain == 0 || (h.packed != 0) != isPacked || (isPacked && (h.plain > batchBytes || h.packed > kernel.MostPacked(h.plain))) {
		return h, fmt.Errorf("%w: a record starts with %x", kernel.ErrBadPacking, in[:headerBytes])
	}
	return h, nil
}

// buffer has room for two batches. A stream has one only while there are bytes in it.
type buffer [2*batchBytes + kernel.Slack]byte

// spare keeps its buffers through collections, unlike a sync.Pool, so that a call allocates nothing.
var spare = make(chan *buffer, 128)

// held is some bytes in a buffer.
type held struct {
	buffer *buffer
	bytes  []byte
}

// begin returns an empty slice with the capacity of a buffer.
func (h *held) begin() []byte {
	if h.buffer == nil {
		select {
		case h.buffer = <-spare:
		default:
			h.buffer = new(buffer)
		}
	}
	return h.buffer[:0]
}

// drop removes the first bytes.
func (h *held) drop(bytes int) {
	h.bytes = h.bytes[bytes:]
	if len(h.bytes) == 0 && h.buffer != nil {
		select {
		case spare <- h.buffer:
		default:
		}
		*h = held{}
	}
}

func total(parts [][]byte) (bytes int) {
	for _, part := range parts {
		bytes += len(part)
	}
	return bytes
}
