package mail

import (
	"slices"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// An exchange is an all-to-all, gather or scatter. Each part goes straight to the rank that wants it. Its start leaves at once,
// and waits in its channel until that rank has the verdict. In a pairwise exchange even an empty part is sent, and so a rank has
// the verdict when it has seen the start of each. Otherwise the call's step gives it.

// copyBytes is how much of its own part a rank copies in one turn, so that the channels stay busy meanwhile.
const copyBytes = 256 << 10

// exchange is what the post knows of the oldest one.
type exchange struct {
	*Transfer
	// partners holds those that it sends to or hears from.
	partners []*partner
	// hearsAll says that empty parts travel too. unheard counts those of which nothing has been seen.
	hearsAll bool
	unheard  int
	// hasSentRest says that the parts have been posted whole.
	hasSentRest bool
	// digest sums the shares that are known. uncopied counts the bytes at the end of this rank's own part.
	digest   uint64
	uncopied int
}

// Digest returns a number whose sum over all ranks is zero if each pair agrees on its counts.
func (p *Post) Digest(t *Transfer) (digest uint64) {
	for rank := range p.topology.Size() {
		digest += pairDigest(p.rank, rank, t.In[rank].Len()) - pairDigest(rank, p.rank, t.Out[rank].Len())
	}
	return digest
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

// Exchange queues a call. All ranks must queue theirs in the same order.
func (p *Post) Exchange(t *Transfer) {
	t.id, t.state, t.missing = t.Signature.Seq, gated, buffer.Total(t.Out)
	t.unsent++ // so that it is not Done before it has left the queue
	if t.Watched {
		t.missing = 0
	}
	p.exchanges.Push(t)
	if p.exchanges.Len() == 1 {
		p.open(t)
	}
}

// Verdict tells an exchange that is not pairwise that all signatures agree, and whether the counts do.
func (t *Transfer) Verdict(countsAgree bool) {
	t.state = unmatched
	if countsAgree {
		t.state = matched
	}
}

func (p *Post) open(t *Transfer) {
	x := &p.oldest
	*x = exchange{Transfer: t, partners: x.partners[:0], hearsAll: t.Pairwise}
	if t.Pairwise {
		x.digest = p.Digest(t)
	}
	p.postParts(func(part buffer.Buffer) bool { return t.Pairwise || (part.Len() > 0 && !t.Watched) })
	if p.keepsOwn() && !t.Watched {
		x.uncopied = t.In[p.rank].Len()
	}
}

// keepsOwn reports whether this rank's part for itself needs no channel.
func (p *Post) keepsOwn() bool {
	in, out := p.oldest.In[p.rank], p.oldest.Out[p.rank]
	return in.Len() == out.Len() && (in.Len() == 0 || !in.OnDevice())
}

// postParts sends, and starts to expect, those parts of the oldest exchange that travel.
func (p *Post) postParts(travels func(part buffer.Buffer) bool) {
	x, size := &p.oldest, p.topology.Size()
	for distance := range size {
		rank := (p.rank + distance) % size // so that no rank is everybody's first
		in, out := x.In[rank], x.Out[rank]
		if (distance == 0 && p.keepsOwn()) || (!travels(in) && !travels(out)) {
			continue
		}
		other := p.partner(&p.exchangers, rank)
		x.partners = append(x.partners, other)
		if travels(in) {
			p.postPart(other, 0, x.startBytes(in))
		}
		if travels(out) {
			other.due, other.isHeard = other.due+1, false
			x.unheard++
		}
	}
}

// startBytes is how much of a part leaves before the verdict. A socket must be able to take it while its reader is late, or
// the connection could not be ended, and a device's data would hold the staging that all channels share.
func (x *exchange) startBytes(part buffer.Buffer) int {
	switch {
	case x.Watched || part.OnDevice():
		return 0
	case x.Pairwise:
		return min(part.Len(), remoteEagerBytes)
	}
	return min(part.Len(), eagerBytes) // there may be thousands
}

func (p *Post) postPart(to *partner, start, end int) {
	x, data := &p.oldest, buffer.Buffer{}
	s, part := x.Signature, x.In[to.rank]
	if start < end {
		data = part.Slice(start, end-start)
	}
	p.enqueue(x.Transfer, to, shm.Packet{Kind: shm.Part, Tag: int64(x.digest), Total: uint64(part.Len()), Offset: uint64(start),
		ID: s.Seq, Count: s.Count, Root: s.Root, Call: s.Kind, Flags: s.Flags}, data)
}

func (p *Post) advanceExchange(moved *bool) *wire.Fault {
	x := &p.oldest
	if x.state == unmatched && !x.hearsAll {
		// The counts disagree. The parts that have not been sent say how long they are, so that the pair at fault can be named.
		x.hearsAll = true
		p.postParts(func(part buffer.Buffer) bool { return part.Len() == 0 || x.Watched })
	}
	if x.state == matched && !x.hasSentRest {
		x.hasSentRest = true
		for _, other := range x.partners {
			if part := x.In[other.rank]; x.startBytes(part) < part.Len() {
				p.postPart(other, x.startBytes(part), part.Len())
			}
		}
	}
	if fault := p.trade(x.partners, p.takePart, moved); fault != nil {
		return fault
	}
	if x.Pairwise && x.state == gated && x.unheard == 0 {
		x.Verdict(x.digest == 0)
		*moved = true
		return p.advanceExchange(moved)
	}
	if x.state == matched && x.uncopied > 0 {
		own, copied := x.In[p.rank].Bytes(), min(x.uncopied, copyBytes)
		start := len(own) - x.uncopied
		x.Out[p.rank].StoreOnce(start, own[start:][:copied], len(own))
		x.uncopied, x.missing, *moved = x.uncopied-copied, x.missing-copied, true
	}
	if !x.hasSentRest || x.unsent > 1 || x.uncopied > 0 || slices.ContainsFunc(x.partners, func(other *partner) bool { return other.due > 0 }) {
		return nil
	}
	x.unsent, x.Transfer, *moved = 0, nil, true
	p.exchanges.Pop()
	if p.exchanges.Len() > 0 {
		p.open(p.exchanges.All()[0])
	}
	return nil
}

// takePart only looks at a part's first packet, until there is a verdict.
func (p *Post) takePart(from *partner) (bool, *wire.Fault) {
	x := &p.oldest
	if from.due == 0 || x.Mismatch != nil || (x.state != matched && (from.isHeard || !x.hearsAll)) {
		return false, nil
	}
	packet, fault := p.peek(from)
	if packet == nil {
		return false, fault
	}
	if packet.Kind != shm.Part {
		return p.takeReceipt(from, packet)
	}
	part := x.Out[from.rank]
	x.Mismatch = p.compare(packet, part)
	if x.Mismatch != nil {
		return true, nil
	}
	isNew := !from.isHeard
	if isNew {
		from.isHeard, x.unheard = true, x.unheard-1
		if from.rank != p.rank {
			x.digest += uint64(packet.Tag)
		}
	}
	if x.state != matched {
		return true, nil
	}
	moved, isTaken, fault := p.fill(from, packet, x.Transfer, part)
	if isTaken && packet.Offset+uint64(packet.Length) == packet.Total {
		from.due--
	}
	return moved || isNew, fault
}

// compare returns a fault if a packet belongs to another call than the oldest exchange, or to a part of another length.
func (p *Post) compare(packet *shm.Packet, part buffer.Buffer) *wire.Fault {
	own := p.oldest.Signature
	if theirs := packet.Signature(); theirs != *own {
		return p.layout.Mismatch(int(packet.From), theirs, p.rank, *own)
	}
	if packet.Total != uint64(part.Len()) {
		return p.mismatch(own.Name(), packet, part.Len(), own.DType)
	}
	return nil
}

func (p *Post) takeReceipt(from *partner, packet *shm.Packet) (bool, *wire.Fault) {
	if (packet.Kind != shm.Receipt && packet.Kind != shm.Confirmation) || packet.Length > 0 || packet.ID != p.oldest.id {
		return false, p.corrupt("mail that nobody asked for")
	}
	if outcome, err := from.Take(packet, buffer.Buffer{}); outcome != Done {
		return outcome == Moved, p.failed(from, nil, err)
	}
	return true, p.settleLoan(from, packet, p.oldest.Transfer)
}
