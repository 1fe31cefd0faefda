package server

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// fanOut bounds the nodes that one node asks.
	fanOut       = 8
	statusWithin = time.Second
	// leastWithin is the shortest time that is worth a new connection.
	leastWithin = 50 * time.Millisecond
)

// surveyOrder asks a node for its own report and those of some others.
type surveyOrder struct {
	Nodes  []int         `msgpack:"nodes"`
	Within time.Duration `msgpack:"within"`
	// Watcher is the node that is following a stall, plus one, or zero if this is no such survey.
	Watcher int `msgpack:"watcher"`
}

// survey collects what reports it can get in the time. It must be called without the lock.
func (e *epoch) survey(within time.Duration) *wire.GroupStatus {
	return e.surveyFor(surveyOrder{Within: within})
}

func (e *epoch) surveyFor(order surveyOrder) *wire.GroupStatus {
	e.locked(func() {
		for node := range e.layout.Nodes {
			if node != e.node && !e.gone(node) {
				order.Nodes = append(order.Nodes, node)
			}
		}
	})
	reports := e.gather(e.ctx, order, fanOut)
	e.mu.Lock()
	defer e.mu.Unlock()
	return &wire.GroupStatus{Layout: *e.layout, Faults: e.state.Faults, Left: e.state.Left, Reports: reports}
}

// gather asks the first node of each share to ask the rest of it. If that node is slow to answer, the
// next takes its place, so that one frozen daemon hides no others.
func (e *epoch) gather(ctx context.Context, order surveyOrder, shares int) []wire.NodeReport {
	ctx, cancel := context.WithTimeout(ctx, order.Within)
	defer cancel()
	var mu sync.Mutex
	reports := map[int]wire.NodeReport{}
	keep := func(some []wire.NodeReport) {
		mu.Lock()
		defer mu.Unlock()
		for _, report := range some {
			reports[report.Node] = report
		}
	}
	var asking sync.WaitGroup
	for share := range slices.Chunk(order.Nodes, max((len(order.Nodes)+shares-1)/shares, 1)) {
		answered := make(chan bool, 1)
		asking.Go(func() {
			var some []wire.NodeReport
			below := surveyOrder{share[1:], order.Within * 3 / 4, order.Watcher}
			answered <- e.call(ctx, e.layout.Nodes[share[0]], question{ID: e.id(), Survey: &below}, &some) == nil && len(some) > 0
			keep(some)
		})
		asking.Go(func() {
			select {
			case ok := <-answered:
				if ok {
					return
				}
			case <-time.After(order.Within / 2):
			}
			if len(share) > 1 && order.Within >= 2*leastWithin && ctx.Err() == nil {
				keep(e.gather(ctx, surveyOrder{share[1:], order.Within / 2, order.Watcher}, 1))
			}
		})
	}
	e.locked(func() {
		if e.ctx.Err() == nil {
			keep([]wire.NodeReport{e.report()})
			if order.Watcher == 0 && e.path != nil {
				e.path.Gauge()
			}
		}
	})
	asking.Wait()
	return slices.SortedFunc(maps.Values(reports), func(a, b wire.NodeReport) int { return a.Node - b.Node })
}

func (s *Server) answerSurvey(ctx context.Context, from wire.Node, q *question) []wire.NodeReport {
	order := *q.Survey
	s.mu.Lock()
	e, _ := s.find(q.ID, from)
	if e != nil && order.Watcher > 0 && order.Watcher-1 < e.node {
		e.surveyAt = s.now + 2*e.surveyPeriod() + e.holdBack() // a lower node is on it
	}
	s.mu.Unlock()
	if e == nil || len(order.Nodes) >= len(e.layout.Nodes) {
		return nil
	}
	order.Nodes = slices.DeleteFunc(order.Nodes, func(node int) bool { return node < 0 || node >= len(e.layout.Nodes) })
	order.Within = min(order.Within, statusWithin)
	return e.gather(ctx, order, fanOut)
}

func (e *epoch) report() wire.NodeReport {
	report := wire.NodeReport{Node: e.node, Clock: shm.Now()}
	if e.path != nil {
		report.Links = e.path.Links()
	}
	for _, m := range e.members {
		if m.client != nil {
			report.Ranks = append(report.Ranks, e.reportOn(m))
		}
	}
	return report
}

func (e *epoch) reportOn(m *member) wire.RankReport {
	shared := e.window.Ranks[m.local]
	e.followRank(m)
	report := wire.RankReport{Rank: m.rank, Pid: m.client.conn.Pid, Recovering: m.recovering, Stalled: e.now - m.stalledSince,
		Waited: time.Duration(shared.Waited.Load())}
	if m.client.stopped.Load() {
		report.Stopped = max(e.now-m.client.stoppedSince, 1)
	}
	// A running rank may overwrite its history as it is read, and half a signature would look like a mismatch.
	report.Finished = shared.Finished.Load()
	started := shared.Started.Load()
	last, pending := shared.Recent[(report.Finished-1)%shm.History], shared.Recent[report.Finished%shm.History]
	if shared.Started.Load()-report.Finished >= shm.History-1 {
		report.Finished = shared.Finished.Load()
		return report
	}
	if report.Finished > 0 {
		report.Last = &last
	}
	if started > report.Finished {
		report.Pending = &pending
	}
	if kind := shared.MailKind.Load(); kind != 0 {
		report.Mail, report.MailTag = &plan.Signature{Kind: plan.Kind(kind), Root: int32(shared.MailPartner.Load())}, shared.MailTag.Load()
	}
	return report
}
