package engine

import (
	"encoding/binary"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
)

// An exchange is an all-to-all, gather or scatter. Its one step gives the verdict; then each part goes
// straight to the rank that wants it.

// prepareExchange works out which bytes go to and come from each rank.
func (e *Engine) prepareExchange(c *call) {
	size := e.topology.Size()
	c.inParts = e.split(c.inParts[:0], c, c.In, c.InPieces, c.InCounts, c.Kind == plan.Gather)
	c.outParts = e.split(c.outParts[:0], c, c.Out, c.OutPieces, c.OutCounts, c.Kind == plan.Scatter)
	c.digest, c.unmatched = 0, true
	for rank := range size {
		c.digest += pairDigest(e.rank, rank, len(c.inParts[rank])) - pairDigest(rank, e.rank, len(c.outParts[rank]))
	}
}

// split appends each rank's part of one side of an exchange. With rootOnly, all of it is the root's.
func (e *Engine) split(parts [][]byte, c *call, whole []byte, listed [][]byte, counts []int, rootOnly bool) [][]byte {
	size := e.topology.Size()
	for rank := range size {
		var part []byte
		switch {
		case rootOnly:
			if rank == c.Root {
				part = whole
			}
		case counts != nil:
			bytes := counts[rank] * c.DType.Size()
			part, whole = whole[:bytes], whole[bytes:]
		case c.Kind == plan.AllToAll || e.rank == c.Root:
			part = pieceOf(whole, listed, rank, size)
		}
		parts = append(parts, part)
	}
	return parts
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
	c.unmatched, c.missing = !agreed, totalBytes(nil, c.outParts)
	for distance := range size {
		to := (e.rank + distance) % size // so that no rank is everybody's first
		part := c.inParts[to]
		packet := shm.Packet{Kind: shm.Part, ID: c.signature.Seq, Total: uint64(len(part))}
		switch {
		case !agreed:
			packet.Kind = shm.Claim
			e.queue(c, to, packet, nil)
		case len(part) == 0:
		case to == e.rank && len(part) == len(c.outParts[to]) && c.Device == nil:
			c.missing -= copy(c.outParts[to], part)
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
	part := c.outParts[packet.From]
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
