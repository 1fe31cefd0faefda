package ring

import "github.com/ringd/ringd/internal/data/plan"

// In a bulk step each segment has frames of its own. So it can lie anywhere in the caller's memory, and each byte of it can
// be passed on as it arrives.

// lendBytes is the shortest send for which a copy costs more than lending its pages.
const lendBytes = 32 << 10

// beginBulk sends the verdict beside the data, as a sweep of empty frames, if the step may be its call's first on the lane. Later
// steps stand behind that one on each link. A sum by sweeps needs none, because the last fold of its first sweep is one.
func (p *program) beginBulk(isFirst bool) {
	for range p.nodes {
		p.writers = append(p.writers, none)
	}
	direction := -1 // that of the data, so that the empty frames share its system calls
	if p.step.Plan.Algorithm == plan.Ring {
		direction = 1
	} else if p.step.Plan.Kind.Reduces() {
		return
	}
	if !isFirst || !p.step.Plan.SkipsBoard {
		return
	}
	last, have := none, 1
	for _, radix := range p.radices {
		ready := last
		for places := have; places < min(radix*have, p.nodes); places += have {
			p.add(send, p.around(direction*places), 0, 0, ready)
			last = p.add(store, p.around(-direction*places), 0, 0, last)
		}
		have *= radix
	}
	if p.step.Memory != nil {
		p.verdict = last
	}
}

// addSegment moves a node's segment of a bulk step, behind whatever last wrote it.
func (p *program) addSegment(action action, peer int, offset segments, node int) int {
	step, writer := p.step, p.writers[node]
	index := p.add(action, peer, offset(node), offset(node+1), writer)
	t := &p.transfers[index]
	if step.Memory != nil && t.start < t.end {
		t.from, t.to = step.Memory.Range(t.start, t.end)
	}
	if writer != none {
		t.from = p.transfers[writer].to
	}
	// A store need not wait for an earlier fold, since what it brings contains that sum.
	if action == store || (action != send && writer == none) {
		t.after = p.verdict
	}
	if action != send {
		p.writers[node] = index
	}
	if node == p.self {
		t.divisor = p.divisor
	}
	// Lent memory must stay as it is until the next node has read it. Within a step, only what depends on that is written
	// over it. After the step, the caller's memory stays until the closing step, and Data until the end of the next step.
	isCallers := step.Memory != nil && (writer == none || !step.Plan.Kind.Reduces()) && step.Plan.Kind != plan.Reduce
	// The sends that start a call are copied. Recalling them after a mismatch would take the end of the call before with them.
	isEarly := step.Chunk == 0 && writer == none
	t.lent = action == send && step.Lend && step.Plan.Lends() && !isEarly && t.end-t.start >= lendBytes && (step.Plan.Ringed() || isCallers)
	return index
}

// addPartialSum is addSegment for a fold that comes before the verdict, and so must stay out of the caller's memory.
func (p *program) addPartialSum(peer int, offset segments, node int) {
	t := &p.transfers[p.addSegment(addAfter, peer, offset, node)]
	t.to, t.divisor = p.step.Data[t.start:t.end], 0
}
