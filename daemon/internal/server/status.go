package server

import (
	"maps"
	"os"
	"slices"
	"sync"

	"github.com/ringd/ringd/internal/wire"
)

// status describes all groups of this daemon. A local one has only this node's reports, and waits for nobody.
func (s *Server) status(local bool) *wire.Status {
	s.mu.Lock()
	status := &wire.Status{Host: s.local.Host, Pid: os.Getpid(), Job: s.job.ID, Allocation: s.job.Allocation, LastFault: s.lastFault}
	for _, f := range s.formations {
		status.Forming = append(status.Forming, f.describe())
	}
	epochs := slices.Collect(maps.Values(s.epochs))
	status.Groups = make([]wire.GroupStatus, len(epochs))
	var asking sync.WaitGroup
	for i, e := range epochs {
		if local {
			status.Groups[i] = wire.GroupStatus{Layout: *e.layout, Faults: e.state.Faults, Left: e.state.Left, Reports: []wire.NodeReport{e.report()}}
		} else {
			asking.Go(func() { status.Groups[i] = *e.survey(statusWithin) })
		}
	}
	s.mu.Unlock()
	asking.Wait()
	return status
}
