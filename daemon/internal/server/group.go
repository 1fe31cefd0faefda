package server

import (
	"context"
	"fmt"
	"os"
	"slices"

	"github.com/ringd/ringd/daemon/internal/agree"
	"github.com/ringd/ringd/daemon/internal/datapath"
	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

// group holds what this node needs for the present epoch of one group. Its machine makes the decisions.
// The server's lock guards it.
type group struct {
	server  *Server
	machine *epoch.Machine
	layout  *wire.Layout
	// topology.Self is this node.
	topology *plan.Topology
	// ctx ends when the epoch is retired. The window must not be touched after that.
	ctx    context.Context
	cancel context.CancelFunc
	window *shm.Window
	// path is nil on one node.
	path *datapath.Path
	// clients has an entry for each local rank, which is nil once the rank is gone.
	clients []*client
	watches map[int]func()
	// threads counts the lanes that the daemon runs.
	threads int
}

func (g *group) name() groupName { return groupName{g.layout.Job, g.layout.Name} }

func (g *group) detach(local int) {
	g.clients[local].group, g.clients[local] = nil, nil
}

// install starts an epoch, unless this node has had it or a later one. It may come from the leader of
// a formation, from the agreement, or from a neighbour that was quicker.
func (s *Server) install(layout *wire.Layout) {
	node := slices.IndexFunc(layout.Nodes, s.isSelf)
	topology, err := layout.Topology(node)
	if err != nil || len(layout.Nodes) > agree.MaxNodes {
		s.turnAway(layout, fmt.Sprintf("cannot run a group of %d nodes (the limit is %d): %v", len(layout.Nodes), agree.MaxNodes, err))
		return
	}
	if s.closed || !s.past.advance(layout) {
		return
	}
	if s.restarter != nil && layout.Job == s.restarter.terms.Join.Job {
		s.restarter.met(layout, node)
		return
	}
	s.restarter.recovered(layout)
	g := &group{server: s, layout: layout, topology: topology, watches: map[int]func(){}}
	g.ctx, g.cancel = context.WithCancel(context.Background())
	old := s.groups[layout.Group]
	var clients []*client
	for local, rank := range topology.Ranks[node] {
		c := s.claimSeat(layout.Members[rank].Ticket, old)
		if c != nil {
			c.group, c.local, clients = g, local, append(clients, c)
		}
		g.clients = append(g.clients, c)
	}
	if old != nil {
		old.tell(old.machine.Superseded)
	}
	s.forgiveNewcomers(layout, old)
	var failure *wire.Fault
	if err := g.open(clients); err != nil {
		failure = &wire.Fault{Cause: wire.Exhausted, Host: s.local.Host, Message: s.cannot("start the group", err)}
		s.log.Error(failure.Message)
		for _, c := range clients {
			c.push(wire.Reply{Excluded: failure})
			g.detach(c.local)
		}
	}
	s.groups[layout.Group] = g
	s.log.Info("group formed", "job", layout.Job, "epoch", layout.Epoch, "ranks", len(layout.Members), "nodes", len(layout.Nodes),
		"streams", layout.Lanes)
	if g.leadsNewcomers() {
		s.mesh.Claim(g.name().claim(), true)
	}
	config := epoch.Config{Layout: layout, Topology: topology, DeadAfter: s.settings.DeadAfter, Progress: g.progress, Failure: failure}
	present := make([]bool, len(g.clients))
	for local, c := range g.clients {
		if present[local] = c != nil; c != nil {
			config.Label = c.label
		}
	}
	g.tell(func() { g.machine = epoch.New(config, s.now, present) })
}

// forgiveNewcomers lets nodes meet again after a cut, although their own link may not have been redialled yet.
func (s *Server) forgiveNewcomers(layout *wire.Layout, old *group) {
	if s.mesh == nil || (layout.Epoch == 0 && (s.restarter == nil || layout.Name != "")) {
		return
	}
	for _, peer := range layout.Nodes {
		if old == nil || old.layout.Epoch+1 != layout.Epoch || old.layout.NodeIndex(peer.Boot) < 0 {
			s.mesh.Forgive(peer)
		}
	}
}

func (s *Server) turnAway(layout *wire.Layout, why string) {
	if f := s.formations[groupName{layout.Job, layout.Name}]; f != nil {
		f.fail(why)
	}
}

// claimSeat returns the client that a ticket stands for, if it is waiting for an epoch.
func (s *Server) claimSeat(ticket uint64, old *group) *client {
	c := s.clients[ticket]
	switch {
	case c == nil:
		return nil
	case c.formation != nil:
		f := c.formation
		delete(f.waiting, c.join.Rank)
		if c.formation = nil; len(f.waiting) == 0 {
			f.end()
		}
		f.version++
	case old != nil && c.group == old && old.machine.MoveOn(c.local):
		old.detach(c.local)
	default:
		return nil
	}
	return c
}

// open makes the window and the data path, and hands the ranks their places.
func (g *group) open(clients []*client) error {
	size := shm.WindowBytes(g.topology)
	if g.layout.MinRanks > 0 {
		size = max(size, min(size+shm.MaxHoldBytes, process.LargestFile()))
	}
	file, err := shm.Create("ringd-window", size)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	if g.window, err = shm.OpenWindow(file, g.topology); err != nil {
		return err
	}
	g.startTrace(clients)
	cpus := processors(clients)
	drivers := g.drivers(cpus.Count())
	if g.topology.Nodes() > 1 {
		if err := g.reserveThreads(drivers); err != nil {
			return err
		}
		g.path = datapath.Start(datapath.Config{Topology: g.topology, Window: g.window, Pool: g.server.pool, CPUs: cpus,
			Mark: g.layout.Mark(), Drivers: drivers, Borrowers: g.borrowers(cpus), Dial: g.dial,
			RDMA: g.rdmaFor(cpus, cpus), Layout: g.layout, FellBack: g.fellBack,
			Broken: func(fault wire.LinkFault) { g.tellUnlocked(func() { g.broken(wire.Daemon, fault) }) }})
	}
	// A rank that had its place would wait for those that were refused theirs, so all get one or none.
	files := make([][]*os.File, len(clients))
	for i, c := range clients {
		wanted := []*os.File{file}
		if c.seat == 0 {
			wanted = append(wanted, c.heap.file)
		}
		for _, shared := range wanted {
			duplicate, err := wire.Duplicate(int(shared.Fd()))
			if err != nil {
				wire.CloseFiles(slices.Concat(files...))
				return err
			}
			files[i] = append(files[i], duplicate)
		}
	}
	for i, c := range clients {
		given := &wire.Epoch{Layout: *g.layout, Rank: g.topology.Ranks[g.topology.Self][c.local], HeapRange: c.heapRange, Cores: c.cpus.Count(), Drivers: drivers}
		given.Place, given.Sharers = g.share(c, clients)
		if g.path != nil {
			given.RDMA = g.path.Borrowers[c.local].RDMA
		}
		c.push(wire.Reply{Epoch: given}, files[i]...)
	}
	return nil
}

func (g *group) leadsNewcomers() bool {
	return g.layout.MinRanks > 0 && g.topology.Self == 0 && g.server.mesh != nil
}

// retire ends this node's part. Its ranks must be gone or have moved on.
func (g *group) retire() {
	g.cancel()
	delete(g.server.groups, g.layout.Group)
	g.server.past.keep(g.machine)
	g.stopTrace()
	for _, stop := range g.watches {
		stop()
	}
	if g.leadsNewcomers() {
		g.server.mesh.Unclaim(g.name().claim())
	}
	// A slow link may still be carrying what this node owes, unless the epoch broke off.
	linger := g.server.settings.DeadAfter
	if g.machine.State().Faults.Ending() != nil {
		linger = exitGrace / 4
	}
	g.server.background(func() {
		if g.path != nil {
			g.path.Close(linger)
		}
		if g.window != nil {
			_ = g.window.Close() // fails only for memory that is not mapped
		}
	})
}
