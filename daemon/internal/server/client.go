package server

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/daemon/internal/launch"
	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

// maxConnections bounds those on the Unix socket, and maxSeats the groups of one rank.
const maxConnections, maxSeats = 8192, 16384

// connection is one on the Unix socket: a rank's, or a wrapper's.
type connection struct {
	conn   *wire.Conn
	cpus   unix.CPUSet
	outbox outbox
	// isWrapper and stopped are read by the log relay, which does not take the server's lock.
	isWrapper bool
	stopped   atomic.Bool
	// exit is how the process has ended, once its wrapper has said so.
	exit atomic.Pointer[syscall.WaitStatus]
	// drained is closed once its last request has been handled.
	drained chan struct{}

	// The server's lock guards the rest.
	process        *process.Watcher
	kills          process.Kills
	seats          map[int]*client
	heap           *heap
	heapRange      int
	askedForSecret bool
}

// client is a rank's seat in one group, or a wrapper.
type client struct {
	*connection
	launch.Seat
	// number is what the connection calls the seat.
	number int
	// mpi is what the rank has last said of its MPI, or nil.
	mpi *wire.MPIState
}

// clientsOf leaves out the seats that are nil.
func (s *Server) clientsOf(seats []*launch.Seat) (clients []*client) {
	for _, seat := range seats {
		if seat != nil {
			clients = append(clients, s.clients[seat.Ticket])
		}
	}
	return clients
}

// push takes over the files.
func (c *client) push(reply wire.Reply, files ...*os.File) {
	reply.Seat = c.number
	c.outbox.push(reply, files...)
}

func (s *Server) accept(listener *net.UnixListener) {
	open := make(chan struct{}, maxConnections)
	for {
		open <- struct{}{}
		socket, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		go func() {
			defer func() { <-open }()
			if err == nil {
				s.serve(socket)
			}
		}()
		if err != nil {
			s.log.Debug("cannot accept a trainer", "error", err) // the next ticks find the limit, and name it
			time.Sleep(tickEvery)
		}
	}
}

func (s *Server) serve(socket *net.UnixConn) {
	conn, err := wire.NewConn(socket)
	if err != nil {
		s.log.Debug("turned a connection away", "error", err)
		return
	}
	defer conn.Close()
	request, err := receive(conn, s.settings.DeadAfter)
	if err != nil {
		return
	}
	reply := wire.Reply{Version: wire.Version}
	switch {
	case request.Version != wire.Version:
		reply.Refusal = wire.OtherVersion(wire.Version, request.Version)
	case request.Status:
		reply.Status = s.status(request.Local)
		diagnose.Fit(reply.Status)
	case (request.Join == nil && !request.Hold) || (request.Join != nil && request.Join.Subgroup != nil):
		reply.Refusal = "the first request must be join, hold or status"
	default:
		s.locked(func() { reply.Refusal = s.node.Check(request.Join) })
		if reply.Refusal == "" {
			s.converse(conn, request.Join)
			return
		}
	}
	_ = conn.Send(reply, s.settings.DeadAfter) // the asker may have given up
}

func receive(conn *wire.Conn, limit time.Duration) (*wire.Request, error) {
	var request wire.Request
	files, err := conn.Receive(&request, limit)
	wire.CloseFiles(files)
	return &request, err
}

func (s *Server) converse(conn *wire.Conn, join *wire.Join) {
	c := s.admit(conn, join)
	if c == nil {
		return
	}
	for {
		request, err := receive(conn, 0)
		if err != nil {
			close(c.drained)
			s.hangUp(c)
			return
		}
		if request.Exited != nil && request.Exited.Status != 0 {
			s.awaitLastRequests()
		}
		s.locked(func() { s.handle(c, request) })
	}
}

// admit returns nil if the daemon is leaving. The client then starts a new one.
func (s *Server) admit(conn *wire.Conn, join *wire.Join) *connection {
	c := &connection{conn: conn, outbox: outbox{conn: conn, unsent: &s.pool.Unsent}, isWrapper: join == nil, seats: map[int]*client{},
		drained: make(chan struct{}), kills: process.CountKills(conn.Pid)}
	_ = unix.SchedGetaffinity(conn.Pid, &c.cpus) // the daemon's own processors count in any case
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil
	}
	s.connections[c], s.served, c.process = true, true, process.Watch(conn.Pid)
	c.outbox.push(wire.Reply{Accepted: true})
	s.logRelay.add(c)
	s.seat(c, 0, join)
	return c
}

