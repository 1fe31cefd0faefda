package mesh

import (
	"bufio"
	"fmt"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/daemon/internal/uptime"
	"github.com/ringd/ringd/internal/wire"
	"github.com/ringd/ringd/transport"
)

// link is this daemon's control link to one peer. It outlives its connections: messages stay queued
// until the peer acknowledges them, and are repeated on the next connection.
type link struct {
	mesh  *Mesh
	peer  wire.Node
	beat  time.Duration
	clock *uptime.Clock

	// Guarded by mesh.mu.
	session  *session // nil between connections
	unsent   []frame
	unacked  []frame // messages only
	queued   int     // the cost of the messages and calls in both
	calls    map[uint64]*call
	watchers map[*watcher]bool
	reported chan struct{} // closed when the newest report has been made
	state    liveness.State
	dialErr  error
	used     time.Time
	heard    time.Duration // on clock: the last byte or handshake
}

// session is one connection of a link.
type session struct {
	conn   *transport.Conn
	wake   chan struct{} // there is something to write
	broken chan error    // has room for the reader's and the writer's error
	ended  chan struct{}

	// Guarded by mesh.mu.
	heard   time.Duration // on the link's clock: the last byte
	writing bool
	strikes int // fresh connections that succeeded while this one was stalled
}

// linkTo finds or starts a link. The caller holds m.mu.
func (m *Mesh) linkTo(peer wire.Node) *link {
	l := m.links[peer.Boot]
	if l == nil {
		beat := m.beat()
		l = &link{
			mesh: m, peer: peer, beat: beat, clock: uptime.New(2 * beat),
			calls: map[uint64]*call{}, watchers: map[*watcher]bool{}, state: liveness.Alive,
		}
		m.links[peer.Boot] = l
		go l.supervise()
	}
	l.used = time.Now()
	return l
}

// The methods from here to attach need mesh.mu.

func (l *link) enqueue(f frame) error {
	if err := wire.CheckSize(len(f.payload)); err != nil {
		return err
	}
	if l.queued+f.cost() > maxQueued {
		return fmt.Errorf("more than %d MiB of control messages are waiting for it", maxQueued>>20)
	}
	l.queued += f.cost()
	l.unsent = append(l.unsent, f)
	if l.session != nil {
		signal(l.session.wake)
	}
	return nil
}

// enqueueControl queues a frame that means something on the current connection only.
func (l *link) enqueueControl(f frame) {
	if l.session != nil {
		l.unsent = append(l.unsent, f)
		signal(l.session.wake)
	}
}

func (l *link) unwritten() bool {
	return slices.ContainsFunc(l.unsent, func(f frame) bool { return f.kind == frameMessage }) ||
		l.unacknowledged() && l.session != nil && l.session.writing
}

func (l *link) unacknowledged() bool { return len(l.unacked) > 0 }

func (l *link) hasSentCalls() bool {
	for _, c := range l.calls {
		if c.sent {
			return true
		}
	}
	return false
}

func (l *link) finishCall(id uint64, result callResult) {
	if c := l.calls[id]; c != nil {
		delete(l.calls, id)
		c.result <- result
		l.used = time.Now()
	}
}

// detach ends the current connection, if any, and fails the calls that were sent on it.
func (l *link) detach(cause error) {
	if l.session == nil {
		return
	}
	close(l.session.ended)
	discard(l.session.conn)
	l.session = nil
	l.unsent = slices.DeleteFunc(slices.Concat(l.unacked, l.unsent), func(f frame) bool { return f.kind == frameCancel || f.kind == framePing })
	l.unacked = nil
	for id, c := range l.calls {
		if c.sent {
			l.finishCall(id, callResult{err: fmt.Errorf("the control link to %s broke: %w", hostOf(l.peer), cause)})
		}
	}
}

func (l *link) attach(conn *transport.Conn) {
	s := &session{conn: conn, wake: make(chan struct{}, 1), broken: make(chan error, 2), ended: make(chan struct{}), heard: l.heard}
	l.session = s
	go func() { s.broken <- l.write(s) }()
	go func() {
		s.broken <- readFrames(conn, func() { l.hear(s) }, func(f frame) error { return l.receive(s, f) })
	}()
}

func (l *link) write(s *session) error {
	stream := bufio.NewWriter(s.conn)
	for {
		batch := l.takeUnsent(s)
		if len(batch) == 0 {
			select {
			case <-s.wake:
				continue
			case <-s.ended:
				return nil
			}
		}
		for _, f := range batch {
			if _, err := stream.Write(f.appendTo(stream.AvailableBuffer())); err != nil {
				return err
			}
		}
		if err := stream.Flush(); err != nil {
			return err
		}
	}
}

func (l *link) takeUnsent(s *session) []frame {
	l.mesh.mu.Lock()
	defer l.mesh.mu.Unlock()
	if l.session != s {
		return nil
	}
	batch := l.unsent
	l.unsent, s.writing = nil, len(batch) > 0
	for _, f := range batch {
		switch f.kind {
		case frameMessage:
			l.unacked = append(l.unacked, f)
		case frameCall:
			l.calls[f.id].sent = true
			l.queued -= f.cost()
		}
	}
	return batch
}

func (l *link) hear(s *session) {
	l.mesh.mu.Lock()
	defer l.mesh.mu.Unlock()
	if l.session == s {
		l.heard = l.clock.Now()
		s.heard, s.strikes = l.heard, 0
		l.setState(liveness.Alive)
	}
}

func (l *link) receive(s *session, f frame) error {
	l.mesh.mu.Lock()
	defer l.mesh.mu.Unlock()
	if l.session != s {
		return nil
	}
	switch c := l.calls[f.id]; {
	case f.kind == frameAck:
		for len(l.unacked) > 0 && l.unacked[0].id <= f.id {
			l.queued -= l.unacked[0].cost()
			l.unacked[0] = frame{}
			l.unacked = l.unacked[1:]
		}
	case f.kind != frameReply && f.kind != frameRefusal, c != nil && !c.sent:
		return fmt.Errorf("unexpected control frame of kind %d", f.kind)
	case f.kind == frameReply:
		l.finishCall(f.id, callResult{reply: f.payload})
	default:
		l.finishCall(f.id, callResult{err: fmt.Errorf("%s refused a call: %.200s", hostOf(l.peer), wire.Printable(string(f.payload)))})
	}
	return nil
}
