package ring

import "github.com/ringd/ringd/internal/data/plan"

// hubs runs a very small call in two rounds. All nodes send to the first two, which both add in node order, and each answers
// half of them. With two, that takes about as many messages as doubling, and one would be twice as long in answering.
func (p *program) hubs(kind plan.Kind, bytes, root int) {
	const hubs = 2
	bytesIf := func(isNeeded bool) int {
		if isNeeded {
			return bytes
		}
		return 0
	}
	gives := func(node int) int { return bytesIf(kind != plan.Broadcast || node == root) }
	takes := func(node int) int { return bytesIf(kind == plan.AllReduce || (node == root) == (kind == plan.Reduce)) }

	last := none
	for hub := range hubs {
		if hub != p.self {
			last = p.add(send, hub, 0, gives(p.self), last)
		}
	}
	if p.self >= hubs {
		p.add(store, p.self%hubs, 0, takes(p.self), last)
		return
	}
	for node := range p.nodes {
		switch {
		case node == p.self:
		case kind == plan.Broadcast:
			last = p.add(store, node, 0, gives(node), last)
		default:
			last = p.add(p.inNodeOrder(node), node, 0, gives(node), last)
		}
	}
	for node := p.self + hubs; node < p.nodes; node += hubs {
		p.add(send, node, 0, takes(node), last)
	}
}
