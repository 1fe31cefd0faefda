package server

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/daemon/internal/roster"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

// localPatience is how long ranks that may all be on this node get to arrive before it opens a port.
const localPatience = 200 * time.Millisecond

// causeWithin is when a start-up warns if it knows of an obstacle. One that only lacks ranks waits for --dead-after.
const causeWithin = 3 * time.Second

// formation is this node's ranks that wait for one group. Its goroutine is in register.go.
type formation struct {
	*Server
	name    groupName
	join    wire.Join
	waiting map[int]*client
	began   time.Duration
	// attempt and version are as in roster.Registration.
	attempt, version uint64
	// failure has been given to the local ranks, and is on its way to the leader.
	failure    string
	turnedAway []int
	// interrupt ends the registration's present wait.
	interrupt   context.CancelFunc
	registering bool
	// expired is set once a rank has waited for too long.
	ended, expired bool
	// progress is the leader's last word, or trouble the reason that there is none.
	progress    *roster.Progress
	trouble     string
	applied     bool
	warnAt      time.Duration
	warnedEarly bool
	latecomer
}

func (c *client) id() int {
	if c.join.Subgroup != nil {
		return c.members[c.join.Rank]
	}
	return c.join.Rank
}

// check returns why a request cannot be served, or nothing.
func (s *Server) check(join *wire.Join) string {
	switch {
	case join == nil:
	case join.Size < 1 || join.Size > plan.MaxRanks:
		return fmt.Sprintf("a group has 1 to %d ranks, not %d", plan.MaxRanks, join.Size)
	case join.Rank < 0 || join.Rank >= join.Size || join.MinRanks < 0:
		return fmt.Sprintf("there is no rank %d in a group of %d", join.Rank, join.Size)
	case len(join.Job) > wire.MaxText || (join.Subgroup != nil && (join.Subgroup.Name == "" || len(join.Subgroup.Name) > wire.MaxText)):
		return "the group's name is empty or too long"
	case join.Subgroup != nil && len(join.Subgroup.IDs) != join.Size:
		return "a subgroup must list its members"
	case join.Job != s.job.ID && join.Subgroup == nil && !join.OneNode && s.restarter == nil:
		for _, host := range join.Needs {
			if !slices.Contains(s.job.Hosts, host) {
				return "the standing daemons do not run on " + host
			}
		}
	}
	return ""
}

func (s *Server) formationFor(join *wire.Join) *formation {
	name := groupName{job: join.Job}
	if join.Subgroup != nil {
		name.name = join.Subgroup.Name
	}
	f := s.formations[name]
	if f == nil {
		f = &formation{Server: s, name: name, join: *join, waiting: map[int]*client{}, began: s.now, attempt: rand.Uint64(),
			interrupt: func() {}, warnAt: s.now + s.settings.DeadAfter}
		s.formations[name] = f
	}
	return f
}

func (s *Server) enlist(c *client) {
	join := c.join
	if s.earlyExits[join.Job].rank == join.Rank && join.Subgroup == nil {
		delete(s.earlyExits, join.Job) // it has been restarted
	}
	if err := s.joinHeap(c); err != nil {
		c.push(wire.Reply{Refusal: s.cannot("give a rank its shared memory", err)})
		return
	}
	if known, ok := s.earlyExits[join.Job]; ok && join.Subgroup == nil {
		c.push(wire.Reply{Refusal: known.message})
		return
	}
	f := s.formationFor(join)
	if f.expired && slices.Contains(f.turnedAway, join.Rank) {
		f.end() // the rank is trying again, and gets its whole time
		f = s.formationFor(join)
	}
	twin, problem := f.waiting[join.Rank], f.failure
	switch {
	case problem != "":
	case twin != nil:
		problem = fmt.Sprintf("duplicate rank: two processes on %s (pids %d and %d) say that they are rank %d",
			s.local.Host, twin.conn.Pid, c.conn.Pid, join.Rank)
	case join.Size != f.join.Size:
		problem = fmt.Sprintf("on %s, rank %d says that the size is %d, and rank %d that it is %d",
			s.local.Host, join.Rank, join.Size, f.join.Rank, f.join.Size)
	case join.MinRanks != f.join.MinRanks:
		problem = fmt.Sprintf("on %s, --min-ranks is %d for rank %d, and %d for rank %d",
			s.local.Host, join.MinRanks, join.Rank, f.join.MinRanks, f.join.Rank)
	}
	if problem != "" {
		c.push(wire.Reply{Refusal: problem})
		f.fail(problem)
		return
	}
	f.waiting[join.Rank], c.formation = c, f
	f.review()
}

