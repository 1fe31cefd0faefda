// Package ring runs collectives between nodes. It is the daemon's, and knows nothing of sockets.
//
// Each step becomes a program: a list of transfers over one buffer. A Pump runs many programs at once
// over non-blocking links.
package ring

import (
	"math/bits"

	"github.com/ringd/ringd/internal/data/plan"
)

type action uint8

const (
	send action = iota
	// store overwrites the range with what arrives.
	store
	// addAfter and addBefore fold what arrives into the range, as the right or the left operand.
	addAfter
	addBefore
)

// none is the predecessor of a transfer that waits for nothing.
const none = -1

// transfer moves one range of the step's buffer to or from one peer.
type transfer struct {
	action     action
	peer       int
	start, end int
	// after is the transfer that must come first. If both cover the same range, this one may follow it
	// byte by byte; otherwise it waits for its end.
	after int
	// done counts the bytes moved, the frame's header included.
	done int
}

// program builds a node's transfers for one step. Two nodes list the transfers between them in the
// same order, so a link never has to buffer a frame that came early.
type program struct {
	self, nodes int
	transfers   []transfer
}

func (p *program) add(action action, peer, start, end, after int) int {
	p.transfers = append(p.transfers, transfer{action: action, peer: peer, start: start, end: end, after: after})
	return len(p.transfers) - 1
}

const (
	// doublingBytes bounds a chunk times its rounds, if all of it is sent in each. Beyond that, twice the rounds cost less.
	doublingBytes = 256 << 10
	// ringSegmentBytes is the segment below which the ring's 2N rounds cost more than halving's uneven load.
	ringSegmentBytes = 64 << 10
	// treeBytes is where a tree's short depth stops being worth its root's extra sends.
	treeBytes = 32 << 10
)

func (p *program) build(t *plan.Topology, step *Step) {
	p.self, p.nodes, p.transfers = t.Self, t.Nodes(), p.transfers[:0]
	bytes, element := len(step.Data), step.Plan.Carried.Size()
	root := t.NodeOf[step.Signature.Root]
	piece := bytes / step.Plan.Pieces
	seats := func(node int) (int, int) { return t.First[node] * piece, t.First[node+1] * piece }
	switch kind := step.Plan.Kind; {
	case bytes == 0:
		p.logStep(0, element, false)
	case kind == plan.Broadcast:
		p.broadcast(root, bytes)
	case kind == plan.Reduce:
		p.reduce(root, bytes)
	case kind == plan.AllGather:
		p.allGather(seats, none)
	case kind == plan.ReduceScatter:
		p.reduceScatter(seats)
	case bytes*doublingRounds(p.nodes) <= doublingBytes:
		p.logStep(bytes, element, false)
	case p.nodes > 3 && bytes/p.nodes < ringSegmentBytes:
		p.logStep(bytes, element, true)
	default:
		segments := func(node int) (int, int) {
			count := bytes / element
			return count * node / p.nodes * element, count * (node + 1) / p.nodes * element
		}
		p.allGather(segments, p.reduceScatter(segments))
	}
}

// around is the node a number of places further round the ring.
func (p *program) around(places int) int { return ((p.self+places)%p.nodes + p.nodes) % p.nodes }

// reduceScatter leaves each node with the sum of its own segment, and returns the transfer that completes it.
func (p *program) reduceScatter(segment func(node int) (start, end int)) int {
	received := none
	for round := 1; round < p.nodes; round++ {
		start, end := segment(p.around(-round))
		p.add(send, p.around(1), start, end, received)
		start, end = segment(p.around(-round - 1))
		received = p.add(addBefore, p.around(-1), start, end, none)
	}
	return received
}

// allGather passes each node's segment round the ring. A segment that arrives overwrites one that
// reduceScatter sent, which is safe because it contains what was sent.
func (p *program) allGather(segment func(node int) (start, end int), received int) {
	for round := range p.nodes - 1 {
		start, end := segment(p.around(-round))
		p.add(send, p.around(1), start, end, received)
		start, end = segment(p.around(-round - 1))
		received = p.add(store, p.around(-1), start, end, none)
	}
}

