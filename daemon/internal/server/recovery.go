package server

import (
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/ringd/ringd/daemon/internal/agree"
	"github.com/ringd/ringd/internal/wire"
)

// quorumGrace covers a resignation that arrives just after its daemon was missed.
const quorumGrace = 500 * time.Millisecond

// recovery is an epoch's agreement on the next one.
type recovery struct {
	machine *agree.Machine
	// recovering is set once any node is known to want a next epoch.
	recovering bool
	admitting  bool
	// reported is how many local ranks the last report had.
	reported int
	// deserted is set once all local ranks are gone, which was at desertedAt.
	deserted   bool
	desertedAt time.Duration
	// quorumAt is when a quorum last seemed possible.
	quorumAt time.Duration
}

func (e *epoch) askRecovery(m *member, admit bool) {
	m.recovering, m.stalledSince = true, e.now
	e.admitting = e.admitting || admit
	e.startRecovery()
	e.reviewRecovery()
}

func (e *epoch) startRecovery() {
	if !e.recovering {
		e.recovering, e.quorumAt = true, e.now
	}
}

func (e *epoch) step(node int, vote agree.Message) {
	e.startRecovery()
	if err := e.machine.Step(node, vote); err != nil {
		e.log.Warn("refused a vote", "from", e.layout.Nodes[node].Host, "error", err)
	}
	e.reviewRecovery()
}

// reviewRecovery gives the agreement all that is known, and carries out what it says.
func (e *epoch) reviewRecovery() {
	if e.ctx.Err() != nil {
		return
	}
	for _, node := range e.state.Resigned {
		e.machine.Resigned(node)
	}
	for _, node := range e.state.Dead {
		e.machine.Suspect(node)
	}
	if e.present() {
		e.reportIfReady()
	} else if !e.deserted && !slices.ContainsFunc(e.members, func(m *member) bool { return !has(e.state.Left, m.rank) }) {
		e.deserted, e.desertedAt = true, e.now
		if e.machine.Resign() {
			e.resign()
			return
		}
	}
	for _, envelope := range e.machine.Outbox() {
		e.send(envelope.To, message{Vote: &envelope.Message, State: e.stateIfEnded()})
	}
	if decision, decided := e.machine.Decided(); decided {
		e.follow(decision)
	} else {
		e.rewatch()
	}
}

// stateIfEnded rides on votes, so that a node far from the fault suspects the same nodes at once.
func (e *epoch) stateIfEnded() *state { return &state{Faults: e.state.Faults, Dead: e.state.Dead} }

func (e *epoch) reportIfReady() {
	report := agree.Report{Held: math.MaxUint64}
	for _, m := range e.members {
		// The node holds a result only if every rank, a dead one too, had put its slices by.
		report.Held = min(report.Held, e.window.Ranks[m.local].Held.Load())
		if m.client != nil && !m.recovering {
			return
		}
		if m.client != nil {
			report.Ranks = append(report.Ranks, e.layout.Members[m.rank].ID)
		}
	}
	if len(report.Ranks) == e.reported {
		return
	}
	if e.reported = len(report.Ranks); e.path != nil {
		e.path.Limit(0)
	}
	if e.admitting {
		report.Applicants = e.admissible()
	}
	if err := e.machine.Ready(report); err != nil {
		e.abandon(err.Error())
	}
}

// resign lets the others go on without this node's vote. Its neighbours pass the word on.
func (e *epoch) resign() {
	e.state.Resigned = unite(e.state.Resigned, []int{e.node}, len(e.layout.Nodes), new(bool))
	e.machine.Outbox() // it would tell every node itself, which is quadratic when a job ends
	final, neighbours := e.state, e.neighbours()
	e.retire()
	e.owe(func() {
		ctx, cancel := context.WithTimeout(context.Background(), farewell)
		defer cancel()
		var telling sync.WaitGroup
		for _, node := range neighbours {
			telling.Go(func() {
				_ = e.call(ctx, e.layout.Nodes[node], question{ID: e.id(), Exchange: &final}, new(state)) // it may have left too
			})
		}
		telling.Wait()
	})
}

func (e *epoch) tickRecovery() {
	if !e.recovering {
		return
	}
	e.machine.Tick()
	if !e.machine.NoQuorum() {
		e.quorumAt = e.now
	}
	switch {
	case e.now-e.quorumAt > quorumGrace && (e.reported > 0 || e.deserted):
		var lost []string
		for _, node := range e.state.Dead {
			lost = append(lost, e.layout.Nodes[node].Host)
		}
		e.abandon(fmt.Sprintf("too few of the %d nodes can be reached from %s to agree on who goes on (lost: %s)",
			len(e.layout.Nodes), e.local.Host, wire.HostList(lost)))
	case e.deserted && e.now-e.desertedAt > 2*e.settings.DeadAfter:
		e.retire()
	default:
		e.reviewRecovery()
	}
}

// abandon gives the group up on this node. To the others it is as if the node had died.
func (e *epoch) abandon(why string) {
	e.exclude(why)
	e.state.Dead = unite(e.state.Dead, []int{e.node}, len(e.layout.Nodes), new(bool))
	e.flood()
	e.retire()
}

// follow builds the next member list, as every node does from the same decision.
func (e *epoch) follow(decision agree.Decision) {
	type seat struct {
		wire.Member
		node wire.Node
	}
	goesOn := map[[2]int]bool{}
	for _, survivor := range decision.Survivors {
		for _, id := range survivor.Ranks {
			goesOn[[2]int{survivor.Node, id}] = true
		}
	}
	var seats []seat
	for _, m := range e.layout.Members {
		if goesOn[[2]int{m.Node, m.ID}] {
			seats = append(seats, seat{m, e.layout.Nodes[m.Node]})
		}
	}
	next := *e.layout
	next.Epoch, next.Committed, next.Nodes, next.Members = next.Epoch+1, decision.Committed, nil, nil
	for _, applicant := range decision.Admitted {
		seats = append(seats, seat{wire.Member{ID: applicant.Rank, Ticket: applicant.Ticket}, applicant.Node})
		next.Lanes = max(min(next.Lanes, applicant.Lanes), 1)
	}
	if next.MinRanks > 0 {
		slices.SortFunc(seats, func(a, b seat) int { return a.ID - b.ID })
	}
	for _, seat := range seats {
		next.Seat(seat.ID, seat.node, seat.Ticket)
	}
	switch {
	case len(seats) < next.MinRanks:
		e.exclude(fmt.Sprintf("the group is down to %d of %d ranks, and --min-ranks is %d", len(seats), next.Size, next.MinRanks))
	case slices.ContainsFunc(next.Nodes, e.isSelf):
		e.install(&next)
	}
	e.exclude("the other ranks went on without it")
	e.retire()
}
