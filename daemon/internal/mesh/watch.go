package mesh

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

// Verdict is what this daemon can tell about a peer.
type Verdict int

const (
	// Alive means that it answers, again after a broken connection or a verdict of Silent or Blocked.
	Alive Verdict = iota
	// Gone means that a redial was refused or met another daemon. It is a watch's last verdict.
	Gone
	// Silent means that neither the link, for DeadAfter of this process's running time, nor gossip answers.
	Silent
	// Blocked means that the link has been silent for as long, but gossip answers.
	Blocked
)

func (v Verdict) String() string {
	return [...]string{Alive: "alive", Gone: "gone", Silent: "silent", Blocked: "blocked"}[v]
}

// lastWordsWait bounds how long a verdict of Gone waits for the peer's last messages to be handled.
const lastWordsWait = 200 * time.Millisecond

type watcher struct {
	report  func(Verdict)
	stopped atomic.Bool
}

// Watch keeps a link to the node open, and reports each change of verdict, in order and under no
// lock. The node is presumed alive at first. A report that has begun may outlast stop.
func (m *Mesh) Watch(node wire.Node, report func(Verdict)) (stop func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if node.Boot == m.self.Boot || m.ctx.Err() != nil {
		return func() {}
	}
	l, w := m.linkTo(node), &watcher{report: report}
	l.watchers[w] = true
	if l.verdict != Alive {
		l.reportTo(w, l.verdict)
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
	if l := m.links[node.Boot]; l != nil && l.verdict != Gone {
		l.verdict, l.heard = Alive, l.clock.Now()
	}
}

// Probe dials the node afresh, and returns Alive, Gone, or Silent if ctx ends first.
func (m *Mesh) Probe(ctx context.Context, node wire.Node) Verdict {
	if node.Boot == m.self.Boot {
		return Alive
	}
	conn, err := m.reach(ctx, node, purposeProbe)
	switch {
	case err == nil:
		hangUp(conn)
		return Alive
	case isGone(err):
		return Gone
	}
	return Silent
}

// The methods below need mesh.mu.

func (l *link) setVerdict(verdict Verdict) {
	if l.verdict == verdict {
		return
	}
	l.verdict = verdict
	if box := l.mesh.inboxes[l.peer.Boot]; verdict == Gone && box != nil && len(l.watchers) > 0 {
		l.reports.push(func() { l.mesh.await(lastWordsWait, box.drained) })
	}
	l.report(verdict)
}

func (l *link) report(verdict Verdict) {
	for w := range l.watchers {
		l.reportTo(w, verdict)
	}
}

func (l *link) reportTo(w *watcher, verdict Verdict) {
	l.reports.push(func() {
		if !w.stopped.Load() && l.mesh.ctx.Err() == nil {
			w.report(verdict)
		}
	})
}
