package server

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"net"
	"os"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/daemon/internal/agree"
	"github.com/ringd/ringd/daemon/internal/datapath"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// epoch is this node's part in one member list of one group.
type epoch struct {
	*Server
	layout   *wire.Layout
	topology *plan.Topology
	node     int
	// ctx ends when the epoch is retired. The window must not be touched after that.
	ctx    context.Context
	cancel context.CancelFunc
	window *shm.Window
	// path is nil on one node.
	path    *datapath.Path
	members []*member

	state      state
	flooding   bool
	watches    map[int]func()
	explaining bool
	surveyor
	recovery
}

// member is a local rank. Its client is nil once it is gone.
type member struct {
	epoch       *epoch
	client      *client
	rank, local int
	recovering  bool
	// progress sums the rank's counters, and has not changed since stalledSince.
	progress     uint64
	stalledSince time.Duration
}

func (m *member) detach() {
	m.client.member, m.client = nil, nil
}

type epochID struct {
	Group uint64 `msgpack:"group"`
	Epoch int    `msgpack:"epoch"`
}

func (e *epoch) id() epochID { return epochID{e.layout.Group, e.layout.Epoch} }

func (e *epoch) name() groupName { return groupName{e.layout.Job, e.layout.Name} }

// present reports whether any local rank is still there.
func (e *epoch) present() bool {
	return slices.ContainsFunc(e.members, func(m *member) bool { return m.client != nil })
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
	e := &epoch{Server: s, layout: layout, topology: topology, node: node, watches: map[int]func(){}}
	e.ctx, e.cancel = context.WithCancel(context.Background())
	e.machine = agree.New(node, len(layout.Nodes))
	old := s.epochs[layout.Group]
	var clients []*client
	for local, rank := range topology.Ranks[node] {
		m := &member{epoch: e, rank: rank, local: local, stalledSince: s.now}
		if m.client = s.claimSeat(layout.Members[rank].Ticket, old); m.client != nil {
			m.client.member, clients = m, append(clients, m.client)
		}
		e.members = append(e.members, m)
	}
	if old != nil {
		old.exclude("the other ranks went on without it")
		old.retire()
	}
	s.forgiveNewcomers(layout, old)
	if err := e.open(clients); err != nil {
		s.log.Error("cannot start a group", "error", err)
		for _, m := range e.members {
			if m.client != nil {
				m.client.outbox.push(wire.Reply{Refusal: fmt.Sprintf("the daemon on %s cannot start the group: %v", s.local.Host, err)})
				m.detach()
			}
		}
	}
	s.epochs[layout.Group] = e
	e.begin()
}

