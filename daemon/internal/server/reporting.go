package server

import (
	"context"
	"io"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/ringd/ringd/daemon/internal/journal"
	"github.com/ringd/ringd/daemon/internal/launch"
	"github.com/ringd/ringd/daemon/internal/report"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

// The ranks' processes are looked at so seldom that this takes a 200th of a processor.
const measureShare, leastMeasurePause = 200, 2 * time.Second

// reports writes one at a time, so that a slow file server makes them only rarer.
type reports struct {
	sync.Mutex
	hasWarned bool
}

// measureRanks must be called without the lock.
func (s *Server) measureRanks() {
	var ranks []*client
	isClosed := false
	s.locked(func() {
		isClosed = s.closed
		for c := range s.connections {
			if first := c.seats[0]; first != nil && !c.isWrapper && first.Pid > 0 {
				ranks = append(ranks, first)
			}
		}
	})
	began := time.Now()
	for _, c := range ranks {
		usage := process.UsageOf(c.Pid)
		s.locked(func() { s.node.Measured(&c.Seat, launch.Usage(usage)) })
	}
	if !isClosed {
		time.AfterFunc(max(measureShare*time.Since(began), leastMeasurePause), s.measureRanks)
	}
}

func (s *Server) writeReport(a launch.WriteReport) {
	now := wire.WallClock()
	write := func() {
		defer s.reports.Unlock()
		if err := report.Of(a.Journal, now, a.State).Write(a.Path); err != nil && !s.reports.hasWarned {
			s.reports.hasWarned = true
			s.log.Warn("cannot write the report; the job goes on", "error", err)
		}
	}
	if a.State != journal.Running {
		s.owe(func() {
			s.reports.Lock()
			write()
		})
	} else if s.reports.TryLock() {
		go write()
	}
}

// summarize writes all lines at once, so that nothing comes between them.
func (s *Server) summarize(lines []string) {
	if s.settings.LogFormat == "json" {
		s.log.Warn("summary", "lines", lines)
		return
	}
	var text strings.Builder
	for _, line := range lines {
		text.WriteString("ringd: " + wire.Printable(line) + "\n")
	}
	if s.log.Enabled(context.Background(), slog.LevelWarn) {
		_, _ = io.WriteString(s.logTo, text.String()) // there is nowhere else to say it
	}
}
