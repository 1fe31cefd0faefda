package shm

import (
	"errors"
	"math/bits"
	"unsafe"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
)

// PacketKind says what a packet of mail is for.
type PacketKind uint8

const (
	// Offer announces a send, and carries the data if that is small.
	Offer PacketKind = iota + 1
	// Accept answers an offer. Its Total is zero unless Data must follow.
	Accept
	// Ready announces a receive, and so answers the next offer with its tag ahead of time. Its Total is the receive's length.
	Ready
	// Data is part of an accepted send.
	Data
	// Part is some of what an all-to-all, gather or scatter has for one rank. Its Tag is the sender's share of a digest.
	Part
	// Receipt says that all of a Data or Part that was lent has been read.
	Receipt
	// Confirmation answers a Receipt. It shows that the sender's call lasted as long, so that what was read was its data.
	Confirmation
)

// PacketBytes is the size of a Packet, and the alignment of everything in a mailbox.
const PacketBytes = 64

// Packet heads a piece of mail. It crosses the network as it is.
type Packet struct {
	Kind  PacketKind
	DType kernel.DType
	// Lent says that the payload was sent without a copy.
	Lent bool
	// Fit says which sends a Ready takes.
	Fit  uint8
	From int32
	// Length counts the bytes that follow.
	Length uint32
	Tag    int64
	// ID numbers the sender's sends, or is the collective's sequence number.
	ID            uint64
	Total, Offset uint64
	// These complete the signature of a Part's call.
	Count uint64
	Root  int32
	Call  plan.Kind
	Flags plan.Flags
	_     [2]byte
}

// Signature is that of a Part's call.
func (p *Packet) Signature() plan.Signature {
	return plan.Signature{Seq: p.ID, Count: p.Count, Root: p.Root, Kind: p.Call, DType: p.DType, Flags: p.Flags}
}

// Bytes views the packet as it travels.
func (p *Packet) Bytes() []byte { return (*[PacketBytes]byte)(unsafe.Pointer(p))[:] }

// ErrScribbled reports shared memory that no correct process wrote.
var ErrScribbled = errors.New("shared memory was overwritten")

type cursors struct{ written, taken Counter }

// Mailbox is a queue of packets from one local rank to another.
type Mailbox struct {
	*cursors
	data []byte
}

func mailboxBytes(t *plan.Topology) int {
	// A rank has this much for sends, and as much for parts.
	const perRank, smallest, largest = 2 << 20, 32 << 10, 512 << 10
	return min(max(perRank>>bits.Len(uint(t.Locals()-1)), smallest), largest)
}

// MaxPayload bounds a packet's Length.
func (w *Window) MaxPayload() int { return w.layout.mailboxBytes / 4 }

// Mailbox returns one of the two queues from a local rank to another: 0 for sends, and 1 for the parts of collectives.
func (w *Window) Mailbox(which, from, to int) Mailbox {
	l := &w.layout
	index := (which*l.locals+to)*l.locals + from
	start := l.mailboxes + index*l.mailboxBytes
	return Mailbox{
		cursors: (*cursors)(unsafe.Pointer(&w.memory[l.cursors+index*int(unsafe.Sizeof(cursors{}))])),
		data:    w.memory[start : start+l.mailboxBytes],
	}
}

// Staging is where a rank's mail passes between a device and another node: 0 outwards, and 1 inwards.
func (w *Window) Staging(local, direction int) []byte {
	l := &w.layout
	return w.memory[l.mailboxes+(2*l.locals*l.locals+2*local+direction)*l.mailboxBytes:][:l.mailboxBytes]
}

// Payload is a packet's data, in two parts where it wraps round the end of the mailbox.
type Payload [2][]byte

func footprint(length uint32) uint64 { return uint64(PacketBytes + roundUp(int(length), PacketBytes)) }

// at masks the position, so that scribbled cursors stay inside the mailbox.
func (m Mailbox) at(position uint64) int { return int(position) & (len(m.data) - PacketBytes) }

func (m Mailbox) payload(position uint64, length uint32) Payload {
	start := m.at(position + PacketBytes)
	first := min(int(length), len(m.data)-start)
	return Payload{m.data[start : start+first], m.data[:int(length)-first]}
}

// Reserve returns the room for a packet of at most MaxPayload bytes, if there is any. Commit posts it.
func (m Mailbox) Reserve(length uint32) (Payload, bool) {
	written := m.written.Load()
	if written-m.taken.Load() > uint64(len(m.data))-footprint(length) {
		return Payload{}, false
	}
	return m.payload(written, length), true
}

// Commit posts a packet whose payload has been reserved and filled.
func (m Mailbox) Commit(packet *Packet) {
	written := m.written.Load()
	copy(m.data[m.at(written):], packet.Bytes())
	m.written.Store(written + footprint(packet.Length))
}

// Empty reports whether everything posted has been taken.
func (m Mailbox) Empty() bool { return m.written.Load() == m.taken.Load() }

// Peek reads the oldest packet of a mailbox that is not empty.
func (m Mailbox) Peek(packet *Packet) error {
	taken := m.taken.Load()
	copy(packet.Bytes(), m.data[m.at(taken):])
	queued := m.written.Load() - taken
	if int(packet.Length) > len(m.data)/4 || queued > uint64(len(m.data)) || footprint(packet.Length) > queued {
		return ErrScribbled
	}
	return nil
}

// Payload returns the data of the packet that Peek has read.
func (m Mailbox) Payload(packet *Packet) Payload { return m.payload(m.taken.Load(), packet.Length) }

// Take removes the packet that Peek has read.
func (m Mailbox) Take(packet *Packet) { m.taken.Add(footprint(packet.Length)) }
