// Package mail moves data from one rank to another: sends, receives, and the parts of an all-to-all, gather or scatter.
//
// A Post belongs to one goroutine at a time. It returns faults, and leaves it to its caller to end the epoch.
package mail

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/queue"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/link"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// Transfer is the mail of one call. Its owner sets the exported fields, and leaves it alone until it is Done.
type Transfer struct {
	// Kind, DType and Name are the call's. Name is the call itself, which the post only prints.
	Kind  plan.Kind
	DType kernel.DType
	Name  fmt.Stringer
	// Watched says that another backend carries the data, so that only its lengths travel.
	Watched bool

	// Partner, Tag and Data belong to a send or receive. A receive from AnySource learns its Partner.
	Partner int
	Tag     int64
	Data    buffer.Buffer
	Fit     Fit
	// Patient says that a partner which has closed the group is no fault, until any goroutine sets Awaited.
	Patient bool
	Awaited atomic.Bool
	// Ready, if set, is polled until the transfer may touch Data.
	Ready func() (bool, error)

	// In and Out hold each rank's part of an exchange.
	In, Out []buffer.Buffer

	// id names a send, and the receive that matches it, or is an exchange's sequence number.
	id    uint64
	state state
	// unsent counts parcels, and missing counts bytes. loans counts the receipts and confirmations that are still to come.
	unsent, missing, loans int
	// order numbers the sends and receives as they start. inLine is a place at the gate, then among the receives, and then by name.
	order         uint64
	byAge, inLine queue.Place[*Transfer]
}

type state uint8

const (
	// gated waits for Ready, for an older transfer that it must not overtake, or for an exchange's verdict.
	gated state = iota
	unmatched
	matched
)

// Done reports whether all has been sent and received.
func (t *Transfer) Done() bool {
	return t.state == matched && t.unsent == 0 && t.missing == 0 && t.loans == 0
}

// parcel is data on its way into a channel, as one packet or several.
type parcel struct {
	transfer *Transfer
	packet   shm.Packet
	data     buffer.Buffer
}

// partner is one other rank, or this one.
type partner struct {
	Channel
	rank int
	// broken is set once the daemon has been told of an error on the link.
	broken bool
	// An offer or its answer does not wait behind a long transfer.
	urgent, bulk queue.Queue[parcel]
	// putting is the queue whose next packet the channel has begun.
	putting *queue.Queue[parcel]
	// eager receives the data of an offer.
	eager []byte
}

// Post is a rank's end of all its channels.
type Post struct {
	layout   *wire.Layout
	topology *plan.Topology
	rank     int
	progress *shm.Progress
	// partners holds the local ranks, and then one for each of the links.
	partners      []*partner
	byRank        map[int]*partner
	links         *link.Set
	loads, stores staging

	// messages holds the unfinished sends and receives, and finished those that Finished has yet to return.
	messages, finished queue.List[*Transfer]
	started            uint64
	pending            []int32
	sends, receives    queue.Lists[name, *Transfer]
	gate               gate
	matcher            matcher
	// exchanges holds those that have been announced, and are not done.
	exchanges []*Transfer
	halted    bool
	packet    shm.Packet
}

// New opens a rank's channels. Those to other nodes are made as they are needed.
func New(layout *wire.Layout, topology *plan.Topology, rank int, window *shm.Window, links *link.Set) *Post {
	own := topology.LocalOf[rank]
	p := &Post{layout: layout, topology: topology, rank: rank, progress: &window.Ranks[own].Progress, links: links,
		byRank: map[int]*partner{}, loads: staging{memory: window.Staging(own, 0)}, stores: staging{memory: window.Staging(own, 1)},
		gate: gate{routes: map[route]bool{}}}
	for local, other := range topology.Ranks[topology.Self] {
		p.add(other, &mailboxes{in: window.Mailbox(local, own), out: window.Mailbox(own, local), bell: &window.RankBell,
			partner: shm.Sleeper(local), maxPayload: window.MaxPayload()})
	}
	return p
}

