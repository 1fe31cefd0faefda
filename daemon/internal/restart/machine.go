// Package restart decides which nodes of a launch run its ranks, and when they start again. It has no I/O, no lock and no
// goroutines: the daemon feeds a Machine its inputs, and after each one sends what is in the Outbox and looks at the rest.
//
// A generation is one life of all ranks. Whatever ends it is passed round, each node ends its ranks and reports, and
// package agree settles whose reports count. The next plan follows from those.
//
// Ranks run only under a lease. The leader has one for as long as all other holders answer it, and passes it on to them.
// A node whose generation is ending answers for none any more. So any holder knows when all leases have run out, and a
// plan that has not heard from some holder waits until then. Only the clocks' rates need to agree.
package restart

import (
	"fmt"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/agree"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// rebornWithin is how long a dead daemon's wrappers get to end their ranks, and to start another daemon.
	rebornWithin = time.Second
	// farewellWithin is how long a node stays to see that others have heard of the end.
	farewellWithin = 2 * time.Second

	mostDead, mostMessageBytes = 16, 500
)

// Config is what a Machine needs besides a plan.
type Config struct {
	// Node is this one's index in every plan.
	Node   int
	Daemon wire.Node
	// GiveUpAfter is how long a node waits for the others, if it has lost them.
	DeadAfter, GiveUpAfter time.Duration
	// Clock is positive, and goes on while the process is stopped.
	Clock func() time.Duration
}

// Local is the state of this node's tasks.
type Local struct {
	// Tasks counts those that would start a rank.
	Tasks int
	// Running says that a rank of any generation may be alive, and Done that all of the present one have succeeded.
	Running, Done bool
}

// Machine is one node's part. It is not safe for concurrent use.
type Machine struct {
	Config
	plan  *Plan
	local Local
	peers []peer
	// ran is running time, which stands still while the process is stopped. So a suspended job blames nobody.
	ran     time.Duration
	outbox  []Envelope
	outcome *wire.End
	generation
}

// generation is what starts afresh with each plan.
type generation struct {
	// voters maps the agreement's numbers to nodes, and seniority back.
	voters, seniority []int
	// agreement is nil in a daemon that has taken the place of a dead one, whose votes it does not know, until the leader
	// vouches that there were none.
	agreement  *agree.Machine
	applicants []agree.Applicant
	ending     bool
	failure    Failure
	// These are in running time.
	adoptedAt, hopefulAt, beatAt time.Duration
	lease
}

// New starts from a valid plan, which may be out of date.
func New(config Config, plan *Plan, local Local, ran time.Duration) *Machine {
	m := &Machine{Config: config, local: local, peers: make([]peer, len(plan.Nodes)), ran: ran}
	m.adopt(plan)
	return m
}

func (m *Machine) adopt(plan *Plan) {
	for node, before := range m.peers {
		same := before.daemon.Boot == plan.Nodes[node].Daemon.Boot
		m.peers[node] = peer{daemon: plan.Nodes[node].Daemon, heardAt: m.ran, watched: before.watched, gone: before.gone && same}
	}
	m.plan, m.local.Done = plan, false
	m.generation = generation{voters: plan.voters(), seniority: make([]int, len(plan.Nodes)), adoptedAt: m.ran, hopefulAt: m.ran}
	m.notBefore, m.inTouch = m.Clock()+plan.Delay, m.Clock()+plan.Delay+m.leaseLength()
	for i, node := range m.voters {
		m.seniority[node] = i
	}
	if plan.Nodes[m.Node].Daemon.Boot == m.Daemon.Boot {
		m.agreement = agree.New(m.seniority[m.Node], len(plan.Nodes))
	}
	for node := range m.peers {
		if node != m.Node && plan.Nodes[node].Absent {
			m.suspect(node)
		}
	}
	m.review()
	m.beat()
}

// Plan returns the newest that this node knows.
func (m *Machine) Plan() *Plan { return m.plan }

// Ending reports whether the present generation's ranks must end.
func (m *Machine) Ending() bool { return m.ending || m.plan.End != nil || m.outcome != nil }

// Outcome is set once this node's tasks may exit.
func (m *Machine) Outcome() *wire.End { return m.outcome }

// Speaks reports whether this node is the one to log what the plan says.
func (m *Machine) Speaks() bool {
	return m.Node == slices.IndexFunc(m.plan.Nodes, func(node Node) bool { return !node.Absent && node.Tasks > 0 })
}

// Observe takes the state of the local tasks.
func (m *Machine) Observe(local Local) {
	if local == m.local {
		return
	}
	m.local = local
	m.review()
	m.report()
	if local.Done {
		m.beat()
	}
}

// Fail ends the present generation.
func (m *Machine) Fail(failure Failure) {
	if failure.Certainty > m.failure.Certainty {
		m.failure = failure
		m.failure.Message = failure.Message[:min(len(failure.Message), mostMessageBytes)]
	}
	m.end()
}

// Tick should come about every 100 ms, with the running time.
func (m *Machine) Tick(ran time.Duration) {
	m.ran = ran
	if m.outcome != nil {
		return
	}
	m.judgeSilences()
	if m.agreement != nil {
		m.agreement.Tick()
	}
	m.review()
	if m.ran-m.beatAt >= m.beatEvery() || m.needsLease() {
		m.beat()
	}
}

func (m *Machine) holds() bool { return m.agreement != nil && m.isHolder(m.Node) }

func (m *Machine) isHolder(node int) bool { return m.seniority[node] < len(m.plan.Places) }

func (m *Machine) leader() int { return m.voters[0] }

func (m *Machine) leads() bool { return m.holds() && m.Node == m.leader() }

