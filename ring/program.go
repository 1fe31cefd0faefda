// Package ring runs collectives between nodes. It knows nothing of sockets.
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
	// fresh says that no earlier transfer has written the range. from is what a send or fold reads, and to what is written.
	fresh    bool
	from, to []byte
	// lent says that a send needs no copy.
	lent bool
}

// program builds a node's transfers for one step. Two nodes list the transfers between them in the
// same order, so a link never has to buffer a frame that came early.
type program struct {
	self, nodes int
	transfers   []transfer
	// circles says that all data goes to the next node of the ring.
	circles, folded bool
}

func (p *program) add(action action, peer, start, end, after int) int {
	fresh := after == none
	if action >= addAfter {
		fresh, p.folded = p.circles || !p.folded, true
	}
	p.transfers = append(p.transfers, transfer{action: action, peer: peer, start: start, end: end, after: after, fresh: fresh})
	return len(p.transfers) - 1
}

const (
	// doublingBytes bounds a chunk times its rounds, if all of it is sent in each. Beyond that, twice the rounds cost less.
	doublingBytes = 256 << 10
	// lendBytes is the shortest send for which a copy costs more than lending its pages.
	lendBytes = 32 << 10
	// treeBytes is where a tree's short depth stops being worth its root's extra sends.
	treeBytes = 32 << 10
)

func (p *program) build(t *plan.Topology, step *Step) {
	*p = program{self: t.Self, nodes: t.Nodes(), transfers: p.transfers[:0]}
	bytes, element := len(step.Data), step.Plan.Carried.Size()
	root := t.NodeOf[step.Signature.Root]
	piece := bytes / step.Plan.Pieces
	seats := func(node int) (int, int) { return t.First[node] * piece, t.First[node+1] * piece }
	switch kind, ringed := step.Plan.Kind, step.Plan.Ringed(); {
	case bytes == 0 && step.Plan.Closes(step.Chunk):
		p.closing()
	case bytes == 0:
		p.logStep(0, element, false, none)
	case kind == plan.Broadcast:
		p.broadcast(root, bytes)
	case kind == plan.Reduce:
		p.reduce(root, bytes)
	case kind == plan.AllGather:
		p.allGather(seats, none)
	case kind == plan.ReduceScatter:
		p.reduceScatter(seats)
	case !ringed && bytes*doublingRounds(p.nodes) <= doublingBytes:
		p.logStep(bytes, element, false, none)
	case !ringed && !plan.RingPays(bytes, p.nodes):
		p.logStep(bytes, element, true, none)
	default:
		segments := func(node int) (int, int) {
			count := bytes / element
			return count * node / p.nodes * element, count * (node + 1) / p.nodes * element
		}
		p.allGather(segments, p.reduceScatter(segments))
	}
	for i := range p.transfers {
		p.locate(&p.transfers[i], step)
	}
}

// locate finds a transfer's memory, and decides whether a send may lend it.
//
// Lent memory must stay as it is until the next node has read it. Within a step, only what depends on that is written
// over it. After the step, the caller's memory stays until the closing step, and Data until the end of the next step.
func (p *program) locate(t *transfer, step *Step) {
	t.from = step.Data[t.start:t.end]
	t.to = t.from
	isCallers := false
	if step.Memory != nil && t.start < t.end {
		t.from, t.to = step.Memory.Range(t.start, t.end)
		isCallers = t.fresh || step.Plan.Kind == plan.AllGather || step.Plan.Kind == plan.Broadcast
		if !t.fresh {
			t.from = t.to
		}
	}
	t.lent = step.Lend && step.Plan.Lends() && t.action == send && t.end-t.start >= lendBytes && p.circles &&
		(step.Plan.Ringed() || (isCallers && step.Plan.Kind != plan.AllReduce))
}

// closing ends a call that has lent its memory. Each node sends an empty frame behind its data, and the next node
// answers it with a receipt. A barrier follows the receipts. When it ends, all data has been read, and its senders were
// still in the call at the time, so none had changed it.
func (p *program) closing() {
	p.add(send, p.around(1), 0, 0, none)
	p.add(send, p.around(-1), 0, 0, p.add(store, p.around(-1), 0, 0, none))
	p.logStep(0, 1, false, p.add(store, p.around(1), 0, 0, none))
}

// around is the node a number of places further round the ring.
func (p *program) around(places int) int { return ((p.self+places)%p.nodes + p.nodes) % p.nodes }

// reduceScatter leaves each node with the sum of its own segment, and returns the transfer that completes it.
func (p *program) reduceScatter(segment func(node int) (start, end int)) int {
	received := none
	p.circles = true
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
	p.circles = true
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
func (p *program) logStep(bytes, element int, halve bool, last int) {
	core := 1 << (bits.Len(uint(p.nodes)) - 1)
	paired := 2 * (p.nodes - core)
	if p.self < paired && p.self%2 == 1 {
		p.add(store, p.self-1, 0, bytes, p.add(send, p.self-1, 0, bytes, last))
		return
	}
	place := p.self - paired/2
	if p.self < paired {
		last, place = p.add(addAfter, p.self+1, 0, bytes, last), p.self/2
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
	p.circles = bytes > treeBytes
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
