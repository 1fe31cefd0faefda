// Package mail moves data from one rank to another: sends, receives, and the parts of an all-to-all, gather or scatter.
//
// A Post belongs to one goroutine at a time. It returns faults, and leaves it to its caller to end the epoch.
package mail

import (
	"fmt"
	"slices"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/queue"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// Transfer is the mail of one call. Its owner sets the exported fields, and leaves it alone until it is Done.
type Transfer struct {
	// Kind, DType and Name are the call's. Name is used only in faults.
	Kind  plan.Kind
	DType kernel.DType
	Name  fmt.Stringer

	// Partner, Tag and Data belong to a send or receive. A receive from AnySource learns its Partner.
	Partner int
	Tag     int64
	Data    buffer.Buffer
	// Ready, if set, is polled until the transfer may touch Data.
	Ready func() (bool, error)

	// In and Out hold each rank's part of an exchange.
	In, Out []buffer.Buffer

	// id names a send, and the receive that matches it, or is an exchange's sequence number.
	id    uint64
	state state
	// unsent counts parcels, and missing bytes.
	unsent, missing int
}

type state uint8

const (
	// gated waits for Ready, for an older transfer that it must not overtake, or for an exchange's verdict.
	gated state = iota
	unmatched
	matched
)

// Done reports whether all has been sent and received.
func (t *Transfer) Done() bool { return t.state == matched && t.unsent == 0 && t.missing == 0 }

// parcel is data on its way into a channel, as one packet or several.
type parcel struct {
	transfer *Transfer
	packet   shm.Packet
	data     buffer.Buffer
}

type outbox struct {
	Channel
	// An offer or its answer does not wait behind a long transfer.
	urgent, bulk queue.Queue[parcel]
	// putting is the queue whose next packet the channel has begun.
	putting *queue.Queue[parcel]
}

// Post is a rank's end of all its channels.
type Post struct {
	layout   *wire.Layout
	topology *plan.Topology
	rank     int
	progress *shm.Progress
	// outboxes has an entry for each endpoint of the window.
	outboxes []outbox

	// messages holds the unfinished sends and receives, oldest first, and offers the sends that came before their receive.
	messages []*Transfer
	offers   []offer
	sends    uint64
	gated    int
	// exchanges holds those that have been announced, and are not done.
	exchanges []*Transfer
	halted    bool
	// drained says that the last Advance found no packet.
	drained bool
	packet  shm.Packet
	eager   [eagerBytes]byte
}

// New opens a rank's channels.
func New(layout *wire.Layout, topology *plan.Topology, rank int, window *shm.Window) *Post {
	local := topology.LocalOf[rank]
	p := &Post{layout: layout, topology: topology, rank: rank, progress: &window.Ranks[local].Progress}
	for endpoint := range topology.Locals() + 1 {
		channel := &mailboxes{in: window.Mailbox(endpoint, local), out: window.Mailbox(local, endpoint), bell: &window.RankBell,
			maxPayload: window.MaxPayload()}
		if endpoint == topology.Locals() {
			channel.bell = &window.RelayBell
		}
		p.outboxes = append(p.outboxes, outbox{Channel: channel})
	}
	return p
}

// Busy reports whether any transfer needs Advance.
func (p *Post) Busy() bool { return len(p.messages) > 0 || len(p.exchanges) > 0 }

// Halt starts no further send or receive, since the epoch has ended.
func (p *Post) Halt() { p.halted = true }

// Advance moves at most a packet each way per channel, so that sending and receiving take turns. After a fault the
// Post must not be used again.
func (p *Post) Advance() (moved bool, fault *wire.Fault) {
	if p.gated > 0 {
		moved, fault = p.openGate()
	}
	p.drained = true
	for i := 0; i < len(p.outboxes) && fault == nil; i++ {
		var took, put bool
		if took, fault = p.take(p.outboxes[i].Channel); fault == nil {
			put, fault = p.put(&p.outboxes[i])
		}
		moved = moved || took || put
	}
	if moved && fault == nil {
		p.progress.Packets.Add(1)
		p.exchanges = slices.DeleteFunc(p.exchanges, (*Transfer).Done)
		p.messages = slices.DeleteFunc(p.messages, (*Transfer).Done)
		p.showOldest()
	}
	return moved, fault
}

func (p *Post) enqueue(t *Transfer, to int, packet shm.Packet, data buffer.Buffer) {
	packet.From, packet.To, packet.DType = int32(p.rank), int32(to), t.DType
	// Mail for another node goes to the daemon.
	out := &p.outboxes[p.topology.Locals()]
	if p.topology.NodeOf[to] == p.topology.Self {
		out = &p.outboxes[p.topology.LocalOf[to]]
	}
	if packet.Kind == shm.Data || packet.Kind == shm.Part {
		out.bulk.Push(parcel{t, packet, data})
	} else {
		out.urgent.Push(parcel{t, packet, data})
	}
	t.unsent++
}

func (p *Post) put(out *outbox) (bool, *wire.Fault) {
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
	if done, err := out.Put(&next.packet, next.data); !done {
		return false, p.failed(next.transfer, err)
	}
	length := int(next.packet.Length)
	next.packet.Offset += uint64(length)
	next.data = next.data.Slice(length, next.data.Len()-length)
	if next.data.Len() == 0 {
		next.transfer.unsent--
		out.putting.Pop()
	}
	out.putting = nil
	return true, nil
}

func (p *Post) take(from Channel) (bool, *wire.Fault) {
	packet := &p.packet
	found, err := from.Peek(packet)
	if !found && err == nil {
		return false, nil
	}
	p.drained = false
	if err != nil || packet.From < 0 || int(packet.From) >= p.topology.Size() || packet.Offset > packet.Total ||
		uint64(packet.Length) > packet.Total-packet.Offset {
		return false, p.corrupt("a damaged mailbox")
	}
	switch packet.Kind {
	case shm.Offer, shm.Accept:
		return p.takeNotice(from, packet)
	case shm.Data:
		return p.takeData(from, packet)
	case shm.Part, shm.Claim:
		return p.takePart(from, packet)
	}
	return false, p.corrupt("a damaged mailbox")
}

// fill takes a packet's payload to its place in a transfer's buffer.
func (p *Post) fill(from Channel, packet *shm.Packet, t *Transfer, whole buffer.Buffer) (bool, *wire.Fault) {
	done, err := from.Take(packet, whole.Slice(int(packet.Offset), int(packet.Length)))
	if done {
		t.missing -= int(packet.Length)
	}
	return done, p.failed(t, err)
}

// failed turns a device's error, if there is one, into a fault.
func (p *Post) failed(t *Transfer, err error) *wire.Fault {
	if err == nil {
		return nil
	}
	return p.layout.DeviceFailed(p.rank, t.Name, err)
}

func (p *Post) corrupt(what string) *wire.Fault { return p.layout.FoundCorrupt(p.rank, what) }

func (p *Post) mismatch(what string, sent *shm.Packet, expectedBytes int, expected kernel.DType) *wire.Fault {
	fault := p.layout.Blame(int(sent.From), wire.Mismatch, "sent %d %v; %s expected %d %v",
		sent.Total/uint64(max(sent.DType.Size(), 1)), sent.DType, p.layout.Who(p.rank), expectedBytes/expected.Size(), expected)
	fault.Message = what + " mismatch: " + fault.Message
	fault.Ranks = append(fault.Ranks, p.layout.Members[p.rank].ID)
	return &fault
}
