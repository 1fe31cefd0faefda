package mail

import (
	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/internal/data/shm"
)

// Channel carries packets to and from one partner, in order. None of its methods blocks.
type Channel interface {
	// Put sends a packet with the start of data, and sets its Length. Until it returns true, it must be given the same again.
	Put(packet *shm.Packet, data buffer.Buffer) (bool, error)
	// Peek reads the oldest packet that has not been taken, if there is one.
	Peek(packet *shm.Packet) (bool, error)
	// Take moves that packet's payload to a buffer of its length. Until it returns true, it must be given the same again.
	Take(packet *shm.Packet, into buffer.Buffer) (bool, error)
}

// mailboxes is the channel to another endpoint of the window. A GPU copies straight to and from it.
type mailboxes struct {
	in, out    shm.Mailbox
	bell       *shm.Bell
	maxPayload int
	// loading and storing are the tickets of the packets that a device is copying.
	loading, storing buffer.Ticket
}

func (m *mailboxes) Put(packet *shm.Packet, data buffer.Buffer) (bool, error) {
	packet.Length = uint32(min(data.Len(), m.maxPayload))
	payload, room := m.out.Reserve(packet.Length)
	if !room {
		return false, nil
	}
	if m.loading == 0 {
		data.Load(payload[0], 0)
		data.Load(payload[1], len(payload[0]))
		m.loading = data.Mark()
	}
	if done, err := data.Reached(m.loading); !done {
		return false, err
	}
	m.loading = 0
	m.out.Commit(packet)
	m.bell.Ring()
	return true, nil
}

func (m *mailboxes) Peek(packet *shm.Packet) (bool, error) {
	if m.in.Empty() {
		return false, nil
	}
	_, err := m.in.Peek(packet)
	return err == nil, err
}

func (m *mailboxes) Take(packet *shm.Packet, into buffer.Buffer) (bool, error) {
	if m.storing == 0 {
		payload := m.in.Payload(packet)
		into.Store(0, payload[0])
		into.Store(len(payload[0]), payload[1])
		m.storing = into.Mark()
	}
	if done, err := into.Reached(m.storing); !done {
		return false, err
	}
	m.storing = 0
	m.in.Take(packet)
	m.bell.Ring()
	return true, nil
}
