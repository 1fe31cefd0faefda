package engine

import (
	"slices"

	"github.com/ringd/ringd/internal/data/shm"
)

// A GPU copies straight to and from the mailboxes, one packet per mailbox at a time. A send or receive stays
// behind a gate until its stream is ready, so that no packet ever waits for a stream and holds up the others.

// holdAtGate reports whether a new send or receive has to wait: for its stream, or for an older one that it
// must not overtake.
func (e *Engine) holdAtGate(c *call) bool {
	if c.gated = c.Device != nil || slices.ContainsFunc(e.post.calls, c.queuesBehind); c.gated {
		c.id = 0
		e.post.gated++
	}
	return c.gated
}

func (c *call) queuesBehind(older *call) bool {
	return older.gated && older.Kind == c.Kind && older.Tag == c.Tag &&
		(older.Root == c.Root || older.Root == AnySource || c.Root == AnySource)
}

// openGate starts the oldest call that need not wait any longer. It also reports a failure as a move.
func (e *Engine) openGate() bool {
	for i, c := range e.post.calls {
		if !c.gated || slices.ContainsFunc(e.post.calls[:i], c.queuesBehind) {
			continue
		}
		if c.Device == nil || e.deviceReady(c) {
			c.gated = false
			e.post.gated--
			e.startMail(c)
			return true
		}
		if e.failed != nil {
			return true
		}
	}
	return false
}

// pack fills the room that has been reserved for the next packet of a queue, and reports whether that is done.
func (e *Engine) pack(out *outbox, queue *fifo[parcel], payload shm.Payload) bool {
	next := &queue.all()[0]
	c := next.call
	switch {
	case out.loading != nil && out.loading != queue:
		return false
	case c.port == nil || len(next.data) == 0:
		payload.Fill(next.data)
		return true
	case out.loading == nil:
		c.port.Load(payload[0], next.data)
		c.port.Load(payload[1], next.data[len(payload[0]):])
		out.loading, out.ticket = queue, c.port.Mark()
	}
	if !e.passed(c, &out.ticket) {
		return false
	}
	out.loading = nil
	return true
}

// unpack copies a packet's payload to its place in a buffer. Until that is done, it returns false and is given
// the same packet again.
func (e *Engine) unpack(c *call, packet *shm.Packet, payload shm.Payload, buffer []byte) bool {
	place := buffer[packet.Offset:]
	if c.port == nil {
		payload.CopyTo(place)
		return true
	}
	ticket := &e.post.storing[e.endpoint(int(packet.From))]
	if *ticket == 0 {
		c.port.Store(place, payload[0])
		c.port.Store(place[len(payload[0]):], payload[1])
		*ticket = c.port.Mark()
	}
	return e.passed(c, ticket)
}