// doublingRounds counts the transfers in a row when logStep does not halve.
func doublingRounds(nodes int) int {
	if nodes&(nodes-1) != 0 {
		return bits.Len(uint(nodes)) + 1
	}
	return bits.Len(uint(nodes)) - 1
}

// logStep is an all-reduce among a power of two of nodes. Each node beyond that number hands its data
// to a neighbour first, and gets the result back.
func (p *program) logStep(bytes, element int, halve bool) {
	core := 1 << (bits.Len(uint(p.nodes)) - 1)
	paired := 2 * (p.nodes - core)
	if p.self < paired && p.self%2 == 1 {
		p.add(store, p.self-1, 0, bytes, p.add(send, p.self-1, 0, bytes, none))
		return
	}
	last, place := none, p.self-paired/2
	if p.self < paired {
		last, place = p.add(addAfter, p.self+1, 0, bytes, none), p.self/2
	}
	node := func(place int) int { return place + min(place, paired/2) }
	if halve {
		last = p.halveAndDouble(place, core, node, 1, 0, bytes, element, last)
	} else {
		for distance := 1; distance < core; distance *= 2 {
			peer := node(place ^ distance)
			last = p.add(p.inNodeOrder(peer), peer, 0, bytes, p.add(send, peer, 0, bytes, last))
		}
	}
	if p.self < paired {
		p.add(send, p.self+1, 0, bytes, last)
	}
}

// inNodeOrder makes two partners compute the same bits.
func (p *program) inNodeOrder(peer int) action {
	if peer < p.self {
		return addBefore
	}
	return addAfter
}

// halveAndDouble gives half of a range away, sums the other half among the remaining partners, and swaps results.
func (p *program) halveAndDouble(place, core int, node func(int) int, distance, start, end, element, last int) int {
	if distance == core {
		return last
	}
	peer := node(place ^ distance)
	middle := start + (end-start)/element/2*element
	keepStart, keepEnd, giveStart, giveEnd := start, middle, middle, end
	if place&distance != 0 {
		keepStart, keepEnd, giveStart, giveEnd = middle, end, start, middle
	}
	p.add(send, peer, giveStart, giveEnd, last)
	last = p.add(p.inNodeOrder(peer), peer, keepStart, keepEnd, last)
	last = p.halveAndDouble(place, core, node, 2*distance, keepStart, keepEnd, element, last)
	p.add(send, peer, keepStart, keepEnd, last)
	return p.add(store, peer, giveStart, giveEnd, last)
}

// family gives this node's parent and children, counted from the root: in a binomial tree for small
// chunks, and in a chain, where every link carries the data once, for large ones.
func (p *program) family(root, bytes int, children []int) (int, []int) {
	place := p.around(-root)
	absolute := func(place int) int { return (place + root) % p.nodes }
	parent, widest := place-1, 1
	if bytes <= treeBytes {
		parent, widest = place&(place-1), (place&-place)/2
		if place == 0 {
			widest = p.nodes
		}
	}
	for distance := 1; distance <= widest && place+distance < p.nodes; distance *= 2 {
		children = append(children, absolute(place+distance))
	}
	if place == 0 {
		return none, children
	}
	return absolute(parent), children
}

func (p *program) broadcast(root, bytes int) {
	var room [16]int
	parent, children := p.family(root, bytes, room[:0])
	received := none
	if parent != none {
		received = p.add(store, parent, 0, bytes, none)
	}
	for _, child := range children {
		p.add(send, child, 0, bytes, received)
	}
}

func (p *program) reduce(root, bytes int) {
	var room [16]int
	parent, children := p.family(root, bytes, room[:0])
	last := none
	for _, child := range children {
		last = p.add(addAfter, child, 0, bytes, last)
	}
	if parent != none {
		p.add(send, parent, 0, bytes, last)
	}
}
