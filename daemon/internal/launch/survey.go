package launch

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/wire"
)

// A survey collects the reports of an epoch's nodes along a tree. It covers either that epoch, which is cheap enough to
// repeat throughout a stall, or all groups of its launch.
const (
	// fanOut bounds the nodes that one node asks.
	fanOut       = 8
	statusWithin = time.Second
	// leastWithin is the shortest time that is worth a new connection.
	leastWithin = 50 * time.Millisecond
	// mostRows keeps a survey of a launch within one message. A row is about what a rank's report takes. Only groups in
	// which nobody waits are left out.
	mostRows = 16384
	// mostWithLinks is how many of a node's groups show all their links.
	mostWithLinks = 64
)

// SurveyOrder asks a node for its own part, and for those of some others.
type SurveyOrder struct {
	Nodes  []int         `msgpack:"nodes"`
	Within time.Duration `msgpack:"within"`
	// Watcher is the node that is following a stall, plus one, or zero if this is no such survey.
	Watcher int `msgpack:"watcher"`
	// Launch asks about all groups of the launch, and Gauged has their links sampled.
	Launch bool `msgpack:"launch"`
	Gauged bool `msgpack:"gauged"`
	// Poll asks for the nodes' vitals instead.
	Poll *Poll `msgpack:"poll"`
}

// Part is one node's answer.
type Part struct {
	diagnose.Part `msgpack:",inline"`
	PollAnswer    `msgpack:",inline"`
}

// survey collects what parts it can get in the time. The nodes are those of an epoch, which may have ended.
func (n *Node) survey(base *epoch.Machine, order SurveyOrder, then func([]Part)) {
	var own Part
	if order.Poll != nil {
		own.PollAnswer = n.answerPoll(order.Poll, len(base.Layout.Nodes))
	} else if order.Launch {
		own.Part = n.find(base.Layout.Job).part(len(base.Layout.Nodes), order.Gauged)
	} else if g := n.group(base.ID()); g != nil {
		own.Groups = []wire.GroupStatus{{Reports: []wire.NodeReport{n.Daemon.Report(g, false)}}}
	}
	own.Node = base.Topology.Self
	parts := map[int]Part{own.Node: own}
	asking := n.whenDone(func() {
		then(slices.SortedFunc(maps.Values(parts), func(a, b Part) int { return a.Node - b.Node }))
	})
	// The first node of a share asks the rest of it. If that node is slow to answer, the next takes its place, so that
	// one frozen daemon hides no others. That happens only while time is left, because a machine that is too busy to
	// answer would otherwise be asked ever more.
	deadline := n.Clock() + order.Within
	var ask func(share []int, within time.Duration)
	ask = func(share []int, within time.Duration) {
		rest, isCovered := order, false
		rest.Nodes, rest.Within = share[1:], within*3/4
		passOver := n.hold(within/2, func() {
			if left := min(within/2, deadline-n.Clock()); !isCovered && len(share) > 1 && left >= leastWithin {
				ask(share[1:], left)
			}
		})
		asking.add()
		n.do(&Call{To: base.Layout.Nodes[share[0]], Question: Question{ID: base.ID(), Survey: &rest}, Within: within, Then: func(answer *Answer) {
			for _, part := range answer.Parts {
				// A node that is asked twice has no vitals left the second time.
				if parts[part.Node].Vitals == nil {
					parts[part.Node] = part
				}
			}
			isCovered = len(answer.Parts) > 0
			passOver()
			asking.done()
		}})
	}
	for share := range slices.Chunk(order.Nodes, max((len(order.Nodes)+fanOut-1)/fanOut, 1)) {
		ask(share, order.Within)
	}
}

func (n *Node) answerSurvey(base *epoch.Machine, order SurveyOrder, reply func(*Answer)) {
	if order.Watcher > 0 {
		base.SurveyedBy(order.Watcher - 1)
	}
	nodes := len(base.Layout.Nodes)
	order.Nodes = slices.DeleteFunc(order.Nodes[:min(len(order.Nodes), nodes)], func(node int) bool { return node < 0 || node >= nodes })
	order.Within = min(order.Within, statusWithin)
	n.survey(base, order, func(parts []Part) { reply(&Answer{Parts: parts}) })
}

func (g *Group) survey(a epoch.Survey) {
	if r := &g.launch.node.ration; a.OfStall && g.Layout.Name != "" {
		r.surveys = append(r.surveys, queuedSurvey{min(len(g.Layout.Nodes)-1, fanOut), func() { g.surveyNow(a) }})
	} else {
		g.surveyNow(a)
	}
}

