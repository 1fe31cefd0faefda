package epoch

import (
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/agree"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// floodAfter lets the news of many ranks that leave together travel in one message.
	floodAfter    = 2 * time.Millisecond
	maxFaults     = 64
	maxApplicants = 1024
)

// State is what the nodes of an epoch know about it. It only grows, so copies can be merged in any order,
// any number of times. Each node passes changes on to its neighbours.
type State struct {
	Faults wire.Faults `msgpack:"faults"`
	// Left holds ranks. Dead holds nodes that were given up, and Resigned those that left of their own accord. All ascend.
	Left       []int             `msgpack:"left"`
	Dead       []int             `msgpack:"dead"`
	Resigned   []int             `msgpack:"resigned"`
	Applicants []agree.Applicant `msgpack:"applicants"`
}

// size grows with every change.
func (s *State) size() int {
	return len(s.Faults) + len(s.Left) + len(s.Dead) + len(s.Resigned) + len(s.Applicants)
}

// State returns a copy that later changes leave alone.
func (m *Machine) State() *State { return new(m.state) }

func has(set []int, number int) bool {
	_, found := slices.BinarySearch(set, number)
	return found
}

// unite returns a new set if news holds any number below limit that set lacks.
func unite(set, news []int, limit int) []int {
	fresh := slices.DeleteFunc(slices.Clone(news), func(n int) bool { return n < 0 || n >= limit || has(set, n) })
	if len(fresh) == 0 {
		return set
	}
	return slices.Compact(slices.Sorted(slices.Values(append(fresh, set...))))
}

func (m *Machine) gone(node int) bool { return has(m.state.Dead, node) || has(m.state.Resigned, node) }

// merge takes in news from anywhere, and acts on it.
func (m *Machine) merge(news State) {
	if m.ended {
		return
	}
	known, before := &m.state, m.state.size()
	ended := known.Faults.Ending() != nil
	for _, fault := range news.Faults {
		if !known.Faults.Adds(&fault) {
			continue
		}
		if len(known.Faults) >= maxFaults {
			fault.From, fault.Latent = 0, false // it then stops every call, so that the list grows no further
		}
		fault.Clean()
		known.Faults = append(slices.Clip(known.Faults), fault)
		m.explainWatchdog(fault)
	}
	known.Dead = unite(known.Dead, news.Dead, len(m.Layout.Nodes))
	known.Resigned = unite(known.Resigned, news.Resigned, len(m.Layout.Nodes))
	left := slices.Clip(news.Left)
	for _, node := range slices.Concat(known.Dead, known.Resigned) {
		left = append(left, m.Topology.Ranks[node]...)
	}
	known.Left = unite(known.Left, left, len(m.Layout.Members))
	for _, applicant := range news.Applicants {
		same := func(other agree.Applicant) bool { return other.Ticket == applicant.Ticket }
		if applicant.Validate() == nil && applicant.Rank < m.Layout.Size && len(known.Applicants) < maxApplicants && !slices.ContainsFunc(known.Applicants, same) {
			known.Applicants = append(known.Applicants, applicant)
		}
	}
	if known.size() == before {
		return
	}
	if fault := known.Faults.Ending(); fault != nil && !ended && fault.Cause != wire.Regroup {
		m.faultedAt = m.now
		m.do(Faulted{fault})
	}
	m.react()
}

func (m *Machine) react() {
	m.do(Limit{m.state.Faults.Limit()})
	m.do(Show{&wire.View{Faults: m.state.Faults, Left: m.state.Left, Applicants: len(m.admissible()) > 0}})
	for local, r := range m.members {
		if has(m.state.Left, r.rank) {
			m.expel(local, "the other ranks gave it up for dead")
		}
	}
	if !m.flooding && m.Topology.Nodes() > 1 {
		m.flooding = true
		m.do(After{floodAfter, m.flood})
	}
	m.reviewRecovery()
}

// Flooding reports whether there is news that the neighbours have yet to be sent.
func (m *Machine) Flooding() bool { return m.flooding }

func (m *Machine) flood() {
	m.flooding = false
	if !m.ended {
		for _, node := range m.neighbours() {
			m.send(node, Message{State: m.State()})
		}
	}
}

// Apply takes newcomers that ask to be admitted.
func (m *Machine) Apply(applicants []agree.Applicant) { m.merge(State{Applicants: applicants}) }

// admissible returns the newest applicant for each rank that is missing.
func (m *Machine) admissible() (applicants []agree.Applicant) {
	if len(m.state.Applicants) == 0 {
		return nil
	}
	taken := map[int]bool{}
	for rank, member := range m.Layout.Members {
		taken[member.ID] = !has(m.state.Left, rank)
	}
	for _, applicant := range slices.Backward(m.state.Applicants) {
		if !taken[applicant.Rank] {
			taken[applicant.Rank], applicants = true, append(applicants, applicant)
		}
	}
	return applicants
}