func (p *Post) add(rank int, channel Channel) {
	p.byRank[rank] = &partner{Channel: channel, rank: rank}
	p.partners = append(p.partners, p.byRank[rank])
}

// followLinks adds a partner for each new link, which either end may have asked for.
func (p *Post) followLinks() {
	for _, l := range p.links.Mail[len(p.partners)-p.topology.Locals():] {
		p.add(l.ID.Peer, &stream{link: l, loads: &p.loads, stores: &p.stores})
	}
}

// Busy reports whether any transfer needs Advance.
func (p *Post) Busy() bool {
	return p.messages.Len() > 0 || (len(p.exchanges) > 0 && p.exchanges[0].state != gated)
}

// Halt starts no further send or receive, since the epoch has ended.
func (p *Post) Halt() { p.halted = true }

// Advance moves at most a packet each way per channel, so that sending and receiving take turns. After a fault the
// Post must not be used again.
func (p *Post) Advance() (moved bool, fault *wire.Fault) {
	// A look at the gate costs as much as it holds, so while packets move it gets only one turn in that many.
	p.gate.passed++
	if held := p.gate.Len(); held > 0 && p.gate.passed >= held {
		moved, fault = p.openGate()
	}
	p.followLinks()
	if fault == nil {
		fault = p.each(p.put, &moved)
	}
	if fault == nil {
		p.links.PollMail()
		fault = p.each(p.take, &moved)
	}
	if !moved && fault == nil && p.gate.Len() > 0 && p.gate.passed > 0 {
		moved, fault = p.openGate()
	}
	if moved && fault == nil {
		p.progress.Packets.Add(1)
		p.exchanges = slices.DeleteFunc(p.exchanges, (*Transfer).Done)
		p.showOldest()
	}
	return moved, fault
}

func (p *Post) each(move func(*partner) (bool, *wire.Fault), moved *bool) *wire.Fault {
	for _, other := range p.partners {
		did, fault := move(other)
		*moved = *moved || did
		if fault != nil {
			return fault
		}
	}
	return nil
}

func (p *Post) enqueue(t *Transfer, to int, packet shm.Packet, data buffer.Buffer) {
	packet.From, packet.DType = int32(p.rank), t.DType
	if p.byRank[to] == nil {
		p.links.Link(wire.LinkID{Lane: wire.Mail, Peer: to})
		p.followLinks()
	}
	out := p.byRank[to]
	if packet.Kind == shm.Data || packet.Kind == shm.Part {
		out.bulk.Push(parcel{t, packet, data})
	} else {
		out.urgent.Push(parcel{t, packet, data})
	}
	t.unsent++
}

func (p *Post) put(out *partner) (bool, *wire.Fault) {
	switch {
	case out.putting != nil:
	case out.urgent.Len() > 0:
		out.putting = &out.urgent
	case out.bulk.Len() > 0:
		out.putting = &out.bulk
	default:
		return false, nil
	}
	next := &out.putting.All()[0]
	if outcome, err := out.Put(&next.packet, next.data); outcome != Done {
		return outcome == Moved, p.failed(out, next.transfer, err)
	}
	length := int(next.packet.Length)
	next.packet.Offset += uint64(length)
	next.data = next.data.Slice(length, next.data.Len()-length)
	if next.data.Len() == 0 {
		next.transfer.unsent--
		if next.packet.Lent {
			next.transfer.loans++
		}
		p.retire(next.transfer)
		out.putting.Pop()
	}
	out.putting = nil
	return true, nil
}

func (p *Post) take(from *partner) (bool, *wire.Fault) {
	packet := &p.packet
	found, err := from.Peek(packet)
	switch {
	case !found && !errors.Is(err, shm.ErrScribbled):
		return false, p.failed(from, nil, err)
	case !found || int(packet.From) != from.rank || packet.Offset > packet.Total || uint64(packet.Length) > packet.Total-packet.Offset:
	case packet.Kind == shm.Data:
		return p.takeData(from, packet)
	case packet.Kind == shm.Part || packet.Kind == shm.Claim:
		return p.takePart(from, packet)
	case packet.Length <= eagerBytes:
		return p.takeNotice(from, packet)
	}
	return false, p.corrupt("a damaged mailbox")
}

