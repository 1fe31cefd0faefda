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
	// rank is -1 while it runs none. stopAt is when it was told to end that one.
	rank              int
	mark              string
	stopping          bool
	stopAt            time.Duration
	withdrawn, killed bool
}

func (r *restarter) taskOf(seat *Seat) *task {
	if r != nil {
		if index := slices.IndexFunc(r.tasks, func(t *task) bool { return t.seat == seat }); index >= 0 {
			return r.tasks[index]
		}
	}
	return nil
}

func (r *restarter) taskState() (local restart.Local) {
	for _, t := range r.tasks {
		if !t.withdrawn {
			local.Tasks++
		}
		local.Running = local.Running || t.rank >= 0
	}
	local.Done = r.machine != nil && r.isCurrent() && r.unfinished == 0
	return local
}

func (r *restarter) order(t *task, order wire.Order) { r.node.reply(t.seat, wire.Reply{Order: &order}) }

// command starts and stops ranks as the machine says.
func (r *restarter) command() {
	if !r.isCurrent() && !r.machine.Ending() && r.machine.Lease() > r.node.Clock() && !r.taskState().Running {
		r.start(r.machine.Plan())
	}
	for _, t := range r.tasks {
		if t.rank >= 0 && !t.stopping && !r.mayRun() {
			t.stopping, t.stopAt = true, r.node.now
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
	r.started, r.unfinished = plan, place.Ranks[own]
	if own == 0 && len(plan.History) > 0 {
		r.node.do(Warn{plan.History[len(plan.History)-1]})
	}
	for _, t := range r.tasks {
		if !t.withdrawn && place.LocalRank < place.Ranks[own] {
			place.Mark = "RINGD_TASK_MARK=" + rand.Text()
			t.rank, t.mark, t.stopping, t.killed = first+place.LocalRank, place.Mark, false, false
			r.order(t, wire.Order{Start: new(place), Lease: r.machine.Lease()})
			place.LocalRank++
		}
	}
}

// exited hears of the end of a task's rank.
func (r *restarter) exited(seat *Seat, exit Exit) {
	t := r.taskOf(seat)
	if t == nil {
		return
	}
	r.tell(func() {
		rank := t.rank
		if !exit.Remains {
			t.rank = -1
		}
		switch {
		case rank < 0 || exit.Ordered || !r.isCurrent():
		case exit.Code == 0:
			r.unfinished--
		default:
			r.rankFailed(rank, exit.Code, exit.Fate)
		}
	})
}

// rankFailed blames a rank only if no fault has come before, which its end would follow from.
func (r *restarter) rankFailed(rank, code int, fate string) {
	failure := restart.Failure{Certainty: restart.Witnessed, Node: r.machine.Node, Message: fmt.Sprintf("rank %d (%s) %s", rank, r.node.Host, fate)}
	if fault := r.launch().firstFault(); fault != nil && (fault.Cause != wire.RankLost || !slices.Contains(fault.Ranks, rank)) {
		failure = r.failureOf(fault)
	}
	failure.Code = code
	r.machine.Fail(failure)
}

func (r *restarter) failureOf(fault *wire.Fault) restart.Failure {
	failure := restart.Failure{Certainty: restart.Reported, Node: -1, Message: fault.Message}
	if len(fault.Ranks) > 0 {
		failure.Node = r.started.NodeOf(fault.Ranks[0])
	}
	return failure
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
			r.rankFailed(t.rank, 1, "has lost its ringd run")
		}
	})
}

func (r *restarter) kill(t *task) {
	t.killed = true
	r.node.do(KillRank{t.mark})
}

// killStuck keeps a frozen wrapper from holding the job up. A rank that the launcher has signalled may take its time to
// save, unless other tasks have had no signal and wait for the next generation.
func (r *restarter) killStuck() {
	for _, t := range r.tasks {
		switch waited := r.node.now - t.stopAt; {
		case t.rank < 0 || !t.stopping:
		case t.withdrawn && (waited < r.node.DeadAfter || !r.machine.IsAwaited()):
		case !t.killed && waited > wire.TermWithin+killMargin:
			r.kill(t)
			t.stopAt = r.node.now
		case t.killed && waited > r.node.DeadAfter && t.seat.Pid > 0:
			r.node.do(Warn{fmt.Sprintf("rank %d has not ended, so its ringd run (pid %d) is killed", t.rank, t.seat.Pid)})
			r.node.do(KillWrapper{t.seat.Pid})
			t.stopAt = r.node.now
		}
	}
}