func (m *Machine) end() {
	if m.Ending() {
		return
	}
	m.ending = true
	m.report()
	m.rewatch()
	m.beat()
}

// report is repeated whenever the note may have got better. An older one only makes for a longer delay.
func (m *Machine) report() {
	if !m.ending || m.local.Running || m.agreement == nil {
		return
	}
	now := m.Clock()
	said := note{Tasks: m.local.Tasks, Done: m.local.Done, Failure: m.failure, Lapse: max(m.horizon+margin-now, 0), Earlier: max(m.notBefore-now, 0)}
	for _, place := range m.plan.Places {
		if m.isDead(place.Node) && len(said.Dead) < mostDead {
			said.Dead = append(said.Dead, place.Node)
		}
	}
	encoded, err := wire.Marshal(said)
	if err == nil {
		// The rank only makes the report count. It is one that no applicant has.
		err = m.agreement.Ready(agree.Report{Ranks: []int{len(m.peers) + m.Node}, Applicants: m.applicants, Note: encoded})
	}
	if err != nil {
		m.outcome = &wire.End{Code: 1, Cause: err.Error()}
	}
	m.sendVotes()
}

// review does whatever the last input has made necessary.
func (m *Machine) review() {
	if m.plan.End != nil {
		m.takeLeave()
		return
	}
	if m.holds() && !m.ending {
		m.checkGeneration()
	}
	if m.sendVotes(); m.agreement != nil {
		if decision, ok := m.agreement.Decided(); ok {
			next := m.plan.successor(decision)
			for _, reborn := range m.applicants {
				if reborn.Rank != m.Node {
					m.send(reborn.Node, Message{Plan: next})
				}
			}
			m.adopt(next)
			return
		}
	}
	m.rewatch()
	m.checkHope()
}

func (m *Machine) checkGeneration() {
	if own := m.plan.Places[m.seniority[m.Node]]; m.local.Tasks < own.Ranks && !m.local.Running && !m.local.Done {
		m.Fail(Failure{Reported, m.Node, 1, "the tasks on " + m.Daemon.Host + " have been ended"})
	}
	done := m.leads() && m.local.Done
	for _, place := range m.plan.Places {
		if p := m.peers[place.Node]; p.gone || p.suspected {
			m.Fail(Failure{Suspected, place.Node, 1, fmt.Sprintf("%s has lost touch with %s", m.Daemon.Host, m.plan.Host(place.Node))})
		} else if place.Node != m.Node {
			done = done && p.done
		}
	}
	if done {
		m.end()
	}
	m.renewOwnLease()
}

// takeLeave stays for those that would otherwise take this daemon's exit for a loss.
func (m *Machine) takeLeave() {
	unaware := func(p peer) bool { return p.watched && !p.heard && !p.gone && !p.suspected }
	if m.ran-m.adoptedAt > farewellWithin || !slices.ContainsFunc(m.peers, unaware) {
		m.outcome = m.plan.End
	}
}

// checkHope ends a node that can hear of no further plan.
func (m *Machine) checkHope() {
	if !m.Stranded() {
		m.hopefulAt = m.ran
	}
	// A node that cannot know whether the job has finished leaves the exit code to those that do. If they have died, their
	// successors fail.
	isSpare := !m.isHolder(m.Node)
	cannotKnow := m.Clock() > m.inTouch
	if m.agreement == nil {
		cannotKnow = isSpare
	}
	// A plan that counts their successors may be on its way.
	switch possible := m.isQuorum(func(p peer) bool { return !p.gone || m.ran-p.goneAt < rebornWithin }); {
	case m.outcome != nil || m.local.Running:
	case !possible && cannotKnow:
		m.outcome = &wire.End{Cause: "the job has ended while " + m.Daemon.Host + " was out of touch"}
	case !possible:
		m.outcome = &wire.End{Code: 1, Cause: m.because() + "a restart needs a majority of the daemons, and too many have died"}
	case m.ran-m.hopefulAt > m.GiveUpAfter:
		m.outcome = &wire.End{Cause: fmt.Sprintf("%s%s has not reached most of the job for %v (--timeout)", m.because(), m.Daemon.Host, m.GiveUpAfter)}
		if !isSpare {
			m.outcome.Code = 1
		}
	}
}

// IsAwaited reports whether some task is known to want another generation.
func (m *Machine) IsAwaited() bool {
	return m.local.Tasks > 0 || slices.ContainsFunc(m.peers, func(p peer) bool { return p.watched && p.stays && !p.gone && !p.suspected })
}

func (m *Machine) because() string {
	if m.failure.Message == "" {
		return ""
	}
	return m.failure.Message + "; "
}

// Stranded reports whether this node hears from too few to have a part in the next plan.
func (m *Machine) Stranded() bool {
	return m.plan.End == nil && !m.isQuorum(func(p peer) bool { return !p.suspected })
}

func (m *Machine) isQuorum(counts func(peer) bool) bool {
	return agree.IsQuorum(len(m.voters), func(voter int) bool {
		if m.voters[voter] == m.Node {
			return m.agreement != nil
		}
		return counts(m.peers[m.voters[voter]])
	})
}

// Status describes the launch for people.
func (m *Machine) Status() *wire.Restarts {
	status := &wire.Restarts{Count: m.plan.Generation, Most: m.plan.MaxRestarts, History: m.plan.History, Stranded: m.Stranded()}
	for _, node := range m.voters[len(m.plan.Places):] {
		if m.peers[node].suspected || m.plan.Nodes[node].Tasks == 0 {
			status.Lost = append(status.Lost, m.plan.Host(node))
		} else {
			status.Spares = append(status.Spares, m.plan.Host(node))
		}
	}
	return status
}
