package launch

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/restart"
	"github.com/ringd/ringd/internal/wire"
)

// How often a node that has come back asks for the plan, and a spare for the program's files.
const askPlanEvery, askLoadedEvery = 200 * time.Millisecond, 2 * time.Second

// Rejoins reports whether this node has come back to a job that is running.
func (n *Node) Rejoins() bool { return n.restarter != nil && n.restarter.terms.Rejoins }

// Loaded hears which files a wrapper's rank has loaded.
func (n *Node) Loaded(seat *Seat, paths []string) {
	if n.restarter.taskOf(seat) != nil {
		n.restarter.loaded = paths
	}
}

func (r *restarter) askPeers() {
	switch {
	case r.node.now < r.askAt || r.end != nil || len(r.tasks) == 0:
	case r.machine == nil && r.terms.Rejoins && r.terms.SavedState == nil:
		r.askForPlan()
	case r.machine != nil && r.loaded == nil && r.machine.Plan().PlaceOf(r.machine.Node) < 0:
		r.askForLoaded()
	}
}

// askForPlan lets a node that has come back take the place of its dead daemon, although no wrapper has kept that one's state.
func (r *restarter) askForPlan() {
	n, seat := r.node, r.tasks[0].seat
	r.askAt = n.now + askPlanEvery
	if n.now-seat.joinedAt > seat.Join.Timeout {
		r.finish(wire.End{Cause: fmt.Sprintf("%s has not found the job again within %v (--start-timeout)", n.Host, seat.Join.Timeout)}, true)
	}
	if !n.hasPort() || len(r.tasks) < seat.Join.LocalSize {
		return
	}
	others := n.Daemon.Network().Others()
	if len(others) == 0 {
		return
	}
	n.do(&Call{To: others[rand.IntN(len(others))], Question: Question{Plan: true}, Within: n.DeadAfter, Then: func(answer *Answer) {
		if answer.Plan == nil || r.machine != nil || r.end != nil {
			return
		}
		self := slices.IndexFunc(answer.Plan.Nodes, func(node restart.Node) bool { return node.Daemon.Host == n.Host })
		if answer.Plan.Validate(self) == nil {
			r.begin(savedState{self, answer.Plan})
			r.tell(func() {})
		}
	}})
}

// askForLoaded lets a spare read the program's files before it needs them, which on a network file system is most of a start.
func (r *restarter) askForLoaded() {
	n, plan := r.node, r.machine.Plan()
	r.askAt = n.now + askLoadedEvery
	n.do(&Call{To: plan.Nodes[plan.Places[0].Node].Daemon, Question: Question{Loaded: true}, Within: n.DeadAfter, Then: func(answer *Answer) {
		if answer.Loaded != nil && r.loaded == nil && len(r.tasks) > 0 {
			r.loaded = answer.Loaded
			r.order(r.tasks[0], wire.Order{Preload: r.loaded})
		}
	}})
}
