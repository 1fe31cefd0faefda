package ring

import (
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
)

// Link is a byte stream to one node. Both methods return 0 and no error when they would block.
type Link interface {
	Send(buffers [][]byte) (int, error)
	Receive(buffers [][]byte) (int, error)
}

// Lender is a Link that can send without a copy.
type Lender interface {
	// Lend is Send, except that the link may read data at any time until the other end has received it. Once a part of
	// data has been offered, the rest is offered to Lend too.
	Lend(header, data []byte) (int, error)
}

// Packer is a Link that may shrink floats. What it has not counted as sent must be offered again, unchanged.
type Packer interface {
	// Expect gives the type of the data that is offered next.
	Expect(kernel.DType)
}

// RDMALink is a Link whose bytes arrive in this process's memory, and are lost with their sender until they have.
type RDMALink interface {
	// View shows the start of what has arrived, where it lies: all of it, or at least 64 bytes. An error follows those bytes.
	View() ([]byte, error)
	// Consume gives the first bytes of a view up.
	Consume(bytes int)
	// Unconfirmed is how many of the bytes that Send has counted may not have arrived yet.
	Unconfirmed() (int, error)
}

// Memory keeps a step's chunk elsewhere than in Data.
type Memory interface {
	// Range locates some bytes of the chunk: this node's part, and where sums and results go. They may be the same.
	// In an all-gather or reduce-scatter the bytes are one node's.
	Range(start, end int) (own, result []byte)
}

// Network gives a Pump its links.
type Network interface {
	// Link returns nil until the node is connected.
	Link(node int) Link
	// Broken reports why a call cannot go on over a link. Earlier calls still finish.
	Broken(node int, seq uint64, err error)
}

// Step is one chunk of a call. Data holds this node's part on entry, and the result once the step has finished.
type Step struct {
	Number    uint64
	Signature plan.Signature
	Plan      plan.Plan
	Chunk     int
	Data      []byte
	// Memory, if set, stands in for Data in a bulk step. Data's length still counts, and it holds sums that precede the verdict.
	Memory Memory
	// Lend lets a large call send without copying. Each step's Data must then stay as it is until the next has finished.
	Lend bool
	// Carry, if set, keeps a rounded step's errors until the same chunk comes again. It starts empty.
	Carry *[]byte
}

type running struct {
	Step
	program
	// unfinished counts the transfers over links. isComputing says that a rounded step has arithmetic left.
	unfinished  int
	isComputing bool
}

// pending is a transfer in a link's queue.
type pending struct {
	step   *running
	index  int
	header header
}

func (p *pending) transfer() *transfer { return &p.step.transfers[p.index] }

// allowed says how many of the transfer's bytes, the header included, may move now. The rest waits for its predecessor.
func (p *pending) allowed() int {
	t := p.transfer()
	whole := headerBytes + t.end - t.start
	if t.after == none {
		return whole
	}
	before := &p.step.transfers[t.after]
	switch {
	case before.done == headerBytes+before.end-before.start:
		return whole
	case before.start == t.start && before.end == t.end && before.done > headerBytes:
		return before.done
	}
	return 0
}

// queue is one direction of a link.
type queue struct {
	items  []pending
	head   int
	broken bool
}

func (q *queue) idle() bool { return q.head == len(q.items) || q.broken }

func (q *queue) push(item pending) {
	if q.head > len(q.items)/2 {
		q.items, q.head = q.items[:copy(q.items, q.items[q.head:])], 0
	}
	q.items = append(q.items, item)
}

// advance credits moved bytes to the first transfer, and returns those that belong to later ones.
func (q *queue) advance(bytes int) int {
	item := &q.items[q.head]
	t := item.transfer()
	missing := headerBytes + t.end - t.start - t.done
	if bytes < missing {
		t.done += bytes
		return 0
	}
	t.done += missing
	item.step.unfinished--
	q.head++
	return bytes - missing
}

