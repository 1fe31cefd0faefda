package supervise

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

// Under --spares, all ranks end and restart together. A rank ends in these steps:
//
//  1. It gets TERM, after an order to stop or from the launcher, and has until killAt to exit.
//  2. Its main process exits, and the daemon is told how.
//  3. Unless it has succeeded by itself, all its descendants are killed.
//  4. The last of those has gone, and the daemon is told that the next generation may start.
//
// No signal of ringd's own is sent while any of its processes is saving, as long as its lease lasts.

const (
	// reachWithin is for a rank that is computing, and so may be about to save, and for one that is printing its own exception.
	reachWithin = time.Second
	// renewWithin is how long a saving rank stays paused in the hope of a new lease.
	renewWithin = 2 * time.Second
	// dieWithin is how long killed processes get to leave a driver or a file system.
	dieWithin = 2 * time.Minute
)

// ending is how far a rank has come in those steps.
type ending struct {
	// ordered says that a restart is ending the rank, and interrupted that the launcher or the user is.
	ordered, interrupted bool
	// isCutShort says that its main process has had a signal of ringd's own, so that its exit says nothing about the program.
	isCutShort, isReported bool
	// These are zero until the rank has begun to end, while it has no deadline, and until it has been killed.
	endingAt, killAt, killedAt time.Time
	// paused says that its lease has expired, and pausedFor counts the ticks since then.
	paused    bool
	pausedFor time.Duration
	// sayAt is when to say next what the restart waits for.
	sayAt time.Time
	// orphans has those that have been passed the launcher's signal.
	orphans map[int]bool
}

// stop obeys an order to stop.
func (s *supervisor) stop(t *task) {
	if t.next != nil {
		t.next = nil
		t.daemon.Ended(wire.Exit{Ordered: true})
	}
	if r := t.rank; r != nil && !r.interrupted {
		r.ordered = true
		s.beginEnding(r)
	}
}

func (s *supervisor) beginEnding(r *rank) {
	if r.endingAt.IsZero() {
		r.endingAt, r.sayAt = time.Now(), time.Now().Add(2*time.Second)
		s.look(r)
	}
}

// abandon kills a task's rank at once, and does not count its end as a failure.
func (t *task) abandon() {
	if t.rank != nil {
		t.rank.ordered = true
		t.rank.kill()
	}
}

func (r *rank) kill() {
	if !r.killed {
		r.killed, r.killedAt, r.isCutShort = true, time.Now(), r.isCutShort || !r.isExiting()
		r.sayAt = r.killedAt.Add(2 * time.Second)
	}
}

