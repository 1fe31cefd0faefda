package agree

import (
	"reflect"
	"slices"

	"github.com/ringd/ringd/internal/wire"
)

// This file models a daemon and its ranks: elastic calls, recovery, and the move to the next epoch.

const simRanks = 16

// result has four bits for each rank, which count how often its contribution went in.
type result struct {
	epoch  int
	counts uint64
}

type simRank struct {
	id   int
	step int // the call it is in, counted over all epochs
}

type process struct {
	ranks    []*simRank // the live ones
	current  *member
	dead     bool
	resigned bool
	side     int // of the partition
	progress int // calls completed since the last fault or recovery
}

type epoch struct {
	number, firstStep int
	members           []*member
	decision          Decision
	next              *epoch
}

// member is a process within one epoch.
type member struct {
	*process
	epoch   *epoch
	index   int
	listed  []int    // its ranks according to the member list
	machine *Machine // nil until the process has entered the epoch

	call        uint64
	contributed bool
	calls       []callState
	held        uint64
	hold        result

	ended, ready bool
	accepted     []ballot // all that its machine ever has
}

type callState struct {
	contributors, entered uint32
	counts                uint64
}

func (e *epoch) add(p *process, ranks []int) *member {
	m := &member{process: p, epoch: e, index: len(e.members), listed: ranks}
	e.members = append(e.members, m)
	return m
}

func (m *member) state(call uint64) *callState {
	for uint64(len(m.calls)) <= call {
		m.calls = append(m.calls, callState{})
	}
	return &m.calls[call]
}

func (m *member) hasResigned() bool {
	return m.resigned && m.current == m
}

func (m *member) step() int {
	return m.epoch.firstStep + int(m.call)
}

func (s *simulation) spawn(e *epoch, ranks []int) {
	p := &process{side: s.random.IntN(2)}
	for _, id := range ranks {
		p.ranks = append(p.ranks, &simRank{id: id, step: e.firstStep})
	}
	p.current = e.add(p, ranks)
	s.processes = append(s.processes, p)
}

func (s *simulation) enter(m *member) {
	m.current, m.progress = m, 0
	m.machine = New(m.index, len(m.epoch.members))
	m.ended = len(m.ranks) != len(m.listed)
	for _, rank := range m.ranks {
		s.require(rank.step == m.epoch.firstStep, "rank %d enters epoch %d in call %d, the others in call %d",
			rank.id, m.epoch.number, rank.step, m.epoch.firstStep)
	}
}

// work takes the process one small step on, so that a fault can strike between any two.
func (s *simulation) work(p *process) {
	m := p.current
	if m.machine == nil {
		s.enter(m)
		return
	}
	decision, decided := m.machine.Decided()
	switch {
	case p.resigned:
		p.dead = true
	case decided:
		s.moveOn(m, decision)
	case m.ready:
	case m.ended && (s.calm || s.random.IntN(2) == 0):
		s.report(m)
	default:
		s.compute(m)
	}
}

func (s *simulation) compute(m *member) {
	everyone := uint32(1)<<len(m.epoch.members) - 1
	state := m.state(m.call)
	switch {
	case !m.contributed && len(m.ranks) == len(m.listed):
		m.contributed = true
		var counts uint64
		for _, rank := range m.ranks {
			counts += 1 << (4 * rank.id)
		}
		s.sendData(packet{from: m, kind: contribution, call: m.call, counts: counts})
	case m.held == m.call && state.contributors == everyone:
		m.hold, m.held = result{m.epoch.number, state.counts}, m.call+1
		s.sendData(packet{from: m, kind: barrier, call: m.call})
	case state.entered == everyone:
		for _, rank := range m.ranks {
			if rank.step == m.step() {
				s.finish(m, rank)
				return
			}
		}
		m.call, m.contributed = m.call+1, false
		m.progress++
	}
}

