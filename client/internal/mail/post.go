// Package mail moves data from one rank to another: sends, receives, and the parts of an all-to-all, gather or scatter.
//
// A Post belongs to one goroutine at a time. It returns faults, and leaves it to its caller to end the epoch.
package mail

import (
	"errors"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/queue"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/link"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// Post is a rank's end of all its channels.
type Post struct {
	layout   *wire.Layout
	topology *plan.Topology
	rank     int
	progress *shm.Progress
	// Sends and the parts of exchanges have channels of their own, so that a part which waits for its verdict holds no send up.
	senders, exchangers partners
	// followed counts the links that have a partner.
	followed      int
	links         *link.Set
	loads, stores staging

	// messages holds the unfinished sends and receives, and finished those that Finished has yet to return.
	messages, finished queue.List[*Transfer]
	started            uint64
	pending            []int32
	sends, receives    queue.Lists[name, *Transfer]
	gate               gate
	matcher            matcher
	announcements      announcements
	// exchanges holds those that are not done. Only the oldest moves.
	exchanges queue.Queue[*Transfer]
	oldest    exchange
	halted    bool
	packet    shm.Packet
}

// New opens a rank's channels. Those to other nodes are made as they are needed.
func New(layout *wire.Layout, topology *plan.Topology, rank int, window *shm.Window, links *link.Set) *Post {
	own := topology.LocalOf[rank]
	p := &Post{layout: layout, topology: topology, rank: rank, progress: &window.Ranks[own].Progress, links: links,
		loads: staging{memory: window.Staging(own, 0)}, stores: staging{memory: window.Staging(own, 1)}, gate: gate{routes: map[route]bool{}},
		senders: partners{lane: wire.Mail}, exchangers: partners{lane: wire.Parts}}
	for which, all := range []*partners{&p.senders, &p.exchangers} {
		for local, other := range topology.Ranks[topology.Self] {
			all.add(other, &mailboxes{in: window.Mailbox(which, local, own), out: window.Mailbox(which, own, local), bell: &window.RankBell,
				partner: shm.Sleeper(local), maxPayload: window.MaxPayload()})
		}
	}
	return p
}

// followLinks adds a partner for each new link, which either end may have asked for.
func (p *Post) followLinks() {
	for _, l := range p.links.Mail[p.followed:] {
		all := &p.senders
		if l.ID.Lane == wire.Parts {
			all = &p.exchangers
		}
		all.add(l.ID.Peer, &stream{link: l, loads: &p.loads, stores: &p.stores})
	}
	p.followed = len(p.links.Mail)
}

// partner makes the link to a rank if there is none.
func (p *Post) partner(all *partners, rank int) *partner {
	if all.byRank[rank] == nil {
		p.links.Link(wire.LinkID{Lane: all.lane, Peer: rank})
		p.followLinks()
	}
	return all.byRank[rank]
}

func (p *Post) isRemote(rank int) bool { return p.topology.NodeOf[rank] != p.topology.Self }

// Busy reports whether any transfer needs Advance.
func (p *Post) Busy() bool { return p.messages.Len() > 0 || p.exchanges.Len() > 0 }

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
	if fault == nil && p.messages.Len() > 0 {
		fault = p.trade(p.senders.all, p.takeMessage, &moved)
	}
	if fault == nil && p.exchanges.Len() > 0 {
		fault = p.advanceExchange(&moved)
	}
	if !moved && fault == nil && p.gate.Len() > 0 && p.gate.passed > 0 {
		moved, fault = p.openGate()
	}
	if moved && fault == nil {
		p.progress.Packets.Add(1)
		p.showOldest()
	}
	return moved, fault
}

// trade gives some partners a turn at sending, and then one at receiving.
func (p *Post) trade(partners []*partner, take func(*partner) (bool, *wire.Fault), moved *bool) (fault *wire.Fault) {
	var did bool
	for i := 0; i < len(partners) && fault == nil; i++ {
		did, fault = p.put(partners[i])
		*moved = *moved || did
	}
	p.links.PollMail()
	for i := 0; i < len(partners) && fault == nil; i++ {
		did, fault = take(partners[i])
		*moved = *moved || did
	}
	return fault
}

func (p *Post) enqueue(t *Transfer, out *partner, packet shm.Packet, data buffer.Buffer) {
	packet.From, packet.DType = int32(p.rank), t.DType
	if packet.Kind == shm.Data || t.Kind < plan.Send {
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
			out.due++
		}
		p.retire(next.transfer)
		out.putting.Pop()
	}
	out.putting = nil
	return true, nil
}

// peek returns the partner's oldest packet, or nil.
func (p *Post) peek(from *partner) (*shm.Packet, *wire.Fault) {
	packet := &p.packet
	found, err := from.Peek(packet)
	switch {
	case !found && !errors.Is(err, shm.ErrScribbled):
		return nil, p.failed(from, nil, err)
	case !found || int(packet.From) != from.rank || packet.Offset > packet.Total || uint64(packet.Length) > packet.Total-packet.Offset:
		return nil, p.corrupt("a damaged mailbox")
	}
	return packet, nil
}

// fill takes a packet's payload to its place in a transfer's buffer.
func (p *Post) fill(from *partner, packet *shm.Packet, t *Transfer, whole buffer.Buffer) (moved, isTaken bool, fault *wire.Fault) {
	if outcome, err := from.Take(packet, whole.Slice(int(packet.Offset), int(packet.Length))); outcome != Done {
		return outcome == Moved, false, p.failed(from, t, err)
	}
	t.missing -= int(packet.Length)
	if packet.Lent && packet.Offset+uint64(packet.Length) == packet.Total {
		t.loans++
		from.due++
		p.enqueue(t, from, shm.Packet{Kind: shm.Receipt, ID: t.id}, buffer.Buffer{})
	}
	p.retire(t)
	return true, true, nil
}

// settleLoan takes a receipt, which it confirms, or a confirmation.
func (p *Post) settleLoan(from *partner, packet *shm.Packet, t *Transfer) *wire.Fault {
	if t == nil || t.loans == 0 {
		return p.corrupt("mail that nobody asked for")
	}
	t.loans--
	from.due--
	if packet.Kind == shm.Receipt {
		p.enqueue(t, from, shm.Packet{Kind: shm.Confirmation, ID: t.id}, buffer.Buffer{})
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
		p.links.Broken(wire.LinkID{Lane: other.lane, Peer: other.rank}, 0, onLink.error)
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
