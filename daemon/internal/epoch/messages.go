package epoch

import (
	"slices"

	"github.com/ringd/ringd/daemon/internal/agree"
	"github.com/ringd/ringd/internal/wire"
)

// Message passes between the machines of one epoch, and needs no answer.
type Message struct {
	ID        ID             `msgpack:"id"`
	State     *State         `msgpack:"state"`
	WantState bool           `msgpack:"want_state"`
	Vote      *agree.Message `msgpack:"vote"`
	Relay     *wire.Relay    `msgpack:"relay,omitempty"`
	// Outdated says that the sender is in a later epoch, and no longer knows how this one ended.
	Outdated bool `msgpack:"outdated"`
}

func (m *Machine) send(node int, message Message) {
	message.ID = m.ID()
	m.do(Send{m.Layout.Nodes[node], message})
}

// Hear takes a message from another node.
func (m *Machine) Hear(node int, message *Message) {
	if m.retired {
		m.answerStraggler(node, message)
		return
	}
	// A node that has been given up is not believed, because after a cut it reports all the others dead.
	if message.State != nil && !has(m.state.Dead, node) {
		m.merge(*message.State)
	}
	switch {
	case m.ended:
	case message.Outdated:
		m.abandon(leftBehind)
	case message.Vote != nil:
		m.vote(node, *message.Vote)
	case message.WantState:
		m.send(node, Message{State: m.State()})
	case message.Relay != nil:
		m.deliver(message.Relay)
	}
}

// Relay passes a local rank's message on to another rank.
func (m *Machine) Relay(local int, relay wire.Relay) {
	if m.ended || relay.To < 0 || relay.To >= len(m.Layout.Members) || len(relay.Data) > wire.MaxRelay {
		return
	}
	relay.From = m.members[local].rank
	if node := m.Layout.Members[relay.To].Node; node == m.self {
		m.deliver(&relay)
	} else if !has(m.state.Dead, node) {
		m.send(node, Message{Relay: &relay})
	}
}

func (m *Machine) deliver(relay *wire.Relay) {
	if local := slices.IndexFunc(m.members, func(r member) bool { return r.rank == relay.To && r.present }); local >= 0 {
		m.do(Deliver{local, relay})
	}
}

// answerStraggler says how the epoch ended. Only greetings and votes get an answer, and a decision gets none, so
// two retired machines cannot keep answering each other.
func (m *Machine) answerStraggler(node int, message *Message) {
	if message.Vote == nil && !message.WantState {
		return
	}
	m.send(node, Message{State: m.State()})
	if _, decided := m.agreement.Decided(); decided && message.Vote != nil && m.agreement.Step(node, *message.Vote) == nil {
		for _, envelope := range m.agreement.Outbox() {
			m.send(envelope.To, Message{Vote: &envelope.Message})
		}
	}
}

// neighbours are the nodes that this one watches and tells its news: those beside it in the ring, whoever is
// left; its relatives in a binary tree, which carry news everywhere in a logarithmic number of hops; and those
// opposite, so that every node of a rack that vanishes is watched from outside it.
func (m *Machine) neighbours() []int {
	count := len(m.Layout.Nodes)
	nodes := []int{(m.self - 1) / 2, 2*m.self + 1, 2*m.self + 2, (m.self + count/2) % count, (m.self + count - count/2) % count}
	for _, direction := range []int{1, count - 1} {
		next := (m.self + direction) % count
		for next != m.self && m.gone(next) {
			next = (next + direction) % count
		}
		nodes = append(nodes, next)
	}
	slices.Sort(nodes)
	return slices.DeleteFunc(slices.Compact(nodes), func(node int) bool { return node >= count || node == m.self || m.gone(node) })
}

func (m *Machine) watch() {
	nodes := m.neighbours()
	if m.recovering {
		nodes = append(nodes, m.agreement.Watch()...)
	}
	m.do(Watch{slices.DeleteFunc(nodes, m.gone)})
}

// Others lists the other nodes that are not known to be gone.
func (m *Machine) Others() (nodes []int) {
	for node := range m.Layout.Nodes {
		if node != m.self && !m.gone(node) {
			nodes = append(nodes, node)
		}
	}
	return nodes
}

// OthersAlive also lists the nodes that have resigned, since their ranks may still be in other groups.
func (m *Machine) OthersAlive() (nodes []int) {
	for node := range m.Layout.Nodes {
		if node != m.self && !has(m.state.Dead, node) {
			nodes = append(nodes, node)
		}
	}
	return nodes
}

// Lower lists the nodes before this one that are not known to be gone.
func (m *Machine) Lower() []int {
	return slices.DeleteFunc(m.Others(), func(node int) bool { return node > m.self })
}
