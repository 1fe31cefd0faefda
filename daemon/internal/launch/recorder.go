package launch

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/journal"
	"github.com/ringd/ringd/daemon/internal/restart"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// mostUnsent bounds the notes and the events that wait for the reporter.
	mostUnsent = 64
	// All nodes together answer with at most notesPerRound notes, and linksPerRound links, unless that leaves one fewer than two.
	notesPerRound, linksPerRound = 2048, 4096
	// leastCalls show that a job is under way, so that a pause is no part of its start.
	leastCalls = 5
)

// recorder notes what happens to one job on this node, through all its launches, until the job's reporter asks for it.
type recorder struct {
	node    *Node
	journal journal.Journal
	// path is that of the report, or empty.
	path string
	// launch is the newest that has had a rank here, or nil.
	launch *Launch
	life   wire.Life
	pulses map[int]*pulse
	// unsent has the notes, events and traffic since the node was last asked.
	unsent   wire.Vitals
	tickedAt time.Duration
	// hasRankZero says that rank 0's wrapper is here. exits counts the ranks that wrappers have seen end, and failures those that failed.
	hasRankZero     bool
	exits, failures int
	isOnlyNode      bool
	// parting is what a node that isClosing has last taken, and has yet to get to the reporter.
	isClosing, isFinished bool
	parting               *wire.Vitals
	reporter
}

// jobOf gives all generations one name.
func (n *Node) jobOf(launch string) string {
	if n.restarter != nil {
		return n.Job
	}
	return launch
}

// recorderFor starts a new one if the job's last has closed.
func (n *Node) recorderFor(join *wire.Join) *recorder {
	job := n.jobOf(join.Job)
	r := n.recorders[job]
	if r == nil || r.isClosing {
		r = &recorder{node: n, journal: journal.Journal{Job: job, Began: n.WallClock()}, tickedAt: n.now}
		r.pollAt, r.hasParted, n.recorders[job] = n.now+firstPollAfter, map[string]bool{}, r
	}
	r.path, r.isOnlyNode = cmp.Or(r.path, join.Report), join.LocalSize == join.Size
	return r
}

// follow hears of a rank that joins a launch.
func (r *recorder) follow(l *Launch) {
	l.recorder = r
	if r.launch != l {
		r.launch, r.pulses, r.unsent.Notes, r.health = l, map[int]*pulse{}, nil, nil
		r.begin(r.life.Generation)
	}
}

// begin starts a life, unless it has begun.
func (r *recorder) begin(generation int) {
	if r.life.Began == 0 || r.life.Generation != generation {
		r.life = wire.Life{Generation: generation, Began: r.node.WallClock()}
		r.journal.Live(r.life)
	}
}

// pulseOf returns nil for a seat of an earlier launch.
func (r *recorder) pulseOf(l *Launch, seat *Seat) *pulse {
	if r == nil || r.launch != l {
		return nil
	}
	if r.pulses[seat.id] == nil {
		r.pulses[seat.id] = &pulse{vitals: wire.RankVitals{Rank: seat.id}, usageAt: r.node.now}
	}
	return r.pulses[seat.id]
}

// tick follows that of the launch, which has looked at each seat.
func (r *recorder) tick() {
	lasted := r.node.now - r.tickedAt
	r.tickedAt = r.node.now
	for _, p := range r.pulses {
		if !p.isSeen {
			continue
		}
		if hasStepped, isFirst := p.sample(lasted); hasStepped {
			r.life.LastWork = r.node.WallClock()
			if isFirst {
				r.life.FirstWork = r.life.LastWork
			}
			r.journal.Live(r.life)
		}
	}
	r.tickReporter()
}

