package epoch

import (
	"fmt"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// newsWithin is how long a closed socket waits for the news that would explain it.
	newsWithin = 150 * time.Millisecond
	// examineWithin is how long new connections get to show what is wrong with a link. By then a node that has been silent
	// for as long as the link has been given up by its neighbours.
	examineWithin = 1100 * time.Millisecond
)

func (m *Machine) raise(fault wire.Fault) { m.merge(State{Faults: wire.Faults{fault}}) }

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

// Exhausted hears that the daemon lacks something that the group needs.
func (m *Machine) Exhausted(message string) {
	m.raise(wire.Fault{Cause: wire.Exhausted, Host: m.host(), Message: message})
}

// Starved hears that the daemon can open nothing more, which may be why the group waits, if it does.
func (m *Machine) Starved(message string) {
	if m.InStall() && m.Topology.Nodes() > 1 {
		m.Exhausted(message)
	}
}

// LinkStuck hears that a node has answered nothing on a link for DeadAfter, or has not let a connection open.
func (m *Machine) LinkStuck(node int, opening bool) {
	unexplained := func() bool { return !m.ended && !m.gone(node) && m.state.Faults.Ending() == nil }
	if !unexplained() {
		return
	}
	from, to := m.host(), m.Layout.Nodes[node].Host
	m.do(Examine{node, examineWithin, func(small, large bool) {
		how := fmt.Sprintf("%s has had no answer on it for %v", from, m.DeadAfter)
		if opening {
			how = fmt.Sprintf("%s could not open it within %v", from, m.DeadAfter)
		}
		switch {
		case large:
			how += "; a new connection works, so a firewall or one route drops this one"
		case small:
			how += fmt.Sprintf("; small packets reach %s and large ones do not, so check the MTU of both hosts and of the switches", to)
		default:
			how += "; no new connection gets through either"
		}
		if unexplained() {
			m.raise(m.linkFault(node, how))
		}
	}})
}

// DownPort is the reason of a link whose port is down.
func DownPort(port, host string) string { return fmt.Sprintf("port %s of %s is down", port, host) }

// PortDown hears that the RDMA port which carries a link to a node has been down for most of DeadAfter.
func (m *Machine) PortDown(node int, port string) {
	m.investigate(node, DownPort(port, m.host()), func() bool {
		return !m.ended && !m.gone(node) && m.state.Faults.Ending() == nil
	})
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
		fault.Silent = true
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

// Ignored says for how long a fault has stood while local ranks have stayed, and none has asked to recover.
func (m *Machine) Ignored() time.Duration {
	if fault := m.state.Faults.Ending(); fault == nil || fault.Cause == wire.Regroup || !m.Present() ||
		slices.ContainsFunc(m.members, func(r member) bool { return r.recovering }) {
		return 0
	}
	return m.now - m.faultedAt
}
