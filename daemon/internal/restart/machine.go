// Package restart decides which nodes of a launch run its ranks, and when they start again. It has no I/O, no lock and no
// goroutines: the daemon feeds a Machine its inputs, and after each one sends what is in the Outbox and looks at the rest.
//
// A generation is one run of all ranks. The nodes that run them are the holders, and the first of those is the leader.
// When a generation ends, each node ends its ranks and reports, and package agree settles whose reports count. The next
// plan follows from those.
//
// Ranks run only under a lease. The leader renews it while all other holders confirm its beats, and passes it on to them.
// A holder confirms no more once it knows that the generation is ending, so it also knows when every lease will have
// expired. A node cannot be sure that a silent holder has stopped its ranks before then, so a new plan waits that long.
// Only the clocks' rates need to agree. Ranks that are saving as their generation ends get a reprieve, which is a lease too.
package restart

import (
	"fmt"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/agree"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// replacedWithin is how long a dead daemon's wrappers get to end their ranks, and to start another daemon.
	replacedWithin = time.Second
	// farewellWithin is how long a node stays to see that others have heard of the end.
	farewellWithin = 2 * time.Second

	mostDead, mostMessageBytes = 16, 600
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
	// Running says that a rank of any generation may be alive, and Saving that one is being left to finish a save.
	Running, Saving bool
	// Done says that all ranks of the present generation have exited on purpose, with the same Code.
	Done bool
	Code int
	// Unready keeps the present generation from starting on any node.
	Unready bool
	// Trail counts only once no rank is Running.
	Trail Trail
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
	// promised has, for each node, the reading of Clock until which this one has given it a reprieve.
	promised []time.Duration
	generation
}

// generation is what starts afresh with each plan.
type generation struct {
	// voters maps the agreement's numbers to nodes, and voterOf maps them back.
	voters, voterOf []int
	// agreement is nil in a daemon that has replaced a dead one, because it does not know how that one has voted. It gets
	// a vote with the next plan, or when the leader vouches that the dead one has not voted.
	agreement  *agree.Machine
	applicants []agree.Applicant
	ending     bool
	failure    Failure
	// These are in running time.
	adoptedAt, quorumAt, beatAt time.Duration
	lease
}

// New starts from a valid plan, which may be out of date.
func New(config Config, plan *Plan, local Local, ran time.Duration) *Machine {
	m := &Machine{Config: config, local: local, peers: make([]peer, len(plan.Nodes)), promised: make([]time.Duration, len(plan.Nodes)), ran: ran}
	m.adopt(plan)
	if m.agreement == nil {
		m.inheritPromises()
	}
	return m
}

