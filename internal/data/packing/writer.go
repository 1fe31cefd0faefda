package packing

import (
	"slices"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/ringd/ringd/internal/data/kernel"
)

// leastPacked is the shortest piece that is worth a packed record.
const leastPacked = 2 << 10

// Sink is where a Writer's records go. Send and Lend are those of package ring.
type Sink interface {
	Send(parts [][]byte) (int, error)
	Lend(header, data []byte) (int, error)
	// Limit is the link's speed in bytes per second while data waits for it, and otherwise zero.
	Limit() float64
	// HasCore reports whether the time that packing takes would otherwise be idle.
	HasCore() bool
}

// Writer counts bytes as sent only once their record has left. Until then, it must be offered the same bytes again.
type Writer struct {
	sink  Sink
	saved *atomic.Uint64
	// element is the size of the floats that are offered, or zero for other data.
	element int
	// left is what the present plain record still takes.
	left int
	// out holds records. They stand for covers of the offered bytes, and may end with the header of a plain one of length run.
	out         held
	covers, run int
	policy      policy
	parts       [][]byte
	one         [1][]byte
}

// NewWriter adds the bytes that it saves to a counter.
func NewWriter(sink Sink, saved *atomic.Uint64) *Writer {
	return &Writer{sink: sink, saved: saved, left: firstRun}
}

// Expect says what the long parts hold from now on. A wrong type only packs badly.
func (w *Writer) Expect(t kernel.DType) {
	w.element = 0
	if t.IsFloat() {
		w.element = t.Size()
	}
}

// Send implements ring.Link. It takes a header and its data for each frame.
func (w *Writer) Send(parts [][]byte) (int, error) {
	if total(parts) <= w.left {
		return w.passed(w.sink.Send(parts))
	}
	w.parts = append(w.parts[:0], parts...)
	sent, err := w.sendRecords(w.parts)
	clear(w.parts) // they point into the caller's memory
	if sent > 0 {
		return sent, nil // an error comes again
	}
	return 0, err
}

// Lend implements ring.Lender. Only a plain record can be lent.
func (w *Writer) Lend(header, data []byte) (int, error) {
	if w.left <= len(header) {
		return w.Send([][]byte{header, data[:min(len(data), batchBytes)]})
	}
	return w.passed(w.sink.Lend(header, data[:min(len(data), w.left-len(header))]))
}

func (w *Writer) passed(bytes int, err error) (int, error) {
	w.left -= bytes
	return bytes, err
}

// sendRecords changes its list.
func (w *Writer) sendRecords(parts [][]byte) (sent int, err error) {
	for w.left == 0 && total(parts) > 0 {
		if len(w.out.bytes) == 0 {
			w.compose(parts)
		}
		for len(w.out.bytes) > 0 {
			w.one[0] = w.out.bytes
			n, err := w.sink.Send(w.one[:])
			w.one[0] = nil
			if n == 0 {
				return sent, err
			}
			w.out.drop(n)
		}
		sent, w.left = sent+w.covers, w.run
		for i, skip := 0, w.covers; i < len(parts); i++ {
			parts[i], skip = parts[i][min(skip, len(parts[i])):], max(skip-len(parts[i]), 0)
		}
	}
	if total(parts) == 0 {
		return sent, nil
	}
	for i, room := 0, w.left; i < len(parts); i++ {
		parts[i], room = parts[i][:min(room, len(parts[i]))], max(room-len(parts[i]), 0)
	}
	n, err := w.passed(w.sink.Send(parts))
	return sent + n, err
}

// compose makes a batch of records from the start of some parts, or announces a long plain one.
func (w *Writer) compose(parts [][]byte) {
	hasFloats := w.element > 0 && slices.ContainsFunc(parts, func(part []byte) bool { return len(part) >= leastPacked })
	limit, out := 0.0, w.out.begin()
	if hasFloats {
		limit = w.sink.Limit()
	}
	w.covers, w.run = 0, w.policy.plainRun(limit)
	if w.run > 0 {
		w.out.bytes = header{plain: w.run}.appendTo(out)
		return
	}
	started := time.Now()
	for i, part := range parts {
		piece, taken := part[:min(len(part), batchBytes-w.covers)], 0
		out, taken = w.appendRecords(out, piece, len(piece) == len(part))
		w.covers += taken
		// A batch ends with its frame, which the peer may finish its call with before it takes the next.
		if taken < len(part) || (i%2 == 1 && w.covers > 0) {
			break
		}
	}
	saved := max(w.covers-len(out), 0)
	w.policy.learn(batch{plain: w.covers, saved: saved, took: time.Since(started), limit: limit, hasCore: w.sink.HasCore()})
	w.saved.Add(uint64(saved))
	w.out.bytes = out
}

// appendRecords packs the whole blocks of a piece. What follows them waits for the next batch, unless the piece is all of its part.
func (w *Writer) appendRecords(out, piece []byte, isWhole bool) (_ []byte, taken int) {
	if w.element == 0 || len(piece) < leastPacked {
		return appendPlain(out, piece), len(piece)
	}
	// A plain record may have ended inside an element. In memory they are aligned.
	start := int(-uintptr(unsafe.Pointer(&piece[0]))) & (w.element - 1)
	end := len(piece) - (len(piece)-start)%(w.element*kernel.BlockElements)
	out = appendPlain(out, piece[:start])
	packed := kernel.Pack(out[len(out)+headerBytes:cap(out)], piece[start:end], w.element)
	if packed < end-start {
		out = header{plain: end - start, packed: packed, element: w.element}.appendTo(out)
		out = out[:len(out)+packed]
	} else {
		out = appendPlain(out, piece[start:end])
	}
	if !isWhole {
		return out, end
	}
	return appendPlain(out, piece[end:]), len(piece)
}

func appendPlain(out, data []byte) []byte {
	if len(data) == 0 {
		return out
	}
	return append(header{plain: len(data)}.appendTo(out), data...)
}
