package mesh

import (
	"context"
	"errors"
	"io"
	"sync/atomic"
	"time"

	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/internal/netaddr"
	"github.com/ringd/ringd/internal/wire"
)

// lastWordsWait bounds how long a report of Gone waits for the peer's last messages to be handled.
const lastWordsWait = 200 * time.Millisecond

type watcher struct {
	report  func(liveness.State)
	stopped atomic.Bool
}

// Watch keeps a link to the node open, and reports each change of state, in order and under no
// lock. The node is presumed alive at first. A report that has begun may outlast stop.
func (m *Mesh) Watch(node wire.Node, report func(liveness.State)) (stop func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if node.Boot == m.self.Boot || m.ctx.Err() != nil {
		return func() {}
	}
	l, w := m.linkTo(node), &watcher{report: report}
	l.watchers[w] = true
	if l.state != liveness.Alive {
		l.reportTo(w, l.state)
	}
	return func() {
		w.stopped.Store(true)
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(l.watchers, w)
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

// Reached returns the node's address to which a link is open, or nothing.
func (m *Mesh) Reached(node wire.Node) string {
	m.mu.Lock()
	defer m.mu.Unlock()
	if l := m.links[node.Boot]; l != nil && l.session != nil {
		return l.session.conn.RemoteAddr().String()
	}
	return ""
}

// Probe dials the node afresh, and returns Alive, Gone, or Silent if ctx ends first.
func (m *Mesh) Probe(ctx context.Context, node wire.Node) liveness.State {
	if node.Boot == m.self.Boot {
		return liveness.Alive
	}
	conn, err := m.reach(netaddr.WithSmallSegments(ctx), node, purposeProbe)
	switch {
	case err == nil:
		hangUp(conn)
		return liveness.Alive
	case isGone(err):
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
	defer hangUp(conn)
	defer context.AfterFunc(ctx, func() { hangUp(conn) })()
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
		l.reports.push(func() { l.mesh.await(lastWordsWait, box.drained) })
	}
	l.report(state)
}

func (l *link) report(state liveness.State) {
	for w := range l.watchers {
		l.reportTo(w, state)
	}
}

func (l *link) reportTo(w *watcher, state liveness.State) {
	l.reports.push(func() {
		if !w.stopped.Load() && l.mesh.ctx.Err() == nil {
			w.report(state)
		}
	})
}
