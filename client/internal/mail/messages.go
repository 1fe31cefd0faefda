package mail

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/queue"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// A send is offered, with its data if that is small. Larger data follows once the receive has answered, so that it never
// waits in a channel. Sends with one tag match a partner's receives in order.
const (
	// AnySource is the Partner of a receive that takes a message from whoever sends first.
	AnySource = -1
	// eagerBytes travel with the offer, which saves a round trip. Between nodes, that is worth a copy of remoteEagerBytes.
	eagerBytes, remoteEagerBytes = 4096, 64 << 10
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

// name is how packets refer to a send, or to a receive that has been matched.
type name struct {
	partner int
	id      uint64
}

func (t *Transfer) name() name { return name{t.Partner, t.id} }

func (p *Post) named(kind plan.Kind) *queue.Lists[name, *Transfer] {
	if kind == plan.Send {
		return &p.sends
	}
	return &p.receives
}

// pendingWith counts the messages whose Partner is a rank, or AnySource.
func (p *Post) pendingWith(partner int) *int32 {
	if p.pending == nil {
		p.pending = make([]int32, 1+p.topology.Size())
	}
	return &p.pending[partner-AnySource]
}

// AwaitsThisNode reports whether any send or receive may need a local rank.
func (p *Post) AwaitsThisNode() bool {
	isAwaited := func(rank int) bool { return *p.pendingWith(rank) > 0 }
	return isAwaited(AnySource) || slices.ContainsFunc(p.topology.Ranks[p.topology.Self], isAwaited)
}

// Start takes a send or receive.
func (p *Post) Start(t *Transfer) *wire.Fault {
	p.started++
	t.id, t.state, t.manner, t.order = 0, gated, accepts, p.started
	p.messages.Push(&t.byAge, t)
	*p.pendingWith(t.Partner)++
	p.showOldest()
	if t.Ready == nil && (p.gate.Len() == 0 || !p.gate.blocks(t)) {
		return p.begin(t)
	}
	p.gate.Push(&t.inLine, t)
	p.gate.block(t)
	return nil
}

func (p *Post) begin(t *Transfer) *wire.Fault {
	t.state = unmatched
	if p.halted {
		return nil
	}
	if t.Kind == plan.Send {
		p.offer(t)
	} else if early := p.matcher.offerFor(t); early != nil {
		return p.match(t, &early.packet, early.data)
	} else {
		p.announce(t)
	}
	return nil
}

func (p *Post) offer(t *Transfer) {
	t.id = t.order
	p.sends.Push(t.name(), &t.inLine, t)
	var eager buffer.Buffer
	if p.isEager(t) {
		eager = t.Data
	}
	p.enqueue(t, p.partner(&p.senders, t.Partner), shm.Packet{Kind: shm.Offer, Tag: t.Tag, ID: t.id, Total: uint64(t.Data.Len())}, eager)
	p.awaitAnswer(t)
}

func (p *Post) isEager(t *Transfer) bool {
	return !t.Data.OnDevice() && !t.Watched && (t.Data.Len() <= eagerBytes || (t.Data.Len() <= remoteEagerBytes && p.isRemote(t.Partner)))
}

// takes reports whether a receive with some room takes a send.
func (f Fit) takes(room uint64, expected kernel.DType, bytes uint64, sent kernel.DType) bool {
	return (bytes == room || (bytes < room && f == FewerBytes)) && (sent == expected || f != SameElements)
}

func (p *Post) takeMessage(from *partner) (bool, *wire.Fault) {
	packet, fault := p.peek(from)
	switch {
	case packet == nil:
		return false, fault
	case packet.Kind == shm.Data:
		return p.takeData(from, packet)
	case packet.Length > remoteEagerBytes:
		return false, p.corrupt("a damaged mailbox")
	case int(packet.Length) > len(from.eager):
		from.eager = make([]byte, min(2*packet.Length, remoteEagerBytes))
	}
	eager := from.eager[:packet.Length]
	if outcome, err := from.Take(packet, buffer.Host(eager)); outcome != Done {
		return outcome == Moved, p.failed(from, nil, err)
	}
	switch packet.Kind {
	case shm.Offer:
		return true, p.offered(packet, eager)
	case shm.Accept:
		if t := p.find(plan.Send, unmatched, packet); t != nil {
			p.stopAwaiting(t)
			p.accepted(t, packet.Total > 0)
		}
		return true, nil
	case shm.Ready:
		return true, p.takeReady(packet)
	case shm.Receipt:
		return true, p.settleLoan(from, packet, p.find(plan.Send, matched, packet))
	case shm.Confirmation:
		return true, p.settleLoan(from, packet, p.find(plan.Receive, matched, packet))
	}
	return false, p.corrupt("a damaged mailbox")
}

func (p *Post) offered(packet *shm.Packet, eager []byte) *wire.Fault {
	if t := p.matcher.receiveFor(packet); t != nil {
		p.announcements.matched(t)
		return p.match(t, packet, eager)
	}
	if p.matcher.offerCount == maxOffers {
		return new(p.layout.Blame(int(packet.From), wire.Mismatch, "sent to %s, which has %d sends that it has not received",
			p.layout.Who(p.rank), maxOffers))
	}
	p.matcher.keep(packet, eager)
	return nil
}

func (p *Post) match(t *Transfer, offer *shm.Packet, eager []byte) *wire.Fault {
	if t.Partner == AnySource {
		t.Partner = int(offer.From)
		*p.pendingWith(AnySource)--
		*p.pendingWith(t.Partner)++
	}
	if !t.Fit.takes(uint64(t.Data.Len()), t.DType, offer.Total, offer.DType) {
		return p.mismatch(fmt.Sprintf("send with tag %d", t.Tag), offer, t.Data.Len(), t.DType)
	}
	if t.Watched {
		t.Data = buffer.Buffer{}
	} else {
		t.Data = t.Data.Slice(0, int(offer.Total))
	}
	// A device can copy only from a mailbox, so it asks for eager data again.
	t.state, t.id, t.missing = matched, offer.ID, t.Data.Len()-copy(t.Data.Bytes(), eager)
	p.receives.Push(t.name(), &t.inLine, t)
	if t.manner != announced {
		p.enqueue(t, p.senders.byRank[t.Partner], shm.Packet{Kind: shm.Accept, ID: t.id, Total: uint64(t.missing)}, buffer.Buffer{})
	}
	p.retire(t)
	return nil
}

// find returns the transfer that a packet belongs to, or nil.
func (p *Post) find(kind plan.Kind, state state, packet *shm.Packet) *Transfer {
	if t := p.named(kind).First(name{int(packet.From), packet.ID}); t != nil && t.state == state {
		return t
	}
	return nil
}

func (p *Post) accepted(t *Transfer, wantsData bool) {
	t.state = matched
	if wantsData {
		p.enqueue(t, p.senders.byRank[t.Partner], shm.Packet{Kind: shm.Data, ID: t.id, Total: uint64(t.Data.Len())}, t.Data)
	}
	p.retire(t)
}

func (p *Post) takeData(from *partner, packet *shm.Packet) (bool, *wire.Fault) {
	t := p.find(plan.Receive, matched, packet)
	if t == nil || packet.Total != uint64(t.Data.Len()) {
		return false, p.corrupt("mail that nobody asked for")
	}
	moved, _, fault := p.fill(from, packet, t, t.Data)
	return moved, fault
}

// retire must follow whatever may have made a transfer Done.
func (p *Post) retire(t *Transfer) {
	if t.Kind >= plan.Send && t.Done() {
		p.named(t.Kind).Remove(t.name(), &t.inLine)
		*p.pendingWith(t.Partner)--
		p.messages.Remove(&t.byAge)
		p.finished.Push(&t.byAge, t)
	}
}

// Finished returns each send and receive once, after it has become Done, and otherwise nil.
func (p *Post) Finished() *Transfer {
	t := p.finished.First()
	if t != nil {
		p.finished.Remove(&t.byAge)
	}
	return t
}

// showOldest tells the daemon what the rank waits for.
func (p *Post) showOldest() {
	if p.messages.Len() == 0 {
		p.progress.MailKind.Store(0)
		return
	}
	p.Show(p.messages.First())
}

// Show puts a send or receive in the place of the oldest, until any mail moves.
func (p *Post) Show(t *Transfer) {
	p.progress.MailPartner.Store(int64(t.Partner))
	p.progress.MailTag.Store(t.Tag)
	p.progress.MailKind.Store(uint64(t.Kind))
}

// Orphaned returns a fault if a send or receive waits for a rank that has left, and whose mail has all been taken.
func (p *Post) Orphaned(view *wire.View) *wire.Fault {
	isAwaited := func(rank int) bool { return rank >= 0 && rank < p.topology.Size() && *p.pendingWith(rank) > 0 }
	allLeft := len(view.Left) > 0 && len(view.Left) == p.topology.Size()-1
	if !slices.ContainsFunc(view.Left, isAwaited) && (!allLeft || *p.pendingWith(AnySource) == 0) {
		return nil
	}
	for t := range p.messages.All {
		other := t.Partner
		if other == AnySource && allLeft {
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
	return !slices.ContainsFunc(p.senders.all, func(other *partner) bool { return (rank == AnySource || rank == other.rank) && !other.Drained() })
}
