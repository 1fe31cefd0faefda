package engine

import (
	"encoding/binary"

	"github.com/ringd/ringd/internal/plan"
	"github.com/ringd/ringd/internal/shm"
)

// An exchange is an all-to-all, gather or scatter. Its one step gives the verdict; then each part goes
// straight to the rank that wants it.

// prepareExchange works out which bytes go to and come from each rank.
func (e *Engine) prepareExchange(c *call) {
	size, element := e.topology.Size(), c.DType.Size()
	count := int(c.signature.Count) * element
	c.inStarts, c.outStarts = append(c.inStarts[:0], 0), append(c.outStarts[:0], 0)
	c.digest, c.unmatched = 0, true
	for rank := range size {
		var to, from int
		switch c.Kind {
		case plan.AllToAll:
			to, from = len(c.In)/size, len(c.Out)/size
			if c.InCounts != nil {
				to = c.InCounts[rank] * element
			}
			if c.OutCounts != nil {
				from = c.OutCounts[rank] * element
			}
			c.digest += pairDigest(e.rank, rank, to) - pairDigest(rank, e.rank, from)
		default:
			if rank == c.Root {
				to = count
			}
			if e.rank == c.Root {
				from = count
			}
			if c.Kind == plan.Scatter {
				to, from = from, to
			}
		}
		c.inStarts, c.outStarts = append(c.inStarts, c.inStarts[rank]+to), append(c.outStarts, c.outStarts[rank]+from)
	}
}

// pairDigest is added by a pair's sender and subtracted by its receiver. It is a bijection of bytes, so one
// wrong count always shows. Should several cancel, the receivers still check each part's size.
func pairDigest(from, to, bytes int) uint64 {
	mix := func(x uint64) uint64 {
		x = (x ^ x>>32) * 0x9e3779b97f4a7c15
		return (x ^ x>>29) * 0xd6e8feb86659fd93
	}
	return mix(mix(uint64(from)<<32|uint64(to)) + uint64(bytes))
}

func (e *Engine) digestOfAll(s *step) (sum uint64) {
	if !e.oneNode {
		return binary.LittleEndian.Uint64(e.board(s))
	}
	for local := range e.window.Ranks {
		sum += binary.LittleEndian.Uint64(e.posting(local, s))
	}
	return sum
}

// startExchange posts the parts. If the counts disagree it posts only the counts, so that the
// pair at fault can be named.
func (e *Engine) startExchange(s *step) {
	c, size := s.call, e.topology.Size()
	agreed := c.Kind != plan.AllToAll || e.digestOfAll(s) == 0
	c.unmatched, c.missing = !agreed, c.outStarts[size]
	for distance := range size {
		to := (e.rank + distance) % size // so that no rank is everybody's first
		part := c.In[c.inStarts[to]:c.inStarts[to+1]]
		packet := shm.Packet{Kind: shm.Part, ID: c.signature.Seq, Total: uint64(len(part))}
		own := c.outStarts[to+1] - c.outStarts[to]
		switch {
		case !agreed:
			packet.Kind = shm.Claim
			e.queue(c, to, packet, nil)
		case len(part) == 0:
		case to == e.rank && len(part) == own && c.Device == nil:
			c.missing -= copy(c.Out[c.outStarts[to]:], part)
		default:
			e.queue(c, to, packet, part)
		}
	}
	if !c.delivered() {
		e.post.exchanges++
	}
}

func (e *Engine) noteDelivery(c *call) {
	if c.Kind.Mailed() && c.delivered() {
		e.post.exchanges--
	}
}

// takePart returns false to leave a packet where it is, until this rank has its call's verdict too.
func (e *Engine) takePart(packet *shm.Packet, payload shm.Payload) bool {
	index := packet.ID - e.finished
	if index >= uint64(e.begun) || !e.calls.all()[index].Kind.Mailed() {
		e.corrupt("mail that nobody asked for")
		return false
	}
	c := e.calls.all()[index]
	if c.released == 0 {
		return false
	}
	part := c.Out[c.outStarts[packet.From]:c.outStarts[packet.From+1]]
	switch {
	case packet.Total != uint64(len(part)):
		e.pairMismatch(c.signature.Name(), packet, len(part), c.DType)
	case packet.Kind == shm.Part:
		if !e.unpack(c, packet, payload, part) {
			return false
		}
		c.missing -= int(packet.Length)
		e.noteDelivery(c)
	}
	return true
}
