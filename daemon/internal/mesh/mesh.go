// Package mesh is how the daemons of a job find, reach and watch each other.
//
// Gossip (gossip.go, seek.go, directory.go) says who is where and who leads what. Messages, calls
// and heartbeats travel on control links: each daemon dials its own link to a peer (link.go) and
// serves the links that peers dialled (inbound.go), so two daemons never compete for a connection.
//
// Only a link's heartbeat decides that a daemon is lost (supervise.go). memberlist's own probes are far slower, go to
// random members, and only retire a dead daemon's claims. Package restart says why its leases need beats of their own.
package mesh

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/internal/netaddr"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
	"github.com/ringd/ringd/transport"
)

const (
	// closeGrace is how long Close waits for what only a peer or a handler can finish.
	closeGrace = 250 * time.Millisecond
	// patienceForRails leaves a dial the time to pass a dead rail over, before its link counts as stuck.
	patienceForRails = 5 * time.Second
	pollPeriod       = 2 * time.Millisecond
)

// The first byte of a connection's greeting says what it is for.
const (
	purposeControl byte = iota + 1
	purposeGossip
	purposeStream // the label follows
	purposeProbe
	purposeVisit // a note follows
)

// errClosed is returned by whatever Close interrupts or precedes.
var errClosed = errors.New("the daemon is shutting down")

// Config describes a daemon's place in its job. The handlers may run before Open returns.
type Config struct {
	JobID  string
	Secret []byte
	// Boot is as in wire.Node.
	Boot uint64
	// Seeds are "host", which means the job's derived ports, or "host:port".
	Seeds             []string
	Host, Interface   string
	PortLow, PortHigh int
	Encrypt           settings.Switch
	RDMA              bool
	DeadAfter         time.Duration
	// Nodes scales the gossip timers; 0 if unknown.
	Nodes int
	// JoinAtOnce is for a daemon that others must soon know of, however large the job.
	JoinAtOnce bool
	Log        *slog.Logger

	// Alias, if set, returns another name or an address for a seed that does not resolve, or nothing.
	Alias func(ctx context.Context, host string) string

	// OnMessage runs for one message at a time per sender, in the order sent. It holds up the sender's link meanwhile.
	OnMessage func(from wire.Node, payload []byte)
	// OnCall has a goroutine of its own. ctx ends when the caller gives up or its link closes.
	OnCall func(ctx context.Context, from wire.Node, payload []byte) []byte
	// OnStream has a goroutine of its own, and owns conn.
	OnStream func(from wire.Node, label []byte, conn net.Conn)
}

// Mesh is one daemon's view of the others. It is safe for concurrent use.
type Mesh struct {
	config    Config
	self      wire.Node
	sockets   *sockets
	endpoint  *transport.Endpoint
	directory *directory
	gossip    *gossip
	seeker    *seeker
	troubles  troubles
	opened    time.Time
	// sayEncrypted gives a daemon one line about it, however many links there are.
	sayEncrypted sync.Once

	ctx       context.Context // ends in Close
	cancel    context.CancelFunc
	closeOnce sync.Once

	mu       sync.Mutex // also guards the shared fields of every link and inbox
	links    map[uint64]*link
	watchers map[any]*watcher // by owner
	inboxes  map[uint64]*inbox
	lastID   uint64 // numbers messages and calls, across all links and their lifetimes
	handling int    // calls from peers that are not answered yet
}

// Open starts listening and looking for the seeds, and returns without waiting for any peer.
func Open(config Config) (*Mesh, error) {
	seeds, err := parseSeeds(config.Seeds)
	if err != nil {
		return nil, err
	}
	sockets, err := listen(config, seeds)
	if err != nil {
		return nil, err
	}
	m := &Mesh{config: config, opened: time.Now(), sockets: sockets, links: map[uint64]*link{}, watchers: map[any]*watcher{}, inboxes: map[uint64]*inbox{}}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	if err := m.start(seeds); err != nil {
		m.cancel()
		sockets.close()
		return nil, err
	}
	return m, nil
}

func (m *Mesh) start(seeds []seed) (err error) {
	m.self, err = fitNode(wire.Node{Boot: m.config.Boot, Host: m.config.Host, Addrs: m.sockets.offered(),
		Machine: machine(), Rails: netaddr.Rails(m.sockets.addrs), RDMA: m.config.RDMA})
	if err != nil {
		return err
	}
	m.endpoint, err = transport.NewEndpoint(transport.Config{
		JobID: m.config.JobID, Secret: m.config.Secret, Encrypt: m.config.Encrypt, Self: m.self, Rejected: m.troubles.noteRejection,
		AnyNetwork: m.config.Interface == "",
	})
	if err != nil {
		return err
	}
	m.directory = newDirectory(m.self)
	m.gossip, err = startGossip(m)
	if err != nil {
		return fmt.Errorf("cannot start gossip: %w", err)
	}
	m.seeker = newSeeker(m, seeds)
	go m.endpoint.Serve(m.sockets.tcp, m.accept)
	go m.seeker.run()
	return nil
}

