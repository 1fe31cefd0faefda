// Package top turns successive surveys of a group into rates, finds what holds the group back, and draws it.
package top

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// A straggler waits less than the typical rank, by stragglerGap of all time.
	stragglerGap = 0.15
	// A slow link holds data back for slowShare of the time, over at least fewestSamples.
	slowShare, fewestSamples = 0.3, 10
	// A wait that has lasted hungAfter is shown as a stall.
	hungAfter = time.Second
)

// activity is what a group did between two surveys. Ranks and nodes are indices into the layout.
type activity struct {
	layout *wire.Layout
	fault  *wire.Fault
	left   []int
	// answered holds the nodes that are in the later survey.
	answered map[int]bool
	// waiting is each rank's share of the time spent waiting for others, where that is known.
	waiting        map[int]float64
	links          map[direction]link
	longestVia     int
	callsPerSecond float64
	// packed and rounded are the bytes per second that did not have to be sent.
	packed, rounded float64
	hung            []diagnose.Wait
	// findings name the culprits, if the launch hangs.
	findings   []diagnose.Finding
	stragglers []int
	// slowLinks stand out among the links. If most are backed up instead, the job is networkBound.
	slowLinks    []direction
	networkBound bool
}

type direction struct{ from, to int }

type link struct {
	bytesPerSecond float64
	// These are shares of the time. heldBack is the one in which the link itself kept data waiting.
	queued, unacknowledged, heldBack float64
	roundTrip                        time.Duration
	via                              string
}

// measure compares two surveys of one epoch. A launch's own group also stands for the subgroups that it is given.
func measure(before, after *wire.GroupStatus, subgroups ...*activity) *activity {
	a := &activity{layout: &after.Layout, fault: after.Faults.Ending(), left: after.Left,
		answered: map[int]bool{}, waiting: map[int]float64{}, links: map[direction]link{}}
	earlier := index(before.Reports, func(r wire.NodeReport) int { return r.Node })
	unread := map[direction]float64{}
	for _, now := range after.Reports {
		a.answered[now.Node] = true
		if then, ok := earlier[now.Node]; ok && now.Clock > then.Clock {
			a.measureRanks(then, now)
			a.measureLinks(then, now, unread)
		}
	}
	a.judgeLinks(unread)
	for _, subgroup := range subgroups {
		a.absorb(subgroup)
	}
	a.hung = slices.DeleteFunc(diagnose.New(after).Waits(), func(w diagnose.Wait) bool { return w.For < hungAfter })
	if a.fault == nil {
		a.findStragglers()
		a.findSlowLinks()
	}
	return a
}

// absorb adds what happened in a subgroup, since a rank that is waited for in one group holds up the others too.
func (a *activity) absorb(subgroup *activity) {
	a.callsPerSecond += subgroup.callsPerSecond
	a.packed, a.rounded = a.packed+subgroup.packed, a.rounded+subgroup.rounded
	for rank, share := range subgroup.waiting {
		if own := slices.IndexFunc(a.layout.Members, func(m wire.Member) bool { return m.ID == subgroup.layout.Members[rank].ID }); own >= 0 {
			a.waiting[own] = min(a.waiting[own]+share, 1)
		}
	}
	for way, l := range subgroup.links {
		way = direction{a.layout.NodeIndex(subgroup.layout.Nodes[way.from].Boot), a.layout.NodeIndex(subgroup.layout.Nodes[way.to].Boot)}
		if sum := a.links[way]; min(way.from, way.to) >= 0 {
			a.links[way] = link{bytesPerSecond: sum.bytesPerSecond + l.bytesPerSecond, heldBack: max(sum.heldBack, l.heldBack), roundTrip: cmp.Or(sum.roundTrip, l.roundTrip)}
		}
	}
}

func index[T any](items []T, key func(T) int) map[int]T {
	byKey := make(map[int]T, len(items))
	for _, item := range items {
		byKey[key(item)] = item
	}
	return byKey
}

