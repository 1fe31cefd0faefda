// Package ring runs collectives between nodes. It knows nothing of sockets.
//
// Each step becomes a program: a list of transfers over one buffer. A Pump runs many programs at once
// over non-blocking links.
package ring

import (
	"github.com/ringd/ringd/internal/data/kernel"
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
	// local stands for arithmetic that writes the range, so that sends can follow it.
	local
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
	// from is what a send or fold reads, and to what is written.
	from, to []byte
	// lent says that a send needs no copy.
	lent bool
	// divisor is set in the fold that completes an average.
	divisor int
}

// program builds a node's transfers for one step. Two nodes list the transfers between them in the
// same order, so a link never has to buffer a frame that came early.
type program struct {
	self, nodes int
	radices     []int
	oneRound    [1]int
	transfers   []transfer
	step        *Step
	// data is what the transfers cover. That is the step's Data, unless it has a rounder.
	data []byte
	// rounder is kept from step to step. saved counts the bytes that rounding has kept from being sent.
	rounder *rounder
	saved   int
	// writers has, in a bulk step, the transfer that last wrote each node's segment.
	writers []int
	// verdict is the transfer after which a bulk step may write to the caller's memory, if it must wait for one.
	verdict int
	// divisor is for the fold that completes this node's segment.
	divisor int
}

func (p *program) add(action action, peer, start, end, after int) int {
	data := p.data[start:end]
	p.transfers = append(p.transfers, transfer{action: action, peer: peer, start: start, end: end, after: after, from: data, to: data})
	return len(p.transfers) - 1
}

func (p *program) build(t *plan.Topology, step *Step) {
	*p = program{self: t.Self, nodes: t.Nodes(), radices: t.Radices, transfers: p.transfers[:0], step: step, data: step.Data,
		rounder: p.rounder, writers: p.writers[:0], verdict: none}
	bytes, root := len(step.Data), t.NodeOf[step.Signature.Root]
	offset, piece := evenly(bytes, step.Plan.Carried.Size(), p.nodes), bytes/step.Plan.Pieces
	if step.Plan.Pieces > 1 {
		offset = func(node int) int { return t.First[node] * piece }
	}
	if step.Plan.Closes(step.Chunk) {
		p.closing()
		return
	}
	if step.Memory != nil && step.Plan.DividesInLastFold() {
		p.divisor = t.Size()
	}
	if step.Plan.Rounding != kernel.Exact {
		if step.Plan.Pieces == 1 {
			offset = inBlocks(bytes, p.nodes)
		}
		p.round(offset, root)
		return
	}
	if step.Plan.OneRound {
		p.oneRound[0] = p.nodes
		p.radices = p.oneRound[:]
	}
	if step.Plan.Bulk {
		p.beginBulk(step.Chunk == 0 || t.Lanes > 1)
	}
	switch kind, algorithm := step.Plan.Kind, step.Plan.Algorithm; {
	case algorithm == plan.Doubling:
		p.double(bytes, none)
	case algorithm == plan.Hubs:
		p.hubs(kind, bytes, root)
	case algorithm == plan.Ring:
		p.circle(kind, offset, root)
	case algorithm == plan.Split && kind == plan.Broadcast:
		p.spread(offset, p.deal(offset, root))
	case algorithm == plan.Split:
		p.spread(offset, p.combine(offset))
	case kind == plan.AllGather:
		p.spread(offset, none)
	case kind == plan.ReduceScatter:
		p.combine(offset)
	case kind == plan.Broadcast:
		p.spread(allWith(root, bytes), none)
	default:
		p.combine(allWith(root, bytes))
	}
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