// takeNotice takes a packet that has little or no data.
func (p *Post) takeNotice(from *partner, packet *shm.Packet) (bool, *wire.Fault) {
	if int(packet.Length) > len(from.eager) {
		from.eager = make([]byte, eagerBytes)
	}
	eager := from.eager[:packet.Length]
	if outcome, err := from.Take(packet, buffer.Host(eager)); outcome != Done {
		return outcome == Moved, p.failed(from, nil, err)
	}
	switch packet.Kind {
	case shm.Offer:
		return true, p.offered(packet, eager)
	case shm.Accept:
		p.accepted(packet)
		return true, nil
	case shm.Receipt, shm.Confirmation:
		return true, p.settleLoan(packet)
	}
	return false, p.corrupt("a damaged mailbox")
}

// fill takes a packet's payload to its place in a transfer's buffer.
func (p *Post) fill(from *partner, packet *shm.Packet, t *Transfer, whole buffer.Buffer) (bool, *wire.Fault) {
	if outcome, err := from.Take(packet, whole.Slice(int(packet.Offset), int(packet.Length))); outcome != Done {
		return outcome == Moved, p.failed(from, t, err)
	}
	t.missing -= int(packet.Length)
	if packet.Lent && packet.Offset+uint64(packet.Length) == packet.Total {
		t.loans++
		p.enqueue(t, from.rank, shm.Packet{Kind: shm.Receipt, ID: t.id, Tag: int64(packet.Kind)}, buffer.Buffer{})
	}
	p.retire(t)
	return true, nil
}

// settleLoan takes a receipt, which it confirms, or a confirmation.
func (p *Post) settleLoan(packet *shm.Packet) *wire.Fault {
	t := p.exchange(packet.ID)
	if packet.Tag == int64(shm.Data) {
		t = p.find(map[shm.PacketKind]plan.Kind{shm.Receipt: plan.Send, shm.Confirmation: plan.Receive}[packet.Kind], matched, packet)
	}
	if t == nil || t.loans == 0 {
		return p.corrupt("mail that nobody asked for")
	}
	t.loans--
	if packet.Kind == shm.Receipt {
		p.enqueue(t, int(packet.From), shm.Packet{Kind: shm.Confirmation, ID: t.id, Tag: packet.Tag}, buffer.Buffer{})
	}
	p.retire(t)
	return nil
}

// failed turns a device's error into a fault. A link's error goes to the daemon, which finds its cause and ends the epoch.
func (p *Post) failed(other *partner, t *Transfer, err error) *wire.Fault {
	onLink, isLinks := errors.AsType[linkError](err)
	if err != nil && !isLinks {
		return p.layout.DeviceFailed(p.rank, t.Name, err)
	}
	if isLinks && !other.broken {
		other.broken = true
		p.links.Broken(wire.LinkID{Lane: wire.Mail, Peer: other.rank}, 0, onLink.error)
	}
	return nil
}

func (p *Post) corrupt(what string) *wire.Fault { return p.layout.FoundCorrupt(p.rank, what) }

func (p *Post) mismatch(what string, sent *shm.Packet, expectedBytes int, expected kernel.DType) *wire.Fault {
	fault := p.layout.Blame(int(sent.From), wire.Mismatch, "sent %d %v; %s expected %d %v",
		sent.Total/uint64(max(sent.DType.Size(), 1)), sent.DType, p.layout.Who(p.rank), expectedBytes/expected.Size(), expected)
	fault.Message = what + " mismatch: " + fault.Message
	fault.Ranks = append(fault.Ranks, p.layout.Members[p.rank].ID)
	return &fault
}
