// Package ring runs collectives between nodes. It knows nothing of sockets.
//
// Each step becomes a program: a list of transfers over one buffer. A Pump runs many programs at once
// over non-blocking links.
package ring

import (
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
	radices     []int
	transfers   []transfer
	// circles says that all data goes to the next node of the ring.
	circles bool
}

func (p *program) add(action action, peer, start, end, after int) int {
	p.transfers = append(p.transfers, transfer{action: action, peer: peer, start: start, end: end, after: after, fresh: after == none || action >= addAfter})
	return len(p.transfers) - 1
}

// lendBytes is the shortest send for which a copy costs more than lending its pages.
const lendBytes = 32 << 10

func (p *program) build(t *plan.Topology, step *Step) {
	*p = program{self: t.Self, nodes: t.Nodes(), radices: t.Radices, transfers: p.transfers[:0]}
	bytes, root := len(step.Data), t.NodeOf[step.Signature.Root]
	offset, piece := evenly(bytes, step.Plan.Carried.Size(), p.nodes), bytes/step.Plan.Pieces
	if step.Plan.Pieces > 1 {
		offset = func(node int) int { return t.First[node] * piece }
	}
	switch kind := step.Plan.Kind; {
	case bytes == 0 && step.Plan.Closes(step.Chunk):
		p.closing()
	case bytes == 0:
		p.double(0, none)
	case step.Plan.Bulk():
		p.circle(kind, offset, root)
	case kind == plan.AllGather:
		p.spread(offset, none)
	case kind == plan.ReduceScatter:
		p.combine(offset)
	case t.SplitPays(kind, bytes) && kind == plan.Broadcast:
		p.spread(offset, p.deal(offset, root))
	case t.SplitPays(kind, bytes):
		p.spread(offset, p.combine(offset))
	case kind == plan.Broadcast:
		p.spread(allWith(root, bytes), none)
	case kind == plan.Reduce:
		p.combine(allWith(root, bytes))
	default:
		p.double(bytes, none)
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
	p.double(0, p.add(store, p.around(1), 0, 0, none))
}

// around is the node a number of places further round the ring.
func (p *program) around(places int) int { return ((p.self+places)%p.nodes + p.nodes) % p.nodes }
