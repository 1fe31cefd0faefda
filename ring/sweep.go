package ring

// A sweep takes log N rounds for any N, and no node sends more than its share. It follows the circulant pattern of Bruck's
// all-gather: a node that has the segments of the next few nodes gets the same from those as many places further on.
//
// Every frame is sent, however empty, and each waits for all that its node has been due to receive. So a node that has
// finished a sweep has heard from all others, directly or not, and has the verdict.

// segments gives the offset of each node's segment in the buffer, and for the number of nodes its end.
type segments func(node int) int

func evenly(bytes, element, nodes int) segments {
	return func(node int) int { return bytes / element * node / nodes * element }
}

// allWith gives one node the whole buffer.
func allWith(owner, bytes int) segments {
	return func(node int) int {
		if node > owner {
			return bytes
		}
		return 0
	}
}

// addSegments moves those of count nodes, from some places on. Outside a bulk step they take one frame, or two if they wrap
// round the buffer's end.
func (p *program) addSegments(action action, peer int, offset segments, places, count, after int) int {
	if p.step.Plan.Bulk {
		for place := places; place < places+count; place++ {
			p.addSegment(action, peer, offset, p.around(place))
		}
		return none
	}
	first := p.around(places)
	start, end, wrapped := offset(first), offset(min(first+count, p.nodes)), offset(max(first+count-p.nodes, 0))
	if wrapped == 0 {
		return p.add(action, peer, start, end, after)
	}
	if start < end {
		if last := p.add(action, peer, start, end, after); action != send {
			after = last
		}
	}
	return p.add(action, peer, 0, wrapped, after)
}

// spread gives every node all segments. last is the transfer that completes its own, and the result the one that completes all.
func (p *program) spread(offset segments, last int) int {
	have := 1
	for _, radix := range p.radices {
		ready := last
		for places := have; places < min(radix*have, p.nodes); places += have {
			count := min(have, p.nodes-places)
			p.addSegments(send, p.around(-places), offset, 0, count, ready)
			last = p.addSegments(store, p.around(places), offset, places, count, last)
		}
		have *= radix
	}
	return last
}

// combine is spread backwards: it leaves each node with the sum of its own segment, and returns the transfer that completes it.
func (p *program) combine(offset segments) int {
	last, have := none, p.reach()
	for i := len(p.radices) - 1; i >= 0; i-- {
		ready, end := last, min(have, p.nodes)
		have /= p.radices[i]
		for places := have; places < end; places += have {
			count := min(have, p.nodes-places)
			p.addSegments(send, p.around(places), offset, places, count, ready)
			if isLast := i == 0 && places+have >= end; isLast || !p.step.Plan.Bulk {
				last = p.addSegments(addAfter, p.around(-places), offset, 0, count, last)
				continue
			}
			for place := range count {
				p.addPartialSum(p.around(-places), offset, p.around(place))
			}
		}
	}
	if p.step.Memory != nil {
		p.verdict = p.writers[p.self]
	}
	return last
}

// deal gives each node its own segment from the root's buffer, over those links of combine that lead away from the root.
func (p *program) deal(offset segments, root int) int {
	last, have, place := none, p.reach(), p.around(-root)
	for i := len(p.radices) - 1; i >= 0; i-- {
		span := have
		have /= p.radices[i]
		switch {
		case place%span == 0:
			for places := have; places < min(span, p.nodes-place); places += have {
				p.addSegments(send, p.around(places), offset, places, min(have, p.nodes-place-places), last)
			}
		case place%have == 0:
			last = p.addSegments(store, p.around(-(place % span)), offset, 0, min(have, p.nodes-place), none)
		}
	}
	return last
}

// reach is the product of the radices, which is at least the number of nodes.
func (p *program) reach() int {
	product := 1
	for _, radix := range p.radices {
		product *= radix
	}
	return product
}
