package epoch

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// newsWithin is how long a closed socket waits for the news that would explain it.
	newsWithin = 150 * time.Millisecond
	// examineWithin is how long new connections get to show what is wrong with a link. If the whole node is silent, its
	// neighbours give it up within that time, which is the better explanation.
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

// Hung takes the fault of a job in which no rank makes calls any more.
func (m *Machine) Hung(fault wire.Fault) { m.raise(fault) }

// Starved hears that the daemon can open nothing more, which may be why the group waits, if it does.
func (m *Machine) Starved(message string) {
	if m.InStall() && m.Topology.Nodes() > 1 {
		m.raise(wire.Fault{Cause: wire.Exhausted, Host: m.host(), Message: message})
	}
}

// LinkStuck hears that a node has answered nothing on a link for DeadAfter, or has not let a connection open.
// downPort is set instead if the link's RDMA port has been down for most of that time.
func (m *Machine) LinkStuck(node int, opening bool, downPort string) {
	if downPort != "" {
		m.investigate(node, m.portIsDown(downPort), func() bool { return m.needsLinkTo(node) })
		return
	}
	if !m.needsLinkTo(node) {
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
		if m.needsLinkTo(node) {
			m.raise(m.linkFault(node, how))
		}
	}})
}

// needsLinkTo reports whether no earlier fault explains why a link to a node has stopped.
func (m *Machine) needsLinkTo(node int) bool {
	return !m.ended && !m.gone(node) && m.state.Faults.Ending() == nil
}

func (m *Machine) portIsDown(port string) string {
	return fmt.Sprintf("port %s of %s is down", port, m.host())
}

// LinkFailed hears that a call cannot go on over a link to a node, which may be this one. The link's owner is a local
// rank, or wire.Daemon. downPort is the link's RDMA port, if that is down.
func (m *Machine) LinkFailed(owner, node int, link wire.LinkFault, downPort string) {
	host, peer, how := m.host(), m.Layout.Nodes[node].Host, wire.Printable(link.How)
	if downPort != "" && link.Cause == wire.LinkBroken {
		how = m.portIsDown(downPort)
	}
	switch {
	case link.Cause == wire.Exhausted && owner == wire.Daemon:
		m.raise(wire.Fault{Cause: wire.Exhausted, Host: host, Message: fmt.Sprintf("the daemon on %s %s, and so cannot open a link", host, how)})
	case link.Cause == wire.Exhausted:
		m.raise(*m.Layout.RanOut(m.members[owner].rank, "take a link", errors.New(how)))
	case link.Cause == wire.Corrupt:
		m.raise(wire.Fault{Cause: wire.Corrupt, Host: host, Message: fmt.Sprintf("on %s, %s", host, how)})
	case link.Cause == wire.Mismatch:
		m.explain(complaint{wire.Fault{Cause: wire.Mismatch, Host: peer, From: link.Seq,
			Message: fmt.Sprintf("call #%d mismatch between %s and %s: %s", link.Seq+1, host, peer, how)}, -1})
	case wire.IsMail(link.ID.Lane):
		// That some rank other than the partner has left does not explain it.
		m.investigate(node, how, func() bool { return !m.ended && m.state.Faults.Ending() == nil && !has(m.state.Left, link.ID.Peer) })
	default:
		m.investigate(node, how, func() bool { return !m.ended && link.Seq < m.state.Faults.Limit() })
	}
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
