package supervise

import (
	"syscall"
	"time"

	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

// Without --spares, each rank ends and restarts alone. The others get an error from their next call, and may recover.
// Descendants that outlive a rank are neither killed nor waited for.

// restartPause keeps a broken trainer from spinning, and lets a signal to the whole job arrive first.
const restartPause = 200 * time.Millisecond

// restartAlone orders a rank that has failed to start again if it may, and otherwise finishes its task.
func (s *supervisor) restartAlone(r *rank) {
	t, how := r.task, process.Fate(r.status)
	s.dropRank(t)
	failed := r.code() != 0 && s.ctx.Err() == nil
	again := failed && !r.killed && r.restarts < s.MaxRestarts && !t.daemon.JobOver()
	t.daemon.Exited(r.pid, r.status, !again)
	if again {
		s.Report("ringd run: rank %d %s; restart %d of %d", t.job.Rank, how, r.restarts+1, s.MaxRestarts)
		start := &wire.Order{Start: &wire.Place{Restarts: r.restarts + 1}}
		time.AfterFunc(restartPause, func() { s.orders <- order{t, start} })
		return
	}
	if failed {
		s.Report("ringd run: rank %d %s", t.job.Rank, how)
	}
	s.finish(t, r.code())
}

// watchStopped kills a rank that has been stopped for --dead-after, once the job has gone on or failed without it.
// Nothing else would end such a job.
func (s *supervisor) watchStopped(t *task) {
	r := t.rank
	if r == nil || r.killed || len(s.failures) == 0 && t.settings.MinRanks == 0 {
		return
	}
	r.noteStoppage(tickAlone)
	if r.stoppedFor > t.settings.DeadAfter && s.allAreStopped() {
		s.Report("ringd run: rank %d has been stopped for %v, and no other rank runs, so it is killed", t.job.Rank, t.settings.DeadAfter)
		r.killed = true
		s.signalAll(r, syscall.SIGKILL)
	}
}

func (s *supervisor) allAreStopped() bool {
	for _, t := range s.tasks {
		if !t.finished && (t.rank == nil || t.rank.stoppedFor <= t.settings.DeadAfter) {
			return false
		}
	}
	return true
}
