package main

import (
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
	// termWithin is how long a rank has between TERM and KILL.
	termWithin = time.Second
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
}

// A life is a rank's process group, which takes in a shell's children and a data loader's workers.
type life struct {
	pid    int
	exited chan syscall.WaitStatus
	lease  time.Duration
	paused bool
	// killAt is set once it has been told to end.
	killAt time.Time
}

func (l *life) signal(s syscall.Signal) { _ = syscall.Kill(-l.pid, s) } // all of it may have ended

// follow returns the job's exit code.
func (c *crew) follow(t *task) error {
	// The kernel sends Pdeathsig when the thread that started the child ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	f, glance := &follower{crew: c, task: t}, time.NewTicker(glanceEvery)
	defer glance.Stop()
	t.daemon.Enrol(c.options.spares, c.options.maxRestarts, nil)
	for {
		var exited <-chan syscall.WaitStatus
		if f.rank != nil {
			exited = f.rank.exited
		}
		var err error
		select {
		case <-c.starting.Done():
			return f.withdraw()
		case status := <-exited:
			f.bury(status)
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
	if order.Stop && f.rank.killAt.IsZero() {
		f.rank.killAt = time.Now().Add(termWithin)
		f.rank.signal(syscall.SIGTERM)
	}
	f.rank.lease = max(f.rank.lease, order.Lease)
	f.enforce()
	return nil
}

func (f *follower) startRank(place *wire.Place) error {
	environ, err := f.options.environAt(f.task, place)
	if err != nil {
		return err
	}
	child := f.command(f.task, environ, place.Restarts)
	child.Stdin, child.SysProcAttr.Setpgid = nil, true
	if err := f.start(f.task, child); err != nil {
		return err
	}
	rank := &life{pid: child.Process.Pid, exited: make(chan syscall.WaitStatus, 1)}
	go func() {
		_ = child.Wait() // the status says it all
		status, _ := child.ProcessState.Sys().(syscall.WaitStatus)
		rank.exited <- status
	}()
	f.rank = rank
	return nil
}

// enforce only pauses a rank whose lease has run out, because the whole job may have been suspended.
func (f *follower) enforce() {
	rank := f.rank
	switch lapsed := process.SinceBoot() >= rank.lease; {
	case !rank.killAt.IsZero() && (lapsed || rank.paused || time.Now().After(rank.killAt)):
		rank.signal(syscall.SIGKILL)
	case lapsed:
		rank.paused = true
		rank.signal(syscall.SIGSTOP)
	case rank.paused:
		rank.paused = false
		rank.signal(syscall.SIGCONT)
	}
}

func (f *follower) glance() error {
	if f.rank != nil {
		f.enforce()
	}
	if f.silence += glanceEvery; f.silence < f.settings.DeadAfter+termWithin {
		return nil
	}
	f.silence = 0
	if err := f.daemon.Kill(); err != nil {
		return fmt.Errorf("this node's daemon is frozen: %w", err)
	}
	return nil
}

func (f *follower) bury(status syscall.WaitStatus) {
	ordered := !f.rank.killAt.IsZero()
	if ordered || status != 0 {
		f.rank.signal(syscall.SIGKILL)
	}
	f.forget(f.task)
	f.daemon.Ended(f.rank.pid, status, ordered)
	f.rank = nil
}

func (f *follower) killRank() {
	if f.rank != nil {
		f.rank.killAt = time.Now()
		f.rank.signal(syscall.SIGKILL)
		f.bury(<-f.rank.exited)
	}
}

// replaceDaemon gives the rank no time, since the other nodes count on that.
func (f *follower) replaceDaemon() error {
	f.killRank()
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
func (f *follower) withdraw() error {
	f.daemon.Withdraw()
	if f.rank == nil {
		return f.explain(nil)
	}
	if f.rank.paused {
		f.killRank()
		return f.explain(nil)
	}
	status := <-f.rank.exited
	f.bury(status)
	return ending(&wire.End{Code: process.ShellCode(status)})
}
