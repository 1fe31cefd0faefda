package mesh

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

// The pauses between rounds double from the first to the urgent or the idle one. All are multiplied
// by the job's scale.
const (
	firstSeekPause  = 15 * time.Millisecond
	urgentSeekPause = 400 * time.Millisecond
	idleSeekPause   = 8 * time.Second

	// Exchanging member lists costs O(nodes), so with a known member it is repeated only this often.
	// It is what spreads claims where UDP is blocked.
	resyncBase, resyncPerNode = 500 * time.Millisecond, 50 * time.Millisecond

	maxVisits    = 8
	visitTimeout = 15 * time.Second
	// A lookup is kept for lookupLife, or for doubtedLife once its answer has led to nobody.
	lookupLife, doubtedLife = 30 * time.Second, 2 * time.Second
)

// seeker visits the seeds for as long as the daemon lives, urgently while a job is forming. Each round
// takes the first seed, where everyone meets soonest, and the next of the others in a random order,
// so that islands merge even if the first is gone.
type seeker struct {
	mesh  *Mesh
	seeds []seed
	order []int // of the seeds after the first
	wake  chan struct{}

	mu       sync.Mutex
	finding  map[uint64]int // open Finds by key
	visiting map[int]bool
	lookups  map[int]lookup
	aliases  map[int]alias
	contacts map[int]wire.Node // who last answered at the first seed (0) and at any other (1)
	synced   time.Time
}

type lookup struct {
	addrs []netip.Addr
	at    time.Time
}

// alias is what the launcher calls a seed whose name does not resolve.
type alias struct {
	name string
	at   time.Time
}

func newSeeker(m *Mesh, seeds []seed) *seeker {
	return &seeker{
		mesh: m, seeds: seeds, order: rand.Perm(max(len(seeds)-1, 0)), wake: make(chan struct{}, 1),
		finding: map[uint64]int{}, visiting: map[int]bool{}, lookups: map[int]lookup{}, aliases: map[int]alias{}, contacts: map[int]wire.Node{},
	}
}

func (s *seeker) run() {
	scale := s.mesh.scale()
	pause := firstSeekPause * scale
	for round := 0; ; round++ {
		wanted := s.wanted()
		limit := idleSeekPause * scale
		if len(wanted) > 0 {
			limit = urgentSeekPause * scale
			s.ask(wanted)
		} else if s.metFirstSeed() {
			pause = limit // it has the whole job to answer
		}
		if len(s.seeds) > 0 {
			s.startVisit(0, round)
		}
		if len(s.order) > 0 && round > 0 {
			s.startVisit(1+s.order[round%len(s.order)], round)
		}
		select {
		case <-s.mesh.ctx.Done():
			return
		case <-s.wake:
			pause = firstSeekPause * scale
		case <-time.After(pause/2 + rand.N(pause)):
			pause = min(2*pause, limit)
		}
	}
}

// wanted returns the keys of open Finds and of this daemon's forming claims.
func (s *seeker) wanted() []uint64 {
	forming := s.mesh.directory.forming()
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.AppendSeq(forming, maps.Keys(s.finding))
}

func (s *seeker) metFirstSeed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, met := s.contacts[0]
	return met
}

func (s *seeker) ask(wanted []uint64) {
	s.mu.Lock()
	contacts := slices.Collect(maps.Values(s.contacts))
	s.mu.Unlock()
	s.mesh.gossip.tell(append(contacts, s.mesh.directory.sample(2)...), wanted)
}

func (s *seeker) startVisit(index, round int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.visiting[index] || index > 0 && len(s.visiting) >= maxVisits {
		return
	}
	s.visiting[index] = true
	go func() {
		subject := "seed " + s.seeds[index].text
		if err := s.visit(index, round); err != nil {
			s.mesh.troubles.note(subject, err)
		} else {
			s.mesh.troubles.forget(subject)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.visiting, index)
	}()
}

