package diagnose

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

// Part is one node's answer to a survey. Each of its groups has that node's report. A group's layout may hold only its
// Group and Epoch, if another node sends the rest.
type Part struct {
	Node    int                `msgpack:"node"`
	Groups  []wire.GroupStatus `msgpack:"groups"`
	Joining []wire.Joining     `msgpack:"joining"`
	// Idle is for how long none of the node's ranks has got on with a call.
	Idle time.Duration `msgpack:"idle"`
}

// Merge puts the parts of a survey together, and keeps each group's newest epoch. nodes are those that the parts refer
// to, and known the groups whose layouts the asker has.
func Merge(nodes []wire.Node, known []wire.GroupStatus, parts []Part) *Job {
	newest, answered := map[uint64]*wire.GroupStatus{}, map[uint64]bool{}
	for i := range known {
		newest[known[i].Layout.Group] = &known[i]
	}
	var joining []wire.Joining
	for _, part := range parts {
		if part.Node >= 0 && part.Node < len(nodes) {
			answered[nodes[part.Node].Boot] = true
		}
		joining = append(joining, part.Joining...)
		for _, group := range part.Groups {
			old := newest[group.Layout.Group]
			if _, err := group.Layout.Topology(0); err == nil && (old == nil || old.Layout.Epoch < group.Layout.Epoch) {
				group.Reports = nil
				newest[group.Layout.Group] = &group
			}
		}
	}
	for _, part := range parts {
		for _, group := range part.Groups {
			if whole := newest[group.Layout.Group]; whole != nil && whole.Layout.Epoch == group.Layout.Epoch {
				whole.Reports = append(whole.Reports, group.Reports...)
			}
		}
	}
	var groups []wire.GroupStatus
	for _, id := range slices.Sorted(maps.Keys(newest)) {
		group, survey := newest[id], New(newest[id])
		// A node leaves out the quiet subgroups that it has no room for. Their ranks must not look silent.
		isLeftOut := func(rank int) bool { return answered[group.Layout.NodeOf(rank).Boot] }
		if group.Layout.Name == "" || survey.LongestStall() > 0 || !slices.ContainsFunc(survey.Silent, isLeftOut) {
			groups = append(groups, *group)
		}
	}
	job := NewJob(groups, joining)
	if len(answered) == len(nodes) && len(parts) > 0 {
		job.Idle = slices.MinFunc(parts, func(a, b Part) int { return cmp.Compare(a.Idle, b.Idle) }).Idle
	}
	return job
}

// Fit leaves out subgroups until a status fits in one message, last those in which ranks wait.
func Fit(status *wire.Status) {
	weight := func(g wire.GroupStatus) time.Duration {
		if g.Layout.Name == "" {
			return math.MaxInt64
		}
		return New(&g).LongestStall()
	}
	for len(status.Groups) > 0 {
		if _, err := wire.Marshal(status); err == nil {
			return
		}
		slices.SortStableFunc(status.Groups, func(a, b wire.GroupStatus) int { return cmp.Compare(weight(b), weight(a)) })
		status.Groups = status.Groups[:len(status.Groups)/2]
	}
}
