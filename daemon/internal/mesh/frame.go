package mesh

import (
	"bufio"
	"encoding/binary"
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
	// maxQueued bounds the bytes that wait for one peer.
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
	return wire.AppendSized(binary.LittleEndian.AppendUint64(append(buffer, byte(f.kind)), f.id), f.payload)
}

func readFrame(stream io.Reader) (frame, error) {
	var header [1 + 8]byte
	if _, err := io.ReadFull(stream, header[:]); err != nil {
		return frame{}, err
	}
	payload, err := wire.ReadSized(stream)
	return frame{frameKind(header[0]), binary.LittleEndian.Uint64(header[1:]), payload}, err
}

// readFrames hands frames to receive until either fails. It calls progress whenever bytes have arrived and been used,
// also within a frame. On a slow link a long frame takes more than a heartbeat, and a link that was replaced for that
// would start the frame again for ever.
func readFrames(conn io.Reader, progress func(), receive func(frame) error) error {
	stream := bufio.NewReader(progressReader{conn, progress})
	for {
		f, err := readFrame(stream)
		if err == nil {
			err = receive(f)
		}
		if err != nil {
			return err
		}
	}
}

type progressReader struct {
	io.Reader
	progress func()
}

func (r progressReader) Read(buffer []byte) (int, error) {
	r.progress()
	return r.Reader.Read(buffer)
}
