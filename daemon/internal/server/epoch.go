package server

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// tell gives the machine an event, and carries out what follows. The caller holds the server's lock.
func (g *group) tell(event func()) {
	g.Tell(func(*epoch.Machine) { event() })
	g.server.drain()
}

// tellUnlocked is tell for a caller that does not hold the lock.
func (g *group) tellUnlocked(event func()) { g.server.locked(func() { g.tell(event) }) }

// perform leaves out the actions that package launch has carried out in full.
func (g *group) perform(action epoch.Action) {
	s := g.server
	switch a := action.(type) {
	case epoch.Send:
		s.post(a.To, notice{Epoch: &a.Message})
	case epoch.Watch:
		g.watch(a.Nodes)
	case epoch.Expel:
		if g.path != nil {
			g.path.Expel(a.Local)
		}
	case epoch.Limit:
		if g.path != nil {
			g.path.Limit(a.Seq)
		}
	case epoch.Seal:
		if g.path != nil {
			g.path.Seal()
		}
	case epoch.Faulted:
		g.logFault(a.Fault)
	case epoch.Warn:
		s.log.Warn(a.Text)
	case epoch.After:
		time.AfterFunc(a.Delay, func() { g.tellUnlocked(a.Then) })
	case epoch.Survey:
		s.background(func() {
			reports := g.survey(a.Within, a.OfStall)
			g.tellUnlocked(func() { a.Then(reports) })
		})
	case epoch.Probe:
		go g.probe(a)
	case epoch.Examine:
		go g.examine(a)
	case epoch.Trace:
		go func() {
			found := s.trace(g.ctx, traceOrder{g.Layout.Job, a.Ranks})
			g.tellUnlocked(func() { a.Then(&found) })
		}()
	case epoch.Inquire:
		go func() {
			answers := g.inquireOf(g.ctx, a.Ranks, a.Call)
			g.tellUnlocked(func() { a.Then(answers) })
		}()
	case epoch.Flush:
		s.owe(func() {
			ctx, cancel := context.WithTimeout(g.ctx, a.Within)
			defer cancel()
			g.path.Flush(ctx, a.Local)
			g.tellUnlocked(a.Then)
		})
	case epoch.Resign:
		s.owe(func() { g.resign(a) })
	case epoch.Retire:
		g.retire()
	}
}

func (g *group) watch(nodes []int) {
	for node, stop := range g.watches {
		if !slices.Contains(nodes, node) {
			stop()
			delete(g.watches, node)
		}
	}
	for _, node := range nodes {
		if g.watches[node] == nil {
			g.watches[node] = g.server.mesh.Watch(g.Layout.Nodes[node], func(found liveness.State) {
				g.tellUnlocked(func() { g.Machine.Judged(node, found) })
			})
		}
	}
}

func (g *group) watchLinks(now time.Duration) {
	if g.path == nil {
		return
	}
	for _, stuck := range g.path.Watch(now, g.server.settings.DeadAfter) {
		if stuck.Port != "" {
			g.tell(func() { g.Machine.PortDown(stuck.Node, stuck.Port) })
		} else {
			g.tell(func() { g.Machine.LinkStuck(stuck.Node, stuck.Opening) })
		}
	}
}

func (g *group) probe(a epoch.Probe) {
	ctx, cancel := context.WithTimeout(g.ctx, a.Within)
	defer cancel()
	peer, theirs := g.Layout.Nodes[a.Node], new(epoch.State)
	found := g.server.mesh.Probe(ctx, peer)
	// A daemon that is being killed may still accept for an instant, so it has to answer as well.
	if found == liveness.Alive && g.server.call(ctx, peer, question{ID: g.Machine.ID(), Exchange: new(epoch.State)}, theirs) != nil {
		found = g.server.mesh.Probe(ctx, peer)
	}
	g.tellUnlocked(func() { a.Then(found, theirs) })
}

func (g *group) examine(a epoch.Examine) {
	ctx, cancel := context.WithTimeout(g.ctx, a.Within)
	defer cancel()
	peer, small := g.Layout.Nodes[a.Node], make(chan bool, 1)
	go func() { small <- g.server.mesh.Probe(ctx, peer) == liveness.Alive }()
	large := g.server.mesh.TakesLargePackets(ctx, peer)
	if !large {
		<-ctx.Done() // a refusal is quick, and the news of a death may still be on its way
	}
	answers := <-small
	g.tellUnlocked(func() { a.Then(answers, large) })
}

func (g *group) resign(a epoch.Resign) {
	ctx, cancel := context.WithTimeout(context.Background(), exitGrace)
	defer cancel()
	var telling sync.WaitGroup
	for _, node := range a.Neighbours {
		telling.Go(func() {
			_ = g.server.call(ctx, g.Layout.Nodes[node], question{ID: g.Machine.ID(), Exchange: a.State}, new(epoch.State)) // it may have left too
		})
	}
	telling.Wait()
}

// logFault writes an epoch's first fault with the local ranks' recent calls.
func (g *group) logFault(fault *wire.Fault) {
	const recentCalls = 4
	if g.window == nil {
		return
	}
	g.server.lastFault = fault
	g.server.metrics.CountFault(fault.Cause)
	g.traceFault(fault)
	var recent []any
	for local, shared := range g.window.Ranks {
		started, finished := shared.Started.Load(), shared.Finished.Load()
		end := min(started, finished+1)
		var calls []string
		for seq := end - min(end, recentCalls); seq < end; seq++ {
			call := fmt.Sprintf("#%d %v", seq+1, shared.Recent[seq%shm.History])
			if seq >= finished {
				call += " (unfinished)"
			}
			calls = append(calls, call)
		}
		recent = append(recent, fmt.Sprintf("rank%d", g.Layout.Members[g.Topology.Ranks[g.Topology.Self][local]].ID), strings.Join(calls, "; "))
	}
	g.server.log.With("cause", string(fault.Cause), "epoch", g.Layout.Epoch).WithGroup("recent").Warn(fault.Message, recent...)
}
