package diagnose

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

// unwindWithin is how long a timeout explains why the ranks that had it make no other call.
const unwindWithin = 10 * time.Second

// Job holds the waits of all groups of one launch. Ranks are given by their ids.
type Job struct {
	Groups []wire.GroupStatus
	// Nodes says where each rank is.
	Nodes map[int]wire.Node
	// Idle is for how long no rank has got on with a call, or zero if a node has not answered.
	Idle time.Duration

	waits []*Wait
	// blockedIn has the waits that hold a rank up.
	blockedIn map[int][]*Wait
	// states says what is wrong with a rank, where that is more than that it is in no call.
	states map[int]string
}

// NewJob needs valid layouts.
func NewJob(groups []wire.GroupStatus, joining []wire.Joining) *Job {
	j := &Job{Groups: groups, Nodes: map[int]wire.Node{}, blockedIn: map[int][]*Wait{}, states: map[int]string{}}
	timedOut := map[int]*Wait{}
	for i := range groups {
		group, survey := &groups[i], New(&groups[i])
		j.describe(survey, group.Left)
		// The ranks that have just timed out are in no call, and yet not at fault.
		if fault := group.Faults.Ending(); fault != nil && fault.Cause == wire.Timeout && group.Ended < unwindWithin && len(fault.Ranks) > 0 {
			waiting := slices.DeleteFunc(group.Layout.IDs(), func(id int) bool { return slices.Contains(fault.Ranks, id) })
			for _, id := range waiting {
				timedOut[id] = &Wait{Missing: fault.Ranks, Where: "a call that has timed out"}
			}
		}
		for _, wait := range survey.Waits() {
			// After a fault the calls have failed, and only Recover waits.
			if group.Faults.Ending() == nil || wait.For > 0 {
				j.add(wait)
			}
		}
	}
	for id, wait := range timedOut {
		if j.blockedIn[id] == nil {
			j.blockedIn[id] = []*Wait{wait}
		}
	}
	byName := map[string]wire.Joining{}
	for _, part := range joining {
		known := byName[part.Name]
		byName[part.Name] = wire.Joining{Members: part.Members, Waiting: append(known.Waiting, part.Waiting...), For: max(known.For, part.For)}
	}
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		whole := byName[name]
		missing := slices.DeleteFunc(slices.Clone(whole.Members), func(id int) bool { return slices.Contains(whole.Waiting, id) })
		if whole.For >= StallAfter && len(missing) > 0 {
			j.add(Wait{Where: "the making of a subgroup of " + wire.RankList(whole.Members), Waiting: whole.Waiting, Blocked: whole.Waiting,
				Missing: missing, For: whole.For, Reason: wire.RankList(missing)}.worded())
		}
	}
	return j
}

func (j *Job) describe(survey *Survey, left []int) {
	members := survey.layout.Members
	note := func(rank int, state string) { j.states[members[rank].ID] = cmp.Or(j.states[members[rank].ID], state) }
	for rank, member := range members {
		j.Nodes[member.ID] = survey.layout.NodeOf(rank)
	}
	for _, rank := range survey.Silent {
		if survey.layout.Name == "" { // a subgroup may only have been left out of the node's answer
			note(rank, "on a node that does not answer")
		}
	}
	for _, rank := range left {
		if rank >= 0 && rank < len(members) && survey.layout.Name == "" {
			note(rank, "no longer in the job")
		}
	}
	for _, r := range survey.Ranks {
		switch inCall := r.Pending != nil || r.Mail != nil; {
		case r.Stopped > 0:
			note(r.Rank, "stopped")
		case r.Awaits&wire.AwaitsDevice != 0:
			note(r.Rank, "waiting for a GPU")
		case inCall && r.Inert >= inertAfter:
			note(r.Rank, "in a call, but not running")
		case inCall && r.Stalled < StallAfter:
			note(r.Rank, "busy with other calls")
		}
	}
}

func (j *Job) add(wait Wait) {
	j.waits = append(j.waits, &wait)
	for _, id := range wait.Blocked {
		j.blockedIn[id] = append(j.blockedIn[id], &wait)
	}
}

// Diagnose follows all the waits that hold ranks up.
func (j *Job) Diagnose() wire.Diagnosis {
	return j.trace(slices.DeleteFunc(slices.Clone(j.waits), func(w *Wait) bool { return len(w.Blocked) == 0 }))
}

// Behind follows what holds some ranks up.
func (j *Job) Behind(ids []int) wire.Diagnosis { return j.trace([]*Wait{{Missing: ids}}) }

// trace finds the sets of ranks that wait only for each other. A set of one rank that does not wait is a culprit, and
// any other is a deadlock. So a cycle from which some wait also leads out is none yet: that wait may be for any rank.
func (j *Job) trace(from []*Wait) (found wire.Diagnosis) {
	type vertex struct {
		id   int
		wait *Wait
	}
	var starts []vertex
	for _, wait := range from {
		starts, found.For = append(starts, vertex{wait: wait}), max(found.For, wait.For)
	}
	ends := sinks(starts, func(v vertex) (next []vertex) {
		if v.wait == nil {
			for _, wait := range j.blockedIn[v.id] {
				next = append(next, vertex{wait: wait})
			}
			return next
		}
		for _, id := range v.wait.Missing {
			next = append(next, vertex{id: id})
		}
		return next
	})
	deadlocks := 0
	for _, end := range ends {
		switch first := end[0]; {
		case len(end) > 1:
			deadlocks++
			for _, v := range end {
				if v.wait == nil {
					wait := j.blockedIn[v.id][0]
					state := fmt.Sprintf("waiting in %s for %s", wait.Where, wire.RankList(wait.Missing))
					found.Culprits = append(found.Culprits, wire.Culprit{Rank: v.id, Host: j.Nodes[v.id].Host, State: state, Deadlock: deadlocks})
				}
			}
		case first.wait == nil:
			found.Culprits = append(found.Culprits, wire.Culprit{Rank: first.id, Host: j.Nodes[first.id].Host, State: cmp.Or(j.states[first.id], "in no call")})
		case first.wait.Text != "" && len(found.Data) < mostFindings:
			found.Data = append(found.Data, first.wait.Text)
		}
	}
	slices.SortFunc(found.Culprits, func(a, b wire.Culprit) int { return cmp.Or(a.Deadlock-b.Deadlock, a.Rank-b.Rank) })
	return found
}

// sinks returns the strongly connected components that can be reached and that no edge leaves, by Tarjan's algorithm.
func sinks[V comparable](starts []V, edges func(V) []V) (found [][]V) {
	// open has the place on the stack of each vertex whose component is not complete, and seen has the others too.
	open, seen := map[V]int{}, map[V]bool{}
	var stack []V
	var visit func(V) (lowest int, leaks bool)
	visit = func(v V) (lowest int, leaks bool) {
		place := len(stack)
		stack, open[v], seen[v], lowest = append(stack, v), place, true, place
		for _, next := range edges(v) {
			reached, leaked := open[next], false
			if !seen[next] {
				reached, leaked = visit(next)
			}
			if _, isOpen := open[next]; isOpen {
				lowest, leaks = min(lowest, reached), leaks || leaked
			} else {
				leaks = true
			}
		}
		if lowest == place {
			for _, member := range stack[place:] {
				delete(open, member)
			}
			if !leaks {
				found = append(found, slices.Clone(stack[place:]))
			}
			stack = stack[:place]
		}
		return lowest, leaks
	}
	for _, start := range starts {
		if !seen[start] {
			visit(start)
		}
	}
	return found
}
