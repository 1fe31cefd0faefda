package supervise

import (
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

// Under --spares, all ranks end and restart together. A rank ends in these steps:
//
//  1. Its process group gets TERM, from an order to stop or from the launcher, and has until killAt to exit.
//  2. Its main process exits, and the daemon is told how.
//  3. Unless it has succeeded by itself, all its descendants are killed.
//  4. The last of them has gone, and the daemon is told that the next generation may start.

// ending is how far a rank has come in those steps.
type ending struct {
	// ordered says that a restart is ending the rank, and interrupted that the launcher or the user is.
	ordered, interrupted bool
	// killAt is zero while the rank has no deadline.
	killAt time.Time
	// paused says that its lease has expired.
	paused bool
	// reportedAt is when step 2 was done.
	reportedAt time.Time
}

// stop obeys an order to stop.
func (t *task) stop() {
	if t.next != nil {
		t.next = nil
		t.daemon.Ended(wire.Exit{Ordered: true})
	}
	if r := t.rank; r != nil && !r.hasExited() && !r.ordered && !r.interrupted {
		r.ordered, r.killAt = true, time.Now().Add(wire.TermWithin)
		r.signalGroup(syscall.SIGTERM)
	}
}

// abandon kills a task's rank at once, and does not count its end as a failure.
func (t *task) abandon() {
	if t.rank != nil {
		t.rank.ordered, t.rank.killed = true, true
	}
}

func (s *supervisor) advanceTogether(t *task) {
	if r := t.rank; r != nil {
		if s.ctx.Err() != nil && !r.interrupted {
			s.interrupt(r)
		}
		s.enforce(r)
		if !s.settle(r) {
			return
		}
		s.dropRank(t)
		if r.interrupted {
			s.finish(t, r.code())
		}
	}
	switch {
	case t.finished:
	case s.ctx.Err() != nil:
		s.finish(t, context.Cause(s.ctx))
	case t.daemonDied:
		if err := s.replaceDaemon(t); err != nil {
			s.finish(t, s.explain(err))
		}
	}
}

// interrupt follows a signal that ends the job. The rank gets it too, and has all the time that the launcher gives it.
func (s *supervisor) interrupt(r *rank) {
	r.task.daemon.Withdraw()
	r.interrupted, r.killAt = true, time.Time{}
	if errors.Is(context.Cause(s.ctx), process.ExitCode(128+syscall.SIGTERM)) {
		r.killAt = time.Now().Add(r.task.settings.Timeout)
	}
	r.killed = r.killed || r.paused
}

// enforce holds a rank to its deadline and its lease. An expired lease alone only pauses it, because the whole job may have
// been suspended.
func (s *supervisor) enforce(r *rank) {
	expired := process.SinceBoot() >= r.task.lease && !r.interrupted
	if !r.killAt.IsZero() && (expired || r.paused || time.Now().After(r.killAt)) {
		r.killed = true
	}
	switch {
	case r.hasExited(): // settle deals with its descendants
	case r.killed:
		s.signalAll(r, syscall.SIGKILL)
	case expired:
		r.paused = true
		s.signalAll(r, syscall.SIGSTOP)
	case r.paused:
		r.paused = false
		s.signalAll(r, syscall.SIGCONT)
	}
}

// settle takes steps 2 to 4 as far as it can, and reports whether the rank is over.
func (s *supervisor) settle(r *rank) bool {
	if !r.hasExited() || !r.killed && r.needsTime() {
		return false
	}
	r.killed = r.killed || r.ordered || r.status != 0
	exit := wire.Exit{Pid: r.pid, Status: uint32(r.status), Ordered: r.ordered}
	if r.killed && r.reportedAt.IsZero() {
		r.reportedAt, exit.Remains = time.Now(), true
		r.task.daemon.Ended(exit)
	}
	// A daemon ends the wait for a process that cannot die, by killing the supervisor. A dead one cannot, and a job that is
	// ending has no next generation to protect.
	givesUp := (r.interrupted || r.task.daemonDied) && time.Since(r.reportedAt) > r.task.settings.DeadAfter
	if r.killed && s.signalAll(r, syscall.SIGKILL) && !givesUp {
		return false
	}
	exit.Ordered, exit.Remains = r.killed, false
	r.task.daemon.Ended(exit)
	return true
}

// needsTime reports whether it is too early to act on the exit of a rank's main process.
func (r *rank) needsTime() bool {
	if !r.killAt.IsZero() {
		return r.signalGroup(0) // TERM may have ended only the shell around a trainer that is saving
	}
	// If the launcher has sent TERM to the whole job, the supervisor's own is on its way, and this is no failure.
	return r.code() == process.ExitCode(128+syscall.SIGTERM) && !r.interrupted && time.Since(r.exitedAt) < restartPause
}

// enterGeneration reports whether a rank of a generation may start. It first kills what is left of earlier ones: the
// descendants of ranks that had succeeded, and under -n the ranks of a node whose daemon is frozen.
func (s *supervisor) enterGeneration(generation int) bool {
	if generation <= s.generation {
		return true
	}
	for _, t := range s.tasks {
		t.abandon()
	}
	if s.children.signal(syscall.SIGKILL, s.isFromRank) || s.running > 0 {
		return false
	}
	s.generation, s.marks = generation, nil
	clear(s.children.signalled)
	return true
}