func (m *Machine) adopt(plan *Plan) {
	for node, before := range m.peers {
		same := before.daemon.Boot == plan.Nodes[node].Daemon.Boot
		m.peers[node] = peer{daemon: plan.Nodes[node].Daemon, heardAt: m.ran, watched: before.watched, gone: before.gone && same}
	}
	m.plan, m.local.Done, m.local.Unready, m.local.Trail = plan, false, plan.Review != nil, Trail{}
	m.generation = generation{voters: plan.voters(), voterOf: make([]int, len(plan.Nodes)), adoptedAt: m.ran, quorumAt: m.ran}
	m.notBefore, m.inTouch = m.Clock()+plan.Delay, m.Clock()+plan.Delay+m.leaseLength()
	m.keepPromises()
	for i, node := range m.voters {
		m.voterOf[node] = i
	}
	if plan.Nodes[m.Node].Daemon.Boot == m.Daemon.Boot {
		m.agreement = agree.New(m.voterOf[m.Node], len(plan.Nodes))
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

// Votes is false in a daemon that has replaced a dead one, until the others have accepted it.
func (m *Machine) Votes() bool { return m.agreement != nil }

// Speaks reports whether this node is the one to log what the plan says.
func (m *Machine) Speaks() bool {
	return m.Node == slices.IndexFunc(m.plan.Nodes, func(node Node) bool { return !node.Absent && node.Tasks > 0 })
}

// Observe takes the state of the local tasks.
func (m *Machine) Observe(local Local) {
	if local == m.local {
		return
	}
	before := m.local
	m.local = local
	m.review()
	m.report()
	if local.Done || local.Saving != before.Saving || local.Unready != before.Unready {
		m.beat()
	}
}

// Note records a failure, which counts if the present generation ends with no more certain one.
func (m *Machine) Note(failure Failure) {
	if failure.precedes(m.failure) {
		failure.Message = failure.Message[:min(len(failure.Message), mostMessageBytes)]
		m.failure = failure
	}
}

// Fail ends the present generation.
func (m *Machine) Fail(failure Failure) {
	m.Note(failure)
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

func (m *Machine) isHolder(node int) bool { return m.voterOf[node] < len(m.plan.Places) }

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

// report gives the agreement this node's note, and does so again whenever it knows more. If an older note is the one
// that counts, the next generation only waits longer.
func (m *Machine) report() {
	if !m.ending || m.local.Running || m.agreement == nil {
		return
	}
	now := m.Clock()
	said := note{Tasks: m.local.Tasks, Done: m.local.Done, Code: m.local.Code, Failure: m.failure, Trail: m.local.Trail,
		Lapse: max(m.horizon+margin-now, 0), Earlier: max(m.notBefore-now, 0)}
	for _, place := range m.plan.Places {
		if m.isDead(place.Node) && len(said.Dead) < mostDead {
			said.Dead = append(said.Dead, place.Node)
		}
	}
	encoded, err := wire.Marshal(said)
	if err == nil {
		// A decision leaves out a report without ranks, so this one has a made-up rank. Applicants use their node's index
		// as their rank, and these numbers start above those.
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
		m.awaitFarewells()
		return
	}
	if m.holds() && !m.ending {
		m.checkGeneration()
	}
	m.sendVotes()
	if m.agreement != nil {
		if decision, ok := m.agreement.Decided(); ok {
			next := m.plan.successor(decision)
			for _, replacement := range m.applicants {
				if replacement.Rank != m.Node {
					m.send(replacement.Node, Message{Plan: next})
				}
			}
			m.adopt(next)
			return
		}
	}
	m.rewatch()
	m.checkQuorum()
}

func (m *Machine) checkGeneration() {
	if own := m.plan.Places[m.voterOf[m.Node]]; m.local.Tasks < own.Ranks && !m.local.Running && !m.local.Done {
		m.Fail(Failure{Certainty: Reported, Node: m.Node, Message: "the tasks on " + m.Daemon.Host + " have been ended"})
	}
	done := m.leads() && m.local.Done
	for _, place := range m.plan.Places {
		if p := m.peers[place.Node]; p.gone || p.suspected {
			m.Fail(Failure{Certainty: Suspected, Node: place.Node, Message: fmt.Sprintf("%s has lost touch with %s", m.Daemon.Host, m.plan.Host(place.Node))})
		} else if place.Node != m.Node {
			done = done && p.done
		}
	}
	if done {
		m.end()
	}
	m.renewOwnLease()
}

// awaitFarewells lets the tasks exit once the watched nodes know of the end. They would otherwise take the exit for a loss.
func (m *Machine) awaitFarewells() {
	unaware := func(p peer) bool { return p.watched && !p.heard && !p.gone && !p.suspected }
	if m.ran-m.adoptedAt > farewellWithin || !slices.ContainsFunc(m.peers, unaware) {
		m.outcome = m.plan.End
	}
}

// checkQuorum ends a node that can no longer expect another plan.
func (m *Machine) checkQuorum() {
	if !m.CutOff() {
		m.quorumAt = m.ran
	}
	// A node that has been out of touch cannot tell a job that has finished from one whose daemons have died. It exits with
	// 0, and leaves the exit code to the holders: if their daemons have died, the ones that replace them exit with 1.
	isSpare := !m.isHolder(m.Node)
	cannotKnow := m.Clock() > m.inTouch
	if m.agreement == nil {
		cannotKnow = isSpare
	}
	// A daemon that has only just died still counts, because a new plan that names its replacement may be on its way here.
	switch possible := m.isQuorum(func(p peer) bool { return !p.gone || m.ran-p.goneAt < replacedWithin }); {
	case m.outcome != nil || m.local.Running:
	case !possible && cannotKnow:
		m.outcome = &wire.End{Cause: "the job has ended while " + m.Daemon.Host + " was out of touch"}
	case !possible:
		m.outcome = &wire.End{Code: 1, Cause: m.because() + "a restart needs a majority of the daemons, and too many have died"}
	case m.ran-m.quorumAt > m.GiveUpAfter:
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

// CutOff reports whether this node hears from too few to have a part in the next plan.
func (m *Machine) CutOff() bool {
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
	status := &wire.Restarts{Count: m.plan.Generation, Most: m.plan.MaxRestarts, History: m.plan.History, CutOff: m.CutOff()}
	for _, node := range m.voters[len(m.plan.Places):] {
		if m.peers[node].suspected || m.plan.Nodes[node].Tasks == 0 {
			status.Lost = append(status.Lost, m.plan.Host(node))
		} else {
			status.Spares = append(status.Spares, m.plan.Host(node))
		}
	}
	return status
}
