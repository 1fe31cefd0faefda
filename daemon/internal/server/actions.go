package server

import (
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
		s.mesh.Claim(a.Key, a.Leads, a.IsRunning)
	case launch.After:
		time.AfterFunc(a.Delay, func() { s.locked(a.Then) })
	case *launch.Call:
		s.startCall(a)
	case launch.Cancel:
		if cancel := s.calls[a.Call]; cancel != nil {
			cancel()
		}
	case launch.Post:
		s.post(a.To, a.Message)
	case launch.Watch:
		if s.mesh != nil {
			s.mesh.Watch(a.Owner, a.Daemons, func(node wire.Node, found liveness.State) { s.locked(func() { a.Then(node, found) }) })
		}
	case launch.AskForSecret:
		s.askForSecret()
	case launch.Forgive:
		for _, node := range a.Nodes {
			s.mesh.Forgive(node)
		}
	case launch.Open:
		a.Then(s.openGroup(a.Group))
	case launch.OfEpoch:
		resources(a.Group).perform(a.Action)
	case launch.LogFault:
		resources(a.Group).logFault(a.Fault)
	case launch.Closed:
		s.traces.End(a.Launch)
	case launch.WriteReport:
		s.writeReport(a)
	case launch.Summarize:
		s.summarize(a.Lines)
	case launch.KillRank:
		s.background(func() { process.SignalMarked(a.Mark, syscall.SIGKILL) })
	case launch.EndRank:
		s.background(func() { process.KillUnlessSaving(a.Pid, s.settings.Timeout) })
	case launch.KillWrapper:
		_ = syscall.Kill(a.Pid, syscall.SIGKILL) // it may just have ended
	}
}
