package launch

import (
	"fmt"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/daemon/internal/restart"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/wire"
)

// restarter follows a job whose ranks restart together, from each generation to the next. Its wrappers meet as a group's ranks
// do, and from then on its machine makes the decisions. The methods that a Node calls do nothing on a nil one.
type restarter struct {
	node  *Node
	terms wire.Enrol
	// machine is nil until all tasks of the launch have met.
	machine *restart.Machine
	// tasks stand in the launcher's order.
	tasks []*task
	// saved is the newest plan that the wrappers have saved, and started the newest whose ranks they have started.
	saved, started *restart.Plan
	outcome
	// reviewing is the newest plan whose Review has been ordered.
	reviewing *restart.Plan
	// loaded lists the files of the ranks' program, once they are known.
	loaded []string
	// askAt is when this node may next ask another for what it lacks.
	askAt time.Duration
	// leased is the lease of the last pulse, which was at pulsedAt.
	leased, pulsedAt time.Duration
	votes, isCutOff  bool
	// cutOffIn is the newest plan under which this node has lost touch. The others may have gone on without it since.
	cutOffIn *restart.Plan
	// end is set once the wrappers have been let go.
	end *wire.End
}

// savedState lets a wrapper tell the next daemon where its dead one was.
type savedState struct {
	Node int           `msgpack:"node"`
	Plan *restart.Plan `msgpack:"plan"`
}

// Enrol takes a wrapper that offers its task for ranks. The seat of a rank, or of one that has enrolled, is refused.
func (n *Node) Enrol(seat *Seat, terms *wire.Enrol) {
	if refusal := n.Check(&terms.Join); refusal != "" || seat.Join != nil || n.Standing || terms.Spares < 0 {
		n.reply(seat, wire.Reply{Refusal: "this daemon cannot restart the job: " + refusal})
		return
	}
	if n.restarter == nil {
		n.restarter = &restarter{node: n, terms: *terms}
	}
	r := n.restarter
	seat.Join = &terms.Join
	r.tasks = append(r.tasks, &task{seat: seat, rank: -1})
	slices.SortFunc(r.tasks, func(a, b *task) int { return a.seat.Join.Rank - b.seat.Join.Rank })
	switch {
	case terms.SavedState != nil:
		if err := r.resume(terms.SavedState); err != nil {
			n.reply(seat, wire.Reply{Refusal: "this node's new daemon cannot rejoin the job: " + err.Error()})
		}
	case !terms.Rejoins:
		n.Join(seat)
	case r.saved != nil:
		r.saved = nil // so that the new task is sent it
		r.tell(func() {})
	default:
		seat.joinedAt = n.now
		if err := n.Daemon.OpenPort(len(n.Hosts)); err != nil {
			n.reply(seat, wire.Reply{Refusal: err.Error()})
		}
	}
}

// Withdraw hears that a wrapper starts no further rank.
func (n *Node) Withdraw(seat *Seat) {
	if t := n.restarter.taskOf(seat); t != nil {
		n.restarter.tell(func() { t.withdrawn = true })
	}
}

// meeting is the name under which the wrappers meet, which is no launch of ranks.
func (r *restarter) meeting() string {
	if r == nil {
		return ""
	}
	return r.terms.Join.Job
}

func (r *restarter) recorder() *recorder { return r.node.recorderFor(&r.terms.Join) }

func (r *restarter) status() *wire.Restarts {
	if r == nil || r.machine == nil {
		return nil
	}
	return r.machine.Status()
}

func (r *restarter) resume(encoded []byte) error {
	if r.machine == nil {
		last := savedState{Plan: new(restart.Plan)}
		if err := wire.Unmarshal(encoded, &last); err != nil || last.Plan == nil {
			return fmt.Errorf("the state that its wrapper has saved is damaged: %w", err)
		}
		if err := last.Plan.Validate(last.Node); err != nil {
			return err
		}
		if len(last.Plan.Nodes) > 1 {
			if err := r.node.Daemon.OpenPort(len(last.Plan.Nodes)); err != nil {
				return err
			}
		}
		r.begin(last)
	}
	r.tell(func() {})
	return nil
}

// met takes the member list of the launch's tasks.
func (r *restarter) met(layout *wire.Layout, self int) {
	if r.machine != nil {
		return
	}
	nodes := make([]restart.Node, len(layout.Nodes))
	for _, member := range layout.Members {
		nodes[member.Node].Daemon = layout.Nodes[member.Node]
		nodes[member.Node].Tasks++
		if member.Node == self {
			r.node.claimSeat(member.Ticket, nil)
		}
	}
	plan, err := restart.First(nodes, r.terms)
	if err != nil {
		r.finish(wire.End{Code: 2, Cause: err.Error(), Agreed: true}, self == 0)
		return
	}
	if len(nodes) == 2 && r.terms.Spares == 1 && self == 0 {
		r.node.do(Warn{"of two nodes, the spare cannot tell a lost node from a cut, so it only replaces one whose ranks keep failing: use three or more"})
	}
	r.begin(savedState{self, plan})
	r.tell(func() {})
}