func (s *seeker) visit(index, round int) error {
	ctx, cancel := context.WithTimeout(s.mesh.ctx, visitTimeout)
	defer cancel()
	addrs, err := s.resolve(ctx, index)
	if err != nil {
		return err
	}
	targets, isSelf := s.targets(s.seeds[index], addrs, round)
	conn, err := s.mesh.dial(ctx, wire.Node{Addrs: targets}, purposeGossip)
	if err != nil {
		if isSelf { // it is no trouble to be the only daemon on one's own host
			return nil
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		if time.Since(s.lookups[index].at) > doubtedLife*s.mesh.scale() {
			delete(s.lookups, index)
		}
		return err
	}
	if !s.met(index, conn.Peer) {
		discard(conn)
		return nil
	}
	return s.mesh.gossip.join(conn)
}

// met records who answered at a seed, and decides whether to exchange member lists with it.
func (s *seeker) met(index int, peer wire.Node) bool {
	known, urgent := s.mesh.directory.isMember(peer.Boot), len(s.wanted()) > 0
	s.mu.Lock()
	defer s.mu.Unlock()
	s.contacts[min(index, 1)] = peer
	if known && (!urgent || time.Since(s.synced) < resyncBase+resyncPerNode*time.Duration(s.mesh.config.Nodes)) {
		return false
	}
	s.synced = time.Now()
	return true
}

func (s *seeker) resolve(ctx context.Context, index int) ([]netip.Addr, error) {
	s.mu.Lock()
	cached := s.lookups[index]
	s.mu.Unlock()
	if time.Since(cached.at) < lookupLife {
		return cached.addrs, nil
	}
	addrs, err := s.seeds[index].resolve(ctx)
	if err != nil {
		if other, ok := parseSeed(s.aliasOf(index)); ok {
			addrs, err = other.resolve(ctx)
		}
	}
	if err == nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.lookups[index] = lookup{addrs, time.Now()}
	}
	return addrs, err
}

// aliasOf asks the launcher seldom, and only about the first few seeds, since every node of the job asks.
func (s *seeker) aliasOf(index int) string {
	const mostAsked, askAgainAfter = 3, 5 * time.Second
	s.mu.Lock()
	known := s.aliases[index]
	s.mu.Unlock()
	if known.name != "" || time.Since(known.at) < askAgainAfter*s.mesh.scale() || index >= mostAsked || s.mesh.config.Alias == nil {
		return known.name
	}
	name := s.mesh.config.Alias(s.mesh.ctx, s.seeds[index].host)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.aliases[index] = alias{name, time.Now()}
	return name
}

// targets lists where a seed's daemons may listen, and reports whether this daemon is one of them.
func (s *seeker) targets(seed seed, addrs []netip.Addr, round int) (targets []string, isSelf bool) {
	own := s.mesh.sockets
	ports := own.derived
	if seed.port != 0 && round%4 != 3 { // its daemon has taken a derived port if it did not know the name for its own
		ports = []uint16{seed.port}
	} else if seed.port != 0 {
		ports = append([]uint16{seed.port}, ports...)
	} else if round%2 == 1 { // a host may hold several daemons, on different islands
		first := rand.IntN(len(ports))
		ports = slices.Concat(ports[first:], ports[:first])
	}
	for _, port := range ports {
		for _, addr := range addrs {
			if own.loopback.IsValid() && own.isLocal(addr) {
				addr = own.loopback
			}
			if target := netip.AddrPortFrom(addr, port).String(); port == own.port && own.isLocal(addr) {
				isSelf = true
			} else if !slices.Contains(targets, target) {
				targets = append(targets, target)
			}
		}
	}
	return targets, isSelf
}

// open makes the search urgent until the returned function is called.
func (s *seeker) open(key uint64) func() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.finding[key]++
	signal(s.wake)
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.finding[key]--; s.finding[key] == 0 {
			delete(s.finding, key)
		}
	}
}

// report says how far the search has come.
func (s *seeker) report() string {
	parts := []string{fmt.Sprintf("this daemon listens on %s and knows %d others",
		strings.Join(s.mesh.self.Addrs, ", "), len(s.mesh.Others()))}
	if trouble := s.mesh.Trouble(); trouble != "" {
		parts = append(parts, trouble)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, index := range slices.Sorted(maps.Keys(s.visiting)) {
		parts = append(parts, "still waiting for seed "+s.seeds[index].text)
	}
	return strings.Join(parts, "; ")
}
