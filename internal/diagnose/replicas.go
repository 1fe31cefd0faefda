package diagnose

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/ringd/ringd/internal/wire"
)

// Notes wait for the other ranks' for some rounds. Those of a rank that has run out of input never come.
const patientRounds, mostReplicaKeys = 3, 256

type replicas map[uint32]*copies

// copies are those of one model after one step.
type copies struct {
	notes         []wire.Note
	ranks, rounds int
}

func (r replicas) add(note wire.Note) {
	key := note.Replica.Key
	if r[key] == nil && len(r) < mostReplicaKeys {
		r[key] = new(copies)
	}
	if c := r[key]; c != nil {
		c.notes, c.ranks = append(c.notes, note), c.ranks+len(note.Ranks)
	}
}

func (h *Health) judgeReplicas(isLast bool) (found []wire.Event) {
	step := func(key uint32) int { return h.replicas[key].notes[0].Replica.Step }
	for _, key := range slices.SortedFunc(maps.Keys(h.replicas), func(a, b uint32) int { return cmp.Compare(step(a), step(b)) }) {
		c := h.replicas[key]
		c.rounds++
		if isLast || c.ranks >= c.notes[0].Replica.Size || c.rounds > patientRounds {
			delete(h.replicas, key)
			found = append(found, h.compare(c)...)
		}
	}
	return found
}

// firstDifference returns the index of a parameter, or -1.
func firstDifference(a, b []float32, tolerance float32) int {
	for i := range min(len(a), len(b)) {
		if max(a[i]-b[i], b[i]-a[i]) > tolerance {
			return i
		}
	}
	return -1
}

// compare holds each rank against the usual one, which is that of the majority if there is one.
func (h *Health) compare(c *copies) []wire.Event {
	slices.SortFunc(c.notes, func(a, b wire.Note) int { return a.Ranks[0] - b.Ranks[0] })
	differs := func(a, b *wire.Replica) int { return firstDifference(a.Weights, b.Weights, a.Tolerance) }
	usual, lead := c.notes[0].Replica, 0
	var names []string
	for _, note := range c.notes {
		names = append(names, note.Replica.Names...)
		if differs(usual, note.Replica) < 0 {
			lead += len(note.Ranks)
		} else if lead -= len(note.Ranks); lead < 0 {
			usual, lead = note.Replica, -lead
		}
	}
	var odd, same []int
	first, sample := wire.MaxFingerprints, usual
	for _, note := range c.notes {
		at := differs(usual, note.Replica)
		if at < 0 {
			same = append(same, note.Ranks...)
			continue
		}
		odd = append(odd, note.Ranks...)
		if at < first {
			first, sample = at, note.Replica
		}
	}
	if odd == nil {
		return nil
	}
	parameter := "a parameter"
	if first < len(names) {
		parameter = wire.Name(names[first])
	}
	cause := "Their gradients are equal, so the weights or the optimizer's state were changed on some ranks alone, as by loading a checkpoint there"
	if firstDifference(usual.Gradients, sample.Gradients, usual.Tolerance) >= 0 {
		cause = "Their gradients differ too, so these were not averaged: most likely the forward pass goes round the DDP wrapper, as model.module(x) does"
	} else if usual.Rate != sample.Rate {
		cause = fmt.Sprintf("Their learning rates differ, %g against %g: most likely a scheduler is stepped on some ranks alone, or by their own loss", sample.Rate, usual.Rate)
	}
	return []wire.Event{{Kind: wire.ReplicasDiffer, Ranks: odd, Message: fmt.Sprintf("DDP replicas differ: after step %d, %s on %s is not what it is on %s. %s",
		usual.Step, parameter, h.name(odd), h.name(same), cause)}}
}
