package server

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// mostRows keeps a survey of a launch within one message. A row is about what a rank's report takes. Only groups in
	// which nobody waits are left out.
	mostRows = 16384
	// mostWithLinks is how many of a node's groups show all their links.
	mostWithLinks = 64
)

// launchView is a survey of all groups of one launch.
type launchView struct {
	groups  []wire.GroupStatus
	joining []wire.Joining
	// nodes has each rank's, by its id.
	nodes map[int]wire.Node
}

// surveyLaunch must be called without the lock.
func (s *Server) surveyLaunch(ctx context.Context, launch string, order surveyOrder) (view launchView) {
	var base *epoch.Machine
	own := map[epoch.ID]*wire.GroupStatus{}
	s.locked(func() {
		l := s.node.Find(launch)
		if base = l.Widest(); base != nil {
			order.Launch, order.Nodes = true, base.Undead()
		}
		for _, g := range l.Groups() {
			own[g.Machine.ID()] = g.Machine.Status(nil)
		}
	})
	if base == nil {
		return view
	}
	parts := s.gather(ctx, base, order, fanOut)
	answered := map[uint64]bool{}
	for _, part := range parts {
		if part.Node >= 0 && part.Node < len(base.Layout.Nodes) {
			answered[base.Layout.Nodes[part.Node].Boot] = true
		}
		view.joining = append(view.joining, part.Joining...)
		for _, group := range part.Groups {
			if _, err := group.Layout.Topology(0); err == nil && own[idOf(&group)] == nil {
				group.Reports = nil
				own[idOf(&group)] = &group
			}
		}
	}
	for _, part := range parts {
		for _, group := range part.Groups {
			if whole := own[idOf(&group)]; whole != nil {
				whole.Reports = append(whole.Reports, group.Reports...)
			}
		}
	}
	view.nodes = map[int]wire.Node{}
	for _, id := range slices.SortedFunc(maps.Keys(own), func(a, b epoch.ID) int { return cmp.Or(cmp.Compare(a.Group, b.Group), b.Epoch-a.Epoch) }) {
		if last := len(view.groups) - 1; last >= 0 && view.groups[last].Layout.Group == id.Group {
			continue // some nodes have yet to leave an older epoch
		}
		group := own[id]
		if survey := diagnose.New(group); group.Layout.Name != "" && survey.LongestStall() == 0 &&
			slices.ContainsFunc(survey.Silent, func(rank int) bool { return answered[group.Layout.Nodes[group.Layout.Members[rank].Node].Boot] }) {
			continue // some node had no room for it
		}
		view.groups = append(view.groups, *group)
		for _, member := range group.Layout.Members {
			view.nodes[member.ID] = group.Layout.Nodes[member.Node]
		}
	}
	return view
}

func idOf(group *wire.GroupStatus) epoch.ID {
	return epoch.ID{Group: group.Layout.Group, Epoch: group.Layout.Epoch}
}

// launchPart is this node's part in a survey of a launch on so many nodes.
func (s *Server) launchPart(launch string, nodes int, gauged bool) (part nodePart) {
	// All nodes go through the groups in one order, so that they leave out the same ones.
	l := s.node.Find(launch)
	rows, groups := mostRows/nodes, l.Groups()
	for _, urgent := range []bool{true, false} {
		for _, g := range groups {
			if urgent != (g.Layout.Name == "" || g.Machine.InStall()) || (!urgent && rows <= 0) {
				continue
			}
			report := resources(g).report(gauged)
			if g.Layout.Name != "" && (rows <= 0 || len(part.Groups) >= mostWithLinks) {
				report.Links = slices.DeleteFunc(report.Links, func(l wire.LinkReport) bool { return l.Undelivered == 0 && !l.Opening })
				report.Links = report.Links[:min(len(report.Links), 1)]
			}
			status := g.Machine.Status([]wire.NodeReport{report})
			rows -= len(report.Ranks) + len(report.Links)
			// The asker has the whole job's member list. A subgroup's comes from two nodes, in case one is silent.
			if g.Layout.Name != "" && g.Machine.Seniority() < 2 {
				rows -= 1 + (2*len(g.Layout.Nodes)+len(g.Layout.Members))/6
			} else {
				status = &wire.GroupStatus{Layout: wire.Layout{Group: g.Layout.Group, Epoch: g.Layout.Epoch}, Reports: status.Reports}
			}
			part.Groups = append(part.Groups, *status)
		}
	}
	part.Joining = l.Joining()
	return part
}

// sharedSurvey serves all who ask about a launch at about the same time.
type sharedSurvey struct {
	began time.Time
	done  chan struct{}
	view  launchView
}

// recentView returns a survey that has only just begun, or begins one. It must be called without the lock.
func (s *Server) recentView(launch string) launchView {
	const fresh = 100 * time.Millisecond
	s.mu.Lock()
	shared := s.surveys[launch]
	if shared == nil || time.Since(shared.began) > fresh {
		shared = &sharedSurvey{began: time.Now(), done: make(chan struct{})}
		s.surveys[launch] = shared
		s.background(func() {
			shared.view = s.surveyLaunch(context.Background(), launch, surveyOrder{Within: traceSurveyWithin})
			close(shared.done)
			time.Sleep(fresh - time.Since(shared.began))
			s.locked(func() {
				if s.surveys[launch] == shared {
					delete(s.surveys, launch)
				}
			})
		})
	}
	s.mu.Unlock()
	<-shared.done
	return shared.view
}