// finish returns the held result to a rank. The record outlives the rank.
func (s *simulation) finish(m *member, rank *simRank) {
	s.require(m.epoch.firstStep+int(m.held)-1 == rank.step, "rank %d finishes call %d, whose result is not held", rank.id, rank.step)
	if earlier, known := s.results[rank.step]; known {
		s.require(earlier == m.hold, "call %d has two results: %x and %x", rank.step, earlier, m.hold)
	}
	s.require(m.hold.counts&0xeeee_eeee_eeee_eeee == 0, "call %d counts a rank twice: %x", rank.step, m.hold)
	s.require(m.hold.counts>>(4*rank.id)&1 == 1, "call %d returns to rank %d without its share", rank.step, rank.id)
	s.results[rank.step] = m.hold
	rank.step++
}

func (s *simulation) report(m *member) {
	m.ended, m.ready = true, true
	if len(m.ranks) == 0 {
		m.resigned = m.machine.Resign()
		if m.resigned {
			s.seen["resignation"]++
		} else {
			s.seen["refused resignation"]++
		}
	} else {
		report := Report{Held: m.held}
		for _, rank := range m.ranks {
			report.Ranks = append(report.Ranks, rank.id)
		}
		if !m.contributed && !s.calm && s.random.IntN(2) == 0 {
			report.Applicants = []Applicant{{Rank: s.random.IntN(simRanks), Node: wire.Node{Boot: s.random.Uint64()}}}
		}
		err := m.machine.Ready(report)
		s.require(err == nil, "Ready: %v", err)
	}
	s.collect(m)
}

// collect posts a machine's messages, and holds its decision against everyone else's.
func (s *simulation) collect(m *member) {
	for _, envelope := range m.machine.Outbox() {
		s.network = append(s.network, &packet{from: m, to: m.epoch.members[envelope.To], message: envelope.Message})
	}
	if last := m.machine.acceptor.accepted; last != 0 && !slices.Contains(m.accepted, last) {
		m.accepted = append(m.accepted, last)
	}
	s.require(!m.hasResigned() || m.machine.acceptor.promised == 0, "a node has both voted and resigned")
	decision, decided := m.machine.Decided()
	if !decided {
		return
	}
	e := m.epoch
	if e.next != nil {
		if !reflect.DeepEqual(decision, e.decision) {
			s.require(false, "epoch %d has two member lists: %+v and %+v", e.number+1, e.decision, decision)
		}
		return
	}
	// A second list needs far more bad luck than the unsound decision that permits it, so look for that too.
	s.require(isNaiveQuorum(e.members, (*member).hasResigned, func(voter *member) bool {
		return slices.Contains(voter.accepted, m.machine.proposer.ballot)
	}), "epoch %d was decided without a quorum for one ballot", e.number)
	s.seen["decision"]++
	e.decision, e.next = decision, &epoch{number: e.number + 1, firstStep: e.firstStep + int(decision.Committed)}
	for _, survivor := range decision.Survivors {
		old := e.members[survivor.Node]
		s.require(old.ready, "node %d survives epoch %d without having reported", old.index, e.number)
		e.next.add(old.process, survivor.Ranks)
	}
	if len(decision.Survivors) == 0 {
		return // A newcomer would have nobody to take its state from.
	}
	for _, applicant := range decision.Admitted {
		s.seen["admission"]++
		s.spawn(e.next, []int{applicant.Rank})
	}
}

func (s *simulation) moveOn(m *member, decision Decision) {
	place := slices.IndexFunc(decision.Survivors, func(survivor Survivor) bool { return survivor.Node == m.index })
	if place < 0 {
		s.seen["eviction"]++
		m.dead = true
		return
	}
	for _, rank := range m.ranks {
		s.require(slices.Contains(decision.Survivors[place].Ranks, rank.id), "live rank %d is left out", rank.id)
		if call := uint64(rank.step - m.epoch.firstStep); (&wire.Layout{Committed: decision.Committed}).Finishes(call) {
			s.seen["call finished by decision"]++
			s.finish(m, rank)
		} else if m.held > call {
			s.seen["held result dropped"]++
		}
	}
	s.enter(m.epoch.next.members[place])
}
