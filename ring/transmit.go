package ring

const (
	maxVector = 64
	// burstBytes bounds one write, so that the other direction gets its turn.
	burstBytes = 256 << 10
)

// transmit writes everything that is ready in one call, which fuses the frames of small steps.
func (p *Pump) transmit(peer *peer) bool {
	q := &peer.outgoing
	peer.full = false
	if q.idle() {
		return false
	}
	vector, budget := p.vector[:0], burstBytes
	for i := q.head; i < len(q.items) && len(vector) <= maxVector-2 && budget > 0; i++ {
		item := &q.items[i]
		t, allowed := item.transfer(), item.allowed()
		if allowed <= t.done {
			break
		}
		if t.done < headerBytes {
			vector = append(vector, item.header.bytes()[t.done:])
		}
		start := t.start + max(t.done-headerBytes, 0)
		end := min(t.start+allowed-headerBytes, start+budget)
		if start < end {
			vector = append(vector, item.step.Data[start:end])
		}
		if budget -= end - start; end < t.end {
			break
		}
	}
	if len(vector) == 0 {
		return false
	}
	sent, err := peer.link.Send(vector)
	if err != nil {
		p.fail(peer, q, err)
	}
	peer.full = sent == 0
	for rest := sent; rest > 0; {
		rest = q.advance(rest)
	}
	return sent > 0
}
