package packing

import (
	"github.com/ringd/ringd/internal/data/kernel"
)

// Source is where a Reader's records come from. Receive is that of package ring.
type Source interface {
	Receive(parts [][]byte) (int, error)
}

// Reader gives back what a Writer was offered. It holds at most two buffers, whatever the records say.
type Reader struct {
	source Source
	// left is what the present plain record still has. wasLong says that the one before was no part of a batch.
	left    int
	wasLong bool
	// in holds records that have been read ahead, and unpacked what the caller had no room for.
	in, unpacked held
	err          error
	one          [1][]byte
}

// NewReader starts at the start of a stream.
func NewReader(source Source) *Reader { return &Reader{source: source, left: firstRun, wasLong: true} }

// Receive implements ring.Link.
func (r *Reader) Receive(parts [][]byte) (received int, err error) {
	if len(r.in.bytes) == 0 && len(r.unpacked.bytes) == 0 && total(parts) <= r.left {
		received, err = r.source.Receive(parts)
		r.left -= received
		return received, err
	}
	for _, part := range parts {
		for len(part) > 0 {
			n, err := r.next(part)
			if n == 0 && received > 0 {
				return received, nil // an error comes again
			} else if n == 0 {
				return 0, err
			}
			part, received = part[n:], received+n
		}
	}
	return received, nil
}

// Holds reports whether Receive has bytes to give that have left the source.
func (r *Reader) Holds() bool {
	return len(r.unpacked.bytes) > 0 || r.packedRecord().packed > 0 || (r.left > 0 && len(r.in.bytes) > 0)
}

// next fills the start of a part from one record.
func (r *Reader) next(part []byte) (int, error) {
	for len(r.unpacked.bytes) == 0 {
		switch h := r.packedRecord(); {
		case r.err != nil:
			return 0, r.err
		case r.left > 0:
			return r.nextPlain(part[:min(len(part), r.left)])
		case h.packed == 0:
			if n, err := r.readAhead(); n == 0 {
				return 0, err
			}
		case h.plain <= len(part):
			return r.unpack(part, h), r.err
		default:
			room := r.unpacked.begin()[:h.plain]
			r.unpacked.bytes = room[:r.unpack(room, h)]
		}
	}
	n := copy(part, r.unpacked.bytes)
	r.unpacked.drop(n)
	return n, nil
}

func (r *Reader) nextPlain(part []byte) (n int, err error) {
	if len(r.in.bytes) > 0 {
		n = copy(part, r.in.bytes)
		r.in.drop(n)
	} else {
		n, err = r.read(part)
	}
	r.left -= n
	return n, err
}

// packedRecord returns the next header if all of its record has been read, and it is packed. It begins a plain one.
func (r *Reader) packedRecord() (h header) {
	if r.left > 0 || len(r.in.bytes) < headerBytes || r.err != nil {
		return header{}
	}
	h, r.err = readHeader(r.in.bytes)
	r.wasLong = h.plain > batchBytes
	if r.err != nil || len(r.in.bytes) < headerBytes+h.packed {
		return header{}
	}
	if h.packed == 0 {
		r.left = h.plain
		r.in.drop(headerBytes)
	}
	return h
}

func (r *Reader) unpack(into []byte, h header) int {
	r.err = kernel.Unpack(into[:h.plain], r.in.bytes[headerBytes:][:h.packed], h.element)
	if r.err != nil {
		return 0
	}
	r.in.drop(headerBytes + h.packed)
	return h.plain
}

// readAhead takes only a header after a long plain record, since another is likely to follow, which is best read in place.
func (r *Reader) readAhead() (int, error) {
	in, end := append(r.in.begin(), r.in.bytes...), len(buffer{})-kernel.Slack
	if r.wasLong {
		end = headerBytes
	}
	n, err := r.read(in[len(in):end])
	r.in.bytes = in[:len(in)+n]
	r.in.drop(0)
	return n, err
}

func (r *Reader) read(into []byte) (int, error) {
	r.one[0] = into
	n, err := r.source.Receive(r.one[:])
	r.one[0] = nil
	return n, err
}
