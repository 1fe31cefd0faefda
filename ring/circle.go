package ring

import "github.com/ringd/ringd/internal/data/plan"

// circle moves a large chunk from neighbour to neighbour. Each byte is passed on as it arrives, which hides the many rounds.
func (p *program) circle(kind plan.Kind, offset segments, root int) {
	switch whole := allWith(0, offset(p.nodes)); kind {
	case plan.Broadcast:
		p.chain(store, root, 1, whole)
	case plan.Reduce:
		p.chain(addAfter, (root+p.nodes-1)%p.nodes, -1, whole)
	case plan.AllGather:
		p.pass(store, offset, 0)
	case plan.ReduceScatter:
		p.pass(addBefore, offset, -1)
	default:
		// A segment that arrives in the second pass overwrites one that was sent, which is safe because it contains what was sent.
		p.pass(addBefore, offset, -1)
		p.pass(store, offset, 0)
	}
}

// chain passes the first segment from a first node to all others, in a direction round the ring.
func (p *program) chain(action action, first, direction int, offset segments) {
	if p.self != first {
		p.addSegment(action, p.around(-direction), offset, 0)
	}
	if p.around(direction) != first {
		p.addSegment(send, p.around(direction), offset, 0)
	}
}

// pass takes all segments once round the ring. Each node starts with that of the node some places on.
func (p *program) pass(action action, offset segments, places int) {
	for round := range p.nodes - 1 {
		p.addSegment(send, p.around(1), offset, p.around(places-round))
		p.addSegment(action, p.around(-1), offset, p.around(places-round-1))
	}
}
