package server

import (
	"os"

	"github.com/ringd/ringd/daemon/internal/metrics"
	"github.com/ringd/ringd/internal/wire"
)

// status must be called without the lock.
func (s *Server) status(isLocal bool) *wire.Status {
	described := make(chan *wire.Status, 1)
	s.locked(func() {
		s.node.Status(isLocal, func(status *wire.Status) {
			status.Pid, status.Allocation, status.Metrics = os.Getpid(), s.job.Allocation, s.metrics.Address()
			described <- status
		})
	})
	return <-described // every call of a survey has a limit
}

// serveMetrics lets the job go on if the port is taken, as it may be by another job on a shared node.
func (s *Server) serveMetrics() {
	if s.settings.Metrics == "" {
		return
	}
	endpoint, err := metrics.Serve(s.settings.Metrics, func() *wire.Status { return s.status(true) }, s.log)
	if err != nil {
		s.log.Warn("cannot serve metrics; give --metrics another port, or port 0 and see ringd status", "error", err)
	}
	s.locked(func() { s.metrics = endpoint })
}
