package server

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/ringd/ringd/daemon/internal/agree"
	"github.com/ringd/ringd/daemon/internal/roster"
	"github.com/ringd/ringd/internal/wire"
)

// maxLeading bounds the groups that other nodes can make this one gather at a time.
const maxLeading = 4096

// outcome answers a registration.
type outcome struct {
	Layout   *wire.Layout     `msgpack:"layout"`
	Failure  string           `msgpack:"failure"`
	Progress *roster.Progress `msgpack:"progress"`
	// Divided says that the leader has met a daemon with another secret.
	Divided bool `msgpack:"divided"`
	// Odd is as in the roster.
	Odd []int `msgpack:"odd"`
	// Applied says that the group is running, and may admit the ranks.
	Applied   bool `msgpack:"applied"`
	NotLeader bool `msgpack:"not_leader"`
}

// announcement spares the leader encoding the same member list for every node.
type announcement struct {
	mu      sync.Mutex
	layout  *wire.Layout
	encoded msgpack.RawMessage
}

// of returns something that encodes like the outcome.
func (a *announcement) of(result outcome) any {
	if result.Layout == nil {
		return result
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.layout != result.Layout {
		encoded, err := wire.Marshal(result)
		if err != nil {
			return result // the caller meets the same error
		}
		a.layout, a.encoded = result.Layout, encoded
	}
	return a.encoded
}

// leading is a group that this daemon gathers.
type leading struct {
	*roster.Roster
	ended chan struct{}
	// heard holds when each node last asked, until it has been given the outcome.
	heard   map[uint64]time.Duration
	endedAt time.Duration
	// before is the attempt before, whose outcome some nodes may not have yet.
	before *leading
}

func (s *Server) answerRegistration(ctx context.Context, from wire.Node, r *roster.Registration) outcome {
	ctx, cancel := context.WithTimeout(ctx, pollFor)
	defer cancel()
	name := groupName{r.Job, r.Name}
	s.mu.Lock()
	defer s.mu.Unlock()
	for g := s.runningElastic(name); g != nil; g = s.runningElastic(name) {
		if g.seats(from, r) {
			return outcome{Layout: g.layout}
		}
		if result := g.apply(from, r); ctx.Err() != nil || result.Failure != "" || len(r.Entries) == 0 {
			return result
		}
		s.mu.Unlock()
		time.Sleep(retryAfter)
		s.mu.Lock()
	}
	l := s.rosterFor(name, from, r)
	if l == nil {
		return outcome{NotLeader: true}
	}
	_, known := l.Attempt(from.Boot)
	wasEnded := l.Ended()
	l.Register(from, *r)
	l.heard[from.Boot] = s.now
	if l.Ended() && !wasEnded {
		l.endedAt = s.now
		close(l.ended)
	}
	// The first answer is prompt, so that a rank soon knows which daemons to stay with.
	if known || !s.standing {
		s.mu.Unlock()
		select {
		case <-l.ended:
		case <-ctx.Done():
		}
		s.mu.Lock()
	}
	if !l.Ended() {
		progress := l.Progress()
		return outcome{Progress: &progress, Divided: s.divided()}
	}
	delete(l.heard, from.Boot)
	s.poke()
	return outcome{Layout: l.Layout, Failure: l.Failure, Odd: l.Odd}
}

func (s *Server) rosterFor(name groupName, from wire.Node, r *roster.Registration) *leading {
	newest := s.leading[name]
	for l := newest; l != nil; l = l.before {
		attempt, known := l.Attempt(from.Boot)
		if l.Ended() && known && attempt == r.Attempt {
			return l
		}
	}
	if newest != nil {
		// A node that comes late hears of a failure too. One that has heard is trying again.
		if _, known := newest.Attempt(from.Boot); !newest.Ended() || (newest.Failure != "" && !known) {
			return newest
		}
		newest.before = nil
	}
	f := s.formations[name]
	leads := name.name != "" || (f != nil && (f.waiting[0] != nil || s.isSelf(from)))
	if !leads || s.closed || len(s.leading) >= maxLeading {
		return nil
	}
	s.leading[name] = &leading{Roster: roster.New(), ended: make(chan struct{}), heard: map[uint64]time.Duration{}, before: newest}
	return s.leading[name]
}

func (s *Server) tickLeading() {
	for name, l := range s.leading {
		for boot, at := range l.heard {
			if s.now-at > pollFor+exitGrace {
				l.Forget(boot)
				delete(l.heard, boot)
			}
		}
		if len(l.heard) == 0 && (!l.Ended() || s.now-l.endedAt > s.settings.DeadAfter) {
			delete(s.leading, name)
		}
	}
}

func (s *Server) owesOutcome() bool {
	for _, l := range s.leading {
		if l.Ended() && len(l.heard) > 0 {
			return true
		}
	}
	return false
}

// runningElastic returns the epoch that a rank of this group would join as a newcomer, or nil.
func (s *Server) runningElastic(name groupName) *group {
	for _, g := range s.groups {
		if g.layout.MinRanks > 0 && g.name() == name && g.machine.Present() {
			return g
		}
	}
	return nil
}

func (g *group) seats(from wire.Node, r *roster.Registration) bool {
	return slices.ContainsFunc(g.layout.Members, func(m wire.Member) bool {
		return g.layout.Nodes[m.Node].Boot == from.Boot && slices.ContainsFunc(r.Entries, func(entry roster.Entry) bool { return entry.Ticket == m.Ticket })
	})
}

func (g *group) apply(from wire.Node, r *roster.Registration) outcome {
	if r.Size != g.layout.Size {
		return outcome{Failure: "a rank that joins a running job must be started with that job's size"}
	}
	var applicants []agree.Applicant
	for _, entry := range r.Entries {
		applicant := agree.Applicant{Rank: entry.Rank, Node: from, Ticket: entry.Ticket, Lanes: r.Lanes}
		if err := applicant.Validate(); err != nil {
			return outcome{Failure: err.Error()}
		}
		applicants = append(applicants, applicant)
	}
	g.tell(func() { g.machine.Apply(applicants) })
	return outcome{Applied: true}
}
