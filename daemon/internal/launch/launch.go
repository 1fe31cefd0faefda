package launch

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"slices"
	"strings"
	"time"

	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/internal/wire"
)

// Launch is one start of a job's ranks, as this node sees it. With --spares, each generation has a Launch of its own.
type Launch struct {
	Name string
	node *Node
	// formations holds the groups that local ranks wait for, and leading those that this node gathers. The whole
	// job's group has the name "".
	formations map[string]*formation
	leading    map[string]*leading
	groups     map[uint64]*Group
	// opening counts the epochs that wait for the daemon to open them.
	opening   int
	hasFormed bool
	// fault is the first that the program has not yet outlived. faultedGroup is the id of its group.
	fault        *wire.Fault
	faultedGroup uint64
	activity
	// recorder is nil until a rank has joined.
	recorder *recorder
	// recent is a survey that has only just begun, or nil.
	recent *sharedSurvey
	// earlyExit is a rank that has failed before it joined, so that its group cannot form.
	earlyExit *earlyExit
}

type earlyExit struct {
	rank    int
	message string
}

// Seat is a rank's place in one group, through all its epochs, or a wrapper's among the tasks.
type Seat struct {
	// Ticket stands for the seat in member lists.
	Ticket uint64
	// Join is nil for a wrapper, unless it has enrolled.
	Join *wire.Join
	Pid  int
	// Parent is the rank's seat in the whole job's group, or nil if this is that seat.
	Parent *Seat
	// Label and Role are as in the group's status.
	Label, Role string
	// A rank is in a formation, or in a Group as its Local rank, or has been turned away and is in neither.
	Group     *Group
	Local     int
	formation *formation
	joinedAt  time.Duration
	id        int
	// calls and moves are the counters of its group's Progress, as they were last seen.
	calls, moves uint64
}

// onlyWatches reports whether another backend carries the rank's calls, so that its program does not wait for the group to form.
func (s *Seat) onlyWatches() bool { return strings.HasPrefix(cmp.Or(s.Parent, s).Role, wire.Watches) }

// Describe changes the label or the role, or both.
func (s *Seat) Describe(label, role string) {
	s.Label, s.Role = cmp.Or(label, s.Label), cmp.Or(role, s.Role)
	if s.Group != nil {
		s.Group.Machine.Label, s.Group.Machine.Role = s.Label, s.Role
	}
}

// Join takes a seat whose request has passed Check.
func (n *Node) Join(seat *Seat) {
	n.seats[seat.Ticket], seat.joinedAt, seat.id = seat, n.now, seat.Join.Rank
	if subgroup := seat.Join.Subgroup; subgroup != nil {
		seat.id = slices.Sorted(slices.Values(subgroup.IDs))[seat.Join.Rank]
	}
	if seat.Join.MinRanks > 0 && seat.Pid == 0 && !n.Standing && !n.warnedOfPids {
		n.warnedOfPids = true
		n.do(Warn{"the ranks on this node have pid namespaces of their own, so the daemon dies with the rank that started it, and an " +
			"elastic job then loses the whole node: put ringd run before the container's command"})
	}
	l := n.activate(seat.Join.Job)
	if seat.Join.Subgroup == nil {
		l.hangAfter = seat.Join.HangAfter
		n.restarter.arrived(l, seat.Join.Rank)
		if seat.Join.Job != n.restarter.meeting() {
			n.recorderFor(seat.Join).follow(l)
		}
	}
	l.enlist(seat)
}

func (n *Node) reply(to *Seat, reply wire.Reply) { n.do(Reply{to, reply}) }

// Departure is how a process has left its seat. Fate completes a sentence about it.
type Departure struct {
	Fate string
	// Closed says that it has closed the group, and Succeeded that it has exited with 0 instead.
	Closed, Succeeded bool
}

// Leave takes a seat out of its group.
func (n *Node) Leave(seat *Seat, how Departure) {
	delete(n.seats, seat.Ticket)
	if f := seat.formation; f != nil {
		f.withdraw(seat)
		if !how.Closed && seat.Join.MinRanks == 0 {
			f.fail(fmt.Sprintf("rank %d (%s) %s before the group formed", seat.id, n.Host, how.Fate))
		}
	}
	if g := seat.Group; g != nil {
		g.launch.observe(seat)
		g.launch.recorder.countTraffic(g)
		g.detach(seat.Local)
		g.launch.leftBy(g)
		g.Tell(func(m *epoch.Machine) { m.Departed(seat.Local, how.Fate, how.Closed || how.Succeeded) })
	}
	n.restarter.remove(seat)
}

