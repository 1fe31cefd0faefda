package mail

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// A send is offered, accepted, then streamed, so no data waits for a receive that has not been called. Sends
// with one tag match a partner's receives in order.
const (
	// AnySource is the Partner of a receive that takes a message from whoever sends first.
	AnySource = -1
	// eagerBytes travel with the offer, which saves a round trip.
	eagerBytes = 4096
	// maxOffers bounds the sends that may wait for one rank's receives.
	maxOffers = 1 << 14
)

// Fit says which sends a receive takes. Any other is a mismatch.
type Fit uint8

const (
	// SameElements wants the receive's own type and length.
	SameElements Fit = iota
	// SameBytes takes any type, as NCCL does.
	SameBytes
	// FewerBytes also takes a shorter send, as Gloo does.
	FewerBytes
)

type offer struct {
	packet shm.Packet
	data   []byte
}

// Start takes a send or receive. One on a device stays behind a gate until its stream is ready, so that no packet
// ever waits for a stream and holds up the others.
func (p *Post) Start(t *Transfer) *wire.Fault {
	t.id, t.state = 0, gated
	waits := t.Ready != nil || (p.gated > 0 && slices.ContainsFunc(p.messages, t.queuesBehind))
	p.messages = append(p.messages, t)
	p.showOldest()
	if waits {
		p.gated++
		return nil
	}
	return p.begin(t)
}

func (t *Transfer) queuesBehind(older *Transfer) bool {
	return older.state == gated && older.Kind == t.Kind && older.Tag == t.Tag &&
		(older.Partner == t.Partner || older.Partner == AnySource || t.Partner == AnySource)
}

// openGate begins the oldest transfer that need not wait any longer.
func (p *Post) openGate() (bool, *wire.Fault) {
	for i, t := range p.messages {
		if t.state != gated || slices.ContainsFunc(p.messages[:i], t.queuesBehind) {
			continue
		}
		if t.Ready != nil {
			if ready, err := t.Ready(); err != nil {
				return false, p.failed(nil, t, err)
			} else if !ready {
				continue
			}
		}
		p.gated--
		return true, p.begin(t)
	}
	return false, nil
}

func (p *Post) begin(t *Transfer) *wire.Fault {
	t.state = unmatched
	if p.halted {
		return nil
	}
	if t.Kind == plan.Send {
		p.sends++
		t.id = p.sends
		var eager buffer.Buffer
		if t.Data.Len() <= eagerBytes && !t.Data.OnDevice() && !t.Watched {
			eager = t.Data
		}
		p.enqueue(t, t.Partner, shm.Packet{Kind: shm.Offer, Tag: t.Tag, ID: t.id, Total: uint64(t.Data.Len())}, eager)
		return nil
	}
	index := slices.IndexFunc(p.offers, func(o offer) bool { return t.wants(&o.packet) })
	if index < 0 {
		return nil
	}
	early := p.offers[index]
	p.offers = slices.Delete(p.offers, index, index+1)
	return p.match(t, &early.packet, early.data)
}

func (t *Transfer) fits(offer *shm.Packet) bool {
	room := uint64(t.Data.Len())
	return (offer.Total == room || (offer.Total < room && t.Fit == FewerBytes)) && (offer.DType == t.DType || t.Fit != SameElements)
}

func (t *Transfer) wants(offer *shm.Packet) bool {
	return t.Kind == plan.Receive && t.state == unmatched && t.Tag == offer.Tag && (t.Partner == AnySource || t.Partner == int(offer.From))
}

func (p *Post) offered(packet *shm.Packet, eager []byte) *wire.Fault {
	for _, t := range p.messages {
		if t.wants(packet) {
			return p.match(t, packet, eager)
		}
	}
	if len(p.offers) == maxOffers {
		return new(p.layout.Blame(int(packet.From), wire.Mismatch, "sent to %s, which has %d sends that it has not received",
			p.layout.Who(p.rank), len(p.offers)))
	}
	p.offers = append(p.offers, offer{*packet, slices.Clone(eager)})
	return nil
}

func (p *Post) match(t *Transfer, offer *shm.Packet, eager []byte) *wire.Fault {
	t.Partner = int(offer.From)
	if !t.fits(offer) {
		return p.mismatch(fmt.Sprintf("send with tag %d", t.Tag), offer, t.Data.Len(), t.DType)
	}
	if t.Watched {
		t.Data = buffer.Buffer{}
	} else {
		t.Data = t.Data.Slice(0, int(offer.Total))
	}
	// A device can copy only from a mailbox, so it asks for eager data again.
	t.state, t.id, t.missing = matched, offer.ID, t.Data.Len()-copy(t.Data.Bytes(), eager)
	p.enqueue(t, t.Partner, shm.Packet{Kind: shm.Accept, ID: t.id, Total: uint64(t.missing)}, buffer.Buffer{})
	return nil
}

// find returns the transfer that a packet belongs to, or nil.
func (p *Post) find(kind plan.Kind, state state, packet *shm.Packet) *Transfer {
	for _, t := range p.messages {
		if t.Kind == kind && t.state == state && t.id == packet.ID && t.Partner == int(packet.From) {
			return t
		}
	}
	return nil
}

func (p *Post) accepted(packet *shm.Packet) {
	t := p.find(plan.Send, unmatched, packet)
	if t == nil {
		return
	}
	t.state = matched
	if packet.Total > 0 {
		p.enqueue(t, t.Partner, shm.Packet{Kind: shm.Data, ID: t.id, Total: uint64(t.Data.Len())}, t.Data)
	}
}

func (p *Post) takeData(from *partner, packet *shm.Packet) (bool, *wire.Fault) {
	t := p.find(plan.Receive, matched, packet)
	if t == nil || packet.Total != uint64(t.Data.Len()) {
		return false, p.corrupt("mail that nobody asked for")
	}
	return p.fill(from, packet, t, t.Data)
}

// showOldest tells the daemon what the rank waits for.
func (p *Post) showOldest() {
	if len(p.messages) == 0 {
		p.progress.MailKind.Store(0)
		return
	}
	p.Show(p.messages[0])
}

// Show puts a send or receive in the place of the oldest, until any mail moves.
func (p *Post) Show(t *Transfer) {
	p.progress.MailPartner.Store(int64(t.Partner))
	p.progress.MailTag.Store(t.Tag)
	p.progress.MailKind.Store(uint64(t.Kind))
}

// Orphaned returns a fault if a send or receive waits for a rank that has left, and whose mail has all been taken.
func (p *Post) Orphaned(view *wire.View) *wire.Fault {
	for _, t := range p.messages {
		other := t.Partner
		if other == AnySource && len(view.Left) > 0 && len(view.Left) == p.topology.Size()-1 {
			other = view.Left[0]
		}
		if !slices.Contains(view.Left, other) || !p.drained(t.Partner) {
			continue
		}
		departure := view.Faults.Blaming(p.layout.Members[other].ID)
		crashed := departure != nil && !departure.Goodbye
		if !t.Patient || t.Awaited.Load() || (crashed && !t.Watched) {
			return cmp.Or(departure, new(p.layout.Blame(other, wire.RankLost, "left the group")))
		}
	}
	return nil
}

func (p *Post) drained(rank int) bool {
	return !slices.ContainsFunc(p.partners, func(other *partner) bool { return (rank == AnySource || rank == other.rank) && !other.Drained() })
}
