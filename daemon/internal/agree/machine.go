// Package agree lets the nodes of one epoch agree, by single-decree Paxos, on the next member list
// and on the fate of the call in flight. It has no clock, no I/O and no goroutines: the daemon feeds
// a Machine its inputs, and after each one sends what is in the Outbox and looks at Decided.
//
// Ready nodes report to the leader, the lowest node that is neither suspected nor resigned. When all
// such nodes have reported, it proposes the merged reports. Safety never depends on who is suspected,
// or on messages arriving, once or in order. A machine keeps its votes only in memory, so a restarted
// daemon must never take the place of the old one.
package agree

import (
	"fmt"
	"slices"
)

// Machine is one node's part in one epoch's agreement. Nodes are indices into the old member list.
// It is not safe for concurrent use.
type Machine struct {
	self, nodes int

	suspected   nodeSet
	resigned    nodeSet
	leader      int
	lostLeaders int  // how often the leader has come under suspicion
	alarmed     bool // a leader has said that it sees no quorum

	reports  map[int]versionedReport // the newest from each node, this one included
	acceptor acceptor
	proposer proposer
	resend   backoff

	decided  bool
	decision Decision
	outbox   []Envelope
}

const nobody = -1

type versionedReport struct {
	Report
	version uint64
}

// New returns the machine of node self, which must be one of 1 to MaxNodes nodes.
func New(self, nodes int) *Machine {
	return &Machine{self: self, nodes: nodes, reports: map[int]versionedReport{}}
}

// Ready says that all live local ranks have called Recover. It may be called again with fewer ranks;
// the newer report wins if it reaches the leader in time. It fails only on a report beyond the limits.
func (m *Machine) Ready(report Report) error {
	report.Ranks = slices.Clone(report.Ranks)
	report.Applicants = slices.Clone(report.Applicants[:min(len(report.Applicants), maxApplicants)])
	if err := report.validate(m.nodes); err != nil {
		return fmt.Errorf("node %d cannot take part in recovery: %w", m.self, err)
	}
	m.setReport(report)
	return nil
}

func (m *Machine) setReport(report Report) {
	if m.finished() {
		return
	}
	m.reports[m.self] = versionedReport{report, m.reports[m.self].version + 1}
	m.resend = backoff{}
	m.sendReport(m.leader)
	m.advance()
}

// Suspect says that a node is dead or silent. It may be wrong, and holds until Trust.
func (m *Machine) Suspect(node int) {
	if !m.isPeer(node) || m.suspected.has(node) {
		return
	}
	if node == m.leader {
		m.lostLeaders++
	}
	m.suspected = m.suspected.with(node)
	m.advance()
}

// Trust says that a suspected node was heard from again. Step does not imply it, because a message
// may outlive its sender.
func (m *Machine) Trust(node int) {
	if m.isPeer(node) && m.suspected.has(node) {
		m.suspected = m.suspected.without(node)
		m.resend = backoff{}
		m.advance()
	}
}

// Resigned says that Resign returned true on that node, in this epoch. Unlike a suspicion it must be
// true: safety depends on it. The node is watched no more, so the daemon must end the epoch now.
func (m *Machine) Resigned(node int) {
	if m.isPeer(node) {
		m.resigned = m.resigned.with(node)
		m.advance()
	}
}

// Resign says that this node's ranks are all gone. If the machine has never voted, it gives up its
// vote for good and returns true: the daemon may exit once it has delivered the Outbox. Otherwise the
// machine reports no ranks, and the daemon stays until it has decided.
func (m *Machine) Resign() bool {
	if m.acceptor.promised != 0 {
		m.setReport(Report{})
		return false
	}
	if !m.finished() {
		m.resigned = m.resigned.with(m.self)
		m.broadcast(Message{Kind: kindResigned})
	}
	return true
}

// Step takes a message from a peer, and keeps parts of it. One that is refused changes nothing.
func (m *Machine) Step(from int, message Message) error {
	if !m.isPeer(from) {
		return fmt.Errorf("node %d of %d got a recovery message from node %d, which is no peer", m.self, m.nodes, from)
	}
	if err := message.validate(from, m.self, m.nodes); err != nil {
		return fmt.Errorf("node %d sent a bad recovery message: %w", from, err)
	}
	if nodeSet(message.Resigned).has(m.self) && !m.resigned.has(m.self) {
		return fmt.Errorf("node %d says that node %d has resigned, which it has not", from, m.self)
	}
	m.resigned = m.resigned.union(message.Resigned)
	switch {
	case message.Kind == kindDecided:
		m.learn(message.Decision)
	case m.decided:
		m.send(from, Message{Kind: kindDecided, Decision: m.decision})
	case !m.resigned.has(m.self):
		m.dispatch(from, message)
		m.advance()
	case message.Kind != kindResigned:
		m.send(from, Message{Kind: kindResigned})
	}
	return nil
}

func (m *Machine) dispatch(from int, message Message) {
	switch message.Kind {
	case kindReport:
		if message.Version > m.reports[from].version {
			m.reports[from] = versionedReport{message.Report, message.Version}
		}
		// A node that took resigned nodes for dead ones might give up on a quorum that exists.
		if nodeSet(message.Resigned).count() < m.resigned.count() {
			m.send(from, Message{Kind: kindResigned})
		}
	case kindAsk, kindNoQuorum:
		m.alarmed = m.alarmed || message.Kind == kindNoQuorum
		m.sendReport(from)
	case kindPrepare, kindAccept:
		m.send(from, m.acceptor.vote(message))
		m.proposer.notice(message.Ballot)
	case kindPromise, kindAccepted:
		m.proposer.count(from, message)
	case kindRefuse:
		m.proposer.notice(message.Ballot)
	}
}

// learn records the decision. A leader passes it on, since whoever made it may be dead.
func (m *Machine) learn(decision Decision) {
	if m.decided {
		return
	}
	m.decided, m.decision = true, decision
	if m.leader == m.self {
		m.broadcast(Message{Kind: kindDecided, Decision: decision})
	}
}

// Outbox returns the messages to send, and forgets them.
func (m *Machine) Outbox() []Envelope {
	outbox := m.outbox
	m.outbox = nil
	return outbox
}

// Decided returns the decision, which is read-only, once it is known. The daemon should go on calling
// Step afterwards, because that is how stragglers learn it.
func (m *Machine) Decided() (Decision, bool) {
	return m.decision, m.decided
}

func (m *Machine) sendReport(to int) {
	if own, ready := m.reports[m.self]; ready && m.isPeer(to) {
		m.send(to, Message{Kind: kindReport, Version: own.version, Report: own.Report})
	}
}

// broadcast includes the suspected nodes, which may well be alive.
func (m *Machine) broadcast(message Message) {
	for _, node := range m.votingPeers() {
		m.send(node, message)
	}
}

func (m *Machine) send(to int, message Message) {
	message.Resigned = m.resigned
	m.outbox = append(m.outbox, Envelope{To: to, Message: message})
}

// finished says that the machine will only ever answer.
func (m *Machine) finished() bool {
	return m.decided || m.resigned.has(m.self)
}
