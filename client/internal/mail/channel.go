package mail

import (
	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/internal/data/shm"
)

// Outcome is how far a packet has got. Until it is Done, the channel must be given the same again.
type Outcome uint8

const (
	Blocked Outcome = iota
	Moved
	Done
)

// Channel carries packets to and from one partner, in order. None of its methods blocks.
type Channel interface {
	// Put sends a packet with the start of data, and sets its Length and Lent.
	Put(packet *shm.Packet, data buffer.Buffer) (Outcome, error)
	// Peek reads the oldest packet that has not been taken, if there is one.
	Peek(packet *shm.Packet) (bool, error)
	// Take moves that packet's payload to a buffer of its length.
	Take(packet *shm.Packet, into buffer.Buffer) (Outcome, error)
	// Drained reports whether all has been taken that a partner which has left had sent.
	Drained() bool
}

// mailboxes is the channel to a rank on this node. A GPU copies straight to and from it.
type mailboxes struct {
	in, out    shm.Mailbox
	bell       *shm.Bell
	partner    shm.Sleepers
	maxPayload int
	// loading and storing are the tickets of the packets that a device is copying.
	loading, storing buffer.Ticket
}

func (m *mailboxes) Put(packet *shm.Packet, data buffer.Buffer) (Outcome, error) {
	packet.Length = uint32(min(data.Len(), m.maxPayload))
	payload, room := m.out.Reserve(packet.Length)
	if !room {
		return Blocked, nil
	}
	if m.loading == 0 {
		data.Load(payload[0], 0)
		data.Load(payload[1], len(payload[0]))
		m.loading = data.Mark()
	}
	if done, err := data.Reached(m.loading); !done {
		return Blocked, err
	}
	m.loading = 0
	m.out.Commit(packet)
	m.bell.Ring(m.partner)
	return Done, nil
}

func (m *mailboxes) Peek(packet *shm.Packet) (bool, error) {
	if m.in.Empty() {
		return false, nil
	}
	err := m.in.Peek(packet)
	return err == nil, err
}

func (m *mailboxes) Take(packet *shm.Packet, into buffer.Buffer) (Outcome, error) {
	if m.storing == 0 {
		payload := m.in.Payload(packet)
		into.StoreOnce(0, payload[0], int(packet.Total))
		into.StoreOnce(len(payload[0]), payload[1], int(packet.Total))
		m.storing = into.Mark()
	}
	if done, err := into.Reached(m.storing); !done {
		return Blocked, err
	}
	m.storing = 0
	m.in.Take(packet)
	m.bell.Ring(m.partner)
	return Done, nil
}

func (m *mailboxes) Drained() bool { return m.in.Empty() }
