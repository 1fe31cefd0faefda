package ring

import "slices"

const (
	maxVector = 64
	// burstBytes bounds one write, so that the other direction gets its turn.
	burstBytes = 1 << 20
)

// transmit writes everything that is ready in one call, which fuses the frames of small steps.
func (p *Pump) transmit(peer *peer) bool {
	q := &peer.outgoing
	if q.idle() {
		return false
	}
	vector, budget, longest, lends := p.vector[:0], burstBytes, 0, false
	for i := q.head; i < len(q.items) && len(vector) <= maxVector-2 && budget > 0 && !lends; i++ {
		item := &q.items[i]
		t, allowed := item.transfer(), item.allowed()
		if allowed <= t.done || (t.lent && peer.lender != nil && i > q.head) {
			break
		}
		start := max(t.done-headerBytes, 0)
		end := min(allowed-headerBytes, start+budget)
		vector = append(vector, item.header.bytes()[min(t.done, headerBytes):], t.from[start:end])
		if end-start > longest && peer.packer != nil {
			longest = end - start
			peer.packer.Expect(item.step.Plan.OnLinks())
		}
		lends = t.lent && peer.lender != nil
		budget -= end - start
		if end < len(t.from) {
			break
		}
	}
	var sent int
	var err error
	switch {
	case len(vector) == 0:
		return false
	case lends:
		sent, err = peer.lender.Lend(vector[0], vector[1])
	default:
		sent, err = peer.link.Send(vector)
	}
	clear(vector)
	if err != nil {
		p.fail(peer, q, err)
	}
	peer.sent += sent
	for rest := sent; rest > 0; {
		head := q.head
		rest = q.advance(rest)
		if peer.rdma != nil && q.head > head {
			step := q.items[head].step
			step.unfinished++
			peer.unconfirmed = append(peer.unconfirmed, sentTransfer{step, peer.sent - rest})
		}
	}
	return sent > 0
}

// confirm lets the steps finish whose bytes have arrived. Until then, this rank's exit would lose them.
func (p *Pump) confirm(peer *peer) bool {
	if len(peer.unconfirmed) == 0 {
		return false
	}
	left, err := peer.rdma.Unconfirmed()
	count := 0
	for ; count < len(peer.unconfirmed) && peer.unconfirmed[count].end <= peer.sent-left; count++ {
		peer.unconfirmed[count].step.unfinished--
	}
	peer.unconfirmed = slices.Delete(peer.unconfirmed, 0, count)
	if err != nil && len(peer.unconfirmed) > 0 {
		p.network.Broken(peer.node, peer.unconfirmed[0].step.Signature.Seq, err)
		peer.outgoing.broken, peer.unconfirmed = true, nil
	}
	return count > 0
}
