package server

import (
	"fmt"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/daemon/internal/restart"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

// restarter holds what this node needs for a launch whose ranks restart together. Its wrappers meet as a group's ranks do,
// and from then on its machine makes the decisions.
type restarter struct {
	*Server
	terms wire.Enrol
	// machine is nil until all tasks of the launch have met.
	machine *restart.Machine
	// tasks stand in the launcher's order.
	tasks   []*task
	watches map[uint64]func()
	// shown is the newest plan that the wrappers have a memo of, and started the newest whose ranks they have started.
	shown, started *restart.Plan
	// unfinished counts those of its local ranks that have yet to succeed, and fault is its first that no recovery has followed.
	unfinished        int
	fault             *wire.Fault
	leased, orderedAt time.Duration
	stranded          bool
	// end is set once the wrappers have been let go.
	end *wire.End
}

// memo lets a wrapper tell the next daemon where its dead one was.
type memo struct {
	Node int           `msgpack:"node"`
	Plan *restart.Plan `msgpack:"plan"`
}

func (s *Server) enrol(c *client, terms *wire.Enrol) {
	if refusal := s.check(&terms.Join); refusal != "" || !c.isWrapper || c.join != nil || s.standing || terms.Spares < 0 {
		c.push(wire.Reply{Refusal: "this daemon cannot restart the job: " + refusal})
		return
	}
	if s.restarter == nil {
		s.restarter = &restarter{Server: s, terms: *terms, watches: map[uint64]func(){}}
	}
	r := s.restarter
	c.join, c.joinedAt = &terms.Join, s.now
	r.tasks = append(r.tasks, &task{client: c, rank: -1})
	slices.SortFunc(r.tasks, func(a, b *task) int { return a.join.Rank - b.join.Rank })
	if terms.Memo == nil {
		s.enlist(c)
	} else if err := r.resume(terms.Memo); err != nil {
		c.push(wire.Reply{Refusal: "this node's new daemon cannot rejoin the job: " + err.Error()})
	}
}

func (r *restarter) resume(encoded []byte) error {
	if r.machine == nil {
		last := memo{Plan: new(restart.Plan)}
		if err := wire.Unmarshal(encoded, &last); err != nil || last.Plan == nil {
			return fmt.Errorf("its memo is damaged: %w", err)
		}
		if err := last.Plan.Validate(last.Node); err != nil {
			return err
		}
		if len(last.Plan.Nodes) > 1 {
			if err := r.openMesh(len(last.Plan.Nodes)); err != nil {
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
		if nodes[member.Node].Tasks++; member.Node == self {
			r.claimSeat(member.Ticket, nil)
		}
	}
	plan, err := restart.First(nodes, r.terms.Spares, r.terms.MaxRestarts)
	if err != nil {
		r.finish(wire.End{Code: 2, Cause: err.Error()}, self == 0)
		return
	}
	if len(nodes) == 2 && r.terms.Spares == 1 && self == 0 {
		r.log.Warn("of two nodes, the spare cannot tell a lost node from a cut, so it only replaces one whose ranks keep failing: use three or more")
	}
	r.begin(memo{self, plan})
	r.tell(func() {})
}

func (r *restarter) begin(from memo) {
	r.machine = restart.New(restart.Config{Node: from.Node, Daemon: r.self(), DeadAfter: r.settings.DeadAfter, GiveUpAfter: r.settings.Timeout,
		Clock: process.SinceBoot}, from.Plan, r.taskState(), r.now)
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
		r.post(envelope.To, notice{Restart: &envelope.Message})
	}
	if plan := r.machine.Plan(); plan != r.shown {
		r.shown, r.leased = plan, 0
		encoded, _ := wire.Marshal(memo{r.machine.Node, plan}) // it has fitted in a message before
		for _, t := range r.tasks {
			t.order(wire.Order{Memo: encoded})
		}
	}
	if end := r.machine.Outcome(); end != nil && !r.taskState().Running {
		r.finish(*end, end != r.shown.End || r.machine.Speaks())
	}
}

// finish lets the wrappers go. One of them says why, if the node speaks for the job.
func (r *restarter) finish(end wire.End, speaks bool) {
	if r.end != nil {
		return
	}
	r.end = &wire.End{Code: end.Code}
	for i, t := range r.tasks {
		if i > 0 || !speaks {
			end.Cause = ""
		}
		t.order(wire.Order{End: new(end)})
	}
}

func (r *restarter) tick() {
	if r.now-r.orderedAt >= r.settings.DeadAfter/4 {
		r.orderedAt = r.now
		for _, t := range r.tasks {
			t.order(wire.Order{End: r.end})
		}
	}
	r.tell(func() {
		r.machine.Tick(r.now)
		r.watch()
		r.killStuck()
		if r.fault != nil && r.isStuckInFault() {
			r.machine.Fail(r.failureOf(r.fault))
		}
		if was := r.stranded; was != r.machine.Stranded() {
			if r.stranded = !was; r.stranded {
				r.log.Warn("this node has lost touch with most of the job, so it runs no ranks, and waits to become a spare")
			}
		}
	})
}

func (r *restarter) watch() {
	kept := map[uint64]func(){}
	for _, node := range r.machine.Watched() {
		if kept[node.Boot] = r.watches[node.Boot]; kept[node.Boot] == nil {
			kept[node.Boot] = r.mesh.Watch(node, func(found liveness.State) {
				if found == liveness.Gone {
					r.locked(func() { r.tell(func() { r.machine.Gone(node.Boot) }) })
				}
			})
		}
		delete(r.watches, node.Boot)
	}
	for _, stop := range r.watches {
		stop()
	}
	r.watches = kept
}

func (r *restarter) isCurrent() bool { return r.started == r.machine.Plan() }

func (r *restarter) runs(layout *wire.Layout) bool {
	return r != nil && r.started != nil && r.isCurrent() && layout.Job == job.Launch(r.job.ID, r.started.Generation+1)
}

// faulted restarts at once if a rank is lost. After any other fault the program may recover, or say why it ends.
func (r *restarter) faulted(layout *wire.Layout, fault *wire.Fault) {
	if !r.runs(layout) || r.fault != nil {
		return
	}
	r.fault = fault
	if fault.Cause == wire.NodeLost || (fault.Cause == wire.RankLost && !fault.Goodbye) {
		r.tell(func() { r.machine.Fail(r.failureOf(fault)) })
	}
}

func (r *restarter) recovered(layout *wire.Layout) {
	if r.runs(layout) && layout.Epoch > 0 {
		r.fault = nil
	}
}

// isStuckInFault reports whether ranks have neither left a failed group, nor begun to recover.
func (r *restarter) isStuckInFault() bool {
	for _, g := range r.groups {
		if r.runs(g.layout) && g.machine.Ignored() > r.settings.DeadAfter {
			return true
		}
	}
	return false
}
