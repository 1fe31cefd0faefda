package launch

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/wire"
)

// unwindWithin is how long a program that is ending over a fault takes from closing the failed group to closing all.
const unwindWithin = time.Second

// activity follows the calls of a launch's local ranks, in all its groups.
type activity struct {
	calls uint64
	// calledAt is when any call has last got on, in running time.
	calledAt, calledAtByWall time.Duration
	hasSummed                bool
	// The launch's fault is outlived once the ranks have closed its group, and have made a call in another or stayed until
	// outlivedAt. That is zero while the group is open.
	outlivedAt time.Duration
	hasGoneOn  bool

	hangAfter time.Duration
	// surveyAt is the earliest time to ask the other nodes whether they are idle too.
	surveyAt time.Duration
	hasHung  bool
}

// Hang tells a node that no rank of a launch has made a call for --hang-after.
type Hang struct {
	Launch string     `msgpack:"launch"`
	Fault  wire.Fault `msgpack:"fault"`
}

func (l *Launch) observe(seat *Seat) {
	n := l.node
	progress := n.Daemon.Progress(seat.Group, seat.Local)
	calls := progress.Finished
	if progress.Made == wire.Uncounted {
		l.calledAt = n.now // it may be making calls that cannot be seen
	} else {
		calls = max(calls, progress.Made)
	}
	if p := l.recorder.pulseOf(l, seat); p != nil {
		p.calls, p.optimizerSteps = p.calls+max(calls, seat.calls)-seat.calls, max(p.optimizerSteps, progress.Steps)
		p.isSeen, p.isInCall = true, p.isInCall || progress.InCall
	}
	if calls > seat.calls {
		l.calls, l.calledAtByWall = l.calls+calls-seat.calls, n.WallClock()
		l.hasSummed = l.hasSummed || n.Daemon.HasSummed(seat.Group, seat.Local)
		l.hasGoneOn = l.hasGoneOn || (l.fault != nil && seat.Group.Layout.Group != l.faultedGroup)
	}
	if l.outlivedAt > 0 && (l.hasGoneOn || n.now > l.outlivedAt) {
		l.recovered()
	}
	if progress.Moves+calls != seat.moves {
		l.calledAt = n.now
	}
	seat.calls, seat.moves = calls, progress.Moves+calls
}

func (l *Launch) observeAll() {
	for _, seat := range l.seats() {
		l.observe(seat)
	}
}

func (l *Launch) tickActivity() {
	if len(l.groups) == 0 {
		return
	}
	l.observeAll()
	now := l.node.now
	if l.hangAfter > 0 && !l.hasHung && l.idle() >= l.hangAfter && now >= l.surveyAt && len(l.widest().Lower()) == 0 {
		l.surveyAt = math.MaxInt64
		l.survey(statusWithin, false, l.judgeIdleness)
	}
}

func (l *Launch) seats() (seats []*Seat) {
	for _, g := range l.groups {
		seats = append(seats, g.Seats...)
	}
	return slices.DeleteFunc(seats, func(seat *Seat) bool { return seat == nil })
}

func (l *Launch) idle() time.Duration { return l.node.now - l.calledAt }

func (l *Launch) judgeIdleness(job *diagnose.Job) {
	n, base := l.node, l.widest()
	if job.Idle < l.hangAfter || base == nil {
		l.surveyAt = n.now + min(l.hangAfter-job.Idle, n.DeadAfter)
		return
	}
	l.locate(job, job.Behind(slices.Sorted(maps.Keys(job.Nodes))), func(found wire.Diagnosis) {
		text := fmt.Sprintf("no rank has made a call for %v (--hang-after)", l.hangAfter)
		fault := wire.Fault{Cause: wire.Timeout, Message: wire.Printable(text + diagnose.Summary(&found))}
		for _, culprit := range found.Culprits {
			fault.Ranks = append(fault.Ranks, culprit.Rank)
		}
		for _, finding := range diagnose.Findings(&found) {
			n.do(Warn{"the job has hung: " + finding.WithStack()})
		}
		for _, node := range base.OthersAlive() {
			n.do(Post{base.Layout.Nodes[node], Message{Hang: &Hang{l.Name, fault}}})
		}
		l.hung(fault)
	})
}

// hung ends the local ranks, since those that hang outside a call would never hear of a fault.
func (l *Launch) hung(fault wire.Fault) {
	if l.hasHung {
		return
	}
	n := l.node
	l.hasHung = true
	fault.Clean()
	for _, g := range l.groups {
		if g.Layout.Name == "" {
			g.Tell(func(m *epoch.Machine) { m.Hung(fault) })
		}
	}
	if r := n.restarter; l == r.launch() {
		r.tell(func() { r.machine.Fail(r.failureOf(&fault)) })
		return
	}
	pids := map[int]bool{}
	for _, seat := range l.seats() {
		if seat.Pid > 0 && !pids[seat.Pid] {
			pids[seat.Pid] = true
			n.do(EndRank{seat.Pid})
		}
	}
}