// Self returns this daemon.
func (m *Mesh) Self() wire.Node { return m.self }

func (m *Mesh) accept(conn *transport.Conn) {
	m.directory.setGone(conn.Peer.Boot, false)
	if len(conn.Greeting) == 0 || m.ctx.Err() != nil {
		discard(conn)
		return
	}
	switch conn.Greeting[0] {
	case purposeControl:
		m.serveLink(conn)
	case purposeGossip:
		m.gossip.carrier.accept(conn)
	case purposeVisit:
		m.gossip.answerVisit(conn)
	case purposeStream:
		m.config.OnStream(conn.Peer, conn.Greeting[1:], conn)
	default:
		discard(conn)
	}
}

// dial keeps trying until ctx ends or the node is gone, and tells the directory what it learnt.
func (m *Mesh) dial(ctx context.Context, to wire.Node, greeting ...byte) (*transport.Conn, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(m.ctx, cancel)()
	conn, err := m.endpoint.Dial(ctx, to, greeting)
	if errors.Is(err, transport.ErrWrongSecret) {
		m.troubles.wrongSecret.Store(true)
	}
	switch {
	case err == nil:
		m.directory.setGone(conn.Peer.Boot, false)
	case m.ctx.Err() != nil:
		return nil, errClosed
	case IsGone(err):
		m.directory.setGone(to.Boot, true)
	}
	return conn, err
}

// reach is dial for the daemon's own traffic, whose failures are worth showing to the user.
func (m *Mesh) reach(ctx context.Context, to wire.Node, greeting ...byte) (*transport.Conn, error) {
	if to.Boot == 0 {
		return nil, fmt.Errorf("cannot reach %s: its boot id is unknown", hostOf(to))
	}
	conn, err := m.dial(ctx, to, greeting...)
	if err != nil {
		m.troubles.note(hostOf(to), err)
		return nil, fmt.Errorf("cannot reach %s: %w", hostOf(to), err)
	}
	m.troubles.forget(hostOf(to))
	return conn, nil
}

// linked returns up to count of the daemons that this one has a link to.
func (m *Mesh) linked(count int) (nodes []wire.Node) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, l := range m.links {
		if len(nodes) < count && l.state == liveness.Alive {
			nodes = append(nodes, l.peer)
		}
	}
	return nodes
}

// IsGone reports whether an error shows that the daemon has died or exited.
func IsGone(err error) bool {
	failure, ok := errors.AsType[*transport.DialError](err)
	return ok && failure.Gone
}

// Stream returns a fresh connection, whose other end goes to the node's OnStream. It rides out
// outages until ctx ends, and fails at once if the node is gone. It first tries one of the node's rails.
func (m *Mesh) Stream(ctx context.Context, to wire.Node, rail int, label []byte) (net.Conn, error) {
	if rails := min(len(to.Rails), len(m.self.Rails)); rails > 1 && m.config.DeadAfter >= patienceForRails {
		to.First = 1 + to.Rails[rail%rails]
	}
	conn, err := m.reach(ctx, to, append([]byte{purposeStream}, label...)...)
	if err != nil {
		return nil, err
	}
	if conn.IsEncrypted() && m.config.Encrypt != settings.On {
		m.sayEncrypted.Do(func() {
			m.config.Log.Warn(fmt.Sprintf("ringd encrypts its links to %s (%v), since they pass a router at a public address; "+
				"--encrypt=false is faster on a network that you trust", hostOf(to), conn.RemoteAddr()))
		})
	}
	return conn, nil
}

// Close delivers queued messages, says goodbye and stops listening, all within linger. A peer that
// has been written to but is frozen delays it by closeGrace at most. Lanes stay open.
func (m *Mesh) Close(linger time.Duration) {
	m.closeOnce.Do(func() {
		deadline := time.Now().Add(linger)
		m.await(linger, func() bool { return !m.owes((*link).unwritten) })
		m.await(min(time.Until(deadline), closeGrace), func() bool { return !m.owes((*link).unacknowledged) && m.handling == 0 })
		m.gossip.sayGoodbye()
		// The listener goes first, so that a peer whose link breaks finds its redial refused.
		m.sockets.close()
		m.cancel()
		m.gossip.stop()
	})
}

func (m *Mesh) owes(debt func(*link) bool) bool {
	for _, l := range m.links {
		if l.state == liveness.Alive && debt(l) {
			return true
		}
	}
	return false
}

// await polls a condition under the lock. It serves only short waits at the end of a daemon's life.
func (m *Mesh) await(limit time.Duration, done func() bool) {
	for deadline := time.Now().Add(limit); time.Now().Before(deadline); time.Sleep(pollPeriod) {
		m.mu.Lock()
		finished := done()
		m.mu.Unlock()
		if finished {
			return
		}
	}
}

// discard closes a socket that owes nobody anything, so that a failure to close has no consequence.
func discard(socket io.Closer) { _ = socket.Close() }

// signal wakes the reader of a channel with room for one.
func signal(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}
