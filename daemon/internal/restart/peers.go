package restart

import (
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/agree"
	"github.com/ringd/ringd/internal/wire"
)

// Message passes between the machines of a launch. One of its pointers is set.
type Message struct {
	Generation int `msgpack:"generation"`
	// Node is the sender.
	Node   int  `msgpack:"node"`
	Ending bool `msgpack:"ending"`
	// Vouched says that the sender votes in the place of the dead daemon that the plan names.
	Vouched bool `msgpack:"vouched"`

	Beat *Beat          `msgpack:"beat"`
	Vote *agree.Message `msgpack:"vote"`
	Plea *Plea          `msgpack:"plea"`
	// Plan answers the beat of an earlier generation.
	Plan *Plan `msgpack:"plan"`
}

// Beat goes to each node that the sender watches, and gets a reply. While all is well, only the leader is sent any.
//
// The mesh's heartbeat cannot stand in for it. That one promises only that a daemon has lately been reachable, in running
// time. A beat promises that its sender was still in this generation at a known reading of a clock that never stops,
// which is what a lease rests on.
type Beat struct {
	IsReply bool `msgpack:"is_reply"`
	// At is the sender's clock, and Echo a reading of the receiver's that it has been sent.
	At   time.Duration `msgpack:"at"`
	Echo time.Duration `msgpack:"echo"`
	Done bool          `msgpack:"done"`
	// Stays says that the sender has tasks. Applies says that it has taken the place of a dead daemon, and has all of them.
	Stays   bool `msgpack:"stays"`
	Applies bool `msgpack:"applies"`
	// Vouches is the leader's word to such a spare that the dead one has never voted in this generation.
	Vouches bool `msgpack:"vouches"`
	// Lease is what is left of the leader's, and Silent lists the spares that it misses.
	Lease  time.Duration `msgpack:"lease"`
	Silent []int         `msgpack:"silent"`
}

// Envelope is a message to send.
type Envelope struct {
	To      wire.Node
	Message Message
}

// peer is what this node knows of another in the present generation.
type peer struct {
	daemon                                       wire.Node
	watched, heard, suspected, gone, done, stays bool
	// These are in running time.
	heardAt, goneAt time.Duration
	// These are readings of the leader's clock: the newest that a holder has confirmed, and when a new daemon first applied.
	echo, appliedAt time.Duration
	// granted is the newest plea of this node's that it has granted.
	granted time.Duration
}

// Outbox returns the messages to send, and forgets them.
func (m *Machine) Outbox() []Envelope {
	outbox := m.outbox
	m.outbox = nil
	return outbox
}

// Watched returns the daemons of whose death Gone should tell.
func (m *Machine) Watched() (daemons []wire.Node) {
	for _, p := range m.peers {
		if p.watched {
			daemons = append(daemons, p.daemon)
		}
	}
	return daemons
}

// Gone hears that a daemon has died or exited.
func (m *Machine) Gone(boot uint64) {
	node := slices.IndexFunc(m.peers, func(p peer) bool { return p.daemon.Boot == boot })
	if node >= 0 && !m.peers[node].gone {
		m.peers[node].gone, m.peers[node].goneAt = true, m.ran
		m.judgeSilences()
		m.review()
	}
}

// Hear takes a message.
func (m *Machine) Hear(from wire.Node, message *Message) {
	node := message.Node
	switch {
	case node < 0 || node >= len(m.peers) || node == m.Node:
		return
	case message.Plan != nil:
		if plan := message.Plan; plan.Generation > m.plan.Generation && len(plan.Nodes) == len(m.peers) && plan.Validate(m.Node) == nil {
			m.adopt(plan)
		}
		return
	case message.Generation < m.plan.Generation && message.Beat != nil && !message.Beat.IsReply:
		m.send(from, Message{Plan: m.plan})
		return
	case message.Generation != m.plan.Generation:
		return
	}
	p, beat := &m.peers[node], message.Beat
	if message.Vouched && from.Boot != p.daemon.Boot {
		p.daemon, p.gone = from, false
		m.trust(node)
	}
	if from.Boot == p.daemon.Boot {
		m.hearVoter(node, message)
	}
	if message.Vouched || (beat != nil && beat.Applies) {
		m.takeApplicant(agree.Applicant{Rank: node, Node: from})
	}
	m.review()
	if beat != nil && !beat.IsReply && message.Generation == m.plan.Generation {
		m.reply(from, node, beat)
	}
}

func (m *Machine) hearVoter(node int, message *Message) {
	p := &m.peers[node]
	if p.suspected && !p.gone && m.CutOff() {
		m.reconsider()
	}
	p.heard, p.heardAt = true, m.ran
	m.trust(node)
	if message.Ending {
		m.end()
	}
	beat := message.Beat
	if beat != nil {
		p.stays = beat.Stays
	}
	switch {
	case message.Vote != nil && m.agreement != nil:
		_ = m.agreement.Step(m.voterOf[node], *message.Vote) // one that is refused changes nothing
	case message.Plea != nil:
		m.hearPlea(node, message.Plea)
	case beat == nil:
	case !beat.IsReply:
		p.done, p.echo = p.done || beat.Done, max(p.echo, beat.Echo)
	case node == m.leader():
		m.takeLease(beat)
		if !m.Ending() {
			m.adoptSuspicions(beat.Silent)
		}
		if beat.Vouches && m.agreement == nil {
			m.takeVote()
		}
	}
}

