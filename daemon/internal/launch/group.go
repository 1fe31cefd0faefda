package launch

import (
	"fmt"
	"slices"

	"github.com/ringd/ringd/daemon/internal/agree"
	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

// Group is the present epoch of one group.
type Group struct {
	Layout *wire.Layout
	// Topology.Self is this node.
	Topology *plan.Topology
	// Seats has an entry for each local rank, which is nil once the rank is gone.
	Seats []*Seat
	// Machine may be read. Its events go through Tell.
	Machine *epoch.Machine
	// Resources is for the daemon to set at Open. An epoch still has actions after it has retired.
	Resources any
	launch    *Launch
	// held releases the answers to nodes whose ranks have applied to the group, by boot id.
	held map[uint64]func()
	// counted has the bytes for each peer that the recorder knows of, and saved those that were not sent.
	counted map[int]uint64
	saved   uint64
}

// Install starts an epoch, unless this node has had it or a later one. It may come from the leader of
// a formation, from the agreement, or from a neighbour that was quicker.
func (n *Node) Install(layout *wire.Layout) {
	self := layout.NodeIndex(n.Daemon.Self().Boot)
	topology, err := layout.Topology(self)
	if err != nil || len(layout.Nodes) > agree.MaxNodes {
		if f := n.find(layout.Job).formations[layout.Name]; f != nil {
			f.fail(fmt.Sprintf("cannot run a group of %d nodes (the limit is %d): %v", len(layout.Nodes), agree.MaxNodes, err))
		}
		return
	}
	if n.closed || !n.past.advance(layout) {
		return
	}
	l := n.activate(layout.Job)
	l.hasFormed = true
	if n.restarter != nil && layout.Job == n.restarter.meeting() {
		n.restarter.met(layout, self)
		return
	}
	g, old := &Group{Layout: layout, Topology: topology, launch: l, held: map[uint64]func(){}, counted: map[int]uint64{}}, n.groups[layout.Group]
	for local, rank := range topology.Ranks[self] {
		seat := n.claimSeat(layout.Members[rank].Ticket, old)
		if seat != nil {
			seat.Group, seat.Local = g, local
		}
		g.Seats = append(g.Seats, seat)
	}
	l.opening++
	l.calledAt = n.now
	if layout.Epoch > 0 || layout.Name == "" {
		l.recovered()
	}
	if r := l.recorder; r != nil && layout.Name == "" {
		r.isHeir = false
	}
	if old != nil {
		old.Tell((*epoch.Machine).Superseded)
	}
	n.forgiveNewcomers(layout, old)
	n.do(Open{g, g.begin})
}

// claimSeat returns the seat that a ticket stands for, if it is waiting for an epoch.
func (n *Node) claimSeat(ticket uint64, old *Group) *Seat {
	seat := n.seats[ticket]
	switch {
	case seat == nil:
		return nil
	case seat.formation != nil:
		seat.formation.placed(seat)
	case old != nil && seat.Group == old && old.Machine.MoveOn(seat.Local):
		old.detach(seat.Local)
	default:
		return nil
	}
	return seat
}

// forgiveNewcomers covers the nodes that enter a group after a recovery, and all nodes of a job that has restarted.
func (n *Node) forgiveNewcomers(layout *wire.Layout, old *Group) {
	if !n.hasPort() || (layout.Epoch == 0 && (n.restarter == nil || layout.Name != "")) {
		return
	}
	n.do(Forgive{slices.DeleteFunc(slices.Clone(layout.Nodes), func(peer wire.Node) bool {
		return old != nil && old.Layout.Epoch+1 == layout.Epoch && old.Layout.NodeIndex(peer.Boot) >= 0
	})})
}

// begin follows Open.
func (g *Group) begin(failure *wire.Fault) {
	n := g.launch.node
	config := epoch.Config{Layout: g.Layout, Topology: g.Topology, DeadAfter: n.DeadAfter, Failure: failure, MayWarn: g.mayWarn,
		Progress: func(local int) epoch.Progress { return n.Daemon.Progress(g, local) }}
	present := make([]bool, len(g.Seats))
	for local, seat := range g.Seats {
		switch {
		case seat == nil:
		case failure != nil:
			n.reply(seat, wire.Reply{Excluded: failure})
			g.detach(local)
		default:
			present[local], config.Label, config.Role = true, seat.Label, seat.Role
		}
	}
	g.launch.opening--
	n.groups[g.Layout.Group], g.launch.groups[g.Layout.Group] = g, g
	if g.leadsNewcomers() {
		n.do(Claim{Key: g.launch.claimKey(), Leads: true, IsRunning: true})
	}
	g.Machine = epoch.New(config, n.now, present)
	g.follow()
}

// Tell gives the epoch's machine an event.
func (g *Group) Tell(event func(*epoch.Machine)) {
	event(g.Machine)
	g.follow()
}

// follow takes in what the machine has decided, and leaves to the daemon what needs the window or the links.
func (g *Group) follow() {
	n := g.launch.node
	for action := g.Machine.Next(); action != nil; action = g.Machine.Next() {
		switch a := action.(type) {
		case epoch.Send:
			n.do(Post{a.To, Message{Epoch: &a.Message}})
		case epoch.Watch:
			g.watch(a.Nodes)
		case epoch.Warn:
			n.do(Warn(a))
		case epoch.After:
			n.do(After{a.Delay, func() { g.Tell(func(*epoch.Machine) { a.Then() }) }})
		case epoch.Survey:
			g.survey(a)
		case epoch.Diagnose:
			g.launch.diagnose(a.Ranks, func(found *wire.Diagnosis) { g.Tell(func(*epoch.Machine) { a.Then(found) }) })
		case epoch.Inquire:
			g.inquire(a)
		case epoch.Show:
			for _, seat := range g.Seats {
				if seat != nil {
					n.reply(seat, wire.Reply{View: a.View})
				}
			}
		case epoch.Deliver:
			n.reply(g.Seats[a.Local], wire.Reply{Relay: a.Relay})
		case epoch.Expel:
			n.do(OfEpoch{g, a})
			n.reply(g.Seats[a.Local], wire.Reply{Excluded: a.Fault})
			g.detach(a.Local)
		case epoch.Faulted:
			g.launch.faulted(g, a.Fault)
		case epoch.Install:
			if a.Layout.NodeIndex(n.Daemon.Self().Boot) >= 0 {
				n.Install(a.Layout)
			}
			a.Then()
		case epoch.Resign:
			for _, node := range a.Neighbours {
				n.do(&Call{To: g.Layout.Nodes[node], Question: Question{ID: g.Machine.ID(), State: a.State}, Within: newsWithin, IsOwed: true,
					Then: func(*Answer) {}}) // it may have left too
			}
		case epoch.Retire:
			n.do(OfEpoch{g, a})
			g.retire()
		default:
			n.do(OfEpoch{g, a})
		}
	}
}

func (g *Group) watch(nodes []int) {
	daemons := make([]wire.Node, len(nodes))
	for i, node := range nodes {
		daemons[i] = g.Layout.Nodes[node]
	}
	g.launch.node.do(Watch{g, daemons, func(daemon wire.Node, found liveness.State) {
		g.Tell(func(m *epoch.Machine) { m.Judged(g.Layout.NodeIndex(daemon.Boot), found) })
	}})
}

func (g *Group) detach(local int) { g.Seats[local].Group, g.Seats[local] = nil, nil }

func (g *Group) leadsNewcomers() bool {
	return g.Layout.MinRanks > 0 && g.Topology.Self == 0 && g.launch.node.hasPort()
}

// retire ends this node's part. Its ranks are gone or have moved on.
func (g *Group) retire() {
	n := g.launch.node
	delete(n.groups, g.Layout.Group)
	n.past.keep(g.Machine)
	g.watch(nil)
	for _, release := range g.held {
		release() // the node asks again, and so meets the next epoch
	}
	if g.leadsNewcomers() {
		n.do(Claim{Key: g.launch.claimKey()})
	}
	g.launch.closed(g)
}

// group returns the present epoch that an id names, or nil.
func (n *Node) group(id epoch.ID) *Group {
	if g := n.groups[id.Group]; g != nil && g.Layout.Epoch == id.Epoch {
		return g
	}
	return nil
}

// GroupWith also returns a peer's place in the epoch, and nil if it has none.
func (n *Node) GroupWith(id epoch.ID, peer wire.Node) (*Group, int) {
	if g := n.group(id); g != nil {
		if node := g.Layout.NodeIndex(peer.Boot); node >= 0 {
			return g, node
		}
	}
	return nil, -1
}

// Had reports whether this node has had an epoch, or a later one of its group.
func (n *Node) Had(id epoch.ID) bool { return n.past.had(id) }