func (s *Server) seat(on *connection, number int, join *wire.Join) {
	c := &client{connection: on, Seat: launch.Seat{Ticket: rand.Uint64(), Join: join, Pid: on.conn.Pid}, number: number}
	if first := on.seats[0]; first != nil {
		c.Parent = &first.Seat
	}
	s.clients[c.Ticket], on.seats[number] = c, c
	if join == nil {
		return
	}
	if err := s.joinHeap(c); err != nil {
		c.push(wire.Reply{Refusal: s.cannot("give a rank its shared memory", err)})
		return
	}
	s.node.Join(&c.Seat)
	s.drain()
}

// seatSubgroup takes a rank's further Join.
func (s *Server) seatSubgroup(on *connection, number int, join *wire.Join) {
	refusal := s.node.Check(join)
	switch {
	case s.closed || on.heap == nil || on.heap.job != join.Job || join.Subgroup == nil || on.seats[number] != nil:
		refusal = "only a rank that is in a group can make a subgroup"
	case len(on.seats) >= maxSeats:
		refusal = fmt.Sprintf("a rank can be in at most %d groups; close some", maxSeats)
	}
	if refusal == "" {
		s.seat(on, number, join)
	} else {
		on.outbox.push(wire.Reply{Seat: number, Refusal: refusal})
	}
}

func (s *Server) handle(on *connection, request *wire.Request) {
	switch c := on.seats[request.Seat]; {
	case request.Join != nil:
		s.seatSubgroup(on, request.Seat, request.Join)
	case request.Exited != nil:
		s.noteExit(on, request.Exited)
	case request.Secret != nil:
		s.takeSecret(request.Secret)
	case request.Whereabouts != nil:
		s.node.Located(*request.Whereabouts)
	case c == nil:
	case request.Note != nil:
		s.node.Noted(&c.Seat, request.Note)
	case request.MPI != nil:
		c.mpi = request.MPI
		c.mpi.Clean()
	case request.Enrol != nil:
		s.node.Enrol(&c.Seat, request.Enrol)
	case request.Task != nil:
		s.node.Reported(&c.Seat, *request.Task)
	case request.Loaded != nil:
		s.node.Loaded(&c.Seat, request.Loaded)
	case request.Withdraw:
		s.node.Withdraw(&c.Seat)
	case request.Leave != nil:
		s.part(c, goodbye)
		isLast := len(on.seats) == 0
		go func() {
			s.settle(request.Leave.Launch)
			if isLast {
				s.logRelay.remove(on)
			}
			c.push(wire.Reply{Settled: true})
		}()
	case request.Label != "" || request.Role != "":
		c.Describe(wire.Name(request.Label), wire.Name(request.Role))
	case c.Group != nil && c.Group.Layout.Epoch == request.Epoch:
		resources(c.Group).handle(c, request)
	}
}

func (g *group) handle(c *client, request *wire.Request) {
	switch {
	case request.Raise != nil:
		g.tell(func() { g.Machine.Raised(c.Local, *request.Raise) })
	case request.Relay != nil:
		g.tell(func() { g.Machine.Relay(c.Local, *request.Relay) })
	case request.Link != nil && g.path != nil:
		g.path.Ask(c.Local, *request.Link)
	case request.Route != nil && g.path != nil:
		g.path.Routed(c.Local, *request.Route)
	case request.Broken != nil && g.path != nil:
		g.tell(func() { g.broken(c.Local, *request.Broken) })
	case request.Recover != nil:
		g.tell(func() { g.Machine.Recover(c.Local, request.Recover.Admit) })
	}
}

// inspect sees a death although a forked child still holds the socket.
func (c *connection) inspect() {
	state := c.process.State()
	if state == process.Exited {
		c.conn.StopReading()
	}
	c.stopped.Store(state == process.Stopped)
}
