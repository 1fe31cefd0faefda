package server

import (
	"context"
	"time"

	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/internal/wire"
)

// latecomer finds out that restarted ranks of an elastic job have nobody left to join. They can enter a running
// group, or form a new one with all ranks. So they are too late if no group answers and some rank has ended for good.
type latecomer struct {
	// heardAt is when a running group last answered.
	heardAt time.Duration
	// asked counts the nodes that have been asked for such a rank, and askAt is when the next one is due.
	asked int
	askAt time.Duration
}

func (f *formation) tickLatecomer() {
	if f.join.MinRanks == 0 || len(f.waiting) == 0 || f.runningElastic(f.name) != nil {
		return
	}
	if !f.join.OneNode && f.now-max(f.began, f.heardAt) < f.settings.DeadAfter {
		return
	}
	if f.finished != "" {
		f.endJob(f.finished)
		return
	}
	last := f.past.whole(f.name.job)
	if last == nil || f.mesh == nil || f.now < f.askAt {
		return
	}
	nodes := last.Layout.Nodes
	node, heardAt := nodes[f.asked%len(nodes)], f.heardAt
	f.asked, f.askAt = f.asked+1, f.now+pollFor
	f.background(func() {
		finished := f.finishedOn(node)
		f.locked(func() {
			if finished != "" && !f.ended && f.heardAt == heardAt {
				f.endJob(finished)
			}
		})
	})
}

// finishedOn describes a rank that has ended for good on a node, if it knows of one. It is called without the lock.
func (s *Server) finishedOn(node wire.Node) (finished string) {
	ctx, cancel := context.WithTimeout(context.Background(), pollFor)
	defer cancel()
	if s.call(ctx, node, question{Finished: true}, &finished) == nil || s.mesh.Probe(ctx, node) != liveness.Gone {
		return wire.Printable(finished)
	}
	// A daemon that was killed has a successor by now, if its ranks were restarted.
	for _, member := range s.mesh.Members() {
		if member.Host == node.Host && member.Boot != node.Boot {
			return ""
		}
	}
	return "the daemon on " + node.Host + " has exited"
}

// endJob tells the wrappers first, so that they do not restart the ranks that it turns away.
func (f *formation) endJob(because string) {
	for _, c := range f.clients {
		if c.join == nil {
			c.push(wire.Reply{Over: f.name.job})
		}
	}
	f.fail("the job has ended, so there is no group to join: " + because)
}