// reconsider gives the suspected nodes some more time, when this one comes back from a cut. It would otherwise propose a
// plan as soon as a bare quorum has answered, and count the healthy nodes that answer a moment later as lost.
func (m *Machine) reconsider() {
	for node, p := range m.peers {
		if p.suspected && !m.plan.Nodes[node].Absent {
			m.peers[node].heardAt = m.ran - m.DeadAfter/2
			m.trust(node)
		}
	}
}

// mayVouch reports whether a spare's dead daemon cannot have voted. Nobody votes until the generation has ended on some
// holder, so it is enough that every holder has confirmed the lease since the new daemon applied.
func (m *Machine) mayVouch(node int) bool {
	return !m.isHolder(node) && m.hasApplied(node) && m.until-m.leaseLength() > m.peers[node].appliedAt
}

func (m *Machine) takeVote() {
	m.agreement = agree.New(m.voterOf[m.Node], len(m.peers))
	for node, p := range m.peers {
		if p.suspected {
			m.agreement.Suspect(m.voterOf[node])
		}
	}
	m.takeApplicant(agree.Applicant{Rank: m.Node, Node: m.Daemon})
	m.beat()
}

// adoptSuspicions takes over the leader's view of the spares. Should this node become the leader, it then need not wait
// for one that was lost long ago.
func (m *Machine) adoptSuspicions(silent []int) {
	for _, node := range m.voters[len(m.plan.Places):] {
		if node != m.Node && slices.Contains(silent, node) {
			m.suspect(node)
		} else {
			m.trust(node)
		}
	}
}

func (m *Machine) takeApplicant(applicant agree.Applicant) {
	if applicant.Validate() != nil || slices.ContainsFunc(m.applicants, func(a agree.Applicant) bool { return a.Node.Boot == applicant.Node.Boot }) {
		return
	}
	m.applicants = append(slices.DeleteFunc(m.applicants, func(a agree.Applicant) bool { return a.Rank == applicant.Rank }), applicant)
	m.peers[applicant.Rank].appliedAt = m.Clock()
	m.report()
	m.judgeSilences()
}

func (m *Machine) hasApplied(node int) bool {
	return slices.ContainsFunc(m.applicants, func(a agree.Applicant) bool { return a.Rank == node })
}

// isDead reports whether a node's ranks have ended with its daemon.
func (m *Machine) isDead(node int) bool {
	p := m.peers[node]
	return p.gone && (m.ran-p.goneAt >= replacedWithin || m.hasApplied(node))
}

func (m *Machine) judgeSilences() {
	for node, p := range m.peers {
		if m.isDead(node) || (p.watched && m.ran-p.heardAt > m.DeadAfter) {
			m.suspect(node)
		}
	}
}

func (m *Machine) suspect(node int) {
	if m.peers[node].suspected {
		return
	}
	m.peers[node].suspected = true
	if m.agreement != nil {
		m.report() // first, because the suspicion may bring the decision
		m.agreement.Suspect(m.voterOf[node])
	}
}

func (m *Machine) trust(node int) {
	if p := &m.peers[node]; p.suspected && !p.gone {
		p.suspected = false
		if m.agreement != nil {
			m.agreement.Trust(m.voterOf[node])
		}
	}
}

// rewatch keeps the traffic linear: a node watches only the leader, unless it has to find another.
func (m *Machine) rewatch() {
	chosen, first := []int{0}, m.peers[m.leader()]
	everyone := m.Node == m.leader() || first.suspected || first.gone
	if m.ending && m.agreement != nil {
		chosen, everyone = m.agreement.Watch(), m.agreement.NoQuorum()
	}
	watched := make([]bool, len(m.peers))
	for _, voter := range chosen {
		watched[m.voters[voter]] = true
	}
	for node := range m.peers {
		p := &m.peers[node]
		if !p.watched {
			p.heardAt = m.ran
		}
		p.watched = node != m.Node && (everyone || watched[node])
	}
}

func (m *Machine) beat() {
	m.beatAt = m.ran
	m.plead()
	if m.leads() && !m.Ending() {
		return
	}
	for node, p := range m.peers {
		if p.watched && !p.gone {
			beat := &Beat{At: m.Clock(), Done: m.local.Done, Stays: m.local.Tasks > 0, Applies: m.agreement == nil && m.local.Tasks >= m.plan.Nodes[m.Node].Tasks}
			if node == m.leader() && m.confirms() {
				beat.Echo = m.stamp
			}
			m.send(p.daemon, Message{Beat: beat})
		}
	}
}

func (m *Machine) reply(to wire.Node, node int, beat *Beat) {
	reply := &Beat{IsReply: true, At: m.Clock(), Echo: beat.At, Stays: m.local.Tasks > 0}
	if m.leads() && !m.Ending() {
		reply.Lease, reply.Vouches = max(m.until-reply.At, 0), beat.Applies && m.mayVouch(node)
		reply.Silent = slices.DeleteFunc(slices.Clone(m.voters[len(m.plan.Places):]), func(node int) bool { return !m.peers[node].suspected })
	}
	m.send(to, Message{Beat: reply})
}

func (m *Machine) sendVotes() {
	if m.agreement != nil {
		for _, vote := range m.agreement.Outbox() {
			m.send(m.peers[m.voters[vote.To]].daemon, Message{Vote: &vote.Message})
		}
	}
}

func (m *Machine) send(to wire.Node, message Message) {
	message.Generation, message.Node, message.Ending = m.plan.Generation, m.Node, m.ending
	message.Vouched = m.agreement != nil && m.plan.Nodes[m.Node].Daemon.Boot != m.Daemon.Boot
	m.outbox = append(m.outbox, Envelope{to, message})
}
