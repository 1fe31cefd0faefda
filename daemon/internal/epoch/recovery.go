package epoch

import (
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/agree"
	"github.com/ringd/ringd/internal/wire"
)

// quorumGrace covers a resignation that arrives just after its daemon was missed.
const quorumGrace = 500 * time.Millisecond

// recovery is an epoch's agreement on the next one.
type recovery struct {
	agreement *agree.Machine
	// recovering is set once any node is known to want a next epoch.
	recovering bool
	admitting  bool
	// reported is how many local ranks the last report had.
	reported int
	// deserted is set once all local ranks are gone, which was at desertedAt.
	deserted   bool
	desertedAt time.Duration
	// quorumAt is when a quorum last seemed possible.
	quorumAt time.Duration
}

// Recover hears that a local rank wants the next epoch.
func (m *Machine) Recover(local int, admit bool) {
	m.members[local].recovering, m.members[local].stalledSince = true, m.now
	m.admitting = m.admitting || admit
	m.startRecovery()
	m.reviewRecovery()
}

func (m *Machine) startRecovery() {
	if !m.recovering {
		m.recovering, m.quorumAt = true, m.now
	}
}

func (m *Machine) vote(node int, vote agree.Message) {
	m.startRecovery()
	if err := m.agreement.Step(node, vote); err != nil {
		m.do(Warn{fmt.Sprintf("refused a vote from %s: %v", m.Layout.Nodes[node].Host, err)})
	}
	m.reviewRecovery()
}

// reviewRecovery gives the agreement all that is known, and carries out what it says.
func (m *Machine) reviewRecovery() {
	if m.ended {
		return
	}
	for _, node := range m.state.Resigned {
		m.agreement.Resigned(node)
	}
	for _, node := range m.state.Dead {
		m.agreement.Suspect(node)
	}
	if m.Present() {
		m.reportIfReady()
	} else if !m.deserted && !slices.ContainsFunc(m.members, func(r member) bool { return !has(m.state.Left, r.rank) }) {
		m.deserted, m.desertedAt = true, m.now
		if m.agreement.Resign() {
			m.resign()
		}
	}
	if m.ended {
		return
	}
	for _, envelope := range m.agreement.Outbox() {
		// With these, a node far from the fault suspects the same nodes at once.
		m.send(envelope.To, Message{Vote: &envelope.Message, State: &State{Faults: m.state.Faults, Dead: m.state.Dead}})
	}
	if decision, decided := m.agreement.Decided(); decided {
		m.follow(decision)
	} else {
		m.watch()
	}
}

func (m *Machine) reportIfReady() {
	report := agree.Report{Held: math.MaxUint64}
	for local, r := range m.members {
		// The node holds a result only if every rank, a dead one too, had set its slices aside.
		report.Held = min(report.Held, m.Progress(local).Held)
		if r.present && !r.recovering {
			return
		}
		if r.present {
			report.Ranks = append(report.Ranks, m.Layout.Members[r.rank].ID)
		}
	}
	if len(report.Ranks) == m.reported {
		return
	}
	m.reported = len(report.Ranks)
	m.do(Seal{}) // a node enters no barrier once it has reported
	if m.admitting {
		report.Applicants = m.admissible()
	}
	if err := m.agreement.Ready(report); err != nil {
		m.abandon(err.Error())
	}
}

func (m *Machine) tickRecovery() {
	if !m.recovering {
		return
	}
	m.agreement.Tick()
	if !m.agreement.NoQuorum() {
		m.quorumAt = m.now
	}
	switch {
	case m.now-m.quorumAt > quorumGrace && (m.reported > 0 || m.deserted):
		var lost []string
		for _, node := range m.state.Dead {
			lost = append(lost, m.Layout.Nodes[node].Host)
		}
		m.abandon(fmt.Sprintf("too few of the %d nodes can be reached from %s to agree on who goes on (lost: %s)",
			len(m.Layout.Nodes), m.host(), wire.HostList(lost)))
	case m.deserted && m.now-m.desertedAt > 2*m.DeadAfter:
		m.end(leftBehind)
	default:
		m.reviewRecovery()
	}
}

// follow builds the next member list, as every node does from the same decision.
func (m *Machine) follow(decision agree.Decision) {
	type seat struct {
		wire.Member
		node wire.Node
	}
	goesOn := map[[2]int]bool{}
	for _, survivor := range decision.Survivors {
		for _, id := range survivor.Ranks {
			goesOn[[2]int{survivor.Node, id}] = true
		}
	}
	var seats []seat
	for _, old := range m.Layout.Members {
		if goesOn[[2]int{old.Node, old.ID}] {
			seats = append(seats, seat{old, m.Layout.Nodes[old.Node]})
		}
	}
	next := *m.Layout
	next.Epoch, next.Committed, next.Nodes, next.Members = next.Epoch+1, decision.Committed, nil, nil
	for _, applicant := range decision.Admitted {
		seats = append(seats, seat{wire.Member{ID: applicant.Rank, Ticket: applicant.Ticket}, applicant.Node})
		next.Lanes = max(min(next.Lanes, applicant.Lanes), 1)
	}
	if next.MinRanks > 0 {
		slices.SortFunc(seats, func(a, b seat) int { return a.ID - b.ID })
	}
	for _, seat := range seats {
		next.Seat(seat.ID, seat.node, seat.Ticket)
	}
	next.Futile++
	if next.Committed > 0 || len(seats) != len(m.Layout.Members) {
		next.Futile = 0
	}
	m.ended = true
	if len(seats) < next.MinRanks {
		m.end(fmt.Sprintf("the group is down to %d of %d ranks, and --min-ranks is %d", len(seats), next.Size, next.MinRanks))
	} else {
		m.do(Install{&next, m.Superseded})
	}
}
