package epoch

import (
	"strings"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

const (
	// unfinishedMailWithin bounds the flush for a rank that died in the middle of a send or receive.
	unfinishedMailWithin = 300 * time.Millisecond
	leftBehind           = "the other ranks went on without it"
)

// Departed takes a local rank out of the epoch. The calls that it had finished still finish elsewhere. fate
// completes a sentence about it.
func (m *Machine) Departed(local int, fate string, goodbye bool) {
	progress, rank := m.Progress(local), m.members[local].rank
	calls := progress.Finished
	if progress.Made != wire.Uncounted {
		calls = max(calls, progress.Made)
	}
	fault := m.Layout.Blame(rank, wire.RankLost, "%s after %d calls", fate, calls)
	fault.From, fault.Latent, fault.Goodbye, fault.Made = progress.Finished, true, goodbye, progress.Made
	if progress.GPU != "" {
		fault.Message += " on " + wire.Printable(progress.GPU)
	}
	if progress.InBackend && progress.Started > progress.Finished && strings.Contains(fate, "SIGABRT") {
		fault.AbortedAfter = m.observe(local)
	}
	m.members[local].present = false
	m.raise(fault)
	flush := Flush{local, m.DeadAfter, func() { m.merge(State{Left: []int{rank}}) }}
	if progress.InMail || progress.Started > progress.Finished {
		flush.Within = unfinishedMailWithin
	}
	if m.Topology.Nodes() == 1 {
		flush.Then()
	} else {
		m.do(flush)
	}
}

// MoveOn gives a rank up to the next epoch, if it has asked for one.
func (m *Machine) MoveOn(local int) bool {
	r := &m.members[local]
	r.present = r.present && !r.recovering
	return r.recovering
}

// Superseded ends the epoch, because a later one has begun.
func (m *Machine) Superseded() { m.end(leftBehind) }

// expel tells a local rank that it cannot go on.
func (m *Machine) expel(local int, why string) {
	if !m.members[local].present {
		return
	}
	fault := m.Layout.Blame(m.members[local].rank, wire.Excluded, "cannot go on: %s", why)
	if first := m.state.Faults.Ending(); first != nil {
		fault.Message += "; the first fault was: " + first.Message
	}
	m.members[local].present = false
	m.do(Expel{local, &fault})
}

// end expels whoever is left, and retires.
func (m *Machine) end(why string) {
	for local := range m.members {
		m.expel(local, why)
	}
	if !m.retired {
		m.do(Retire{Failed: m.state.Faults.Ending() != nil})
	}
	m.ended, m.retired = true, true
}

// abandon gives the group up on this node. To the others it is as if the node had died.
func (m *Machine) abandon(why string) {
	m.state.Dead = unite(m.state.Dead, []int{m.self}, len(m.Layout.Nodes))
	m.flood()
	m.end(why)
}

// resign lets the others go on without this node's vote. Its neighbours pass the word on.
func (m *Machine) resign() {
	m.state.Resigned = unite(m.state.Resigned, []int{m.self}, len(m.Layout.Nodes))
	m.agreement.Outbox() // it would tell every node itself, which is quadratic when a job ends
	m.do(Resign{m.State(), m.neighbours()})
	m.end(leftBehind)
}