type peer struct {
	node     int
	link     Link
	lender   Lender
	packer   Packer
	rdma     RDMALink
	outgoing queue
	incoming queue
	inbox
	// sent counts the bytes over an RDMALink, and unconfirmed holds the transfers that it may yet lose.
	sent        int
	unconfirmed []sentTransfer
}

// sentTransfer keeps its step from finishing until the link has confirmed the bytes up to end.
type sentTransfer struct {
	step *running
	end  int
}

// Pump runs one lane's steps, in order and several at a time, from a single goroutine.
type Pump struct {
	topology *plan.Topology
	epoch    uint64
	network  Network

	steps, spare []*running
	peers        []*peer
	byNode       map[int]*peer
	vector       [maxVector][]byte
}

// NewPump returns a pump whose frames carry the given mark of their group and epoch.
func NewPump(topology *plan.Topology, epoch uint64, network Network) *Pump {
	return &Pump{topology: topology, epoch: epoch, network: network, byNode: map[int]*peer{}}
}

// Add starts a step, and returns the bytes that rounding saves this node. All nodes must add the same steps in the same order.
func (p *Pump) Add(step *Step) (saved int) {
	var r *running
	if last := len(p.spare) - 1; last >= 0 {
		r, p.spare = p.spare[last], p.spare[:last]
	} else {
		r = new(running)
	}
	r.Step = *step
	r.build(p.topology, &r.Step)
	r.isComputing = step.Plan.Rounding != kernel.Exact
	p.steps = append(p.steps, r)
	for index, t := range r.transfers {
		if t.action == local {
			continue
		}
		r.unfinished++
		to := p.byNode[t.peer]
		if to == nil {
			to = &peer{node: t.peer}
			p.byNode[t.peer], p.peers = to, append(p.peers, to)
		}
		item := pending{r, index, header{p.epoch, step.Signature, uint32(step.Chunk), uint32(t.end - t.start)}}
		if t.action == send {
			to.outgoing.push(item)
		} else {
			to.incoming.push(item)
		}
	}
	return r.saved
}

// Running counts the steps that Finished has not returned yet.
func (p *Pump) Running() int { return len(p.steps) }

// Advance moves what can be moved without blocking, and reports whether anything did.
func (p *Pump) Advance() bool {
	moved := false
	// Only the oldest step that has arithmetic to do gets a turn. So steps that carry errors for the same chunk keep their order.
	for _, r := range p.steps {
		if r.isComputing && !moved {
			moved, r.isComputing = r.compute()
		}
	}
	for _, peer := range p.peers {
		if peer.outgoing.idle() && peer.incoming.idle() && len(peer.unconfirmed) == 0 {
			continue
		}
		if peer.link == nil {
			peer.link = p.network.Link(peer.node)
			if peer.link == nil {
				continue
			}
			peer.lender, _ = peer.link.(Lender)
			peer.packer, _ = peer.link.(Packer)
			peer.rdma, _ = peer.link.(RDMALink)
		}
		moved = p.transmit(peer) || moved
		if peer.rdma == nil {
			moved = p.receive(peer) || moved
		} else {
			moved = p.receiveInPlace(peer) || moved
			moved = p.confirm(peer) || moved
		}
	}
	return moved
}

// Finished removes the oldest step, if it has sent and received everything, and returns its number.
func (p *Pump) Finished() (uint64, bool) {
	if len(p.steps) == 0 || p.steps[0].unfinished > 0 || p.steps[0].isComputing {
		return 0, false
	}
	step := p.steps[0]
	p.steps = p.steps[:copy(p.steps, p.steps[1:])]
	// These point into the caller's memory.
	step.Memory = nil
	clear(step.transfers)
	if step.rounder != nil {
		clear(step.rounder.segments)
	}
	p.spare = append(p.spare, step)
	return step.Number, true
}

func (p *Pump) fail(peer *peer, q *queue, err error) {
	q.broken = true
	p.network.Broken(peer.node, q.items[q.head].header.signature.Seq, err)
}
