package ring

import "github.com/ringd/ringd/internal/data/plan"

// circle moves a large chunk from neighbour to neighbour. Each byte is passed on as it arrives, which hides the many rounds.
func (p *program) circle(kind plan.Kind, offset segments, root int) {
	p.circles = kind != plan.Reduce
	switch bytes := offset(p.nodes); kind {
	case plan.Broadcast:
		p.chain(store, root, 1, bytes)
	case plan.Reduce:
		p.chain(addAfter, (root+p.nodes-1)%p.nodes, -1, bytes)
	case plan.AllGather:
		p.allGather(offset, none)
	case plan.ReduceScatter:
		p.reduceScatter(offset)
	default:
		p.allGather(offset, p.reduceScatter(offset))
	}
}

// chain passes the whole buffer from a first node to all others, in a direction round the ring.
func (p *program) chain(action action, first, direction, bytes int) {
	received := none
	if p.self != first {
		received = p.add(action, p.around(-direction), 0, bytes, none)
	}
	if p.around(direction) != first {
		p.add(send, p.around(direction), 0, bytes, received)
	}
}

// reduceScatter leaves each node with the sum of its own segment, and returns the transfer that completes it.
func (p *program) reduceScatter(offset segments) int {
	received := none
	for round := 1; round < p.nodes; round++ {
		p.addSegments(send, p.around(1), offset, -round, 1, received)
		received = p.addSegments(addBefore, p.around(-1), offset, -round-1, 1, none)
	}
	return received
}

// allGather passes each node's segment round the ring. A segment that arrives overwrites one that
// reduceScatter sent, which is safe because it contains what was sent.
func (p *program) allGather(offset segments, received int) {
	for round := range p.nodes - 1 {
		p.addSegments(send, p.around(1), offset, -round, 1, received)
		received = p.addSegments(store, p.around(-1), offset, -round-1, 1, none)
	}
}