// Exit is a wrapper's word on how a rank's process has ended. Fate completes a sentence about it.
type Exit struct {
	*wire.Exit
	Code int
	Fate string
}

// Exited hears of a rank's end, also if it never joined a group. seat is the wrapper's, or nil.
func (n *Node) Exited(seat *Seat, exit Exit) {
	join := &exit.Join
	rank := fmt.Sprintf("rank %d (%s) %s", join.Rank, n.Host, exit.Fate)
	if n.restarter == nil && !n.Standing { // there the recorder has closed with the last group
		n.recorderFor(join).exited(exit, rank)
	}
	switch {
	case join.MinRanks > 0:
		if exit.Final && join.Job == n.Job {
			n.finished = cmp.Or(n.finished, rank)
		}
	case exit.Code != 0 && n.Check(join) == "":
		if l := n.activate(join.Job); !l.hasFormed && l.earlyExit == nil {
			l.formationFor(join).failForGood(join.Rank, rank+" before the group formed")
		}
	}
	n.restarter.exited(seat, exit)
}

// faulted, recovered and closed are what a launch hears of its groups.
func (l *Launch) faulted(g *Group, fault *wire.Fault) {
	n := l.node
	n.lastFault = fault
	n.do(LogFault{g, fault})
	l.recorder.faulted(fault, false)
	if l.fault == nil || l.outlivedAt > 0 {
		l.observeAll()
	}
	if l.fault == nil {
		l.fault, l.faultedGroup = fault, g.Layout.Group
		n.restarter.faulted(l)
	}
}

func (l *Launch) recovered() { l.fault, l.faultedGroup, l.outlivedAt, l.hasGoneOn = nil, 0, 0, false }

// firstFault also counts a crash that no rank has reported yet. A rank fails at once over a crash, and its wrapper's
// word of its exit may overtake its own report.
func (l *Launch) firstFault() *wire.Fault {
	l.observeAll()
	for _, g := range l.groups {
		if l.fault == nil && g.Layout.Name == "" {
			faults := g.Machine.State().Faults
			if crash := slices.IndexFunc(faults, wire.IsCrash); crash >= 0 {
				return &faults[crash]
			}
		}
	}
	return l.fault
}

// leftBy hears that a rank has left a group.
func (l *Launch) leftBy(g *Group) {
	if l.faultedGroup == g.Layout.Group && !slices.ContainsFunc(g.Seats, func(seat *Seat) bool { return seat != nil }) {
		l.outlivedAt = l.node.now + unwindWithin
		l.observeAll()
	}
}

func (l *Launch) closed(g *Group) {
	delete(l.groups, g.Layout.Group)
	if len(l.groups)+l.opening == 0 {
		l.node.do(Closed{l.Name})
		if l.node.Standing {
			l.recorder.close() // other launches may keep the node from ever being empty
		}
	}
}

func (l *Launch) tick() {
	for _, f := range l.formations {
		f.tick()
	}
	l.tickLeading()
	l.tickActivity()
	for _, g := range l.groups {
		g.Tell(func(m *epoch.Machine) { m.Tick(l.node.now) })
	}
}

func (l *Launch) isIdle() bool { return len(l.formations)+len(l.leading)+len(l.groups)+l.opening == 0 }

// isNeeded reports whether ranks here, or other nodes, still wait for an outcome.
func (l *Launch) isNeeded() bool {
	for _, gathered := range l.leading {
		if gathered.Ended() && len(gathered.heard) > 0 {
			return true
		}
	}
	return len(l.formations) > 0
}

// claimKey is what the launch's leader gossips.
func (l *Launch) claimKey() uint64 {
	hash := fnv.New64a()
	hash.Write([]byte(l.Name))
	return hash.Sum64()
}

// runningElastic returns the epoch that a rank of a group would join as a newcomer, or nil.
func (l *Launch) runningElastic(name string) *Group {
	for _, g := range l.groups {
		if g.Layout.MinRanks > 0 && g.Layout.Name == name && g.Machine.Present() {
			return g
		}
	}
	return nil
}
