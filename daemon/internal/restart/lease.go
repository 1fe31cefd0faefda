package restart

import "time"

const (
	// leaseSlack lets a lease outlast a silence of DeadAfter, although it is a few beats old when that begins.
	leaseSlack  = 2 * time.Second
	longestBeat = 500 * time.Millisecond
	// margin is for a wrapper to stop its rank when a lease has run out, and for clocks that differ in their rates.
	margin = 500 * time.Millisecond
)

// lease holds readings of this node's Clock, except for stamp.
type lease struct {
	// notBefore is when no rank of an earlier generation runs any more.
	notBefore time.Duration
	// until is the end of this node's lease. No node's ends after horizon, as far as a holder knows.
	until, horizon time.Duration
	// stamp is the newest reading of the leader's clock that this node has had. It confirms that by echoing it.
	stamp time.Duration
	// inTouch is the time before which the job cannot have ended without this node hearing of it.
	inTouch time.Duration
}

// Lease returns the reading of Clock until which this node's ranks may run.
func (m *Machine) Lease() time.Duration {
	if !m.holds() {
		return 0
	}
	return m.until
}

func (m *Machine) leaseLength() time.Duration { return m.DeadAfter + leaseSlack }

func (m *Machine) beatEvery() time.Duration { return min(m.DeadAfter/10, longestBeat) }

// confirms reports whether this node lets the generation go on.
func (m *Machine) confirms() bool {
	return m.holds() && !m.Ending() && !m.local.Unready && m.Clock() >= m.notBefore
}

func (m *Machine) needsLease() bool { return m.confirms() && m.until-m.Clock() < leaseSlack }

func (m *Machine) renewOwnLease() {
	if !m.leads() || !m.confirms() {
		return
	}
	oldest := m.Clock()
	for _, place := range m.plan.Places[1:] {
		oldest = min(oldest, m.peers[place.Node].echo)
	}
	if oldest > 0 {
		m.extend(oldest + m.leaseLength())
		m.horizon = m.until
	}
}

func (m *Machine) extend(until time.Duration) {
	m.until, m.inTouch = max(m.until, until), max(m.inTouch, until)
}

// takeLease reads the leader's reply. It counts the lease from when this node sent the beat that the reply echoes, so
// a slow network can only shorten it.
func (m *Machine) takeLease(reply *Beat) {
	if m.confirms() {
		m.stamp, m.horizon = max(m.stamp, reply.At), m.Clock()+m.leaseLength()
	}
	if reply.Lease > 0 && !m.Ending() {
		m.extend(reply.Echo + reply.Lease)
	}
}
