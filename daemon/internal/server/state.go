package server

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/ringd/ringd/daemon/internal/agree"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// floodAfter lets the news of many ranks that leave together travel in one message.
	floodAfter    = 2 * time.Millisecond
	maxFaults     = 64
	maxApplicants = 1024
)

// state is what the nodes of an epoch know about it. It only grows, so copies can be merged in any order,
// any number of times. Each node passes changes on to its neighbours.
type state struct {
	Faults wire.Faults `msgpack:"faults"`
	// Left holds ranks. Dead holds nodes that were given up, and Resigned those that left of their own accord. All ascend.
	Left       []int             `msgpack:"left"`
	Dead       []int             `msgpack:"dead"`
	Resigned   []int             `msgpack:"resigned"`
	Applicants []agree.Applicant `msgpack:"applicants"`
}

func has(set []int, number int) bool {
	_, found := slices.BinarySearch(set, number)
	return found
}

// unite returns a new set if news holds any number below limit that set lacks.
func unite(set, news []int, limit int, changed *bool) []int {
	fresh := slices.DeleteFunc(slices.Clone(news), func(n int) bool { return n < 0 || n >= limit || has(set, n) })
	if len(fresh) == 0 {
		return set
	}
	*changed = true
	return slices.Compact(slices.Sorted(slices.Values(append(fresh, set...))))
}

func (e *epoch) gone(node int) bool { return has(e.state.Dead, node) || has(e.state.Resigned, node) }

// merge takes in news from anywhere, and acts on it.
func (e *epoch) merge(news state) {
	if e.ctx.Err() != nil {
		return
	}
	known, changed := &e.state, false
	ended := known.Faults.Ending() != nil
	for _, fault := range news.Faults {
		if !known.Faults.Adds(&fault) {
			continue
		}
		if len(known.Faults) >= maxFaults {
			fault.From, fault.Latent = 0, false // which leaves nothing to add
		}
		fault.Clean()
		known.Faults, changed = append(slices.Clip(known.Faults), fault), true
	}
	known.Dead = unite(known.Dead, news.Dead, len(e.layout.Nodes), &changed)
	known.Resigned = unite(known.Resigned, news.Resigned, len(e.layout.Nodes), &changed)
	left := slices.Clip(news.Left)
	for _, node := range slices.Concat(known.Dead, known.Resigned) {
		left = append(left, e.topology.Ranks[node]...)
	}
	known.Left = unite(known.Left, left, len(e.layout.Members), &changed)
	for _, applicant := range news.Applicants {
		same := func(other agree.Applicant) bool { return other.Ticket == applicant.Ticket }
		if applicant.Validate() == nil && applicant.Rank < e.layout.Size && len(known.Applicants) < maxApplicants && !slices.ContainsFunc(known.Applicants, same) {
			known.Applicants, changed = append(known.Applicants, applicant), true
		}
	}
	if !changed {
		return
	}
	if fault := known.Faults.Ending(); fault != nil && !ended {
		e.logFault(fault)
	}
	e.react()
}

func (e *epoch) react() {
	if e.path != nil {
		e.path.Limit(e.state.Faults.Limit())
	}
	view := &wire.View{Faults: e.state.Faults, Left: e.state.Left, Applicants: len(e.admissible()) > 0}
	for _, m := range e.members {
		if m.client != nil {
			m.client.outbox.push(wire.Reply{View: view})
		}
		if m.client != nil && has(e.state.Left, m.rank) {
			e.expel(m, "the other ranks gave it up for dead")
		}
	}
	if !e.flooding && e.topology.Nodes() > 1 {
		e.flooding = true
		time.AfterFunc(floodAfter, func() { e.locked(e.flood) })
	}
	e.reviewRecovery()
}

func (e *epoch) flood() {
	if e.flooding = false; e.ctx.Err() == nil {
		for _, node := range e.neighbours() {
			e.send(node, message{State: &e.state})
		}
	}
}

// admissible returns the newest applicant for each rank that is missing.
func (e *epoch) admissible() (applicants []agree.Applicant) {
	if len(e.state.Applicants) == 0 {
		return nil
	}
	taken := map[int]bool{}
	for rank, m := range e.layout.Members {
		taken[m.ID] = !has(e.state.Left, rank)
	}
	for _, applicant := range slices.Backward(e.state.Applicants) {
		if !taken[applicant.Rank] {
			taken[applicant.Rank], applicants = true, append(applicants, applicant)
		}
	}
	return applicants
}

// expel tells a local rank that it cannot go on.
func (e *epoch) expel(m *member, why string) {
	fault := e.layout.Blame(m.rank, wire.Excluded, "cannot go on: %s", why)
	if first := e.state.Faults.Ending(); first != nil {
		fault.Message += "; the first fault was: " + first.Message
	}
	m.client.outbox.push(wire.Reply{Excluded: &fault})
	m.detach()
}

func (e *epoch) exclude(why string) {
	for _, m := range e.members {
		if m.client != nil {
			e.expel(m, why)
		}
	}
}

// logFault writes an epoch's first fault with the local ranks' recent calls.
func (e *epoch) logFault(fault *wire.Fault) {
	const recentCalls = 4
	if fault.Cause == wire.Regroup || e.window == nil {
		return
	}
	e.lastFault = fault
	e.metrics.CountFault(fault.Cause)
	e.traceFault(fault)
	var recent []any
	for _, m := range e.members {
		shared := e.window.Ranks[m.local]
		started, finished := shared.Started.Load(), shared.Finished.Load()
		end := min(started, finished+1)
		var calls []string
		for seq := end - min(end, recentCalls); seq < end; seq++ {
			call := fmt.Sprintf("#%d %v", seq+1, shared.Recent[seq%shm.History])
			if seq >= finished {
				call += " (unfinished)"
			}
			calls = append(calls, call)
		}
		recent = append(recent, fmt.Sprintf("rank%d", e.layout.Members[m.rank].ID), strings.Join(calls, "; "))
	}
	e.log.With("cause", string(fault.Cause), "epoch", e.layout.Epoch).WithGroup("recent").Warn(fault.Message, recent...)
}
