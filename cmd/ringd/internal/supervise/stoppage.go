package supervise

import (
	"time"

	"github.com/ringd/ringd/internal/process"
)

// stoppage is how long a rank has been held up by a stopped process.
type stoppage struct {
	isStopped  bool
	stoppedFor time.Duration
	// cpu is the processor time of those that wait for that process. While it grows, they are at work.
	cpu uint
}

// noteStoppage is given the time since it was last called.
func (r *rank) noteStoppage(elapsed time.Duration) {
	cpu, isStopped := findStopped(r.pid)
	if isStopped && r.isStopped && cpu == r.cpu {
		r.stoppedFor += elapsed
	} else {
		r.stoppage = stoppage{isStopped: isStopped, cpu: cpu}
	}
}

// findStopped reports whether a process is stopped, or one of its descendants. If so, it also returns the processor time of
// those above the stopped one.
func findStopped(pid int) (cpu uint, isStopped bool) {
	stat := statOf(pid)
	if stat.State == "T" { // a debugger's stop is "t"
		return 0, true
	}
	for _, child := range process.Children(pid) {
		if cpu, isStopped := findStopped(child); isStopped {
			return cpu + stat.UTime + stat.STime, true
		}
	}
	return 0, false
}
