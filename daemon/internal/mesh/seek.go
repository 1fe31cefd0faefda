package mesh

import (
	"context"
	"fmt"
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

	// Exchanging member lists costs the seed O(nodes), and start-up needs only the notes. So the daemons of a large job
	// spread their exchanges over joinSpacing for each of them.
	joinSpacing = 200 * time.Millisecond
	// mostLinked are asked for a claim too, since gossip may know nobody yet.
	mostLinked = 4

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
	sites []*site
	wake  chan struct{}
	// joinAt is when this daemon may first exchange member lists.
	joinAt time.Time

	mu       sync.Mutex
	finding  []uint64 // the key of each open Find
	visiting map[*site]bool
	// first and other have last answered at the first seed, and at any other.
	first, other wire.Node
}

// site is a seed, with what its visits have learnt. Only one of them runs at a time.
type site struct {
	seed
	index int
	addrs []netip.Addr
	// alias is what the launcher calls a seed whose name does not resolve.
	alias               string
	resolvedAt, askedAt time.Time
}

func newSeeker(m *Mesh, seeds []seed) *seeker {
	s := &seeker{mesh: m, wake: make(chan struct{}, 1), visiting: map[*site]bool{}}
	if m.scale() > 1 && !m.config.JoinAtOnce {
		s.joinAt = m.opened.Add(rand.N(joinSpacing * time.Duration(m.config.Nodes)))
	}
	for index, seed := range seeds {
		s.sites = append(s.sites, &site{seed: seed, index: index})
	}
	return s
}

func (s *seeker) run() {
	scale, order := s.mesh.scale(), rand.Perm(max(len(s.sites)-1, 0))
	pause := firstSeekPause * scale
	for round := 0; ; round++ {
		s.mu.Lock()
		wanted, first, other := s.wanted(), s.first, s.other
		if len(s.sites) > 0 {
			s.startVisit(s.sites[0], round)
		}
		if len(order) > 0 && round > 0 && len(s.visiting) < maxVisits {
			s.startVisit(s.sites[1+order[round%len(order)]], round)
		}
		s.mu.Unlock()
		limit := idleSeekPause * scale
		if len(wanted) > 0 {
			limit = urgentSeekPause * scale
			s.mesh.gossip.tell(slices.Concat(s.mesh.directory.sample(2), s.mesh.linked(mostLinked), []wire.Node{first, other}), wanted)
		} else if first.Boot != 0 {
			pause = limit // every node of the job visits that seed, so spare it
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

// wanted returns the keys of this daemon's forming claims and of open Finds. The caller holds the lock.
func (s *seeker) wanted() (keys []uint64) {
	for _, c := range s.mesh.directory.ownCard().Claims {
		if !c.Running {
			keys = append(keys, c.Key)
		}
	}
	return append(keys, s.finding...)
}

// startVisit needs the lock too.
func (s *seeker) startVisit(at *site, round int) {
	if s.visiting[at] {
		return
	}
	s.visiting[at] = true
	go func() {
		if err := s.visit(at, round); err != nil {
			s.mesh.troubles.note("seed "+at.text, err)
		} else {
			s.mesh.troubles.forget("seed " + at.text)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.visiting, at)
	}()
}

func (s *seeker) visit(at *site, round int) error {
	ctx, cancel := context.WithTimeout(s.mesh.ctx, visitTimeout)
	defer cancel()
	if err := s.resolve(ctx, at); err != nil {
		return err
	}
	targets, isSelf := s.targets(at.seed, at.addrs, round)
	s.mu.Lock()
	wanted := s.wanted()
	s.mu.Unlock()
	conn, err := s.mesh.gossip.visit(ctx, targets, wanted)
	switch {
	case err != nil && isSelf:
		return nil // it is no trouble to be the only daemon on one's own host
	case err != nil:
		if time.Since(at.resolvedAt) > doubtedLife*s.mesh.scale() {
			at.resolvedAt = time.Time{}
		}
		return err
	}
	if !s.met(at, conn.Peer) {
		discard(conn)
		return nil
	}
	return s.mesh.gossip.join(conn)
}

// met records who answered at a seed, and decides whether to exchange member lists with it.
func (s *seeker) met(at *site, peer wire.Node) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if at.index == 0 {
		s.first = peer
	} else {
		s.other = peer
	}
	return !s.mesh.directory.lookUp(peer.Boot).member && time.Now().After(s.joinAt)
}

func (s *seeker) resolve(ctx context.Context, at *site) error {
	const mostAsked, askAgainAfter = 3, 5 * time.Second
	if time.Since(at.resolvedAt) < lookupLife {
		return nil
	}
	addrs, err := at.resolve(ctx)
	// The launcher is asked seldom, and only about the first few seeds, since every node of the job asks.
	if err != nil && at.alias == "" && at.index < mostAsked && time.Since(at.askedAt) >= askAgainAfter*s.mesh.scale() && s.mesh.config.Alias != nil {
		at.alias, at.askedAt = s.mesh.config.Alias(s.mesh.ctx, at.host), time.Now()
	}
	if alias, ok := parseSeed(at.alias); ok && err != nil {
		addrs, err = alias.resolve(ctx)
	}
	if err == nil {
		at.addrs, at.resolvedAt = addrs, time.Now()
	}
	return err
}

// targets lists where a seed's daemons may listen, and reports whether this daemon is one of them.
func (s *seeker) targets(seed seed, addrs []netip.Addr, round int) (targets []string, isSelf bool) {
	own := s.mesh.sockets
	ports := own.derived
	switch {
	case seed.port != 0 && round%4 != 3:
		ports = []uint16{seed.port}
	case seed.port != 0: // its daemon has taken a derived port if it did not recognise the seed as its own host
		ports = append([]uint16{seed.port}, ports...)
	case round%2 == 1: // a host may hold several daemons, on different islands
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
	s.finding = append(s.finding, key)
	signal(s.wake)
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		index := slices.Index(s.finding, key)
		s.finding = slices.Delete(s.finding, index, index+1)
	}
}

// report says how far the search has come. Trouble says what has stood in its way.
func (s *seeker) report() string {
	parts := []string{fmt.Sprintf("this daemon listens on %s and knows %d others",
		strings.Join(s.mesh.self.Addrs, ", "), len(s.mesh.Others()))}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, at := range s.sites {
		if s.visiting[at] {
			parts = append(parts, "still waiting for seed "+at.text)
		}
	}
	return strings.Join(parts, "; ")
}
