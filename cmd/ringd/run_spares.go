package main

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"syscall"
	"time"

	"github.com/ringd/ringd/internal/attach"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

const (
	glanceEvery = 100 * time.Millisecond
	// mostDaemons bounds those that one task starts in the place of dead ones.
	mostDaemons = 100
)

// A follower is a task under --spares, which runs whatever rank its daemon orders.
type follower struct {
	*crew
	*task
	memo []byte
	// silence is the running time since the daemon was last heard.
	silence time.Duration
	daemons int
	rank    *life
	// status is that of the newest child to have exited.
	status syscall.WaitStatus
}

// follow returns the job's exit code.
func (c *crew) follow(t *task) error {
	// The kernel sends Pdeathsig when the thread that started the child ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	f, glance := &follower{crew: c, task: t}, time.NewTicker(glanceEvery)
	defer glance.Stop()
	t.daemon.Enrol(c.options.spares, c.options.maxRestarts, nil)
	for signalled := c.starting.Done(); ; {
		var exited <-chan syscall.WaitStatus
		if f.rank != nil {
			exited = f.rank.exited
		}
		var err error
		select {
		case <-signalled:
			signalled = nil
		case f.status = <-exited:
			if f.rank.exited = nil; process.ShellCode(f.status) == 128+int(syscall.SIGTERM) && f.rank.killAt.IsZero() {
				time.Sleep(restartPause) // the same signal may be on its way here
			}
		case <-glance.C:
			err = f.glance()
		case order, alive := <-t.daemon.Orders():
			if f.silence = 0; !alive {
				err = f.replaceDaemon()
			} else if order.End != nil {
				return ending(order.End)
			} else {
				err = f.obey(order)
			}
		}
		if err != nil {
			f.killRank()
			return c.explain(err)
		}
		if c.starting.Err() != nil && f.rank == nil {
			return c.explain(nil)
		}
		if c.starting.Err() != nil && !f.rank.signalled {
			f.withdraw()
		}
		if rank := f.rank; rank != nil && rank.isOver() {
			if f.bury(); rank.signalled {
				return ending(&wire.End{Code: process.ShellCode(f.status)})
			}
		}
	}
}

func ending(end *wire.End) error {
	if end.Cause != "" {
		report("ringd run: %s", end.Cause)
	}
	if end.Code != 0 {
		return exitCode(end.Code)
	}
	return nil
}

func (f *follower) obey(order *wire.Order) error {
	if order.Memo != nil {
		f.memo = order.Memo
	}
	if order.Start != nil && f.rank == nil {
		if err := f.startRank(order.Start); err != nil {
			return err
		}
	}
	if f.rank == nil {
		return nil
	}
	if order.Stop {
		f.rank.stop()
	}
	f.rank.lease = max(f.rank.lease, order.Lease)
	f.rank.enforce()
	return nil
}

func (f *follower) startRank(place *wire.Place) error {
	environ, err := f.options.environAt(f.task, place)
	if err != nil {
		return err
	}
	child := f.command(f.task, append(environ, place.Mark), place.Restarts)
	child.Stdin, child.SysProcAttr.Setpgid = nil, true
	if err := f.start(f.task, child); err != nil {
		return err
	}
	exited := make(chan syscall.WaitStatus, 1)
	go func() {
		_ = child.Wait() // the status says it all
		status, _ := child.ProcessState.Sys().(syscall.WaitStatus)
		exited <- status
	}()
	f.rank = &life{pid: child.Process.Pid, mark: place.Mark, exited: exited}
	return nil
}

func (f *follower) glance() error {
	if f.rank != nil {
		f.rank.enforce()
	}
	if f.silence += glanceEvery; f.silence < f.settings.DeadAfter+wire.TermWithin {
		return nil
	}
	f.silence = 0
	if err := f.daemon.Kill(); err != nil {
		return fmt.Errorf("this node's daemon is frozen: %w", err)
	}
	return nil
}

func (f *follower) bury() {
	if f.rank.ordered || f.status != 0 {
		f.rank.signal(syscall.SIGKILL)
	}
	f.forget(f.task)
	f.daemon.Ended(f.rank.pid, f.status, f.rank.ordered)
	f.rank = nil
}

func (f *follower) killRank() {
	if rank := f.rank; rank != nil {
		rank.ordered = true
		if rank.signal(syscall.SIGKILL); rank.exited != nil {
			f.status = <-rank.exited
		}
		f.bury()
	}
}

// replaceDaemon gives the rank no time, since the other nodes count on that.
func (f *follower) replaceDaemon() error {
	f.killRank()
	if f.starting.Err() != nil {
		return context.Cause(f.starting)
	}
	if f.daemons++; f.memo == nil || f.daemons > mostDaemons {
		return errors.New("this node's daemon has died")
	}
	if secret := f.daemon.Secret(); secret != nil {
		f.job.Secret = secret
	}
	f.job.SharesSecret = false
	next, err := attach.HoldOwn(f.starting, f.job, f.settings)
	if err != nil {
		return err
	}
	f.daemon.Close()
	f.daemon = next
	next.Enrol(f.options.spares, f.options.maxRestarts, f.memo)
	return nil
}

// withdraw follows a signal that ends the job. The rank has had it too, and gets all the time that the launcher gives it.
func (f *follower) withdraw() {
	f.daemon.Withdraw()
	f.rank.signalled, f.rank.killAt = true, time.Time{}
	if errors.Is(context.Cause(f.starting), exitCode(128+syscall.SIGTERM)) {
		f.rank.killAt = time.Now().Add(f.settings.Timeout)
	}
	if f.rank.paused {
		f.rank.signal(syscall.SIGKILL)
	}
}
