// Package launch decides, for one node, what becomes of the launches that it serves: how their groups form, which epoch
// each rank is in, and when ranks start again.
//
// It has no lock, goroutine or I/O. The daemon tells a Node of each event, and then carries out the actions that Next
// returns, in order and before the next event. An action with an outcome carries the function to call with it, which is
// an event too.
package launch

import (
	"fmt"
	"iter"
	"maps"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

// maxIdle bounds the launches that are remembered although nothing of them runs here.
const maxIdle = 4096

// Daemon is the little that launches need to know at once. None of its methods blocks.
type Daemon interface {
	Self() wire.Node
	IsSelf(wire.Node) bool
	// OpenPort opens the daemon's network port, if it is not open. Its error is a whole sentence.
	OpenPort(nodes int) error
	HasPort() bool
	// Divided reports whether some nodes have another secret, and Obstructed whether anything keeps nodes apart.
	Divided() bool
	Obstructed() bool
	// Trouble describes the recent obstacles, or returns "".
	Trouble() string
	// AddressOf is where a program on this node can reach another.
	AddressOf(wire.Node) string
	// Lanes is how many this node would give a group of some ranks.
	Lanes(seats []*Seat, isSubgroup bool) int
	// Hint says why a node's other ranks may not reach their daemon, if it has a reason to think so.
	Hint(localSize int, waited time.Duration) string
	Progress(g *Group, local int) epoch.Progress
}

// Config places a Node.
type Config struct {
	Daemon Daemon
	Host   string
	// Job is the one that the daemon was started for, and Hosts are its nodes. A Standing daemon serves others too.
	Job                string
	Hosts              []string
	Standing           bool
	DeadAfter, Timeout time.Duration
	// Clock is what leases are measured in. It goes on while the daemon is stopped.
	Clock func() time.Duration
}

// Node holds one daemon's launches. It is not safe for concurrent use.
type Node struct {
	Config
	// now is the daemon's running time at the last tick.
	now     time.Duration
	actions []Action
	// launches has those in which something happens, and idle the others, oldest first.
	launches, idle []*Launch
	seats          map[uint64]*Seat
	// groups has the present epoch of each group, by the id that other nodes use.
	groups map[uint64]*Group
	past   history
	// restarter is nil unless the wrappers have --spares.
	restarter *restarter
	// finished describes the first rank of the daemon's own elastic job that has ended here for good.
	finished string
	closed   bool
}

// New returns a node with no launch.
func New(config Config) *Node {
	return &Node{Config: config, seats: map[uint64]*Seat{}, groups: map[uint64]*Group{}}
}

// Next returns the oldest action that has not been returned yet, or nil.
func (n *Node) Next() Action {
	for len(n.actions) > 0 {
		action := n.actions[0]
		n.actions[0], n.actions = nil, n.actions[1:]
		step, isOwn := action.(deferred)
		if !isOwn {
			return action
		}
		step()
	}
	return nil
}

func (n *Node) do(action Action) { n.actions = append(n.actions, action) }

// deferred is a step of the node's own that must see the outcome of the actions before it.
type deferred func()

// Tick should come about every 100 ms.
func (n *Node) Tick(now time.Duration) {
	n.now = now
	for _, l := range slices.Clone(n.launches) {
		l.tick()
	}
	n.restarter.tick()
	n.launches = slices.DeleteFunc(n.launches, func(l *Launch) bool {
		if l.isIdle() {
			n.idle = append(n.idle[max(len(n.idle)+1-maxIdle, 0):], l)
		}
		return l.isIdle()
	})
}

// Close reports whether the daemon may exit. If so, the node takes on nothing more.
func (n *Node) Close() bool {
	n.closed = len(n.groups) == 0 && !slices.ContainsFunc(n.launches, (*Launch).isNeeded)
	return n.closed
}

// Find returns the launch of a name. One that the node knows nothing of is empty.
func (n *Node) Find(name string) *Launch {
	for _, known := range [...][]*Launch{n.launches, n.idle} {
		if index := slices.IndexFunc(known, func(l *Launch) bool { return l.Name == name }); index >= 0 {
			return known[index]
		}
	}
	return &Launch{node: n, Name: name, formations: map[string]*formation{}, leading: map[string]*leading{}, groups: map[uint64]*Group{}}
}

// activate is Find for a launch in which something is about to happen.
func (n *Node) activate(name string) *Launch {
	l := n.Find(name)
	if !slices.Contains(n.launches, l) {
		n.launches, n.idle = append(n.launches, l), slices.DeleteFunc(n.idle, func(other *Launch) bool { return other == l })
	}
	return l
}

// Groups yields the present epochs of all launches, in no order.
func (n *Node) Groups() iter.Seq[*Group] { return maps.Values(n.groups) }

// Forming says, of each group that has yet to form, whom it waits for.
func (n *Node) Forming() (texts []string) {
	for _, l := range n.launches {
		for _, f := range l.formations {
			texts = append(texts, f.describe())
		}
	}
	return texts
}

// Finished describes a rank of the daemon's own elastic job that has ended here for good, or returns "".
func (n *Node) Finished() string { return n.finished }

// Check returns why a request cannot be served, or nothing.
func (n *Node) Check(join *wire.Join) string {
	switch {
	case join == nil:
	case join.Size < 1 || join.Size > plan.MaxRanks:
		return fmt.Sprintf("a group has 1 to %d ranks, not %d", plan.MaxRanks, join.Size)
	case join.Rank < 0 || join.Rank >= join.Size || join.MinRanks < 0:
		return fmt.Sprintf("there is no rank %d in a group of %d", join.Rank, join.Size)
	case len(join.Job) > wire.MaxText || (join.Subgroup != nil && (join.Subgroup.Name == "" || len(join.Subgroup.Name) > wire.MaxText)):
		return "the group's name is empty or too long"
	case join.Subgroup != nil && len(join.Subgroup.IDs) != join.Size:
		return "a subgroup must list its members"
	case join.Job != n.Job && join.Subgroup == nil && !join.OneNode && n.restarter == nil:
		for _, host := range join.Needs {
			if !slices.Contains(n.Hosts, host) {
				return "the standing daemons do not run on " + host
			}
		}
	}
	return ""
}

// Starved hears that the daemon can open nothing more. Anything that waits may be waiting for that.
func (n *Node) Starved(message string) {
	for _, l := range n.launches {
		for _, f := range l.formations {
			f.failForGood(-1, message)
		}
		for _, g := range l.groups {
			g.Tell(func(m *epoch.Machine) { m.Starved(message) })
		}
	}
}

// HasMet reports whether any rank or task of the daemon's own job has met another node's.
func (n *Node) HasMet() bool {
	return n.Find(n.Job).hasFormed || (n.restarter != nil && n.restarter.machine != nil)
}

// Reopened hears that the daemon has opened its port anew, under another secret, or why it could not.
func (n *Node) Reopened(problem string) {
	for _, l := range n.launches {
		clear(l.leading)
		for _, f := range l.formations {
			f.progress, f.trouble = nil, ""
			f.review()
			if problem != "" {
				f.fail(problem)
			}
		}
	}
}
