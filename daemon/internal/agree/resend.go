package agree

const (
	// minResendTicks is 2 because the first tick may come at once.
	minResendTicks = 2
	// maxResendTicks trades the cost of a lost message against the traffic while a slow rank is awaited.
	maxResendTicks = 16
)

// backoff spaces out retransmissions. Its zero value starts afresh.
type backoff struct {
	waited, interval int
}

func (b *backoff) due() bool {
	b.interval = max(b.interval, minResendTicks)
	b.waited++
	if b.waited < b.interval {
		return false
	}
	b.waited, b.interval = 0, min(2*b.interval, maxResendTicks)
	return true
}

// Tick should come about every 100 ms. It repeats what may have been lost. A machine that knows of no
// ready node stays silent.
func (m *Machine) Tick() {
	if m.finished() || len(m.reports) == 0 {
		return
	}
	if m.resend.due() {
		m.retransmit()
	}
	if m.proposer.pause > 0 {
		m.proposer.pause--
		m.advance()
	}
}

func (m *Machine) retransmit() {
	if m.leader != m.self {
		// The report is never acknowledged, because it is also the request for a decision that was lost.
		m.sendReport(m.leader)
		return
	}
	noQuorum := m.NoQuorum()
	for node := range m.nodes {
		switch {
		case node == m.self || !m.isLive(node):
		case noQuorum:
			m.send(node, Message{Kind: kindNoQuorum})
		case m.isAwaited(node):
			// It may be ready, and reporting to another leader.
			m.send(node, Message{Kind: kindAsk})
		}
	}
	if m.proposer.phase != idle {
		m.requestVotes()
	}
}
