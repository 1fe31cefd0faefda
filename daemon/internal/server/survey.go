package server

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/ringd/ringd/daemon/internal/epoch"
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

// survey collects what reports it can get in the time. Like gather, it must be called without the lock.
func (g *group) survey(within time.Duration, ofStall bool) []wire.NodeReport {
	order := surveyOrder{Within: within}
	if ofStall {
		order.Watcher = g.topology.Self + 1
	}
	g.server.locked(func() { order.Nodes = g.machine.Others() })
	return g.gather(g.ctx, order, fanOut)
}

// gather asks the first node of each share to ask the rest of it. If that node is slow to answer, the
// next takes its place, so that one frozen daemon hides no others.
func (g *group) gather(ctx context.Context, order surveyOrder, shares int) []wire.NodeReport {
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
			answered <- g.server.call(ctx, g.layout.Nodes[share[0]], question{ID: g.machine.ID(), Survey: &below}, &some) == nil && len(some) > 0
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
				keep(g.gather(ctx, surveyOrder{share[1:], order.Within / 2, order.Watcher}, 1))
			}
		})
	}
	g.server.locked(func() {
		if g.ctx.Err() == nil {
			keep([]wire.NodeReport{g.report()})
			if order.Watcher == 0 && g.path != nil {
				g.path.Gauge()
			}
		}
	})
	asking.Wait()
	return slices.SortedFunc(maps.Values(reports), func(a, b wire.NodeReport) int { return a.Node - b.Node })
}

func (s *Server) answerSurvey(ctx context.Context, from wire.Node, q *question) []wire.NodeReport {
	order := *q.Survey
	s.mu.Lock()
	g, _ := s.find(q.ID, from)
	if g != nil && order.Watcher > 0 {
		g.machine.SurveyedBy(order.Watcher - 1)
	}
	s.mu.Unlock()
	if g == nil || len(order.Nodes) >= len(g.layout.Nodes) {
		return nil
	}
	order.Nodes = slices.DeleteFunc(order.Nodes, func(node int) bool { return node < 0 || node >= len(g.layout.Nodes) })
	order.Within = min(order.Within, statusWithin)
	return g.gather(ctx, order, fanOut)
}

func (g *group) report() wire.NodeReport {
	report := wire.NodeReport{Node: g.topology.Self, Clock: shm.Now()}
	if g.path != nil {
		report.Links = g.path.Links()
	}
	for _, c := range g.clients {
		if c != nil {
			report.Ranks = append(report.Ranks, g.reportOn(c))
		}
	}
	return report
}

func (g *group) progress(local int) epoch.Progress {
	shared, c := g.window.Ranks[local], g.clients[local]
	p := epoch.Progress{Started: shared.Started.Load(), Finished: shared.Finished.Load(), Held: shared.Held.Load(),
		InMail: shared.MailKind.Load() != 0, Stopped: c != nil && c.stopped.Load(), GPU: shared.GPU.Name.String()}
	p.Moves = p.Started + p.Finished + shared.Reduced.Load() + shared.Released.Load() + shared.Packets.Load()
	return p
}

func (g *group) reportOn(c *client) wire.RankReport {
	shared := g.window.Ranks[c.local]
	report := wire.RankReport{Rank: g.topology.Ranks[g.topology.Self][c.local], Pid: c.conn.Pid, Waited: time.Duration(shared.Waited.Load())}
	report.Stalled, report.Recovering = g.machine.Stalled(c.local)
	if c.stopped.Load() {
		report.Stopped = max(g.server.now-c.stoppedSince, 1)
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
