package launch

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/daemon/internal/roster"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// localPatience is how long ranks that may all be on this node get to arrive before it opens a port.
	localPatience = 200 * time.Millisecond
	// causeWithin is when a start-up warns if it knows of an obstacle. One that only lacks ranks waits for --dead-after.
	causeWithin = 3 * time.Second
	// newsWithin is how long a failure gets to reach the leader, and a node to come back for its outcome.
	newsWithin = 2 * time.Second
)

// formation is this node's ranks that wait for one group.
type formation struct {
	launch  *Launch
	node    *Node
	name    string
	join    wire.Join
	waiting map[int]*Seat
	began   time.Duration
	// attempt and version are as in roster.Registration.
	attempt, version uint64
	// failure has been given to the local ranks, and is on its way to the leader.
	failure    string
	turnedAway []int
	// asking is the newest registration. It is nil for as long as the ranks may all be on this node.
	asking *Call
	// hasClaimed says that this node gossips that it leads.
	hasClaimed bool
	// expired is set once a rank has waited for too long.
	ended, expired bool
	// progress is the leader's last word, or trouble the reason that there is none.
	progress *roster.Progress
	trouble  string
	// applied says that the group is running, and may admit the ranks.
	applied     bool
	warnAt      time.Duration
	warnedEarly bool
	latecomer
}

func (l *Launch) formationFor(join *wire.Join) *formation {
	name := ""
	if join.Subgroup != nil {
		name = join.Subgroup.Name
	}
	if l.formations[name] == nil {
		n := l.node
		l.formations[name] = &formation{launch: l, node: n, name: name, join: *join, waiting: map[int]*Seat{}, began: n.now,
			attempt: rand.Uint64(), warnAt: n.now + n.DeadAfter}
	}
	return l.formations[name]
}

func (l *Launch) enlist(seat *Seat) {
	join, host := seat.Join, l.node.Host
	if early := l.earlyExit; early != nil && join.Subgroup == nil {
		if early.rank != join.Rank {
			l.node.reply(seat, wire.Reply{Refusal: early.message})
			return
		}
		l.earlyExit = nil // it has been restarted
	}
	f := l.formationFor(join)
	if f.expired && slices.Contains(f.turnedAway, join.Rank) {
		f.end() // the rank is trying again, and gets its whole time
		f = l.formationFor(join)
	}
	twin, problem := f.waiting[join.Rank], f.failure
	switch {
	case problem != "":
	case twin != nil:
		problem = fmt.Sprintf("duplicate rank: two processes on %s (pids %d and %d) say that they are rank %d", host, twin.Pid, seat.Pid, join.Rank)
	case join.Size != f.join.Size:
		problem = fmt.Sprintf("on %s, rank %d says that the size is %d, and rank %d that it is %d", host, join.Rank, join.Size, f.join.Rank, f.join.Size)
	case join.MinRanks != f.join.MinRanks:
		problem = fmt.Sprintf("on %s, --min-ranks is %d for rank %d, and %d for rank %d", host, join.MinRanks, join.Rank, f.join.MinRanks, f.join.Rank)
	}
	if problem != "" {
		l.node.reply(seat, wire.Reply{Refusal: problem})
		f.fail(problem)
		return
	}
	f.waiting[join.Rank], seat.formation = seat, f
	f.review()
}

func (f *formation) remove(seat *Seat) {
	delete(f.waiting, seat.Join.Rank)
	seat.formation = nil
}

func (f *formation) withdraw(seat *Seat) {
	f.remove(seat)
	f.review()
}

// placed gives a seat up to an epoch.
func (f *formation) placed(seat *Seat) {
	f.remove(seat)
	f.version++
	if len(f.waiting) == 0 {
		f.end()
	}
}

// fail turns the local ranks away, and has the leader do the same for the others.
// With ranks to blame, it is a mismatch.
func (f *formation) fail(message string, odd ...int) {
	if f.failure != "" {
		return
	}
	f.failure = message
	if f.join.Subgroup == nil && f.launch.fault == nil && f.launch.earlyExit == nil {
		f.launch.fault = &wire.Fault{Cause: wire.Timeout, Message: message} // which explains why its ranks now fail
	}
	reply := wire.Reply{Refusal: message}
	if odd != nil {
		reply = wire.Reply{Excluded: &wire.Fault{Cause: wire.Mismatch, Ranks: odd, Message: message}}
	}
	for rank, seat := range f.waiting {
		f.node.reply(seat, reply)
		f.remove(seat)
		f.turnedAway = append(f.turnedAway, rank)
	}
	f.began = f.node.now
	f.review()
}

