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
	// Launch asks about all groups of the launch, and Gauged has their links sampled.
	Launch bool `msgpack:"launch"`
	Gauged bool `msgpack:"gauged"`
}

// nodePart is one node's answer. Each of its groups has that node's report.
type nodePart struct {
	Node    int                `msgpack:"node"`
	Groups  []wire.GroupStatus `msgpack:"groups"`
	Joining []wire.Joining     `msgpack:"joining"`
}

// survey collects what reports it can get in the time. Like gather, it must be called without the lock.
func (g *group) survey(within time.Duration, ofStall bool) (reports []wire.NodeReport) {
	order := surveyOrder{Within: within}
	if ofStall {
		order.Watcher = g.Topology.Self + 1
	}
	g.server.locked(func() { order.Nodes = g.Machine.Others() })
	for _, part := range g.server.gather(g.ctx, g.Machine, order, fanOut) {
		for _, group := range part.Groups {
			reports = append(reports, group.Reports...)
		}
	}
	return reports
}

// gather asks the first node of each share to ask the rest of it. If that node is slow to answer, the
// next takes its place, so that one frozen daemon hides no others. The nodes are those of an epoch, which may have ended.
func (s *Server) gather(ctx context.Context, base *epoch.Machine, order surveyOrder, shares int) []nodePart {
	ctx, cancel := context.WithTimeout(ctx, order.Within)
	defer cancel()
	var mu sync.Mutex
	parts := map[int]nodePart{}
	keep := func(some ...nodePart) {
		mu.Lock()
		defer mu.Unlock()
		for _, part := range some {
			parts[part.Node] = part
		}
	}
	narrowed := func(nodes []int, within time.Duration) *surveyOrder {
		return &surveyOrder{nodes, within, order.Watcher, order.Launch, order.Gauged}
	}
	var asking sync.WaitGroup
	for share := range slices.Chunk(order.Nodes, max((len(order.Nodes)+shares-1)/shares, 1)) {
		answered := make(chan bool, 1)
		asking.Go(func() {
			var some []nodePart
			q := question{ID: base.ID(), Survey: narrowed(share[1:], order.Within*3/4)}
			answered <- s.call(ctx, base.Layout.Nodes[share[0]], q, &some) == nil && len(some) > 0
			keep(some...)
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
				keep(s.gather(ctx, base, *narrowed(share[1:], order.Within/2), 1)...)
			}
		})
	}
	s.locked(func() {
		var own nodePart
		if order.Launch {
			own = s.launchPart(base.Layout.Job, len(base.Layout.Nodes), order.Gauged)
		} else if g := s.node.Group(base.ID()); g != nil {
			own.Groups = []wire.GroupStatus{{Reports: []wire.NodeReport{resources(g).report(false)}}}
		}
		own.Node = base.Topology.Self
		keep(own)
	})
	asking.Wait()
	return slices.SortedFunc(maps.Values(parts), func(a, b nodePart) int { return a.Node - b.Node })
}

func (s *Server) answerSurvey(ctx context.Context, from wire.Node, q *question) []nodePart {
	order := *q.Survey
	s.mu.Lock()
	base := s.node.Ended(q.ID)
	if g, _ := s.node.GroupWith(q.ID, from); g != nil {
		if base = g.Machine; order.Watcher > 0 {
			base.SurveyedBy(order.Watcher - 1)
		}
	}
	s.mu.Unlock()
	if base == nil || len(order.Nodes) >= len(base.Layout.Nodes) {
		return nil
	}
	order.Nodes = slices.DeleteFunc(order.Nodes, func(node int) bool { return node < 0 || node >= len(base.Layout.Nodes) })
	order.Within = min(order.Within, statusWithin)
	return s.gather(ctx, base, order, fanOut)
}

func (g *group) report(gauged bool) wire.NodeReport {
	report := wire.NodeReport{Node: g.Topology.Self, Clock: shm.Now()}
	if g.path != nil {
		report.Links = g.path.Links()
		inUse := func(l wire.LinkReport) bool { return l.Undelivered > 0 || l.Quiet < statusWithin }
		if gauged && (g.Layout.Name == "" || slices.ContainsFunc(report.Links, inUse)) {
			g.path.Gauge()
		}
	}
	for _, c := range g.server.clientsOf(g.Seats) {
		report.Ranks = append(report.Ranks, g.reportOn(c))
	}
	return report
}

func (g *group) progress(local int) epoch.Progress {
	shared, seat := g.window.Ranks[local], g.Seats[local]
	p := epoch.Progress{Started: shared.Started.Load(), Finished: shared.Finished.Load(), Held: shared.Held.Load(), Made: shared.Made.Load(), InBackend: shared.InBackend.Load() != 0,
		InMail: shared.MailKind.Load()|shared.InBackend.Load() != 0, Stopped: seat != nil && g.server.clients[seat.Ticket].stopped.Load(), Naps: shared.Naps.Load(), GPU: shared.GPU.Name.String()}
	p.Moves = p.Started + p.Finished + shared.Reduced.Load() + shared.Released.Load() + shared.Packets.Load()
	return p
}

func (g *group) reportOn(c *client) wire.RankReport {
	shared := g.window.Ranks[c.Local]
	report := wire.RankReport{Rank: g.Topology.Ranks[g.Topology.Self][c.Local], Pid: c.conn.Pid, Waited: time.Duration(shared.Waited.Load())}
	report.Stalled, report.Recovering = g.Machine.Stalled(c.Local)
	if report.Inert = g.Machine.Inert(c.Local); g.Machine.Napping(c.Local) {
		report.Awaits = wire.Awaits(shared.Awaits.Load())
	}
	// Calls that are compared behind their launch hold the program up in the backend.
	inBackend := wire.Awaits(shared.InBackend.Load()) & (wire.AwaitsCollective | wire.AwaitsMail)
	report.Awaits, report.InBackend = report.Awaits|inBackend, inBackend != 0
	report.Uncounted = shared.Made.Load() == wire.Uncounted
	if c.stopped.Load() {
		report.Stopped = max(g.server.now-c.stoppedSince, 1)
	}
	// A running rank may overwrite its history as it is read, and half a signature would look like a mismatch.
	report.Finished = shared.Finished.Load()
	started := shared.Started.Load()
	last, pending := shared.Recent[(report.Finished-1)%shm.History], shared.Recent[report.Finished%shm.History]
	shm.LoadFence()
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
