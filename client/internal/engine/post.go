package engine

import "github.com/ringd/ringd/internal/data/shm"

// mail is the part of a call that travels pair by pair.
type mail struct {
	// id names a send. A receive takes the id of the send that it matches.
	id uint64
	// unmatched says that the call still waits for its verdict; unsent counts its parcels, and missing its bytes.
	unmatched       bool
	unsent, missing int
	// gated says that a send or receive has not started yet.
	gated bool
	// digest sums an all-to-all's counts. inParts and outParts hold each rank's bytes of the buffers.
	digest            uint64
	inParts, outParts [][]byte
}

func (m *mail) delivered() bool { return !m.unmatched && m.unsent == 0 && m.missing == 0 }

// parcel is data on its way into a mailbox, as one packet or several.
type parcel struct {
	call   *call
	packet shm.Packet
	data   []byte
}

type outbox struct {
	mailbox shm.Mailbox
	// A verdict or an offer does not wait behind a long transfer.
	urgent, bulk fifo[parcel]
	// loading is the queue whose next packet a device is filling, until ticket is reached.
	loading *fifo[parcel]
	ticket  uint64
}

// post is a rank's end of the mailboxes.
type post struct {
	inboxes  []shm.Mailbox
	outboxes []outbox
	// calls holds the unfinished sends and receives, oldest first, and offers the sends that came before their receive.
	calls  []*call
	offers []offer
	sends  uint64
	// exchanges counts the collectives that have mail on its way.
	exchanges int
	// tending asks for one round although no call needs it.
	tending bool
	// gated counts the calls at the gate. storing holds, for each inbox, the ticket of a packet on its way to a device.
	gated   int
	storing []uint64
}

func (p *post) open(window *shm.Window, local int) {
	for endpoint := range len(window.Ranks) + 1 {
		p.inboxes = append(p.inboxes, window.Mailbox(endpoint, local))
		p.outboxes = append(p.outboxes, outbox{mailbox: window.Mailbox(local, endpoint)})
		p.storing = append(p.storing, 0)
	}
}

func (p *post) busy() bool { return p.tending || len(p.calls) > 0 || p.exchanges > 0 }

func (p *post) clear() { *p = post{inboxes: p.inboxes} }

// endpoint is where a rank's mail goes: to the rank itself, or to the daemon.
func (e *Engine) endpoint(rank int) int {
	if e.topology.NodeOf[rank] == e.topology.Self {
		return e.topology.LocalOf[rank]
	}
	return e.topology.Locals()
}

func (e *Engine) queue(c *call, to int, packet shm.Packet, data []byte) {
	packet.From, packet.To, packet.DType = int32(e.rank), int32(to), c.DType
	out := &e.post.outboxes[e.endpoint(to)]
	queue := &out.urgent
	if packet.Kind == shm.Data || packet.Kind == shm.Part {
		queue = &out.bulk
	}
	queue.push(parcel{c, packet, data})
	c.unsent++
}

// advanceMail moves at most a packet per mailbox, so that sending and receiving take turns.
func (e *Engine) advanceMail() bool {
	moved, drained := e.post.gated > 0 && e.openGate(), true
	if e.failed != nil {
		return true
	}
	for endpoint, inbox := range e.post.inboxes {
		if !inbox.Empty() {
			drained = false
			moved = e.takePacket(endpoint) || moved
		}
		if e.failed != nil {
			return true
		}
	}
	for endpoint := range e.post.outboxes {
		out := &e.post.outboxes[endpoint]
		moved = e.sendPacket(endpoint, &out.urgent) || e.sendPacket(endpoint, &out.bulk) || moved
		if e.failed != nil {
			return true
		}
	}
	if moved {
		e.self.Packets.Add(1)
		e.retireMail()
		return true
	}
	e.post.tending = false
	return len(e.view.Faults) > 0 && e.failDoomedMail(drained)
}

func (e *Engine) sendPacket(endpoint int, queue *fifo[parcel]) bool {
	if queue.len() == 0 || e.failed != nil {
		return false
	}
	next, mailbox := &queue.all()[0], e.post.outboxes[endpoint].mailbox
	length := min(len(next.data), e.window.MaxPayload())
	payload, room := mailbox.Reserve(uint32(length))
	if !room || !e.pack(&e.post.outboxes[endpoint], queue, payload) {
		return false
	}
	next.packet.Length = uint32(length)
	mailbox.Commit(&next.packet)
	e.ring(endpoint)
	next.packet.Offset += uint64(length)
	if next.data = next.data[length:]; len(next.data) == 0 {
		next.call.unsent--
		e.noteDelivery(next.call)
		queue.pop()
	}
	return true
}

func (e *Engine) takePacket(endpoint int) bool {
	var packet shm.Packet
	inbox := e.post.inboxes[endpoint]
	payload, err := inbox.Peek(&packet)
	if err != nil || packet.From < 0 || int(packet.From) >= e.topology.Size() || packet.Offset > packet.Total ||
		uint64(packet.Length) > packet.Total-packet.Offset {
		e.corrupt("a damaged mailbox")
		return false
	}
	switch packet.Kind {
	case shm.Offer:
		e.takeOffer(&packet, payload)
	case shm.Accept:
		e.takeAccept(&packet)
	case shm.Data:
		if !e.takeData(&packet, payload) {
			return false
		}
	case shm.Part, shm.Claim:
		if !e.takePart(&packet, payload) {
			return false
		}
	default:
		e.corrupt("a damaged mailbox")
	}
	inbox.Take(&packet)
	e.ring(endpoint)
	return true
}

func (e *Engine) ring(endpoint int) {
	if endpoint == e.topology.Locals() {
		e.window.RelayBell.Ring()
	} else {
		e.window.RankBell.Ring()
	}
}