// record takes an event of this node's. Only the reporter logs a finding, so that the job's log has it once.
func (r *recorder) record(event wire.Event) {
	event.At, event.Generation = r.node.WallClock(), r.life.Generation
	if !event.Kind.IsFinding() {
		event.Key = fmt.Sprint(event.Generation, " ", event.Key)
		if !r.journal.Add(event) && !event.Fails {
			return
		}
	}
	isSame := func(other wire.Event) bool {
		return other.Kind == event.Kind && other.Key == event.Key && other.Fails == event.Fails
	}
	if len(r.unsent.Events) < mostUnsent && !slices.ContainsFunc(r.unsent.Events, isSame) {
		r.unsent.Events = append(r.unsent.Events, event)
	}
}

// faulted leaves out a recovery that no fault has caused. fails says that the job has not outlived the fault.
func (r *recorder) faulted(fault *wire.Fault, fails bool) {
	if r == nil || fault.Cause == wire.Regroup {
		return
	}
	event := wire.Event{Kind: wire.Faulted, Key: fmt.Sprint(digest(fault.Message)), Ranks: fault.Ranks, Message: fault.Message, Fails: fails,
		IsLoss: fault.Cause == wire.NodeLost || (fault.Cause == wire.RankLost && !fault.Goodbye)}
	if fault.Cause == wire.NodeLost || fault.Cause == wire.DeviceError {
		event.Blamed = []string{fault.Host}
	}
	r.record(event)
}

// exited keeps one event for each exit code, since all ranks of a job that fails tend to have the same.
func (r *recorder) exited(exit Exit, sentence string) {
	r.exits, r.hasRankZero = r.exits+1, r.hasRankZero || exit.Join.Rank == 0
	if exit.Code != 0 && !exit.Ordered {
		r.failures++
		isFinal := exit.Join.MinRanks == 0 && (exit.Final || r.node.restarter != nil)
		r.record(wire.Event{Kind: wire.Exited, Key: fmt.Sprint(exit.Code), Message: sentence, Fails: isFinal})
	}
}

// planned takes each plan of a job whose ranks restart together. Every node hears of all.
func (r *recorder) planned(before, plan *restart.Plan) {
	r.journal.FirstCause = cmp.Or(r.journal.FirstCause, plan.FirstCause)
	event := wire.Event{Kind: wire.Restarted, Key: fmt.Sprint(plan.Generation), At: r.node.WallClock(), Generation: plan.Generation - 1}
	for i := 0; before != nil && i < min(len(before.Places), len(plan.Places)); i++ {
		node := before.Places[i].Node
		switch hasMoved := node != plan.Places[i].Node; {
		case plan.Nodes[node].Absent && (hasMoved || (plan.End != nil && plan.End.Code != 0)):
			event.Blamed = append(event.Blamed, plan.Host(node))
		case hasMoved && plan.Fits(node, before.Places[i]): // one that has lost its tasks may only have been cancelled first
			event.Replaced = append(event.Replaced, plan.Host(node))
		}
	}
	if plan.End != nil {
		event.Kind, event.Message, event.Fails = wire.Ended, plan.End.Cause, plan.End.Code != 0
	} else if r.begin(plan.Generation); len(plan.History) > 0 {
		event.Message = plan.History[len(plan.History)-1]
	}
	if event.Message != "" {
		r.journal.Add(event)
	}
	// A spare that becomes the reporter gets the figures before it first writes.
	r.pollAt, r.writeAt = r.node.now+firstPollAfter, 0
	if first := plan.Nodes[plan.Places[0].Node]; r.journal.Revision > 0 && !first.Absent && first.Daemon.Boot != r.node.Daemon.Self().Boot {
		r.lend(first.Daemon, r.journal.Clone())
	}
}

// Noted takes what a rank has noticed of itself.
func (n *Node) Noted(seat *Seat, note *wire.Note) {
	if seat.Group == nil {
		return
	}
	r := seat.Group.launch.recorder
	switch replica := note.Replica; {
	case r == nil || r.launch != seat.Group.launch:
	case note.Exception != nil:
		r.record(wire.Event{Kind: wire.Raised, Key: fmt.Sprint(digest(note.Exception.Type + note.Exception.Site)), Ranks: []int{seat.id},
			Message: fmt.Sprintf("rank %d (%s) %s", seat.id, n.Host, describe(note.Exception)), Fails: note.IsUncaught && seat.Join.MinRanks == 0})
	case replica == nil || max(len(replica.Weights), len(replica.Gradients), len(replica.Names)) <= wire.MaxFingerprints:
		r.keep(seat.id, note)
	}
}

