package mail

import (
	"slices"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// An exchange is an all-to-all, gather or scatter. The call's one step gives the verdict; then each part goes
// straight to the rank that wants it.

// Announce makes an exchange known before its verdict, which a quicker rank may have first. It returns this rank's
// share of a digest, whose sum over all ranks is zero if each pair agrees on its counts.
func (p *Post) Announce(t *Transfer, seq uint64) (digest uint64) {
	t.id, t.state = seq, gated
	p.exchanges = append(p.exchanges, t)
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

// Exchange posts the parts. If the counts disagree it posts only the counts, so that the pair at fault can be named.
func (p *Post) Exchange(t *Transfer, countsAgree bool) {
	size := p.topology.Size()
	t.state, t.missing = unmatched, buffer.Total(t.Out)
	if countsAgree {
		t.state = matched
	}
	if countsAgree && t.Watched {
		t.missing = 0
	}
	for distance := range size {
		to := (p.rank + distance) % size // so that no rank is everybody's first
		part := t.In[to]
		packet := shm.Packet{Kind: shm.Part, ID: t.id, Total: uint64(part.Len())}
		switch {
		case !countsAgree:
			packet.Kind = shm.Claim
			p.enqueue(t, to, packet, buffer.Buffer{})
		case part.Len() == 0 || t.Watched:
		case to == p.rank && part.Len() == t.Out[to].Len() && !part.OnDevice():
			t.missing -= copy(t.Out[to].Bytes(), part.Bytes())
		default:
			p.enqueue(t, to, packet, part)
		}
	}
	p.exchanges = slices.DeleteFunc(p.exchanges, (*Transfer).Done)
}

// takePart leaves a packet where it is, until this rank has its call's verdict too.
func (p *Post) takePart(from *partner, packet *shm.Packet) (bool, *wire.Fault) {
	t := p.exchange(packet.ID)
	if t == nil {
		return false, p.corrupt("mail that nobody asked for")
	}
	switch part := t.Out[packet.From]; {
	case t.state == gated:
		return false, nil
	case packet.Total != uint64(part.Len()):
		return false, p.mismatch(plan.Signature{Kind: t.Kind, Seq: t.id}.Name(), packet, part.Len(), t.DType)
	default:
		return p.fill(from, packet, t, part)
	}
}

// exchange returns the unfinished one with a sequence number, or nil.
func (p *Post) exchange(seq uint64) *Transfer {
	if index := slices.IndexFunc(p.exchanges, func(t *Transfer) bool { return t.id == seq }); index >= 0 {
		return p.exchanges[index]
	}
	return nil
}
