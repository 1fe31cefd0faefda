package agree

type phase uint8

const (
	idle      phase = iota
	preparing       // collecting promises
	proposing       // collecting acceptances
)

// maxPauseTicks bounds the pause after a lost ballot. Duelling leaders settle once the pause is longer
// than the rival's two round trips, so it must lie well above those.
const maxPauseTicks = 128

// proposer is the leader's attempt to get one ballot through.
type proposer struct {
	phase    phase
	ballot   ballot
	votes    nodeSet  // those of this phase
	accepted ballot   // the highest that a promise has told of
	proposal Decision // while preparing, the one accepted in that ballot

	highest   ballot // of all ballots seen
	pause     int    // ticks left before the next attempt
	nextPause int
}

// notice gives way to a higher ballot. The first loss costs no pause, because the rival is most often
// a dead leader; after that the pause doubles.
func (p *proposer) notice(seen ballot) {
	p.highest = max(p.highest, seen)
	if p.phase != idle && seen > p.ballot {
		p.phase = idle
		p.pause, p.nextPause = p.nextPause, min(max(2, 2*p.nextPause), maxPauseTicks)
	}
}

// count takes a kindPromise or a kindAccepted.
func (p *proposer) count(from int, vote Message) {
	current := p.phase == preparing && vote.Kind == kindPromise || p.phase == proposing && vote.Kind == kindAccepted
	if !current || vote.Ballot != p.ballot {
		return
	}
	p.votes = p.votes.with(from)
	if p.phase == preparing && vote.Accepted > p.accepted {
		p.accepted, p.proposal = vote.Accepted, vote.Decision
	}
}

// advance does whatever the last input has made possible.
func (m *Machine) advance() {
	if m.finished() {
		return
	}
	p := &m.proposer
	if leader := m.lowest(m.isLive); leader != m.leader {
		m.leader, m.resend, p.phase = leader, backoff{}, idle
		m.sendReport(leader)
	}
	if m.leader != m.self {
		return
	}
	if p.phase == idle && p.pause == 0 && m.mayPropose() {
		p.ballot = p.highest.next(m.self, m.nodes)
		p.highest, p.accepted = p.ballot, 0
		if p.ballot == firstBallot {
			// Nothing can have been accepted below it, so it needs no promises.
			m.propose()
		} else {
			m.begin(preparing)
		}
	}
	if p.phase == preparing && m.isQuorum(p.votes.has) && (p.accepted != 0 || m.mayPropose()) {
		m.propose()
	}
	if p.phase == proposing && m.isQuorum(p.votes.has) {
		m.learn(p.proposal)
	}
}

// mayPropose waits for slow nodes. It also keeps a minority from proposing itself: after the partition
// has healed, a later leader would be bound by that proposal, and would evict the majority.
func (m *Machine) mayPropose() bool {
	return m.lowest(m.isAwaited) == nobody && m.isQuorum(m.isLive)
}

// propose keeps a proposal that a promise has told of, since that one may have been decided.
func (m *Machine) propose() {
	if m.proposer.accepted == 0 {
		m.proposer.proposal = merge(m.filter(m.isLive), m.reports)
	}
	m.begin(proposing)
}

func (m *Machine) begin(next phase) {
	m.proposer.phase, m.proposer.votes, m.resend = next, nil, backoff{}
	m.proposer.count(m.self, m.acceptor.vote(m.proposer.request()))
	m.requestVotes()
}

func (m *Machine) requestVotes() {
	request := m.proposer.request()
	for node := range m.nodes {
		if node != m.self && m.isLive(node) && !m.proposer.votes.has(node) {
			m.send(node, request)
		}
	}
}

func (p *proposer) request() Message {
	if p.phase == preparing {
		return Message{Kind: kindPrepare, Ballot: p.ballot}
	}
	return Message{Kind: kindAccept, Ballot: p.ballot, Decision: p.proposal}
}