func (g *Group) surveyNow(a epoch.Survey) {
	order := SurveyOrder{Nodes: g.Machine.Others(), Within: a.Within}
	if a.OfStall {
		order.Watcher = g.Topology.Self + 1
	}
	g.launch.node.survey(g.Machine, order, func(parts []Part) {
		var reports []wire.NodeReport
		for _, part := range parts {
			for _, group := range part.Groups {
				reports = append(reports, group.Reports...)
			}
		}
		a.Then(reports)
		g.follow()
	})
}

func (l *Launch) survey(within time.Duration, gauged bool, then func(*diagnose.Job)) {
	base := l.widest()
	if base == nil {
		then(diagnose.NewJob(nil, nil))
		return
	}
	var known []wire.GroupStatus
	for _, g := range l.groups {
		known = append(known, *g.Machine.Status(nil))
	}
	l.node.survey(base, SurveyOrder{Nodes: base.OthersAlive(), Within: within, Launch: true, Gauged: gauged}, func(parts []Part) {
		var answers []diagnose.Part
		for _, part := range parts {
			answers = append(answers, part.Part)
		}
		then(diagnose.Merge(base.Layout.Nodes, known, answers))
	})
}

// widest returns the epoch whose nodes a survey of the launch goes to, or nil. It may have ended.
func (l *Launch) widest() *epoch.Machine {
	var widest *epoch.Machine
	for _, g := range l.groups {
		if g.Layout.Name == "" {
			return g.Machine
		}
		if widest == nil || len(g.Layout.Nodes) > len(widest.Layout.Nodes) {
			widest = g.Machine
		}
	}
	return cmp.Or(l.node.past.whole(l.Name), widest)
}

// part is this node's answer to a survey of the launch on so many nodes.
func (l *Launch) part(nodes int, gauged bool) (part diagnose.Part) {
	part.Idle = l.idle()
	// All nodes go through the groups in one order, so that they leave out the same ones.
	rows, ids := mostRows/nodes, slices.Sorted(maps.Keys(l.groups))
	for _, urgent := range []bool{true, false} {
		for _, id := range ids {
			g := l.groups[id]
			isSubgroup := g.Layout.Name != ""
			if urgent != (!isSubgroup || g.Machine.InStall()) || (!urgent && rows <= 0) {
				continue
			}
			report := l.node.Daemon.Report(g, gauged)
			if isSubgroup && (rows <= 0 || len(part.Groups) >= mostWithLinks) {
				report.Links = slices.DeleteFunc(report.Links, func(l wire.LinkReport) bool { return l.Undelivered == 0 && !l.Opening })
				report.Links = report.Links[:min(len(report.Links), 1)]
			}
			status := g.Machine.Status([]wire.NodeReport{report})
			rows -= len(report.Ranks) + len(report.Links)
			// The asker has the whole job's member list. A subgroup's comes from two nodes, in case one is silent.
			if isSubgroup && len(g.Machine.Lower()) < 2 {
				rows -= 1 + (2*len(g.Layout.Nodes)+len(g.Layout.Members))/6
			} else {
				status = &wire.GroupStatus{Layout: wire.Layout{Group: id, Epoch: g.Layout.Epoch}, Reports: status.Reports}
			}
			part.Groups = append(part.Groups, *status)
		}
	}
	for _, f := range l.formations {
		if f.join.Subgroup != nil && len(f.waiting) > 0 {
			joining := wire.Joining{Name: f.name, Members: f.join.Subgroup.IDs, For: l.node.now - f.began}
			for _, seat := range f.waiting {
				joining.Waiting = append(joining.Waiting, seat.id)
			}
			part.Joining = append(part.Joining, joining)
		}
	}
	return part
}

// Status describes all groups of the launches that run here. A local one has only this node's reports, and waits for nobody.
func (n *Node) Status(isLocal bool, then func(*wire.Status)) {
	status := &wire.Status{Host: n.Host, Job: n.Job, LastFault: n.lastFault, Restarts: n.restarter.status()}
	for _, r := range n.recorders {
		status.Findings = append(status.Findings, r.journal.Findings()...)
	}
	asking := n.whenDone(func() { then(status) })
	for _, l := range n.launches {
		for _, f := range l.formations {
			status.Forming = append(status.Forming, f.describe())
		}
		if isLocal || len(l.groups) == 0 {
			for _, g := range l.groups {
				status.Groups = append(status.Groups, *g.Machine.Status([]wire.NodeReport{n.Daemon.Report(g, false)}))
			}
			continue
		}
		asking.add()
		l.survey(statusWithin, true, func(job *diagnose.Job) {
			status.Groups = append(status.Groups, job.Groups...)
			l.locate(job, job.Diagnose(), func(found wire.Diagnosis) {
				if found.For > 0 {
					status.Diagnoses = append(status.Diagnoses, found)
				}
				asking.done()
			})
		})
	}
}