func (a *activity) measureRanks(then, now wire.NodeReport) {
	seconds := (now.Clock - then.Clock).Seconds()
	earlier := index(then.Ranks, func(r wire.RankReport) int { return r.Rank })
	for _, rank := range now.Ranks {
		if was, ok := earlier[rank.Rank]; ok {
			// A wait counts as stalled while it lasts, and as waited once it has ended.
			waited := rank.Waited + rank.Stalled - was.Waited - was.Stalled
			a.waiting[rank.Rank] = min(max(waited.Seconds()/seconds, 0), 1)
			a.callsPerSecond = max(a.callsPerSecond, growth(was.Finished, rank.Finished)/seconds)
		}
	}
}

func (a *activity) measureLinks(then, now wire.NodeReport, unread map[direction]float64) {
	seconds := (now.Clock - then.Clock).Seconds()
	a.packed += growth(then.Packed, now.Packed) / seconds
	a.rounded += growth(then.Rounded, now.Rounded) / seconds
	earlier := index(then.Links, func(l wire.LinkReport) int { return l.Peer })
	for _, report := range now.Links {
		was := earlier[report.Peer]
		l := link{bytesPerSecond: growth(was.Sent, report.Sent) / seconds, via: wire.Via(report.Transport, report.Devices)}
		if report.Transport != "rdma" { // only TCP measures it
			l.roundTrip = report.RoundTrip
		}
		if samples := growth(was.Samples, report.Samples); samples >= fewestSamples {
			l.queued = growth(was.Queued, report.Queued) / samples
			l.unacknowledged = growth(was.Unacknowledged, report.Unacknowledged) / samples
			unread[direction{report.Peer, now.Node}] = growth(was.Unread, report.Unread) / samples
		}
		if l.bytesPerSecond > 0 || l.unacknowledged > 0 {
			a.links[direction{now.Node, report.Peer}], a.longestVia = l, max(a.longestVia, len(l.via))
		}
	}
}

// judgeLinks trusts a queue on the sender most. Missing acknowledgements also show a queue further along, but
// they may only be stuck behind the receiver's own slow way out. So they count where no sender has a queue.
func (a *activity) judgeLinks(unread map[direction]float64) {
	anyQueue := slices.ContainsFunc(slices.Collect(maps.Values(a.links)), func(l link) bool { return l.queued >= slowShare })
	for way, l := range a.links {
		switch share, receiverAnswered := unread[way]; {
		case !receiverAnswered:
		case anyQueue:
			l.heldBack = l.queued
		default:
			l.heldBack = max(l.unacknowledged-share, l.queued)
		}
		a.links[way] = l
	}
}

func growth(then, now uint64) float64 { return float64(max(now, then) - then) }

// typicalWait is the upper quartile, so that stragglers are found even where they are a node of two.
func (a *activity) typicalWait() float64 {
	if len(a.waiting) == 0 {
		return 0
	}
	return slices.Sorted(maps.Values(a.waiting))[len(a.waiting)*3/4]
}

// findStragglers looks for the ranks that everyone else waits for: they are the ones that wait least.
func (a *activity) findStragglers() {
	typical, least := a.typicalWait(), 1.0
	for _, share := range a.waiting {
		least = min(least, share)
	}
	for rank, share := range a.waiting {
		if typical-share >= max(stragglerGap, (typical-least)/2) {
			a.stragglers = append(a.stragglers, rank)
		}
	}
	slices.Sort(a.stragglers)
}

func (a *activity) findSlowLinks() {
	var worst, busiest float64
	for _, l := range a.links {
		worst, busiest = max(worst, l.heldBack), max(busiest, l.bytesPerSecond)
	}
	carrying := 0
	for way, l := range a.links {
		slow := l.heldBack >= max(slowShare, worst/2)
		if slow {
			a.slowLinks = append(a.slowLinks, way)
		}
		// A link that carries only small calls says nothing about the network.
		if slow || l.bytesPerSecond >= busiest/10 {
			carrying++
		}
	}
	slices.SortFunc(a.slowLinks, compareDirections)
	if len(a.slowLinks) > 1 && 4*len(a.slowLinks) >= 3*carrying {
		a.slowLinks, a.networkBound = nil, true
	}
}

func compareDirections(a, b direction) int { return cmp.Or(a.from-b.from, a.to-b.to) }
