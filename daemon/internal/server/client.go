package server

import (
	"errors"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// maxClients bounds the open connections: one per rank and group, and one per wrapper.
	maxClients = 8192
	// maxQueuedLogs bounds what a client that does not read can cost.
	maxQueuedLogs = 64
)

// client is one connection on the Unix socket: a rank of one group, or a wrapper.
type client struct {
	conn   *wire.Conn
	ticket uint64
	cpus   unix.CPUSet
	outbox outbox
	// stopped is read by the log relay, which does not take the server's lock.
	stopped atomic.Bool

	// The server's lock guards the rest.
	process      *process.Watcher
	stoppedSince time.Duration
	// join is nil for a wrapper.
	join      *wire.Join
	joinedAt  time.Duration
	heap      *heap
	heapRange int
	// A rank is in a formation, or in a group, or has been turned away and is in neither.
	formation *formation
	group     *group
	// local is the rank's index on this node, in that group.
	local int
}

func (s *Server) accept(listener *net.UnixListener) {
	open := make(chan struct{}, maxClients)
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
			s.log.Warn("cannot accept a trainer", "error", err)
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
	case request.Join == nil && !request.Hold:
		reply.Refusal = "the first request must be join, hold or status"
	default:
		if reply.Refusal = s.check(request.Join); reply.Refusal == "" {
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
	c := &client{conn: conn, ticket: rand.Uint64(), join: join, outbox: outbox{conn: conn}}
	_ = unix.SchedGetaffinity(conn.Pid, &c.cpus) // the daemon's own processors count in any case
	if !s.admit(c) {
		return
	}
	for {
		request, err := receive(conn, 0)
		if err != nil {
			s.part(c, false)
			return
		}
		if request.Leave != nil {
			s.part(c, true)
			s.settle(request.Leave.Launch)
			return
		}
		s.locked(func() { s.handle(c, request) })
	}
}

func (s *Server) admit(c *client) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return false // the client starts a new daemon
	}
	s.clients[c.ticket], s.served = c, true
	c.process, c.joinedAt = process.Watch(c.conn.Pid), s.now
	c.outbox.push(wire.Reply{Accepted: true})
	s.logRelay.add(c)
	if c.join != nil {
		s.enlist(c)
	}
	return true
}

func (s *Server) handle(c *client, request *wire.Request) {
	if request.Exited != nil {
		s.noteExit(request.Exited)
		return
	}
	g := c.group
	switch {
	case g == nil || g.layout.Epoch != request.Epoch:
	case request.Raise != nil:
		g.tell(func() { g.machine.Raised(c.local, *request.Raise) })
	case request.Link != nil && g.path != nil:
		g.path.Ask(c.local, *request.Link)
	case request.Broken != nil && g.path != nil:
		g.tell(func() { g.broken(*request.Broken) })
	case request.Recover != nil:
		g.tell(func() { g.machine.Recover(c.local, request.Recover.Admit) })
	}
}

// inspect sees a death although a forked child still holds the socket.
func (c *client) inspect(now time.Duration) {
	state := c.process.State()
	if state == process.Exited {
		c.conn.StopReading()
	}
	if !c.stopped.Swap(state == process.Stopped) {
		c.stoppedSince = now
	}
}

// outbox queues replies, so that a frozen client holds up nobody.
type outbox struct {
	conn *wire.Conn

	mu      sync.Mutex
	queue   []outgoing
	writing bool
}

type outgoing struct {
	reply wire.Reply
	files []*os.File
}

// push takes over the files.
func (o *outbox) push(reply wire.Reply, files ...*os.File) {
	reply.Version = wire.Version
	o.mu.Lock()
	defer o.mu.Unlock()
	last := len(o.queue) - 1
	switch {
	case reply.Log != "" && len(o.queue) >= maxQueuedLogs:
	case reply.View != nil && last >= 0 && o.queue[last].reply.View != nil:
		o.queue[last].reply = reply
	default:
		o.queue = append(o.queue, outgoing{reply, files})
	}
	if !o.writing {
		o.writing = true
		go o.write()
	}
}

func (o *outbox) write() {
	for {
		o.mu.Lock()
		if o.writing = len(o.queue) > 0; !o.writing {
			o.mu.Unlock()
			return
		}
		next := o.queue[0]
		o.queue = o.queue[1:]
		o.mu.Unlock()
		if o.conn.Send(next.reply, 0, next.files...) != nil {
			o.conn.StopReading()
		}
		wire.CloseFiles(next.files)
	}
}
