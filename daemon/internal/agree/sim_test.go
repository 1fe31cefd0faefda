package agree

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"testing"
)

const defaultSchedules = 30000

// TestSimulation runs agreement and commit over several epochs under random faults. Then the faults
// stop, and every live node must get back to work unless its quorum is truly gone. A schedule's seed
// is its number, so a failure repeats.
func TestSimulation(t *testing.T) {
	schedules := defaultSchedules
	if text := os.Getenv("RINGD_SIM_SCHEDULES"); text != "" {
		var err error
		schedules, err = strconv.Atoi(text)
		if err != nil || schedules < 1 {
			t.Fatalf("RINGD_SIM_SCHEDULES=%q is not a positive number", text)
		}
	}
	seen := map[string]int{}
	for seed := range schedules {
		s := &simulation{t: t, seed: seed, random: rand.New(rand.NewPCG(uint64(seed), 0)), results: map[int]result{}, seen: seen}
		s.start()
		s.storm()
		s.settle()
		seen["call"] += len(s.results)
	}
	t.Logf("%d schedules: %v", schedules, seen)
	for _, event := range []string{"call", "decision", "admission", "eviction", "resignation", "refused resignation",
		"call finished by decision", "held result dropped", "lost quorum", "refused ballot", "inherited proposal"} {
		if seen[event] == 0 && schedules >= defaultSchedules {
			t.Errorf("no schedule had the event %q", event)
		}
	}
}

type simulation struct {
	t         *testing.T
	seed      int
	random    *rand.Rand
	processes []*process
	network   []*packet
	split     bool
	calm      bool
	results   map[int]result // by step
	seen      map[string]int
}

type packetKind int

const (
	agreement packetKind = iota
	contribution
	barrier
)

type packet struct {
	from, to     *member
	kind         packetKind
	message      Message
	call, counts uint64
	due          int // deliveries to sit out
}

func (s *simulation) require(holds bool, format string, arguments ...any) {
	if !holds {
		s.t.Fatalf("schedule %d: %s", s.seed, fmt.Sprintf(format, arguments...))
	}
}

func (s *simulation) start() {
	first := &epoch{}
	for node := range 1 + s.random.IntN(7) {
		s.spawn(first, []int{2 * node, 2*node + 1}[:1+s.random.IntN(2)])
	}
}

// storm gives each schedule its own mix of faults: an even mix would kill most groups before the
// rare interleavings could arise.
func (s *simulation) storm() {
	some := func(most int) int { return s.random.IntN(2) * s.random.IntN(most+1) }
	actions := []struct {
		weight int
		act    func(*process)
	}{
		{300, s.work},
		{500, func(*process) { s.onPacket(s.deliver) }},
		{10 + some(100), s.tick},
		{some(20), s.detect},
		{some(40), func(*process) { s.onPacket(s.lose) }},
		{some(40), func(*process) { s.onPacket(s.duplicate) }},
		{some(150), func(*process) { s.onPacket(s.delay) }},
		{some(6), func(p *process) { p.current.ended = true }},
		{some(4), func(p *process) { p.dead = true }},
		{some(6), func(p *process) { s.loseRanks(p, 1) }},
		{some(6), func(p *process) { s.loseRanks(p, len(p.ranks)) }},
		{some(30), func(p *process) { s.misjudge(p, (*Machine).Suspect) }},
		{some(60), s.depose},
		{some(60), func(p *process) { s.misjudge(p, (*Machine).Trust) }},
		{some(20), s.hearOfResignation},
		{some(8), func(*process) { s.partition() }},
	}
	total := 0
	for _, action := range actions {
		total += action.weight
	}
	for range 100 + s.random.IntN(1500) {
		p := s.processes[s.random.IntN(len(s.processes))]
		if p.dead {
			continue
		}
		choice := s.random.IntN(total)
		for _, action := range actions {
			choice -= action.weight
			if choice < 0 {
				action.act(p)
				break
			}
		}
	}
}

// settle leaves old suspicions in place: only the nodes that Watch names are judged anew.
func (s *simulation) settle() {
	s.calm, s.split = true, false
	for _, p := range s.processes {
		p.progress = 0
	}
	for range 500 {
		busy := false
		for _, p := range s.processes {
			if p.dead {
				continue
			}
			s.work(p)
			if p.dead {
				continue
			}
			s.detect(p)
			s.tick(p)
			m := p.current
			if m.machine.NoQuorum() && !m.epoch.quorumLives() {
				s.seen["lost quorum"]++
				p.dead = true
			}
			// One call may complete on what a dead node had already sent, but not two.
			busy = busy || m.ended || p.progress < 2
		}
		if !busy {
			return
		}
		arriving := s.network
		s.network = nil
		for _, i := range s.random.Perm(len(arriving)) {
			s.deliver(arriving[i])
		}
	}
	for _, p := range s.processes {
		m := p.current
		s.t.Logf("epoch %d, node %d, dead %v, ready %v: %+v", m.epoch.number, m.index, m.dead, m.ready, m.machine)
	}
	s.require(false, "the faults have stopped, but the live nodes are stuck")
}

