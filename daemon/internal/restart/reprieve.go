package restart

import (
	"slices"
	"time"
)

// The lease of a generation needs all holders, so it runs out once one is lost. A node whose ranks are still saving then pleads
// with other nodes. Each promises to start no later generation for a lease's length, unless the node has reported by then. With
// K spares, a generation leaves out K nodes. If the pleading node is one of them, then of any K others at least one takes part,
// so K promises are enough.

// Plea asks for such a promise, or gives it. At is the asker's clock.
type Plea struct {
	IsGranted bool          `msgpack:"is_granted"`
	At        time.Duration `msgpack:"at"`
}

// Reprieve returns the reading of Clock until which this node's ranks may go on saving, although their generation is ending.
func (m *Machine) Reprieve() time.Duration {
	if !m.ending || !m.local.Saving {
		return 0
	}
	if m.spares() == 0 || m.isQuorum(func(peer) bool { return false }) {
		return m.Clock() + m.leaseLength() // nothing can go on without this node
	}
	var grants []time.Duration
	for _, p := range m.peers {
		if p.granted > 0 {
			grants = append(grants, p.granted)
		}
	}
	if len(grants) < m.spares() {
		return 0
	}
	slices.Sort(grants)
	return grants[len(grants)-m.spares()] + m.leaseLength()
}

func (m *Machine) spares() int { return len(m.plan.Nodes) - len(m.plan.Places) }

// plead asks twice as many nodes as it needs, since a job that can go on has lost at most half of those.
func (m *Machine) plead() {
	if !m.ending || !m.local.Saving {
		return
	}
	for i := range min(2*m.spares(), len(m.peers)-1) {
		if p := m.peers[(m.Node+1+i)%len(m.peers)]; !p.gone {
			m.send(p.daemon, Message{Plea: &Plea{At: m.Clock()}})
		}
	}
}

func (m *Machine) hearPlea(node int, plea *Plea) {
	p := &m.peers[node]
	if plea.IsGranted {
		p.granted = max(p.granted, plea.At)
		return
	}
	m.promise(node)
	m.send(p.daemon, Message{Plea: &Plea{IsGranted: true, At: plea.At}})
}

func (m *Machine) promise(node int) { m.promised[node] = m.Clock() + m.leaseLength() + margin }

// inheritPromises is for a daemon that replaces a dead one, which may have given any.
func (m *Machine) inheritPromises() {
	for _, place := range m.plan.Places {
		if place.Node != m.Node {
			m.promise(place.Node)
		}
	}
}

// keepPromises holds a new generation up for the nodes that had no part in its plan.
func (m *Machine) keepPromises() {
	for node, until := range m.promised {
		if m.plan.Nodes[node].Absent {
			m.notBefore = max(m.notBefore, until)
		} else {
			m.promised[node] = 0
		}
	}
}
