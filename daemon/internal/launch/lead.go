package launch

import (
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/agree"
	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/daemon/internal/roster"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// HoldFor is how long a leader may hold a registration before it answers with its progress.
	HoldFor = time.Second
	// maxLeading bounds the groups that other nodes can make this one gather at a time.
	maxLeading = 4096
)

// Outcome answers a registration.
type Outcome struct {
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

// Registered takes a node's waiting ranks. The daemon asks for the outcome, which is an event too, once settled is
// closed or HoldFor has passed. With no settled, it asks at once. It offers ranks that have only Applied again, until HoldFor has passed.
func (n *Node) Registered(from wire.Node, r *roster.Registration) (settled <-chan struct{}, outcome func() Outcome) {
	if g := n.Find(r.Job).runningElastic(r.Name); g != nil {
		result := g.apply(from, r)
		return nil, func() Outcome { return result }
	}
	gathered := n.rosterFor(from, r)
	if gathered == nil {
		return nil, func() Outcome { return Outcome{NotLeader: true} }
	}
	_, known := gathered.Attempt(from.Boot)
	wasEnded := gathered.Ended()
	gathered.Register(from, *r)
	gathered.heard[from.Boot] = n.now
	if gathered.Ended() && !wasEnded {
		gathered.endedAt = n.now
		close(gathered.ended)
	}
	// A standing daemon's first answer is prompt, so that a rank soon knows which daemons to stay with.
	if known || !n.Standing {
		settled = gathered.ended
	}
	return settled, func() Outcome {
		if !gathered.Ended() {
			return Outcome{Progress: new(gathered.Progress()), Divided: n.Daemon.Divided()}
		}
		delete(gathered.heard, from.Boot)
		return Outcome{Layout: gathered.Layout, Failure: gathered.Failure, Odd: gathered.Odd}
	}
}

func (n *Node) rosterFor(from wire.Node, r *roster.Registration) *leading {
	l := n.Find(r.Job)
	newest := l.leading[r.Name]
	for gathered := newest; gathered != nil; gathered = gathered.before {
		attempt, known := gathered.Attempt(from.Boot)
		if gathered.Ended() && known && attempt == r.Attempt {
			return gathered
		}
	}
	if newest != nil {
		// A node that comes late hears of a failure too. One that has heard is trying again.
		if _, known := newest.Attempt(from.Boot); !newest.Ended() || (newest.Failure != "" && !known) {
			return newest
		}
		newest.before = nil
	}
	f, count := l.formations[r.Name], 0
	for _, other := range n.launches {
		count += len(other.leading)
	}
	leads := r.Name != "" || (f != nil && (f.waiting[0] != nil || n.Daemon.IsSelf(from)))
	if !leads || n.closed || count >= maxLeading {
		return nil
	}
	gathered := &leading{Roster: roster.New(), ended: make(chan struct{}), heard: map[uint64]time.Duration{}, before: newest}
	n.activate(r.Job).leading[r.Name] = gathered
	return gathered
}

func (l *Launch) tickLeading() {
	now := l.node.now
	for name, gathered := range l.leading {
		for boot, at := range gathered.heard {
			if now-at > HoldFor+newsWithin {
				gathered.Forget(boot)
				delete(gathered.heard, boot)
			}
		}
		if len(gathered.heard) == 0 && (!gathered.Ended() || now-gathered.endedAt > l.node.DeadAfter) {
			delete(l.leading, name)
		}
	}
}

// apply offers a node's ranks to a running elastic group, unless it has admitted them already.
func (g *Group) apply(from wire.Node, r *roster.Registration) Outcome {
	isSeated := func(m wire.Member) bool {
		return g.Layout.Nodes[m.Node].Boot == from.Boot && slices.ContainsFunc(r.Entries, func(entry roster.Entry) bool { return entry.Ticket == m.Ticket })
	}
	if slices.ContainsFunc(g.Layout.Members, isSeated) {
		return Outcome{Layout: g.Layout}
	}
	if r.Size != g.Layout.Size {
		return Outcome{Failure: "a rank that joins a running job must be started with that job's size"}
	}
	var applicants []agree.Applicant
	for _, entry := range r.Entries {
		applicant := agree.Applicant{Rank: entry.Rank, Node: from, Ticket: entry.Ticket, Lanes: r.Lanes}
		if err := applicant.Validate(); err != nil {
			return Outcome{Failure: err.Error()}
		}
		applicants = append(applicants, applicant)
	}
	g.Tell(func(m *epoch.Machine) { m.Apply(applicants) })
	return Outcome{Applied: true}
}