// quorumLives counts a resignation only if a live voter knows of it.
func (e *epoch) quorumLives() bool {
	lives := func(m *member) bool { return !m.dead && !m.resigned }
	knownToHaveResigned := func(m *member) bool {
		return slices.ContainsFunc(e.members, func(peer *member) bool {
			return lives(peer) && peer.machine != nil && peer.machine.resigned.has(m.index)
		})
	}
	return isNaiveQuorum(e.members, knownToHaveResigned, lives)
}

func isNaiveQuorum(members []*member, resigned, chosen func(*member) bool) bool {
	voters := slices.DeleteFunc(slices.Clone(members), resigned)
	against := len(slices.DeleteFunc(slices.Clone(voters), chosen))
	inFavour := len(voters) - against
	return inFavour > against || inFavour == against && against > 0 && chosen(voters[0])
}

func (s *simulation) reaches(from, to *member) bool {
	return !to.dead && (!s.split || from.side == to.side)
}

func (s *simulation) sendData(data packet) {
	for _, to := range data.from.epoch.members {
		addressed := data
		addressed.to = to
		s.network = append(s.network, &addressed)
	}
}

// onPacket takes any packet out of the network, which is how packets are reordered.
func (s *simulation) onPacket(handle func(*packet)) {
	if len(s.network) == 0 {
		return
	}
	i, last := s.random.IntN(len(s.network)), len(s.network)-1
	taken := s.network[i]
	if taken.due > 0 {
		taken.due--
		return
	}
	s.network[i] = s.network[last]
	s.network = s.network[:last]
	handle(taken)
}

func (s *simulation) deliver(p *packet) {
	to, sender := p.to, uint32(1)<<p.from.index
	switch {
	case !s.reaches(p.from, to):
		s.lose(p)
	case p.kind == barrier:
		to.state(p.call).entered |= sender
	case p.kind == contribution:
		state := to.state(p.call)
		state.contributors |= sender
		state.counts += p.counts
	case to.machine != nil:
		if p.message.Kind == kindRefuse {
			s.seen["refused ballot"]++
		} else if p.message.Accepted != 0 {
			s.seen["inherited proposal"]++
		}
		to.ended = true
		err := to.machine.Step(p.from.index, p.message)
		s.require(err == nil, "Step: %v", err)
		s.collect(to)
	}
}

// lose drops a packet. Data travels on reliable links, so its loss is a broken link, which ends the epoch.
func (s *simulation) lose(p *packet) {
	if p.kind != agreement {
		p.from.ended = true
	}
}

func (s *simulation) duplicate(p *packet) {
	s.network = append(s.network, p)
	if p.kind == agreement {
		twin := *p
		s.delay(&twin)
	}
}

func (s *simulation) delay(p *packet) {
	p.due = s.random.IntN(30)
	s.network = append(s.network, p)
}

func (s *simulation) partition() {
	s.split = s.random.IntN(3) > 0
	for _, p := range s.processes {
		p.side = s.random.IntN(2)
	}
}

func (s *simulation) tick(p *process) {
	if m := p.current; m.machine != nil {
		m.machine.Tick()
		s.collect(m)
	}
}

// detect is an accurate failure detector, and the news that a peer has ended the epoch.
func (s *simulation) detect(p *process) {
	m := p.current
	if m.machine == nil {
		return
	}
	for _, node := range m.machine.Watch() {
		if peer := m.epoch.members[node]; s.reaches(m, peer) {
			m.ended = m.ended || peer.ended
			m.machine.Trust(node)
		} else {
			m.ended = true
			m.machine.Suspect(node)
		}
	}
	s.collect(m)
}

func (s *simulation) misjudge(p *process, judge func(*Machine, int)) {
	if m := p.current; m.machine != nil {
		judge(m.machine, s.random.IntN(len(m.epoch.members)))
		s.collect(m)
	}
}

// depose wrongly suspects the leader in mid-recovery, which starts duels.
func (s *simulation) depose(p *process) {
	if p.current.ready {
		s.misjudge(p, func(machine *Machine, _ int) { machine.Suspect(machine.leader) })
	}
}

func (s *simulation) hearOfResignation(p *process) {
	s.misjudge(p, func(machine *Machine, node int) {
		if peer := p.current.epoch.members[node]; peer.hasResigned() {
			p.current.ended = true
			machine.Resigned(node)
		}
	})
}

func (s *simulation) loseRanks(p *process, count int) {
	m := p.current
	if m.machine == nil || len(p.ranks) == 0 {
		return
	}
	p.ranks, m.ended = p.ranks[count:], true
	if m.ready {
		s.report(m)
	}
}
