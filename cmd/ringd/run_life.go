package main

import (
	"syscall"
	"time"

	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

// A life is one run of a rank under --spares. Its process group takes in a shell's children and a data loader's workers, and
// its mark also those that have left the group.
type life struct {
	pid  int
	mark string
	// exited is nil once the child has. Others of its group may then still be ending.
	exited chan syscall.WaitStatus
	lease  time.Duration
	// ordered says that a restart is ending it, and signalled that the launcher or the user is.
	paused, ordered, signalled bool
	killAt                     time.Time
}

func (l *life) signal(s syscall.Signal) {
	_ = syscall.Kill(-l.pid, s) // all of it may have ended
	if s != syscall.SIGTERM {
		process.SignalMarked(l.mark, s)
	}
}

func (l *life) stop() {
	if !l.ordered && !l.signalled {
		l.ordered, l.killAt = true, time.Now().Add(wire.TermWithin)
		l.signal(syscall.SIGTERM)
	}
}

// enforce only pauses a rank whose lease has run out, because the whole job may have been suspended.
func (l *life) enforce() {
	lapsed, isEnding := process.SinceBoot() >= l.lease && !l.signalled, !l.killAt.IsZero()
	switch {
	case isEnding && (lapsed || l.paused || time.Now().After(l.killAt)):
		l.signal(syscall.SIGKILL)
	case lapsed:
		l.paused = true
		l.signal(syscall.SIGSTOP)
	case l.paused:
		l.paused = false
		l.signal(syscall.SIGCONT)
	}
}

// isOver gives a trainer its time, although TERM has ended the shell around it.
func (l *life) isOver() bool {
	return l.exited == nil && (!time.Now().Before(l.killAt) || syscall.Kill(-l.pid, 0) != nil || !process.SignalMarked(l.mark, 0))
}