func (f *formation) withdraw(c *client) {
	delete(f.waiting, c.join.Rank)
	c.formation = nil
	f.review()
}

// fail turns the local ranks away, and has the leader do the same for the others.
// With ranks to blame, it is a mismatch.
func (f *formation) fail(message string, odd ...int) {
	if f.failure != "" {
		return
	}
	f.failure = message
	reply := wire.Reply{Refusal: message}
	if odd != nil {
		reply = wire.Reply{Excluded: &wire.Fault{Cause: wire.Mismatch, Ranks: odd, Message: message}}
	}
	for _, c := range f.waiting {
		c.push(reply)
		c.formation, f.turnedAway = nil, append(f.turnedAway, c.join.Rank)
	}
	clear(f.waiting)
	f.began = f.now
	f.review()
}

// review acts on a change among the waiting ranks.
func (f *formation) review() {
	f.version++
	f.interrupt()
	switch {
	case f.ended:
	case len(f.waiting) == f.join.Size && f.runningElastic(f.name) == nil:
		alone := roster.New()
		if alone.Register(f.self(), f.registration()); alone.Layout == nil {
			f.fail(alone.Failure, alone.Odd...)
			return
		}
		f.end()
		f.install(alone.Layout)
	case !f.registering && f.needsLeader():
		f.registering = true
		go f.register()
	case !f.registering && len(f.waiting) == 0:
		f.end()
	}
}

func (f *formation) needsLeader() bool {
	switch {
	case f.runningElastic(f.name) != nil:
		return true
	case f.join.Subgroup != nil:
		return f.mesh != nil
	case f.join.OneNode || f.join.LocalSize == f.join.Size:
		return false
	}
	return f.join.LocalSize > 0 || f.mesh != nil || f.failure != "" || f.now-f.began >= localPatience
}

func (f *formation) end() {
	if !f.ended {
		f.ended = true
		f.interrupt()
		delete(f.formations, f.name)
		f.poke()
	}
}

func (f *formation) registration() roster.Registration {
	r := roster.Registration{Job: f.name.job, Name: f.name.name, Size: f.join.Size, MinRanks: f.join.MinRanks,
		Lanes: f.lanes(slices.Collect(maps.Values(f.waiting)), f.join.Subgroup != nil), Attempt: f.attempt, Version: f.version, Failure: f.failure}
	for rank, c := range f.waiting {
		entry := roster.Entry{Rank: rank, ID: c.id(), Ticket: c.ticket}
		if c.join.Subgroup != nil {
			entry.Order = roster.OrderOf(c.join.Subgroup.IDs, entry.ID)
		}
		r.Entries = append(r.Entries, entry)
	}
	return r
}

func (f *formation) tick() {
	if f.failure != "" && f.now-f.began > exitGrace {
		f.end()
		return
	}
	if !f.registering && (f.needsLeader() || len(f.waiting) == f.join.Size) {
		f.review()
	}
	f.tickLatecomer()
	for _, c := range f.waiting {
		limit, flag := c.join.Timeout, "--start-timeout"
		if f.applied {
			limit = max(limit, f.settings.Timeout) // a step of the running ranks may take as long as a call
		}
		if limit > c.join.Timeout || c.join.Subgroup != nil {
			flag = "--timeout"
		}
		if f.now-c.joinedAt > limit {
			if !f.expired {
				f.expired = true
				f.explained(fmt.Sprintf("the group did not form within %v (%s): ", limit, flag), func(message string) { f.fail(message) })
			}
			return
		}
	}
	if f.join.Subgroup == nil && f.divided() {
		f.askForSecret()
	}
	early := !f.warnedEarly && f.now-f.began >= causeWithin && f.join.Subgroup == nil && (f.hint() != "" || f.obstructed())
	if (early || f.now >= f.warnAt) && len(f.waiting) > 0 {
		f.warnedEarly, f.warnAt = true, f.now+max(epoch.WarnInterval(f.now-f.began), f.settings.DeadAfter)
		if f.waiting[0] != nil || f.progress == nil {
			f.explained("still waiting for the group to form: ", func(message string) { f.log.Warn(message) })
		}
	}
}
