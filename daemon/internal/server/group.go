package server

import (
	"cmp"
	"context"
	"os"
	"slices"

	"github.com/ringd/ringd/daemon/internal/datapath"
	"github.com/ringd/ringd/daemon/internal/launch"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

// group holds the resources of one epoch. The server's lock guards it.
type group struct {
	*launch.Group
	server *Server
	// ctx ends when the epoch is retired. The window must not be touched after that.
	ctx    context.Context
	cancel context.CancelFunc
	window *shm.Window
	// path is nil on one node.
	path *datapath.Path
	// threads counts the lanes that the daemon runs.
	threads int
}

func resources(of *launch.Group) *group { return of.Resources.(*group) }

// openGroup returns why the ranks did not get their places, or nil.
func (s *Server) openGroup(of *launch.Group) (failure *wire.Fault) {
	g := &group{Group: of, server: s}
	g.ctx, g.cancel = context.WithCancel(context.Background())
	of.Resources = g
	if err := g.open(s.clientsOf(g.Seats)); err != nil {
		failure = &wire.Fault{Cause: wire.Exhausted, Host: s.local.Host, Message: s.cannot("start the group", err)}
		s.log.Error(failure.Message)
	}
	s.log.Info("group formed", "job", g.Layout.Job, "epoch", g.Layout.Epoch, "ranks", len(g.Layout.Members), "nodes", len(g.Layout.Nodes),
		"streams", g.Layout.Lanes)
	return failure
}

// open makes the window and the data path, and hands the ranks their places.
func (g *group) open(clients []*client) error {
	size := shm.WindowBytes(g.Topology)
	if g.Layout.MinRanks > 0 {
		size = max(size, min(size+shm.MaxHoldBytes, process.LargestFile()))
	}
	file, err := shm.Create("ringd-window", size)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	g.window, err = shm.OpenWindow(file, g.Topology)
	if err != nil {
		return err
	}
	trace := g.server.settings.Trace
	if len(clients) > 0 {
		trace = cmp.Or(clients[0].Join.Trace, trace)
	}
	g.server.traces.Attach(trace, g.window, g.Layout, g.Topology.Ranks[g.Topology.Self])
	cpus := processors(clients)
	drivers := datapath.Drivers(g.Topology.Locals(), cpus.Count(), g.Layout.Lanes, g.Layout.Name != "")
	if g.Topology.Nodes() > 1 {
		if err := g.reserveThreads(drivers); err != nil {
			return err
		}
		g.path = datapath.Start(datapath.Config{Topology: g.Topology, Window: g.window, Pool: g.server.pool, CPUs: cpus,
			Drivers: drivers, Borrowers: g.borrowers(cpus), Dial: g.dial,
			RDMA: g.rdmaFor(cpus, cpus), Layout: g.Layout, FellBack: g.fellBack,
			Broken: func(fault wire.LinkFault) { g.tellUnlocked(func() { g.broken(wire.Daemon, fault) }) }})
	}
	// All ranks get their places or none does, because one that had its place would wait for those that were refused.
	files := make([][]*os.File, len(clients))
	for i, c := range clients {
		wanted := []*os.File{file}
		if c.number == 0 {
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
		given := &wire.Epoch{Layout: *g.Layout, Rank: g.Topology.Ranks[g.Topology.Self][c.Local], HeapRange: c.heapRange, Cores: c.cpus.Count(), Drivers: drivers}
		given.Place, given.Sharers = g.share(c, clients)
		if g.path != nil {
			given.RDMA = g.path.Borrowers[c.Local].RDMA
		}
		c.push(wire.Reply{Epoch: given}, files[i]...)
	}
	return nil
}

// retire releases the resources.
func (g *group) retire(hasFailed bool) {
	g.cancel()
	g.server.traces.Detach(g.Layout.Job, g.window)
	// A slow link may still be carrying what this node owes, unless the epoch broke off.
	linger := g.server.settings.DeadAfter
	if hasFailed {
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
