package mesh

import (
	"encoding/binary"
	"fmt"
	"io"

	"github.com/ringd/ringd/internal/wire"
)

type frameKind byte

const (
	// From the daemon that dialled the link.
	frameMessage frameKind = iota + 1
	frameCall
	frameCancel
	framePing
	// From the daemon that accepted it.
	frameAck // answers messages and pings, with the id of the last message received
	frameReply
	frameRefusal // answers a call with the text of an error
)

const (
	frameHeader = 1 + 8 + 4 // kind, id, length
	// maxQueued bounds the bytes that wait for one peer, and those from one peer that wait for OnMessage.
	maxQueued = 4 * wire.MaxMessage
	// frameOverhead makes empty messages count towards maxQueued.
	frameOverhead = 128
)

// frame is the unit of a control link.
type frame struct {
	kind    frameKind
	id      uint64
	payload []byte
}

func (f frame) cost() int { return len(f.payload) + frameOverhead }

func (f frame) appendTo(buffer []byte) []byte {
	buffer = binary.LittleEndian.AppendUint64(append(buffer, byte(f.kind)), f.id)
	return append(binary.LittleEndian.AppendUint32(buffer, uint32(len(f.payload))), f.payload...)
}

// readFrame calls arrived for each part of the payload. On a slow link a long frame takes more than a heartbeat,
// and a link that was replaced for that would start the frame again for ever.
func readFrame(stream io.Reader, arrived func()) (frame, error) {
	var header [frameHeader]byte
	if _, err := io.ReadFull(stream, header[:]); err != nil {
		return frame{}, err
	}
	f := frame{kind: frameKind(header[0]), id: binary.LittleEndian.Uint64(header[1:])}
	length := int64(binary.LittleEndian.Uint32(header[9:]))
	if f.kind < frameMessage || f.kind > frameRefusal {
		return frame{}, fmt.Errorf("a control frame has the unknown kind %d", f.kind)
	}
	if err := checkSize(length); err != nil || length == 0 {
		return f, err
	}
	// The buffer grows with what arrives, so a length alone costs nothing.
	var err error
	if f.payload, err = io.ReadAll(io.LimitReader(progressReader{stream, arrived}, length)); err == nil && int64(len(f.payload)) < length {
		err = io.ErrUnexpectedEOF
	}
	return f, err
}

type progressReader struct {
	io.Reader
	arrived func()
}

func (r progressReader) Read(buffer []byte) (int, error) {
	n, err := r.Reader.Read(buffer)
	if n > 0 {
		r.arrived()
	}
	return n, err
}

func checkSize(length int64) error {
	if length > wire.MaxMessage {
		return fmt.Errorf("a control message of %d bytes exceeds the limit of %d", length, wire.MaxMessage)
	}
	return nil
}
