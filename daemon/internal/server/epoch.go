package server

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/daemon/internal/launch"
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

func (g *group) perform(action epoch.Action) {
	if a, ok := action.(epoch.Retire); ok {
		g.retire(a.Failed)
	}
	if g.path == nil {
		return // the rest is about links to other nodes
	}
	switch a := action.(type) {
	case epoch.Expel:
		g.path.Expel(a.Local)
	case epoch.Limit:
		g.path.Limit(a.Seq)
	case epoch.Seal:
		g.path.Seal()
	case epoch.Probe:
		go g.probe(a)
	case epoch.Examine:
		go g.examine(a)
	case epoch.Flush:
		g.server.owe(func() {
			ctx, cancel := context.WithTimeout(g.ctx, a.Within)
			defer cancel()
			g.path.Flush(ctx, a.Local)
			g.tellUnlocked(a.Then)
		})
	}
}

// broken hears from whoever runs a link: a local rank, or wire.Daemon.
func (g *group) broken(owner int, fault wire.LinkFault) {
	node := g.path.NodeOf(fault.ID)
	if g.ctx.Err() != nil || node < 0 {
		return
	}
	if fault.Cause == wire.Mismatch {
		// A number from shared memory may be wrong, and no rank of this node can finish the call in any case.
		fault.Seq = min(fault.Seq, g.window.Ranks[0].Finished.Load()+shm.Cells)
	}
	g.Machine.LinkFailed(owner, node, fault, g.path.DownPort(owner, fault.ID))
}

func (g *group) watchLinks(now time.Duration) {
	if g.path == nil {
		return
	}
	for _, stuck := range g.path.Watch(now, g.server.settings.DeadAfter) {
		g.tell(func() { g.Machine.LinkStuck(stuck.Node, stuck.Opening, stuck.Port) })
	}
}

func (g *group) probe(a epoch.Probe) {
	ctx, cancel := context.WithTimeout(g.ctx, a.Within)
	defer cancel()
	peer, theirs := g.Layout.Nodes[a.Node], new(launch.Answer)
	found := g.server.mesh.Probe(ctx, peer)
	// A daemon that is being killed may still accept for an instant, so it has to answer as well.
	if found == liveness.Alive && g.server.call(ctx, peer, question{Launch: launch.Question{ID: g.Machine.ID()}}, theirs) != nil {
		found = g.server.mesh.Probe(ctx, peer)
	}
	g.tellUnlocked(func() { a.Then(found, &theirs.State) })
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

// logFault writes an epoch's first fault with the local ranks' recent calls.
func (g *group) logFault(fault *wire.Fault) {
	const recentCalls = 4
	if g.window == nil {
		return
	}
	g.server.metrics.CountFault(fault.Cause)
	g.server.traces.Fault(g.Layout.Job, fault)
	var recent []any
	for local, shared := range g.window.Ranks {
		if g.Machine.Role == wire.Watches+wire.MPI {
			break // the window has none of its calls
		}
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