func (r *restarter) begin(from savedState) {
	r.machine = restart.New(restart.Config{Node: from.Node, Daemon: r.node.Daemon.Self(), DeadAfter: r.node.DeadAfter, GiveUpAfter: r.node.Timeout,
		Clock: r.node.Clock}, from.Plan, r.taskState(), r.node.now)
}

// tell gives the machine an event, and carries out what follows.
func (r *restarter) tell(event func()) {
	if r == nil || r.machine == nil {
		return
	}
	event()
	r.machine.Observe(r.taskState())
	r.command()
	r.machine.Observe(r.taskState())
	for _, envelope := range r.machine.Outbox() {
		r.node.do(Post{envelope.To, Message{Restart: &envelope.Message}})
	}
	if plan := r.machine.Plan(); plan != r.saved || r.machine.Votes() != r.votes {
		if plan != r.saved {
			r.recorder().planned(r.saved, plan)
		}
		r.saved, r.votes = plan, r.machine.Votes()
		encoded, _ := wire.Marshal(savedState{r.machine.Node, plan}) // it has fitted in a message before
		for _, t := range r.tasks {
			r.order(t, wire.Order{SavedState: encoded, IsSpare: plan.PlaceOf(r.machine.Node) < 0, Votes: r.votes})
		}
	}
	if end := r.machine.Outcome(); end != nil && !r.taskState().Running {
		r.finish(*end, end != r.saved.End || r.machine.Speaks())
	}
}

// finish lets the wrappers go. One of them says why, if the node speaks for the job.
func (r *restarter) finish(end wire.End, speaks bool) {
	if r.end != nil {
		return
	}
	r.end = &wire.End{Code: end.Code, Agreed: end.Agreed}
	for i, t := range r.tasks {
		order := wire.Order{End: r.end}
		if i == 0 && speaks {
			order.End = &end
		}
		if i == 0 && speaks && end.Agreed && r.saved != nil {
			order.Review = r.saved.Review
		}
		r.order(t, order)
	}
}

func (r *restarter) tick() {
	if r == nil {
		return
	}
	n := r.node
	r.pulse()
	r.askPeers()
	r.tell(func() {
		r.machine.Tick(n.now)
		n.do(Watch{r, r.machine.Watched(), r.judged})
		r.killStuck()
		if l := r.launch(); l != nil && l.fault != nil && l.ignoresFault() {
			r.machine.Fail(r.failureOf(l.fault))
		}
		if r.failAt > 0 && n.now > r.failAt && r.isCurrent() {
			r.machine.Fail(restart.Failure{})
		}
		if r.machine.CutOff() && !r.isCutOff {
			n.do(Warn{"this node has lost touch with most of the job, so it runs no ranks, and waits to become a spare"})
		}
		if r.isCutOff = r.machine.CutOff(); r.isCutOff {
			r.cutOffIn = r.machine.Plan()
		}
	})
}

func (r *restarter) isCurrent() bool { return r.started == r.machine.Plan() }

// judged hears of a daemon that the machine watches. Silence is for the machine's own beats to judge.
func (r *restarter) judged(daemon wire.Node, found liveness.State) {
	if found == liveness.Gone {
		r.tell(func() { r.machine.Gone(daemon.Boot) })
	}
}

// launch returns the Launch of the present generation, or nil if its ranks have not been started here.
func (r *restarter) launch() *Launch {
	if r == nil || r.started == nil || !r.isCurrent() {
		return nil
	}
	return r.node.find(job.Launch(r.node.Job, r.started.Generation+1))
}

// faulted restarts at once if a rank is lost. After any other fault the program may recover, or say why it ends.
func (r *restarter) faulted(l *Launch) {
	isLoss := l.fault.Cause == wire.NodeLost || (l.fault.Cause == wire.RankLost && !l.fault.Goodbye)
	if isLoss && l == r.launch() {
		r.tell(func() { r.machine.Fail(r.failureOf(l.fault)) })
	}
}

// ignoresFault reports whether ranks have neither left a failed group, nor begun to recover.
func (l *Launch) ignoresFault() bool {
	for _, g := range l.groups {
		if g.Machine.Ignored() > l.node.DeadAfter {
			return true
		}
	}
	return false
}