// failForGood also turns away the ranks of an ordinary job that come later, unless a rank that was to blame starts again.
func (f *formation) failForGood(rank int, message string) {
	if f.join.Subgroup == nil && f.join.MinRanks == 0 {
		f.launch.earlyExit = &earlyExit{rank, message}
	}
	f.fail(message)
}

// review acts on a change among the waiting ranks.
func (f *formation) review() {
	f.version++
	f.interrupt()
	switch {
	case f.ended:
	case len(f.waiting) == f.join.Size && !f.isNewcomer():
		alone := roster.New()
		alone.Register(f.node.Daemon.Self(), f.registration())
		if alone.Layout == nil {
			f.fail(alone.Failure, alone.Odd...)
			return
		}
		f.end()
		f.node.Install(alone.Layout)
	case f.asking == nil && f.needsLeader():
		f.asking = new(Call)
		f.node.do(deferred(f.register))
	case f.asking == nil && len(f.waiting) == 0:
		f.end()
	}
}

// isNewcomer reports whether the ranks would join an elastic group that runs on this node.
func (f *formation) isNewcomer() bool { return f.launch.runningElastic(f.name) != nil }

func (f *formation) needsLeader() bool {
	switch {
	case f.isNewcomer():
		return true
	case f.join.Subgroup != nil:
		return f.node.hasPort()
	case f.join.OneNode || f.join.LocalSize == f.join.Size:
		return false
	}
	return f.join.LocalSize > 0 || f.node.hasPort() || f.failure != "" || f.node.now-f.began >= localPatience
}

func (f *formation) end() {
	if !f.ended {
		f.ended = true
		f.interrupt()
		delete(f.launch.formations, f.name)
	}
}

func (f *formation) registration() roster.Registration {
	r := roster.Registration{Job: f.launch.Name, Name: f.name, Size: f.join.Size, MinRanks: f.join.MinRanks, Attempt: f.attempt,
		Lanes: f.node.Daemon.Lanes(slices.Collect(maps.Values(f.waiting)), f.join.Subgroup != nil), Version: f.version, Failure: f.failure}
	for rank, seat := range f.waiting {
		entry := roster.Entry{Rank: rank, ID: seat.id, Ticket: seat.Ticket}
		if seat.Join.Subgroup != nil {
			entry.Order = roster.OrderOf(seat.Join.Subgroup.IDs, entry.ID)
		}
		r.Entries = append(r.Entries, entry)
	}
	return r
}

func (f *formation) tick() {
	if f.failure != "" && f.node.now-f.began > newsWithin {
		f.end()
		return
	}
	if f.asking == nil && (f.needsLeader() || len(f.waiting) == f.join.Size) {
		f.review()
	}
	f.tickLatecomer()
	if f.isOverdue() {
		return
	}
	if f.join.Subgroup == nil && f.node.SharesSecret && f.node.secretsDiffer() {
		f.node.do(AskForSecret{})
	}
	f.warn()
}

// isOverdue reports whether a rank has waited for too long, and starts to fail the group if so.
func (f *formation) isOverdue() bool {
	for _, seat := range f.waiting {
		limit, flag := seat.Join.Timeout, "--start-timeout"
		if f.applied {
			limit = max(limit, f.node.Timeout) // a step of the running ranks may take as long as a call
		}
		if limit > seat.Join.Timeout || seat.Join.Subgroup != nil {
			flag = "--timeout"
		}
		if f.node.now-seat.joinedAt <= limit {
			continue
		}
		if !f.expired {
			f.expired = true
			f.explained(fmt.Sprintf("the group did not form within %v (%s): ", limit, flag), func(message string) { f.fail(message) })
		}
		return true
	}
	return false
}

func (f *formation) warn() {
	now := f.node.now
	isEarly := !f.warnedEarly && now-f.began >= causeWithin && f.join.Subgroup == nil && (f.hint() != "" || f.node.isObstructed())
	if len(f.waiting) == 0 || (!isEarly && now < f.warnAt) {
		return
	}
	f.warnedEarly, f.warnAt = true, now+max(epoch.WarnInterval(now-f.began), f.node.DeadAfter)
	holdsProgramUp := slices.ContainsFunc(slices.Collect(maps.Values(f.waiting)), func(seat *Seat) bool { return !seat.onlyWatches() })
	// Only the node of rank 0 warns, and any node that has not reached it.
	if holdsProgramUp && (f.waiting[0] != nil || f.progress == nil) {
		f.explained("still waiting for the group to form: ", func(message string) { f.node.do(Warn{message}) })
	}
}