// forgiveNewcomers lets nodes meet again after a cut, although their own link may not have been redialled yet.
func (s *Server) forgiveNewcomers(layout *wire.Layout, old *epoch) {
	if s.mesh == nil || layout.Epoch == 0 {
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
func (s *Server) claimSeat(ticket uint64, old *epoch) *client {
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
	case c.member != nil && c.member.epoch == old && c.member.recovering:
		c.member.detach()
	default:
		return nil
	}
	return c
}

// open makes the window and the data path, and hands the ranks their places.
func (e *epoch) open(clients []*client) error {
	size := shm.WindowBytes(e.topology)
	if e.layout.MinRanks > 0 {
		size += shm.MaxHoldBytes
	}
	file, err := shm.Create("ringd-window", size)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	if e.window, err = shm.OpenWindow(file, e.topology); err != nil {
		return err
	}
	e.startTrace(clients)
	cpus := processors(clients)
	if e.topology.Nodes() > 1 {
		e.path, err = datapath.Start(datapath.Config{Topology: e.topology, Window: e.window, CPUs: cpus,
			Mark: e.layout.Group + uint64(e.layout.Epoch), Dial: e.dial, Broken: e.broken})
		if err != nil {
			return err
		}
		e.reserveThreads()
	}
	// A rank that had its place would wait for those that were refused theirs, so all get one or none.
	var files []*os.File
	for _, c := range clients {
		window, windowErr := duplicate(file)
		heap, heapErr := duplicate(c.heap.file)
		files = append(files, window, heap)
		if err := errors.Join(windowErr, heapErr); err != nil {
			wire.CloseFiles(files)
			return err
		}
	}
	for i, c := range clients {
		given := &wire.Epoch{Layout: *e.layout, Rank: c.member.rank, HeapRange: c.heapRange, Cores: cpus.Count()}
		c.outbox.push(wire.Reply{Epoch: given}, files[2*i], files[2*i+1])
	}
	return nil
}

// begin greets the neighbours, and reports the ranks that left before they got their place.
func (e *epoch) begin() {
	e.log.Info("group formed", "job", e.layout.Job, "epoch", e.layout.Epoch, "ranks", len(e.layout.Members),
		"nodes", len(e.layout.Nodes), "streams", e.layout.Lanes)
	if e.leadsNewcomers() {
		e.mesh.Claim(e.name().claim(), true)
	}
	for _, node := range e.neighbours() {
		e.send(node, message{State: &e.state, WantState: true})
	}
	e.rewatch()
	var news state
	for _, m := range e.members {
		if m.client == nil {
			fault := e.layout.Blame(m.rank, wire.RankLost, "left as the group formed")
			news.Faults, news.Left = append(news.Faults, fault), append(news.Left, m.rank)
		}
	}
	e.merge(news)
}

func (e *epoch) leadsNewcomers() bool { return e.layout.MinRanks > 0 && e.node == 0 && e.mesh != nil }

// retire ends this node's part. Its ranks must be gone or have moved on.
func (e *epoch) retire() {
	if e.ctx.Err() != nil {
		return
	}
	e.cancel()
	delete(e.epochs, e.layout.Group)
	e.past.bury(e)
	e.stopTrace()
	for _, stop := range e.watches {
		stop()
	}
	if e.leadsNewcomers() {
		e.mesh.Unclaim(e.name().claim())
	}
	// A slow link may still be carrying what this node owes, unless the epoch broke off.
	linger := e.settings.DeadAfter
	if e.state.Faults.Ending() != nil {
		linger = farewell / 4
	}
	e.chore(func() {
		if e.path != nil {
			e.path.Close(linger)
		}
		if e.window != nil {
			_ = e.window.Close() // fails only for memory that is not mapped
		}
	})
}

func (e *epoch) dial(ctx context.Context, node, stream int) (net.Conn, error) {
	label, err := wire.Marshal(streamLabel{e.id(), stream})
	if err != nil {
		return nil, err
	}
	return e.mesh.Stream(ctx, e.layout.Nodes[node], label)
}

func duplicate(file *os.File) (*os.File, error) {
	fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), file.Name()), nil
}

// processors returns those that the daemon and some clients may run on, together.
func processors(clients []*client) (cpus unix.CPUSet) {
	_ = unix.SchedGetaffinity(os.Getpid(), &cpus) // the clients' are left
	for _, c := range clients {
		for i := range cpus {
			cpus[i] |= c.cpus[i]
		}
	}
	return cpus
}

// streams gives a group a lane for each core that its ranks leave over, up to what fills a fast link.
func (s *Server) streams(clients []*client) int {
	const enough = 4
	if s.settings.Streams > 0 {
		return s.settings.Streams
	}
	cpus := processors(clients)
	return min(max(cpus.Count()-len(clients), 1), enough)
}

// reserveThreads keeps polling lanes from starving gossip, whatever binding the daemon has inherited.
func (e *epoch) reserveThreads() {
	const control, most = 2, 64
	lanes := e.layout.Lanes
	for _, other := range e.epochs {
		if other.path != nil {
			lanes += other.layout.Lanes + 1
		}
	}
	if wanted := min(1<<bits.Len(uint(lanes+control)), most); wanted > runtime.GOMAXPROCS(0) {
		runtime.GOMAXPROCS(wanted)
	}
}
