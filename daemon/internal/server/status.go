package server

import (
	"maps"
	"os"
	"slices"
	"sync"

	"github.com/ringd/ringd/daemon/internal/metrics"
	"github.com/ringd/ringd/internal/wire"
)

// status describes all groups of this daemon. A local one has only this node's reports, and waits for nobody.
func (s *Server) status(local bool) *wire.Status {
	s.mu.Lock()
	status := &wire.Status{Host: s.local.Host, Pid: os.Getpid(), Job: s.job.ID, Allocation: s.job.Allocation, LastFault: s.lastFault,
		Metrics: s.metrics.Address()}
	for _, f := range s.formations {
		status.Forming = append(status.Forming, f.describe())
	}
	epochs := slices.Collect(maps.Values(s.groups))
	status.Groups = make([]wire.GroupStatus, len(epochs))
	var asking sync.WaitGroup
	for i, g := range epochs {
		if local {
			status.Groups[i] = *g.machine.Status([]wire.NodeReport{g.report()})
		} else {
			asking.Go(func() {
				reports := g.survey(statusWithin, false)
				s.locked(func() { status.Groups[i] = *g.machine.Status(reports) })
			})
		}
	}
	s.mu.Unlock()
	asking.Wait()
	return status
}

// serveMetrics lets the job go on if the port is taken, as it may be by another job on a shared node.
func (s *Server) serveMetrics() {
	if s.settings.Metrics == "" {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	var err error
	if s.metrics, err = metrics.Serve(s.settings.Metrics, func() *wire.Status { return s.status(true) }, s.log); err != nil {
		s.log.Warn("cannot serve metrics; give --metrics another port, or port 0 and see ringd status", "error", err)
	}
}
