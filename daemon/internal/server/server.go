// Package server has the daemon's sockets, timers and descriptors. It tells package launch what happens, and carries
// out what that decides.
//
// One lock guards all of it, and a method that must be called without it says so.
// Nothing blocks under that lock, and no tensor passes through here.
package server

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"time"

	"github.com/ringd/ringd/daemon/internal/datapath"
	"github.com/ringd/ringd/daemon/internal/launch"
	"github.com/ringd/ringd/daemon/internal/mesh"
	"github.com/ringd/ringd/daemon/internal/metrics"
	"github.com/ringd/ringd/daemon/internal/tracing"
	"github.com/ringd/ringd/daemon/internal/uptime"
	"github.com/ringd/ringd/internal/data/rdma"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

const (
	tickEvery = 100 * time.Millisecond
	// firstClientWithin ends a daemon whose starter died before it connected.
	firstClientWithin = 2 * time.Second
	// exitGrace bounds each thing that a daemon waits for on its way out.
	exitGrace = 2 * time.Second
)

// Sleepers is how many goroutines may block in the kernel, besides the lanes.
const Sleepers = 2

// Server is one daemon.
type Server struct {
	job      job.Job
	settings settings.Settings
	standing bool
	log      *slog.Logger
	logTo    io.Writer
	logRelay logRelay
	// local is this daemon without its addresses, which it has only once its port is open.
	local wire.Node
	// These have locks of their own.
	traces       *tracing.Traces
	pool         *datapath.Pool
	fabric       fabric
	reports      reports
	announcement announcement
	// changed asks Serve to look whether the daemon is still needed.
	changed chan struct{}

	mu sync.Mutex
	// now is running time: it stands still while the daemon is stopped.
	now  time.Duration
	mesh *mesh.Mesh
	// node makes the decisions. Each event that it is told of must be followed by drain, which locked sees to.
	node *launch.Node
	// clients holds the seats of all connections, by ticket.
	connections map[*connection]bool
	clients     map[uint64]*client
	descriptors descriptors
	served      bool
	// calls cancels those that wait for their answers.
	calls   map[*launch.Call]context.CancelFunc
	heaps   map[string]*heap
	metrics *metrics.Server
	// tasks counts the goroutines that the daemon must outlive, and debts those that other nodes depend on.
	tasks, debts int
	closed       bool
}

// New prepares a daemon. A standing one serves launch after launch; the other kind ends with its trainers.
func New(j job.Job, s settings.Settings, standing bool) *Server {
	host := s.Host()
	server := &Server{job: j, settings: s, standing: standing, local: wire.Node{Boot: rand.Uint64() | 1, Host: host},
		changed: make(chan struct{}, 1), connections: map[*connection]bool{}, clients: map[uint64]*client{},
		calls: map[*launch.Call]context.CancelFunc{}, heaps: map[string]*heap{}}
	server.node = launch.New(launch.Config{Daemon: facts{server}, Host: host, Job: j.ID, Hosts: j.Hosts, Standing: standing,
		SharesSecret: j.SharesSecret, DeadAfter: s.DeadAfter, Timeout: s.Timeout, Clock: process.SinceBoot, WallClock: wire.WallClock})
	server.pool, server.fabric.said = datapath.NewPool(), map[string]bool{}
	server.fabric.choice = sync.OnceValue(func() rdma.Choice { return rdma.Choose(s) })
	server.logTo = &server.logRelay
	if standing {
		server.logTo = os.Stderr
	}
	server.log = s.Logger(server.logTo).With("daemon", host)
	server.traces = tracing.New(server.local, server.sendTrace, server.log)
	return server
}

// Serve returns when the daemon is no longer needed: a standing one once ctx has ended too.
func (s *Server) Serve(ctx context.Context, listener *net.UnixListener) error {
	if s.standing && !s.job.OneNode {
		s.mu.Lock()
		err := s.openMesh(len(s.job.Hosts))
		s.mu.Unlock()
		if err != nil {
			return errors.Join(err, listener.Close())
		}
	}
	s.serveMetrics()
	go s.accept(listener)
	time.AfterFunc(leastMeasurePause/4, s.measureRanks)
	ticker, clock := time.NewTicker(tickEvery), uptime.New(2*tickEvery)
	defer ticker.Stop()
	for ticks := 0; !s.closeIfIdle(ctx); {
		select {
		case <-s.changed:
		case <-ticker.C:
			ticks++
			// Each tick samples the ranks, and a fixed period could fall in step with the job's.
			ticker.Reset(tickEvery*3/4 + rand.N(tickEvery/2))
			s.locked(func() { s.tick(clock.Now(), ticks) })
		}
	}
	s.locked(s.descriptors.release)
	err := errors.Join(s.metrics.Close(), listener.Close())
	if s.mesh != nil {
		s.mesh.Close(exitGrace)
	}
	for start := time.Now(); s.isWriting() && time.Since(start) < exitGrace; {
		time.Sleep(time.Millisecond)
	}
	return err
}

// isWriting reports whether lines of the log may still be on their way, such as the job's summary.
func (s *Server) isWriting() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.connections {
		if c.outbox.isWriting() {
			return true
		}
	}
	return s.logRelay.unwritten.Load() > 0
}

func (s *Server) closeIfIdle(ctx context.Context) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	wanted := ctx.Err() == nil && (s.standing || (!s.served && s.now < firstClientWithin))
	s.closed = !wanted && len(s.clients) == 0 && s.tasks == 0 && !s.traces.Busy() && s.node.Close()
	return s.closed
}

// background runs work outside the lock, which the caller holds. The daemon does not exit before it is done.
func (s *Server) background(work func()) {
	s.tasks++
	go func() {
		work()
		s.locked(func() { s.tasks-- })
	}()
}

// locked runs work under the lock, and carries out what the node has decided meanwhile.
func (s *Server) locked(work func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	work()
	s.drain()
	if len(s.clients) == 0 {
		select {
		case s.changed <- struct{}{}:
		default:
		}
	}
}

func (s *Server) tick(now time.Duration, ticks int) {
	// Reading /proc is most of what an idle daemon costs.
	const processEvery = 3
	s.now = now
	if ticks%processEvery == 0 {
		for c := range s.connections {
			c.inspect()
		}
		for _, h := range s.heaps {
			s.reclaim(h)
		}
	}
	s.node.Tick(now)
	s.drain()
	s.pool.Sweep()
	for g := range s.node.Groups() {
		resources(g).watchLinks(now)
	}
	if shortage := s.descriptors.tick(now); shortage != nil {
		s.node.Starved(s.ranOut(shortage))
	}
}
