package launch

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/restart"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// leaseStep is how much longer a lease must have become before the wrappers are told.
	leaseStep = 200 * time.Millisecond
	// killMargin lets a wrapper kill its rank before the daemon does.
	killMargin = 100 * time.Millisecond
)

// task is the wrapper of a job whose ranks restart together. The methods here turn the machine's state into its orders.
type task struct {
	seat *Seat
	// rank is -1 while it runs none.
	rank  int
	mark  string
	state wire.TaskState
	// heardAt is when it was told to end that rank, or has last shown that it is doing so.
	heardAt                     time.Duration
	stopping, withdrawn, killed bool
}

func (r *restarter) taskOf(seat *Seat) *task {
	if r != nil {
		if index := slices.IndexFunc(r.tasks, func(t *task) bool { return t.seat == seat }); index >= 0 {
			return r.tasks[index]
		}
	}
	return nil
}

// Reported hears a wrapper's state.
func (n *Node) Reported(seat *Seat, state wire.TaskState) {
	r := n.restarter
	t := r.taskOf(seat)
	if t == nil {
		return
	}
	r.tell(func() {
		if !t.withdrawn || state.Saving {
			t.heardAt = n.now
		}
		state.Arrived = state.Arrived || t.state.Arrived
		t.state = state
		if state.Stopped && t.rank >= 0 && r.mayRun() {
			message := fmt.Sprintf("rank %d (%s) has been stopped for %v", t.rank, n.Host, n.DeadAfter)
			r.machine.Fail(restart.Failure{Certainty: restart.Struck, Node: r.machine.Node, Message: message})
		}
	})
}

// arrived hears of a rank that joins its job's group.
func (r *restarter) arrived(l *Launch, rank int) {
	if l == r.launch() {
		for _, t := range r.tasks {
			t.state.Arrived = t.state.Arrived || t.rank == rank
		}
	}
}

func (r *restarter) taskState() (local restart.Local) {
	for _, t := range r.tasks {
		if !t.withdrawn {
			local.Tasks++
		}
		local.Running = local.Running || t.rank >= 0
		local.Saving = local.Saving || (t.rank >= 0 && t.state.Saving)
	}
	switch {
	case r.machine == nil:
	case r.isCurrent():
		local.Done, local.Code = r.onPurpose == r.ranks, r.code
		if !local.Running {
			local.Trail = r.trail()
		}
	default:
		plan := r.machine.Plan()
		isReviewed := slices.ContainsFunc(r.tasks, func(t *task) bool { return t.state.Reviewed == plan.Generation })
		local.Unready = plan.Review != nil && plan.PlaceOf(r.machine.Node) == 0 && !isReviewed
	}
	return local
}

func (r *restarter) order(t *task, order wire.Order) { r.node.reply(t.seat, wire.Reply{Order: &order}) }

// command starts and stops ranks as the machine says.
func (r *restarter) command() {
	switch plan, local := r.machine.Plan(), r.taskState(); {
	case r.isCurrent() || r.machine.Ending() || local.Running:
	case local.Unready && r.reviewing != plan && len(r.tasks) > 0:
		r.reviewing = plan
		r.order(r.tasks[0], wire.Order{Review: plan.Review})
	case r.machine.Lease() > r.node.Clock():
		r.start(plan)
	}
	for _, t := range r.tasks {
		if t.rank >= 0 && !t.stopping && !r.mayRun() {
			t.stopping, t.heardAt = true, r.node.now
			r.order(t, wire.Order{Stop: true})
		}
	}
	r.pulse()
}

// mayRun reports whether the ranks that were started last may go on.
func (r *restarter) mayRun() bool { return r.machine != nil && r.isCurrent() && !r.machine.Ending() }

// pulse is the one heartbeat to the wrappers. It passes on the lease, and shows also to those without one that their
// daemon is not frozen.
func (r *restarter) pulse() {
	order := wire.Order{End: r.end}
	if r.mayRun() {
		order.Lease = r.machine.Lease()
	} else if r.machine != nil && r.isCurrent() {
		order.Lease = r.machine.Reprieve()
	}
	if order.Lease-r.leased > leaseStep || r.node.now-r.pulsedAt >= r.node.DeadAfter/4 {
		r.leased, r.pulsedAt = order.Lease, r.node.now
		for _, t := range r.tasks {
			r.order(t, order)
		}
	}
}

func (r *restarter) start(plan *restart.Plan) {
	own := plan.PlaceOf(r.machine.Node)
	place := wire.Place{Restarts: plan.Generation, Node: own, Master: "127.0.0.1"}
	if network := r.node.Daemon.Network(); network != nil {
		place.Master = cmp.Or(network.AddressOf(plan.Nodes[plan.Places[0].Node].Daemon), place.Master)
	}
	first := 0
	for i, held := range plan.Places {
		place.Hosts, place.Ranks = append(place.Hosts, plan.Host(held.Node)), append(place.Ranks, held.Ranks)
		if i < own {
			first += held.Ranks
		}
	}
	r.started, r.outcome = plan, outcome{ranks: place.Ranks[own], began: r.node.WallClock()}
	if own == 0 && len(plan.History) > 0 {
		r.node.do(Warn{plan.History[len(plan.History)-1]})
	}
	for _, t := range r.tasks {
		t.state = wire.TaskState{}
		if !t.withdrawn && place.LocalRank < place.Ranks[own] {
			place.Mark = "RINGD_TASK_MARK=" + rand.Text()
			t.rank, t.mark, t.stopping, t.killed = first+place.LocalRank, place.Mark, false, false
			r.order(t, wire.Order{Start: new(place), Lease: r.machine.Lease()})
			place.LocalRank++
		}
	}
}

// remove takes a wrapper that has left. The kernel has killed its rank, but not what the rank has started.
func (r *restarter) remove(seat *Seat) {
	t := r.taskOf(seat)
	if t == nil {
		return
	}
	r.tasks = slices.DeleteFunc(r.tasks, func(other *task) bool { return other == t })
	r.tell(func() {
		if t.rank >= 0 {
			r.kill(t)
		}
		if t.rank >= 0 && !t.stopping && r.isCurrent() {
			message := fmt.Sprintf("rank %d (%s) has lost its ringd run", t.rank, r.node.Host)
			r.machine.Fail(restart.Failure{Certainty: restart.Struck, Node: r.machine.Node, Message: message})
		}
	})
}

func (r *restarter) kill(t *task) {
	t.killed = true
	r.node.do(KillRank{t.mark})
}

// killStuck keeps a frozen wrapper from holding the job up. A rank that the launcher has signalled may take its time,
// unless it is not saving, and other tasks have had no signal and wait for the next generation.
func (r *restarter) killStuck() {
	for _, t := range r.tasks {
		switch silent := r.node.now - t.heardAt; {
		case t.rank < 0 || !t.stopping:
		case t.withdrawn && !r.machine.IsAwaited():
		case (t.withdrawn || t.state.Saving) && silent < r.node.DeadAfter:
		case !t.killed && silent > wire.TermWithin+killMargin:
			r.kill(t)
			t.heardAt = r.node.now
		case t.killed && silent > r.node.DeadAfter && t.seat.Pid > 0:
			r.node.do(Warn{fmt.Sprintf("rank %d has not ended, so its ringd run (pid %d) is killed", t.rank, t.seat.Pid)})
			r.node.do(KillWrapper{t.seat.Pid})
			t.heardAt = r.node.now
		}
	}
}
