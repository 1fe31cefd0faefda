package mesh

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"time"

	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/internal/netaddr"
	"github.com/ringd/ringd/internal/wire"
)

// lastWordsWait bounds how long a report of Gone waits for the peer's last messages to be handled.
const lastWordsWait = 200 * time.Millisecond

// watcher is one owner's list of watched daemons. Its links are guarded by mesh.mu.
type watcher struct {
	report func(wire.Node, liveness.State)
	links  map[uint64]*link
}

// Watch replaces the nodes that an owner watches. It keeps a link open to each, and reports each change of state, in
// order and under no lock. A node is presumed alive at first. A report that has begun may outlast the watch.
func (m *Mesh) Watch(owner any, nodes []wire.Node, report func(wire.Node, liveness.State)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.ctx.Err() != nil {
		return
	}
	w := cmp.Or(m.watchers[owner], &watcher{report: report})
	dropped := w.links
	w.links, m.watchers[owner] = map[uint64]*link{}, w
	for _, node := range nodes {
		l := cmp.Or(dropped[node.Boot], w.links[node.Boot])
		if l == nil {
			l = m.linkTo(node)
			l.watchers[w] = true
			if l.state != liveness.Alive {
				l.reportTo(w, l.state)
			}
		}
		w.links[node.Boot] = l
		delete(dropped, node.Boot)
	}
	for _, l := range dropped {
		delete(l.watchers, w)
	}
	if len(nodes) == 0 {
		delete(m.watchers, owner)
	}
}

// Forgive starts a node's time afresh, for one that others have just heard from. Its watchers are not told.
func (m *Mesh) Forgive(node wire.Node) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if l := m.links[node.Boot]; l != nil && l.state != liveness.Gone {
		l.state, l.heard = liveness.Alive, l.clock.Now()
	}
}

// AddressOf returns the IP address at which a program on this node can reach another, or "". It prefers one that is
// known to work from here, since torch tries no other.
func (m *Mesh) AddressOf(node wire.Node) string {
	if len(node.Addrs) == 0 {
		return ""
	}
	address := node.Addrs[0]
	m.mu.Lock()
	defer m.mu.Unlock()
	if l := m.links[node.Boot]; l != nil && l.session != nil {
		address = l.session.conn.RemoteAddr().String()
	}
	host, _, _ := net.SplitHostPort(address) // a bad one leaves none
	return host
}

// Probe dials the node afresh, and returns Alive, Gone, or Silent if ctx ends first.
func (m *Mesh) Probe(ctx context.Context, node wire.Node) liveness.State {
	if node.Boot == m.self.Boot {
		return liveness.Alive
	}
	conn, err := m.reach(netaddr.WithSmallSegments(ctx), node, purposeProbe)
	switch {
	case err == nil:
		discard(conn)
		return liveness.Alive
	case IsGone(err):
		return liveness.Gone
	}
	return liveness.Silent
}

// TakesLargePackets reports whether a new connection carries some to the node before ctx ends.
func (m *Mesh) TakesLargePackets(ctx context.Context, node wire.Node) bool {
	// padding fills several jumbo frames. The node hangs up once it has read it all.
	const padding = 32 << 10
	conn, err := m.dial(ctx, node, append([]byte{purposeProbe}, make([]byte, padding)...)...)
	if err != nil {
		return false
	}
	defer discard(conn)
	defer context.AfterFunc(ctx, func() { discard(conn) })()
	_, err = conn.Read(make([]byte, 1))
	return errors.Is(err, io.EOF)
}

// The methods below need mesh.mu.

func (l *link) setState(state liveness.State) {
	if l.state == state {
		return
	}
	l.state = state
	if box := l.mesh.inboxes[l.peer.Boot]; state == liveness.Gone && box != nil && len(l.watchers) > 0 {
		l.inTurn(func() { l.mesh.await(lastWordsWait, func() bool { return box.connections.Load() == 0 }) })
	}
	l.report(state)
}

func (l *link) report(state liveness.State) {
	for w := range l.watchers {
		l.reportTo(w, state)
	}
}

func (l *link) reportTo(w *watcher, state liveness.State) {
	l.inTurn(func() {
		l.mesh.mu.Lock()
		isWatching := l.watchers[w]
		l.mesh.mu.Unlock()
		if isWatching && l.mesh.ctx.Err() == nil {
			w.report(l.peer, state)
		}
	})
}

// inTurn runs a task under no lock, once those before it have run.
func (l *link) inTurn(task func()) {
	before, done := l.reported, make(chan struct{})
	l.reported = done
	go func() {
		defer close(done)
		if before != nil {
			<-before
		}
		task()
	}()
}
