package mail

import (
	"slices"

	"github.com/ringd/ringd/client/internal/queue"
	"github.com/ringd/ringd/internal/data/shm"
)

const (
	// maxOffers bounds the sends that may wait for one rank's receives.
	maxOffers = 1 << 20
	// mostKept bounds the data that came with them. The receive of a further one asks for its data again.
	mostKept = 16 << 20
)

// address is whom a receive is from, which may be AnySource, and its tag.
type address struct {
	from int
	tag  int64
}

// offer is a send that came before its receive.
type offer struct {
	packet          shm.Packet
	data            []byte
	bySender, byTag queue.Place[*offer]
}

// matcher holds the receives and the offers that lack each other, oldest first. No step of it looks through them.
type matcher struct {
	receives queue.Lists[address, *Transfer]
	// Each offer is in both of these.
	bySender              queue.Lists[address, *offer]
	byTag                 queue.Lists[int64, *offer]
	offerCount, keptBytes int
}

// offerFor takes out the oldest offer that a receive wants. If there is none, it keeps the receive and returns nil.
func (m *matcher) offerFor(t *Transfer) *offer {
	o := m.bySender.First(address{t.Partner, t.Tag})
	if t.Partner == AnySource {
		o = m.byTag.First(t.Tag)
	}
	if o == nil {
		m.receives.Push(address{t.Partner, t.Tag}, &t.inLine, t)
		return nil
	}
	m.bySender.Remove(address{int(o.packet.From), t.Tag}, &o.bySender)
	m.byTag.Remove(t.Tag, &o.byTag)
	m.offerCount, m.keptBytes = m.offerCount-1, m.keptBytes-len(o.data)
	return o
}

// receiveFor takes out the oldest receive that wants an offer, or returns nil.
func (m *matcher) receiveFor(packet *shm.Packet) *Transfer {
	t, fromAny := m.receives.First(address{int(packet.From), packet.Tag}), m.receives.First(address{AnySource, packet.Tag})
	if t == nil || (fromAny != nil && fromAny.order < t.order) {
		t = fromAny
	}
	if t != nil {
		m.receives.Remove(address{t.Partner, t.Tag}, &t.inLine)
	}
	return t
}

func (m *matcher) keep(packet *shm.Packet, eager []byte) {
	o := &offer{packet: *packet}
	if m.keptBytes+len(eager) <= mostKept {
		o.data = slices.Clone(eager)
	}
	m.bySender.Push(address{int(packet.From), packet.Tag}, &o.bySender, o)
	m.byTag.Push(packet.Tag, &o.byTag, o)
	m.offerCount, m.keptBytes = m.offerCount+1, m.keptBytes+len(o.data)
}
