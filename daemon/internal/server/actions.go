package server

import (
	"context"
	"slices"
	"syscall"
	"time"

	"github.com/ringd/ringd/daemon/internal/launch"
	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

// drain carries out all that the node has decided.
func (s *Server) drain() {
	for action := s.node.Next(); action != nil; action = s.node.Next() {
		s.perform(action)
	}
}

func (s *Server) perform(action launch.Action) {
	switch a := action.(type) {
	case launch.Reply:
		if c := s.clients[a.To.Ticket]; c != nil {
			c.push(a.Reply)
		}
	case launch.Over:
		for _, c := range s.clients {
			if c.Join == nil {
				c.push(wire.Reply{Over: a.Launch})
			}
		}
	case launch.Warn:
		s.log.Warn(a.Text)
	case launch.Claim:
		if a.Leads {
			s.mesh.Claim(a.Key, a.IsRunning)
		} else {
			s.mesh.Unclaim(a.Key)
		}
	case *launch.Register:
		s.register(a)
	case launch.Interrupt:
		if interrupt := s.interrupts[a.Register]; interrupt != nil {
			interrupt()
		}
	case launch.AskForSecret:
		s.askForSecret()
	case launch.AskFinished:
		s.background(func() {
			finished := s.finishedOn(a.Node)
			s.locked(func() { a.Then(finished) })
		})
	case launch.Trace:
		s.background(func() {
			found := s.trace(context.Background(), traceOrder{a.Launch, a.Ranks})
			s.locked(func() { a.Then(&found) })
		})
	case launch.Forgive:
		for _, node := range a.Nodes {
			s.mesh.Forgive(node)
		}
	case launch.Open:
		a.Then(s.openGroup(a.Group))
	case launch.OfEpoch:
		resources(a.Group).perform(a.Action)
	case launch.Post:
		s.post(a.To, notice{a.Epoch, a.Restart})
	case launch.Fetch:
		time.AfterFunc(fetchAfter, func() { s.fetch(a.From, a.ID) })
	case launch.WatchDaemons:
		s.watchDaemons(a.Daemons)
	case launch.KillRank:
		s.background(func() { process.SignalMarked(a.Mark, syscall.SIGKILL) })
	case launch.KillWrapper:
		_ = syscall.Kill(a.Pid, syscall.SIGKILL) // it may just have ended
	}
}

// finishedOn describes a rank that has ended for good on a node, if it knows of one. It is called without the lock.
func (s *Server) finishedOn(node wire.Node) (finished string) {
	ctx, cancel := context.WithTimeout(context.Background(), launch.HoldFor)
	defer cancel()
	if s.call(ctx, node, question{Finished: true}, &finished) == nil || s.mesh.Probe(ctx, node) != liveness.Gone {
		return wire.Printable(finished)
	}
	// A daemon that was killed has a successor by now, if its ranks were restarted.
	if slices.ContainsFunc(s.mesh.Members(), func(member wire.Node) bool { return member.Host == node.Host && member.Boot != node.Boot }) {
		return ""
	}
	return "the daemon on " + node.Host + " has exited"
}

func (s *Server) watchDaemons(daemons []wire.Node) {
	kept := map[uint64]func(){}
	for _, node := range daemons {
		kept[node.Boot] = s.daemonWatches[node.Boot]
		delete(s.daemonWatches, node.Boot)
		if kept[node.Boot] == nil {
			kept[node.Boot] = s.mesh.Watch(node, func(found liveness.State) {
				if found == liveness.Gone {
					s.locked(func() { s.node.DaemonGone(node.Boot) })
				}
			})
		}
	}
	for _, stop := range s.daemonWatches {
		stop()
	}
	s.daemonWatches = kept
}
