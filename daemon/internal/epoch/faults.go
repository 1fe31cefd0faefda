package epoch

import (
	"fmt"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// newsWithin is how long a closed socket waits for the news that would explain it.
	newsWithin = 150 * time.Millisecond
	// gatherFor lets the other ranks reach a call, so that a mismatch can name the odd ones.
	gatherFor     = 100 * time.Millisecond
	explainWithin = 400 * time.Millisecond
)

func (m *Machine) raise(fault wire.Fault) { m.merge(State{Faults: wire.Faults{fault}}) }

// complaint is a fault as one rank saw it. witness is that rank's id, or -1.
type complaint struct {
	fault   wire.Fault
	witness int
}

// Raised takes a fault from a local rank.
func (m *Machine) Raised(local int, fault wire.Fault) {
	fault.Latent = false
	fault.Ranks = fault.Ranks[:min(len(fault.Ranks), len(m.Layout.Members))]
	if fault.Cause == wire.Mismatch || fault.Cause == wire.Timeout {
		m.explain(complaint{fault, m.Layout.Members[m.members[local].rank].ID})
	} else {
		m.raise(fault)
	}
}

// explain asks all nodes what their ranks are doing before it raises a fault, so as to name those involved.
func (m *Machine) explain(c complaint) {
	stopsAsMuch := func(earlier complaint) bool { return earlier.fault.From <= c.fault.From }
	if m.ended || !m.state.Faults.Adds(&c.fault) || slices.ContainsFunc(m.unexplained, stopsAsMuch) {
		return
	}
	m.unexplained = append(m.unexplained, c)
	survey := func() { m.do(Survey{Within: explainWithin, Then: m.explained}) }
	switch {
	case len(m.unexplained) > 1:
	case c.fault.Cause == wire.Mismatch:
		m.do(After{gatherFor, survey})
	default:
		survey()
	}
}

func (m *Machine) explained(reports []wire.NodeReport) {
	survey, complaints := diagnose.New(m.Status(reports)), m.unexplained
	m.unexplained = nil
	for _, c := range complaints {
		if mismatch := survey.Mismatch(); mismatch != nil {
			mismatch.From = min(mismatch.From, c.fault.From)
			c.fault = *mismatch
		} else if c.fault.Cause == wire.Timeout {
			nameTheMissing(&c.fault, survey.Waits(), c.witness)
		}
		m.raise(c.fault)
	}
}

// Status puts a survey's reports together with what this node knows.
func (m *Machine) Status(reports []wire.NodeReport) *wire.GroupStatus {
	return &wire.GroupStatus{Layout: *m.Layout, Faults: m.state.Faults, Left: m.state.Left, Reports: reports}
}

func nameTheMissing(fault *wire.Fault, waits []diagnose.Wait, witness int) {
	if index := slices.IndexFunc(waits, func(w diagnose.Wait) bool { return slices.Contains(w.Waiting, witness) }); index >= 0 {
		wait := waits[index]
		fault.Message += ", waiting for " + wait.Reason
		fault.Ranks, fault.Host = wait.Missing, wait.Host
	}
}

// Corrupted hears that the window holds what no correct process wrote.
func (m *Machine) Corrupted(how string) {
	m.raise(wire.Fault{Cause: wire.Corrupt, Host: m.host(), Message: fmt.Sprintf("on %s, %s", m.host(), how)})
}

// Disagreed hears that a node, which may be this one, is in another call than a lane expects.
func (m *Machine) Disagreed(node int, seq uint64, how string) {
	peer := m.Layout.Nodes[node].Host
	m.explain(complaint{wire.Fault{Cause: wire.Mismatch, Host: peer, From: seq,
		Message: fmt.Sprintf("call #%d mismatch between %s and %s: %s", seq+1, m.host(), peer, how)}, -1})
}

// LinkFailed hears that a call cannot go on over a lane's link.
func (m *Machine) LinkFailed(node int, seq uint64, how string) {
	m.investigate(node, how, func() bool { return !m.ended && seq < m.state.Faults.Limit() })
}

// MailFailed hears that the link to a rank has broken. That some other rank has left does not explain it.
func (m *Machine) MailFailed(partner int, how string) {
	m.investigate(m.Topology.NodeOf[partner], how, func() bool {
		return !m.ended && m.state.Faults.Ending() == nil && !has(m.state.Left, partner)
	})
}

// investigate looks for an earlier cause, since a closed socket is rarely the first.
func (m *Machine) investigate(node int, how string, unexplained func() bool) {
	if !unexplained() {
		return
	}
	m.do(Probe{node, m.DeadAfter + time.Second, func(found liveness.State, theirs *State) {
		if found == liveness.Alive {
			m.merge(*theirs)
		}
		m.afterNews(found, func() {
			switch {
			case !unexplained():
			case found == liveness.Alive:
				m.raise(m.linkFault(node, how))
			default:
				m.giveUp(node, found)
			}
		})
	}})
}

// afterNews gives the last words of a daemon that is gone time to arrive.
func (m *Machine) afterNews(found liveness.State, then func()) {
	if found == liveness.Gone {
		m.do(After{newsWithin, then})
	} else {
		then()
	}
}

func (m *Machine) linkFault(node int, how string) wire.Fault {
	return wire.Fault{Cause: wire.LinkBroken, Message: fmt.Sprintf("the link between %s and %s broke (%s); both daemons are alive",
		m.Layout.Nodes[min(node, m.self)].Host, m.Layout.Nodes[max(node, m.self)].Host, how)}
}

func (m *Machine) giveUp(node int, found liveness.State) {
	fault := wire.Fault{Cause: wire.NodeLost, Host: m.Layout.Nodes[node].Host}
	for _, rank := range m.Topology.Ranks[node] {
		fault.Ranks = append(fault.Ranks, m.Layout.Members[rank].ID)
	}
	fault.Message = fmt.Sprintf("the daemon on %s died, with %s", fault.Host, wire.RankList(fault.Ranks))
	if found != liveness.Gone {
		fault.Message = fmt.Sprintf("%s, with %s, has been silent for %v: it is frozen, down or cut off from %s",
			fault.Host, wire.RankList(fault.Ranks), m.DeadAfter, m.host())
	}
	m.merge(State{Faults: wire.Faults{fault}, Dead: []int{node}})
}

// Judged hears of a change in a node that is watched.
func (m *Machine) Judged(node int, found liveness.State) {
	m.afterNews(found, func() {
		switch {
		case m.ended || m.gone(node):
		case found == liveness.Alive:
			m.agreement.Trust(node)
			m.send(node, Message{State: m.State()})
		case found == liveness.Blocked:
			m.agreement.Suspect(node)
			m.raise(m.linkFault(node, "TCP is silent, though gossip gets through"))
			m.reviewRecovery()
		case found == liveness.Gone && len(m.state.Faults) > 0:
			// As a job ends, a daemon may exit before word of that gets here. If a call needs it, its link will say so.
			m.merge(State{Dead: []int{node}})
		default:
			m.giveUp(node, found)
		}
	})
}