func (s *supervisor) advanceTogether(t *task) {
	if r := t.rank; r != nil {
		if s.ctx.Err() != nil && !r.interrupted {
			s.interrupt(r)
		}
		if r.hasExited() {
			s.beginEnding(r)
		}
		s.enforce(r)
		if !s.settle(r) {
			return
		}
		s.dropRank(t)
		if !r.isCutShort {
			t.idleCode = new(r.code())
		}
		if r.interrupted {
			s.finish(t, r.code())
		}
	}
	switch {
	case t.finished:
	case s.ctx.Err() != nil && t.idleCode != nil:
		s.finish(t, *t.idleCode)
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
	r.interrupted, r.killAt, r.orphans = true, time.Time{}, map[int]bool{}
	if errors.Is(context.Cause(s.ctx), process.ExitCode(128+syscall.SIGTERM)) {
		r.killAt = time.Now().Add(r.task.settings.Timeout)
	}
	s.beginEnding(r)
	if r.paused {
		r.kill()
	}
}

// saving describes the save that holds up a rank's end, or returns nothing.
func (r *rank) saving() string {
	if r.endingAt.IsZero() || r.killed || r.task.state.Stopped || time.Since(r.endingAt) > r.task.settings.Timeout {
		return ""
	}
	return r.saves.Saving()
}

// enforce holds a rank to its deadline and its lease. An expired lease alone only pauses it, because the whole job may have
// been suspended.
func (s *supervisor) enforce(r *rank) {
	expired, saving := process.SinceBoot() >= r.task.lease && !r.interrupted, r.saving()
	switch {
	case r.killed || (!r.ordered && !r.interrupted):
	case saving != "" && r.pausedFor < renewWithin:
		if !r.interrupted {
			s.sayWait(r, "rank %d gets up to %v (--timeout) to finish its save: %s", r.number, r.task.settings.Timeout, saving)
		}
	case expired || r.paused || (!r.killAt.IsZero() && time.Now().After(r.killAt)):
		r.kill()
	case r.killAt.IsZero() && !r.interrupted && !r.hasExited() && !r.getsAMoment():
		r.isCutShort, r.killAt = !r.isExiting(), time.Now().Add(wire.TermWithin)
		r.signalGroup(syscall.SIGTERM)
	}
	switch {
	case r.killed:
		s.signalAll(r, syscall.SIGKILL)
	case expired:
		r.paused = true
		s.signalAll(r, syscall.SIGSTOP)
	case r.paused:
		r.paused, r.pausedFor = false, 0
		s.signalAll(r, syscall.SIGCONT)
	}
}

func (r *rank) getsAMoment() bool {
	if time.Since(r.endingAt) > reachWithin {
		return false
	}
	if r.exception != nil {
		return !r.exception.FromPeers
	}
	return r.saves.Computing()
}

func (s *supervisor) sayWait(r *rank, format string, args ...any) {
	if time.Now().After(r.sayAt) {
		r.sayAt = time.Now().Add(time.Minute)
		s.Report("ringd run: "+format, args...)
	}
}

// settle takes steps 2 to 4 as far as it can, and reports whether the rank is over.
func (s *supervisor) settle(r *rank) bool {
	if !r.hasExited() {
		return r.killed && s.givesUpOn(r)
	}
	if !r.killed && s.needsTime(r) {
		return false
	}
	if !r.isReported {
		r.isReported = true
		r.task.daemon.Ended(s.exitOf(r))
	}
	if r.saving() != "" {
		return false
	}
	if r.killed || r.isCutShort || r.status != 0 {
		r.kill()
		if s.signalAll(r, syscall.SIGKILL) {
			return s.givesUpOn(r)
		}
	}
	r.task.daemon.Ended(wire.Exit{Pid: r.pid, Status: uint32(r.status), Ordered: true})
	return true
}

// givesUpOn is about a rank whose processes have been killed, and are still there. Its task is lost with it.
func (s *supervisor) givesUpOn(r *rank) bool {
	limit := dieWithin
	if r.interrupted || r.task.daemonDied {
		limit = r.task.settings.DeadAfter // there is no next generation to protect, or it goes on without this node
	}
	if time.Since(r.killedAt) < limit {
		s.sayWait(r, "rank %d has been killed, and gets up to %v to die: %s", r.number, limit, s.describeProcesses(r))
		return false
	}
	if !r.interrupted {
		s.Report("ringd run: rank %d has not died within %v, so %s runs no further rank", r.number, limit, r.task.settings.Host())
		r.interrupted = true
	}
	if !r.hasExited() {
		r.status = syscall.WaitStatus(syscall.SIGKILL)
	}
	return true
}

func (s *supervisor) describeProcesses(r *rank) string {
	family := s.family(r)
	if len(family) == 0 {
		return "one of its processes is still there"
	}
	stat := statOf(family[0])
	return fmt.Sprintf("process %d (%s) is still there, in state %s", family[0], stat.Comm, stat.State)
}

// needsTime reports whether it is too early to act on the exit of a rank's main process.
func (s *supervisor) needsTime(r *rank) bool {
	if code, _ := errors.AsType[process.ExitCode](context.Cause(s.ctx)); r.interrupted {
		// The signal may have ended only the shell around a trainer.
		for _, child := range s.children.childrenOf(os.Getpid()) {
			if child.PGRP == r.pid && !r.orphans[child.PID] {
				r.orphans[child.PID] = true
				s.children.send(child, syscall.Signal(code-128))
			}
		}
	}
	if !r.killAt.IsZero() {
		return r.signalGroup(0)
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
