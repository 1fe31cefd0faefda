package server

import (
	"cmp"
	"context"
	"math"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/ringd/ringd/daemon/internal/metrics"
	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/wire"
)

// status describes all groups of the launches that this daemon serves. A local one has only this node's reports, and waits for nobody.
func (s *Server) status(local bool) *wire.Status {
	s.mu.Lock()
	status := &wire.Status{Host: s.local.Host, Pid: os.Getpid(), Job: s.job.ID, Allocation: s.job.Allocation, LastFault: s.lastFault,
		Metrics: s.metrics.Address(), Restarts: s.node.Restarts(), Forming: s.node.Forming()}
	launches := map[string]bool{}
	for g := range s.node.Groups() {
		if local {
			status.Groups = append(status.Groups, *g.Machine.Status([]wire.NodeReport{resources(g).report(false)}))
		} else {
			launches[g.Layout.Job] = true
		}
	}
	s.mu.Unlock()
	var asking sync.WaitGroup
	for launch := range launches {
		asking.Go(func() {
			view := s.surveyLaunch(context.Background(), launch, surveyOrder{Within: statusWithin, Gauged: true})
			found := diagnose.NewJob(view.groups, view.joining).Diagnose()
			s.locate(context.Background(), launch, view, &found)
			s.locked(func() {
				if status.Groups = append(status.Groups, view.groups...); found.For > 0 {
					status.Diagnoses = append(status.Diagnoses, found)
				}
			})
		})
	}
	asking.Wait()
	return status
}

// fitted leaves out subgroups until a status fits in one message, last those in which ranks wait.
func fitted(status *wire.Status) *wire.Status {
	weight := func(g wire.GroupStatus) time.Duration {
		if g.Layout.Name == "" {
			return math.MaxInt64
		}
		return diagnose.New(&g).LongestStall()
	}
	for _, err := wire.Marshal(status); err != nil && len(status.Groups) > 0; _, err = wire.Marshal(status) {
		slices.SortStableFunc(status.Groups, func(a, b wire.GroupStatus) int { return cmp.Compare(weight(b), weight(a)) })
		status.Groups = status.Groups[:len(status.Groups)/2]
	}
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