// keep holds the equal replicas of a node's ranks once.
func (r *recorder) keep(rank int, note *wire.Note) {
	for i := range r.unsent.Notes {
		if known := &r.unsent.Notes[i]; note.Replica != nil && reflect.DeepEqual(known.Replica, note.Replica) {
			known.Ranks = append(known.Ranks, rank)
			return
		}
	}
	if len(r.unsent.Notes) < mostUnsent+2*len(r.pulses) {
		r.unsent.Notes = append(r.unsent.Notes, wire.Note{Replica: note.Replica, NotFinite: note.NotFinite, Ranks: []int{rank}})
	}
}

// Measured takes a look at a rank's processes, which should come every few seconds.
func (n *Node) Measured(seat *Seat, usage Usage) {
	if seat.Group == nil || usage.Memory == 0 {
		return
	}
	r := seat.Group.launch.recorder
	if p := r.pulseOf(seat.Group.launch, seat); p != nil {
		if leak := p.measured(usage, n.now, len(r.pulses)); leak != nil {
			r.record(leak.Finding(seat.id, n.Host))
		}
	}
}

// countTraffic adds what a group's links have carried since the last time, if there is to be a report.
func (r *recorder) countTraffic(g *Group) {
	if r == nil || r.path == "" || len(g.Layout.Nodes) == 1 {
		return
	}
	if r.unsent.Sent == nil {
		r.unsent.Sent = map[string]uint64{}
	}
	now := r.node.Daemon.Report(g, false)
	for _, link := range now.Links {
		if before := g.counted[link.Peer]; link.Sent > before {
			r.unsent.Sent[g.Layout.Nodes[link.Peer].Host] += link.Sent - before
			g.counted[link.Peer] = link.Sent
		}
	}
	r.unsent.Saved, g.saved = r.unsent.Saved+max(now.Packed+now.Rounded, g.saved)-g.saved, max(now.Packed+now.Rounded, g.saved)
}

// take answers the reporter of a job on so many nodes. What has no room in the answer waits for the next.
func (r *recorder) take(nodes int) *wire.Vitals {
	if r.launch != nil {
		for _, g := range r.launch.groups {
			r.countTraffic(g)
		}
	}
	v := r.unsent
	notes := min(len(v.Notes), max(notesPerRound/nodes, 2))
	r.unsent, v.Notes = wire.Vitals{Notes: slices.Clone(v.Notes[notes:]), Sent: map[string]uint64{}}, v.Notes[:notes]
	busiestFirst := slices.SortedFunc(maps.Keys(v.Sent), func(a, b string) int { return cmp.Compare(v.Sent[b], v.Sent[a]) })
	for _, host := range busiestFirst[min(len(v.Sent), max(linksPerRound/nodes, 2)):] {
		r.unsent.Sent[host] = v.Sent[host]
		delete(v.Sent, host)
	}
	v.Host, v.IsOpen, v.Lives = r.node.Host, !r.isClosing, slices.Clone(r.journal.Lives[max(len(r.journal.Lives)-2, 0):])
	if r.launch == nil {
		return &v
	}
	v.Launch = r.launch.Name
	present := map[int]bool{}
	for _, seat := range r.launch.seats() {
		present[seat.id] = true
	}
	for _, id := range slices.Sorted(maps.Keys(r.pulses)) {
		if taken := r.pulses[id].take(); present[id] || taken.All.Time > 0 {
			v.Ranks = append(v.Ranks, taken)
		}
	}
	if r.launch.calls >= leastCalls*uint64(len(r.pulses)) {
		v.Idle = r.launch.idle()
	}
	return &v
}
