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

// leading is a group that this daemon gathers.
type leading struct {
	*roster.Roster
	// heard holds when each node last asked, until it has been given the outcome, and held releases its answer.
	heard   map[uint64]time.Duration
	held    map[uint64]func()
	endedAt time.Duration
	// progress is what was last said, at progressAt.
	progress   *roster.Progress
	progressAt time.Duration
	// before is the attempt before, whose outcome some nodes may not have yet.
	before *leading
}

// registered takes a node's waiting ranks. It holds the answer back for a while, in the hope of an outcome.
func (n *Node) registered(from wire.Node, r *roster.Registration, reply func(*Answer)) {
	if g := n.find(r.Job).runningElastic(r.Name); g != nil {
		g.apply(from, r, reply)
		return
	}
	gathered := n.rosterFor(from, r)
	if gathered == nil {
		reply(&Answer{NotLeader: true})
		return
	}
	_, known := gathered.Attempt(from.Boot)
	wasEnded := gathered.Ended()
	gathered.Register(from, *r)
	gathered.heard[from.Boot] = n.now
	if gathered.Ended() && !wasEnded {
		gathered.endedAt = n.now
		for _, release := range gathered.held {
			release()
		}
	}
	answer := func() {
		if gathered.Ended() {
			delete(gathered.heard, from.Boot)
			reply(&Answer{Layout: gathered.Layout, Failure: gathered.Failure, Odd: gathered.Odd})
		} else {
			reply(&Answer{Progress: n.progressOf(gathered, r), SecretsDiffer: n.secretsDiffer()})
		}
	}
	// A standing daemon's first answer is prompt, so that a rank soon knows which daemons to stay with.
	if gathered.Ended() || (n.Standing && !known) {
		answer()
	} else {
		gathered.held[from.Boot] = n.hold(HoldFor, answer)
	}
}

// progressOf looks through a large group only once a tick, however many nodes ask.
func (n *Node) progressOf(gathered *leading, r *roster.Registration) *roster.Progress {
	const fewRanks = 64
	if gathered.progress == nil || gathered.progressAt != n.now || r.Size <= fewRanks {
		var hosts []string
		if f := n.find(r.Job).formations[r.Name]; f != nil {
			hosts = f.join.Hosts
		}
		gathered.progress, gathered.progressAt = new(gathered.Progress(hosts)), n.now
	}
	return gathered.progress
}

func (n *Node) rosterFor(from wire.Node, r *roster.Registration) *leading {
	l := n.find(r.Job)
	newest := l.leading[r.Name]
	for gathered := newest; gathered != nil; gathered = gathered.before {
		attempt, known := gathered.Attempt(from.Boot)
		if gathered.Ended() && known && attempt == r.Attempt {
			return gathered
		}
	}
	if newest != nil {
		// A node that comes late is told of a failure too. One that has been told already is starting a new attempt.
		if _, known := newest.Attempt(from.Boot); !newest.Ended() || (newest.Failure != "" && !known) {
			return newest
		}
		newest.before = nil
	}
	f, count := l.formations[r.Name], 0
	for _, other := range n.launches {
		count += len(other.leading)
	}
	leads := r.Name != "" || (f != nil && (f.waiting[0] != nil || from.Boot == n.Daemon.Self().Boot))
	if !leads || n.closed || count >= maxLeading {
		return nil
	}
	gathered := &leading{Roster: roster.New(), heard: map[uint64]time.Duration{}, held: map[uint64]func(){}, before: newest}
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
func (g *Group) apply(from wire.Node, r *roster.Registration, reply func(*Answer)) {
	isSeated := func(m wire.Member) bool {
		return g.Layout.Nodes[m.Node].Boot == from.Boot && slices.ContainsFunc(r.Entries, func(entry roster.Entry) bool { return entry.Ticket == m.Ticket })
	}
	if slices.ContainsFunc(g.Layout.Members, isSeated) {
		reply(&Answer{Layout: g.Layout})
		return
	}
	if r.Size != g.Layout.Size {
		reply(&Answer{Failure: "a rank that joins a running job must be started with that job's size"})
		return
	}
	var applicants []agree.Applicant
	for _, entry := range r.Entries {
		applicant := agree.Applicant{Rank: entry.Rank, Node: from, Ticket: entry.Ticket, Lanes: r.Lanes}
		if err := applicant.Validate(); err != nil {
			reply(&Answer{Failure: err.Error()})
			return
		}
		applicants = append(applicants, applicant)
	}
	if applicants == nil {
		reply(&Answer{Applied: true})
		return
	}
	g.held[from.Boot] = g.launch.node.hold(HoldFor, func() { reply(&Answer{Applied: true}) })
	g.Tell(func(m *epoch.Machine) { m.Apply(applicants) })
}
