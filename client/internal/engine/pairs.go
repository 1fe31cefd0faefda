package engine

import (
	"fmt"
	"slices"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// A send is offered, accepted, then streamed, so no data waits for a receive that has not been called. Sends
// with one tag match a peer's receives in order.
const (
	// eagerBytes travel with the offer, which saves a round trip.
	eagerBytes = 4096
	// maxOffers bounds the sends that may wait for one rank's receives.
	maxOffers = 1 << 14
)

type offer struct {
	packet shm.Packet
	data   []byte
}

func (e *Engine) acceptMail(c *call) {
	c.unmatched, c.missing = true, len(c.Out)
	e.post.calls = append(e.post.calls, c)
	e.showOldestMail()
	if (c.Device == nil && e.post.gated == 0) || !e.holdAtGate(c) {
		e.startMail(c)
	}
}

func (e *Engine) startMail(c *call) {
	if e.view.Faults.Ending() != nil {
		return // it fails as soon as nothing else moves
	}
	if c.Kind == plan.Send {
		e.post.sends++
		c.id = e.post.sends
		var eager []byte
		if len(c.In) <= eagerBytes && c.Device == nil {
			eager = c.In
		}
		e.queue(c, c.Root, shm.Packet{Kind: shm.Offer, Tag: c.Tag, ID: c.id, Total: uint64(len(c.In))}, eager)
	} else if index := slices.IndexFunc(e.post.offers, func(o offer) bool { return c.wants(&o.packet) }); index >= 0 {
		early := e.post.offers[index]
		e.post.offers = slices.Delete(e.post.offers, index, index+1)
		e.match(c, &early.packet, shm.Payload{early.data})
	}
}

func (c *call) wants(offer *shm.Packet) bool {
	return c.Kind == plan.Receive && c.unmatched && !c.gated && c.Tag == offer.Tag && (c.Root == AnySource || c.Root == int(offer.From))
}

func (e *Engine) takeOffer(packet *shm.Packet, payload shm.Payload) {
	for _, c := range e.post.calls {
		if c.wants(packet) {
			e.match(c, packet, payload)
			return
		}
	}
	if len(e.post.offers) == maxOffers || packet.Length > eagerBytes {
		e.end(e.layout.Blame(int(packet.From), wire.Mismatch, "sent to %s, which has %d sends that it has not received",
			e.layout.Who(e.rank), len(e.post.offers)))
		return
	}
	e.post.offers = append(e.post.offers, offer{*packet, slices.Concat(payload[0], payload[1])})
}

func (e *Engine) match(c *call, offer *shm.Packet, eager shm.Payload) {
	c.Root = int(offer.From)
	if offer.DType != c.DType || offer.Total != uint64(len(c.Out)) {
		e.pairMismatch(fmt.Sprintf("send with tag %d", c.Tag), offer, len(c.Out), c.DType)
		return
	}
	if c.Source != nil {
		if *c.Source = c.Root; e.layout.MinRanks > 0 {
			*c.Source = e.layout.Members[c.Root].ID // an elastic group knows its ranks by their ids
		}
	}
	// A device can copy only from a mailbox, so it asks for eager data again.
	if c.unmatched, c.id = false, offer.ID; c.Device == nil {
		eager.CopyTo(c.Out)
		c.missing -= int(offer.Length)
	}
	e.queue(c, c.Root, shm.Packet{Kind: shm.Accept, ID: c.id, Total: uint64(c.missing)}, nil)
}

func (e *Engine) pairMismatch(what string, sent *shm.Packet, expectedBytes int, expected kernel.DType) {
	fault := e.layout.Blame(int(sent.From), wire.Mismatch, "sent %d %v; %s expected %d %v",
		sent.Total/uint64(max(sent.DType.Size(), 1)), sent.DType, e.layout.Who(e.rank), expectedBytes/expected.Size(), expected)
	fault.Message = what + " mismatch: " + fault.Message
	fault.Ranks = append(fault.Ranks, e.layout.Members[e.rank].ID)
	e.end(fault)
}

// partner finds the call that a packet belongs to. There is none if that call has failed.
func (e *Engine) partner(kind plan.Kind, unmatched bool, packet *shm.Packet) *call {
	for _, c := range e.post.calls {
		if c.Kind == kind && c.unmatched == unmatched && c.id == packet.ID && c.Root == int(packet.From) {
			return c
		}
	}
	return nil
}

func (e *Engine) takeAccept(packet *shm.Packet) {
	if c := e.partner(plan.Send, true, packet); c != nil {
		if c.unmatched = false; packet.Total > 0 {
			e.queue(c, c.Root, shm.Packet{Kind: shm.Data, ID: c.id, Total: uint64(len(c.In))}, c.In)
		}
	}
}

// takeData returns false to leave a packet where it is.
func (e *Engine) takeData(packet *shm.Packet, payload shm.Payload) bool {
	c := e.partner(plan.Receive, false, packet)
	if c == nil || packet.Total != uint64(len(c.Out)) {
		e.corrupt("mail that nobody asked for")
		return false
	}
	if !e.unpack(c, packet, payload, c.Out) {
		return false
	}
	c.missing -= int(packet.Length)
	return true
}

func (e *Engine) retireMail() {
	before := len(e.post.calls)
	e.post.calls = slices.DeleteFunc(e.post.calls, func(c *call) bool {
		done := c.delivered()
		if done {
			e.finish(c, nil)
		}
		return done
	})
	if len(e.post.calls) != before {
		e.showOldestMail()
	}
}

func (e *Engine) showOldestMail() {
	if len(e.post.calls) == 0 {
		e.self.MailKind.Store(0)
		return
	}
	oldest := e.post.calls[0]
	e.self.MailPeer.Store(int64(oldest.Root))
	e.self.MailTag.Store(oldest.Tag)
	e.self.MailKind.Store(uint64(oldest.Kind))
}

// failDoomedMail ends the epoch here once a send or receive cannot finish. Collectives from before the
// fault finish first, as they do on the other ranks.
func (e *Engine) failDoomedMail(drained bool) bool {
	if len(e.post.calls) == 0 || (e.calls.len() > 0 && e.finished < e.limit) {
		return false
	}
	if fault := e.view.Faults.Ending(); fault != nil {
		e.fail(fault)
		return true
	}
	if !drained || len(e.view.Left) == 0 {
		return false
	}
	for _, c := range e.post.calls {
		peer := c.Root
		if peer == AnySource && len(e.view.Left) == e.topology.Size()-1 {
			peer = e.view.Left[0]
		}
		if slices.Contains(e.view.Left, peer) {
			fault := e.layout.Blame(peer, wire.RankLost, "left the group")
			if known := e.view.Faults.Blaming(fault.Ranks[0]); known != nil {
				fault = *known
			}
			e.end(fault)
			return true
		}
	}
	return false
}
