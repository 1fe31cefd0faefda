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

// maxLaunches bounds those that are remembered, unless more are running.
const maxLaunches = 4096

// Daemon is the little that launches need to know at once. None of its methods blocks.
type Daemon interface {
	Self() wire.Node
	// OpenPort opens the daemon's network port, if it is not open. Its error is a whole sentence.
	OpenPort(nodes int) error
	// Network is nil until the port is open.
	Network() Network
	// Lanes is how many this node would give a group of some ranks.
	Lanes(seats []*Seat, isSubgroup bool) int
	// Hint says why a node's other ranks may not reach their daemon, if it has a reason to think so.
	Hint(localSize int, waited time.Duration) string
	Progress(g *Group, local int) epoch.Progress
	// HasSummed reports whether several floating-point sums are among a rank's newest finished calls. One may only warm up.
	HasSummed(g *Group, local int) bool
	// Report is this node's part in a survey of a group. gauged has its links sampled for the next few seconds.
	Report(g *Group, gauged bool) wire.NodeReport
}

// Network is what the daemon knows of the others, as package mesh describes it.
type Network interface {
	Others() []wire.Node
	AddressOf(wire.Node) string
	MetWrongSecret() bool
	Obstructed() bool
	Trouble() string
}

// Config places a Node.
type Config struct {
	Daemon Daemon
	Host   string
	// Job is the one that the daemon was started for, and Hosts are its nodes. A Standing daemon serves others too.
	Job      string
	Hosts    []string
	Standing bool
	// SharesSecret says that the tasks can fetch rank 0's secret through the launcher.
	SharesSecret       bool
	DeadAfter, Timeout time.Duration
	// Clock is what leases are measured in. It goes on while the daemon is stopped.
	Clock func() time.Duration
	// WallClock is as in package wire.
	WallClock func() time.Duration
}

// Node holds one daemon's launches. It is not safe for concurrent use.
type Node struct {
	Config
	// now is the daemon's running time at the last tick.
	now     time.Duration
	actions []Action
	// launches has the oldest first.
	launches []*Launch
	seats    map[uint64]*Seat
	// groups has the present epoch of each group, by the id that other nodes use.
	groups map[uint64]*Group
	past   history
	ration ration
	// restarter is nil unless the wrappers have --spares.
	restarter *restarter
	// recorders has one for each job. closing counts those that have yet to finish.
	recorders map[string]*recorder
	closing   int
	// finished describes the first rank of the daemon's own elastic job that has ended here for good.
	finished string
	// lastFault is the newest of any group, ended ones too.
	lastFault *wire.Fault
	// inquiries holds the replies that wait for a local rank to say where it is, by the inquiry's id.
	inquiries map[uint64]func(*Answer)
	// These stay set.
	metWrongSecret, warnedOfPids, closed bool
}

// New returns a node with no launch.
func New(config Config) *Node {
	return &Node{Config: config, seats: map[uint64]*Seat{}, groups: map[uint64]*Group{}, inquiries: map[uint64]func(*Answer){},
		recorders: map[string]*recorder{}, past: history{newest: map[uint64]int{}}}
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
	for _, l := range n.launches {
		l.tick()
	}
	for _, r := range n.recorders {
		r.tick()
	}
	n.ration.tick()
	n.restarter.tick()
	for len(n.launches) > maxLaunches {
		oldest := slices.IndexFunc(n.launches, (*Launch).isIdle)
		if oldest < 0 {
			break
		}
		n.launches = slices.Delete(n.launches, oldest, oldest+1)
	}
}

// Close reports whether the daemon may exit. If so, the node takes on nothing more.
func (n *Node) Close() bool {
	n.closed = len(n.groups) == 0 && n.closing == 0 && !slices.ContainsFunc(n.launches, (*Launch).isNeeded)
	return n.closed
}

// find returns the launch of a name. One that the node knows nothing of is empty.
func (n *Node) find(name string) *Launch {
	for _, l := range slices.Backward(n.launches) {
		if l.Name == name {
			return l
		}
	}
	return &Launch{node: n, Name: name, formations: map[string]*formation{}, leading: map[string]*leading{}, groups: map[uint64]*Group{}}
}

// activate is find for a launch in which something is about to happen.
func (n *Node) activate(name string) *Launch {
	l := n.find(name)
	if !slices.Contains(n.launches, l) {
		n.launches = append(n.launches, l)
	}
	return l
}

// Groups yields the present epochs of all launches, in no order.
func (n *Node) Groups() iter.Seq[*Group] { return maps.Values(n.groups) }

func (n *Node) hasPort() bool { return n.Daemon.Network() != nil }

// secretsDiffer reports whether this daemon or its leader has met one with another secret.
func (n *Node) secretsDiffer() bool {
	return n.metWrongSecret || (n.hasPort() && n.Daemon.Network().MetWrongSecret())
}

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

// Starved hears that the daemon can open nothing more. That may be why any of its ranks wait.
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
	return n.find(n.Job).hasFormed || (n.restarter != nil && n.restarter.machine != nil)
}

// Reopened hears that the daemon has taken another secret, and has opened its port anew, or why it could not.
func (n *Node) Reopened(problem string) {
	n.metWrongSecret = true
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
