package agree

// NoQuorum says that the machine is undecided, and that the nodes not suspected cannot form a quorum.
// Trust, or news of a resignation, can make it false again.
func (m *Machine) NoQuorum() bool {
	return !m.decided && !m.isQuorum(m.isLive)
}

// Watch returns the nodes that the daemon should heartbeat now, so that Suspect and Trust will come.
//
// A node watches only its leader, which keeps the traffic linear. It watches everyone, as the
// leader does, once there are signs that it is in a minority: otherwise it would wait out its lost
// leaders one by one, or wait for ever on a leader that is cut off along with it.
func (m *Machine) Watch() []int {
	switch {
	case m.finished():
		return nil
	case m.leader == m.self, m.alarmed, m.lostLeaders >= 2, m.suspected.count() >= 2:
		return m.votingPeers()
	}
	return []int{m.leader}
}

func (m *Machine) isPeer(node int) bool {
	return node >= 0 && node < m.nodes && node != m.self
}

func (m *Machine) isLive(node int) bool {
	return !m.suspected.has(node) && !m.resigned.has(node)
}

func (m *Machine) isAwaited(node int) bool {
	return m.isLive(node) && m.reports[node].version == 0
}

func (m *Machine) votingPeers() []int {
	return m.filter(func(node int) bool { return node != m.self && !m.resigned.has(node) })
}

func (m *Machine) filter(keep func(node int) bool) []int {
	var kept []int
	for node := range m.nodes {
		if keep(node) {
			kept = append(kept, node)
		}
	}
	return kept
}

func (m *Machine) lowest(matches func(node int) bool) int {
	for node := range m.nodes {
		if matches(node) {
			return node
		}
	}
	return nobody
}
