package supervise

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"time"

	"github.com/prometheus/procfs"

	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

// A rank is one run of the command. Its main process is the supervisor's child.
type rank struct {
	task          *task
	pid, restarts int
	// number is its rank in its generation, and mark the variable that only its processes have. They are set under --spares.
	number int
	mark   string
	// hasGroup says that the main process has led a process group, and that this was not empty when last signalled. Without
	// --spares, ranks stay in the supervisor's group, where the terminal and the launcher expect them.
	hasGroup bool
	// exitedAt is zero until the main process has been reaped. Its descendants may live longer.
	exitedAt time.Time
	status   syscall.WaitStatus
	// killed says that all its processes are to be killed, until none is left.
	killed bool
	ending
	stoppage
	observation
}

func (r *rank) hasExited() bool { return !r.exitedAt.IsZero() }

// isExiting is true from before the main process closes its sockets, which may bring an order to stop before it can be reaped.
func (r *rank) isExiting() bool {
	const exiting = 0x4 // the kernel's PF_EXITING
	return r.hasExited() || statOf(r.pid).Flags&exiting != 0
}

func (r *rank) code() process.ExitCode { return process.ExitCode(process.ShellCode(r.status)) }

// start runs the rank that a task has been ordered to.
func (s *supervisor) start(t *task) error {
	place, environ := t.next, t.environ
	t.next = nil
	// A signal that comes after this check is passed on to the new rank.
	if cause := context.Cause(s.ctx); cause != nil {
		return cause
	}
	command := exec.Command(s.Argv[0], s.Argv[1:]...)
	command.Stdout, command.Stderr = os.Stdout, os.Stderr
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: s.Together}
	if s.Together {
		renumbered, err := s.environAt(t, place)
		if err != nil {
			return err
		}
		environ, s.marks = append(renumbered, place.Mark, s.notes), append(s.marks, place.Mark)
	} else if t == s.tasks[0] {
		command.Stdin = os.Stdin
	}
	command.Env = append(slices.Clone(environ), fmt.Sprint("RINGD_RESTART_COUNT=", place.Restarts))
	if secret := t.daemon.Secret(); secret != nil {
		command.Env = append(command.Env, fmt.Sprintf("RINGD_TASK_SECRET=%x", secret))
	}
	r := &rank{task: t, restarts: place.Restarts, hasGroup: s.Together}
	if s.Together {
		started, err := s.trapMPI(r, command)
		if err != nil {
			return err
		}
		defer started()
	}
	if err := s.children.start(r, command); err != nil {
		s.Report("ringd run: rank %d: %v", t.job.Rank, err)
		return StartFailure(err)
	}
	t.rank = r
	s.running++
	if s.Together {
		t.state, t.idleCode = wire.TaskState{}, nil
		t.stopPreload()
		r.number, r.mark = sum(place.Ranks[:place.Node])+place.LocalRank, place.Mark
		r.startedAt, r.kills = wire.WallClock(), process.CountKills(r.pid)
		r.saves.Look(nil, process.SinceBoot(), false) // so that all its files count as new
		r.lookPause = leastLookPause
	}
	return nil
}

func (s *supervisor) dropRank(t *task) {
	t.rank = nil
	s.running--
}

func (r *rank) signalMain(signal syscall.Signal) error {
	if r.hasExited() {
		return nil
	}
	return syscall.Kill(r.pid, signal)
}

// signalGroup reports whether the rank's process group has a member. The number of an empty group may be given to another,
// so it is not used again.
func (r *rank) signalGroup(signal syscall.Signal) bool {
	r.hasGroup = r.hasGroup && syscall.Kill(-r.pid, signal) == nil
	return r.hasGroup
}

// belongsTo reports whether a child of the supervisor is part of a rank.
//
// An orphan that has also left the rank's process group may bear no trace of its rank. It counts as part of the last rank that
// runs here. That is exact under a launcher, which gives a supervisor one rank. Under -n all ranks of a generation end
// together, so the orphan is killed with the last of them, and never while its own rank may need it.
func (s *supervisor) belongsTo(r *rank, child procfs.ProcStat) bool {
	return child.PID == r.pid || r.hasGroup && child.PGRP == r.pid || s.Together && s.running == 1 && s.isFromRank(child)
}

// signalAll signals all processes of a rank, and reports whether there were any.
func (s *supervisor) signalAll(r *rank, signal syscall.Signal) bool {
	found := s.children.signal(signal, func(child procfs.ProcStat) bool { return s.belongsTo(r, child) })
	// These need no /proc, and the first also reaches a child that is just being forked.
	r.signalGroup(signal)
	_ = r.signalMain(signal) // it may have become another user's
	return found || !r.hasExited()
}

// isFromRank is false in case of doubt, since somebody else's process must never be killed.
func (s *supervisor) isFromRank(orphan procfs.ProcStat) bool {
	// A process that is dying shows no environment any more.
	if !s.needsMarks || s.children.signalled[identity{orphan.PID, orphan.Starttime}] {
		return true
	}
	environ, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", orphan.PID)) // it is another user's, or has ended
	return slices.ContainsFunc(s.marks, func(mark string) bool { return bytes.Contains(environ, []byte(mark)) })
}
