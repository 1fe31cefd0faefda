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
	packet               shm.Packet
	data                 []byte
	bySender, byTagAlone queue.Place[*offer]
}

// matcher holds the receives and the offers that lack each other, oldest first. No step of it looks through them.
type matcher struct {
	receives queue.Lists[address, *Transfer]
	// offers has each under its sender and under AnySource.
	offers                queue.Lists[address, *offer]
	offerCount, keptBytes int
}

func newMatcher() matcher {
	return matcher{receives: queue.Lists[address, *Transfer]{}, offers: queue.Lists[address, *offer]{}}
}

// offerFor takes out the oldest offer that a receive wants. If there is none, it keeps the receive and returns nil.
func (m *matcher) offerFor(t *Transfer) *offer {
	o := m.offers.First(address{t.Partner, t.Tag})
	if o == nil {
		m.receives.Push(address{t.Partner, t.Tag}, &t.inLine, t)
		return nil
	}
	m.offers.Remove(address{int(o.packet.From), t.Tag}, &o.bySender)
	m.offers.Remove(address{AnySource, t.Tag}, &o.byTagAlone)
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
	m.offers.Push(address{int(packet.From), packet.Tag}, &o.bySender, o)
	m.offers.Push(address{AnySource, packet.Tag}, &o.byTagAlone, o)
	m.offerCount, m.keptBytes = m.offerCount+1, m.keptBytes+len(o.data)
}
