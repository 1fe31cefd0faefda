package restart

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/agree"
	"github.com/ringd/ringd/internal/wire"
)

// Plan says who runs what in one generation. It is read-only.
type Plan struct {
	// Generation counts the plans before this one.
	Generation  int `msgpack:"generation"`
	MaxRestarts int `msgpack:"max_restarts"`
	// Checkpoints says that the wrappers know where the job's are.
	Checkpoints bool `msgpack:"checkpoints"`
	// Nodes holds all nodes of the job, in the launcher's order. Those with no place are the spares.
	Nodes []Node `msgpack:"nodes"`
	// Places stand in rank order. The node of the first is the leader.
	Places []Place `msgpack:"places"`
	// Delay is how long after the decision an earlier generation's rank may still have run.
	Delay time.Duration `msgpack:"delay"`
	// History describes the newest restarts, this one last.
	History    []string `msgpack:"history"`
	FirstCause string   `msgpack:"first_cause"`
	// Runs has the newest generations that have ended, and Streak how the last of them have failed.
	Runs   []wire.Run `msgpack:"runs"`
	Streak Streak     `msgpack:"streak"`
	// Review is set if the leader must have the checkpoints looked at before any rank starts.
	Review *wire.Review `msgpack:"review"`
	// End is set if nothing is to run any more.
	End *wire.End `msgpack:"end"`
}

// Node is a holder or a spare.
type Node struct {
	Daemon wire.Node `msgpack:"daemon"`
	// Tasks is how many ranks it can run, and Strikes how many restarts it has caused.
	Tasks   int `msgpack:"tasks"`
	Strikes int `msgpack:"strikes"`
	// Absent says that it had no part in the decision.
	Absent bool `msgpack:"absent"`
}

// Place is a block of ranks, and the node that holds it.
type Place struct {
	Node  int `msgpack:"node"`
	Ranks int `msgpack:"ranks"`
}

// First makes the plan with which a launch starts. Its last nodes are the spares.
func First(nodes []Node, terms wire.Enrol) (*Plan, error) {
	spares := terms.Spares
	// The limit ensures that the holders alone are a quorum, and that the spares alone are not.
	if 2*spares > len(nodes) {
		return nil, fmt.Errorf("--spares %d needs at least %d nodes, and the job has %d: at most half can be spares", spares, 2*spares, len(nodes))
	}
	plan, holders := &Plan{MaxRestarts: terms.MaxRestarts, Checkpoints: terms.Checkpoints, Nodes: nodes}, len(nodes)-spares
	for node, holder := range nodes[:holders] {
		plan.Places = append(plan.Places, Place{node, holder.Tasks})
		for _, spare := range nodes[holders:] {
			if spare.Tasks < holder.Tasks {
				return nil, fmt.Errorf("the spare %s could not replace %s, which has %d tasks to its %d: give all nodes the same number",
					spare.Daemon.Host, holder.Daemon.Host, holder.Tasks, spare.Tasks)
			}
		}
	}
	return plan, nil
}

// Validate checks a plan that has come from elsewhere, for use by the given node.
func (p *Plan) Validate(node int) error {
	held := map[int]bool{}
	for _, place := range p.Places {
		if place.Node < 0 || place.Node >= len(p.Nodes) || held[place.Node] || place.Ranks < 1 {
			return errors.New("the plan gives ranks to a node that cannot have them")
		}
		held[place.Node] = true
	}
	if len(p.Places) == 0 || node < 0 || node >= len(p.Nodes) || len(p.Nodes) > agree.MaxNodes {
		return errors.New("the plan has no ranks or too many nodes, or lacks this node")
	}
	return nil
}

// PlaceOf returns -1 for a spare.
func (p *Plan) PlaceOf(node int) int {
	return slices.IndexFunc(p.Places, func(place Place) bool { return place.Node == node })
}

// NodeOf returns the node that runs a rank, or -1.
func (p *Plan) NodeOf(rank int) int {
	for _, place := range p.Places {
		if rank < place.Ranks {
			return place.Node
		}
		rank -= place.Ranks
	}
	return -1
}

// Fits reports whether a node is present, with a task for each rank of a place.
func (p *Plan) Fits(node int, place Place) bool {
	return !p.Nodes[node].Absent && p.Nodes[node].Tasks >= place.Ranks
}

// Host names a node.
func (p *Plan) Host(node int) string { return p.Nodes[node].Daemon.Host }

// voters lists the holders in rank order, and then the spares. The agreement prefers an earlier node as its leader.
func (p *Plan) voters() (nodes []int) {
	held := make([]bool, len(p.Nodes))
	for _, place := range p.Places {
		nodes, held[place.Node] = append(nodes, place.Node), true
	}
	for node := range p.Nodes {
		if !held[node] {
			nodes = append(nodes, node)
		}
	}
	return nodes
}
