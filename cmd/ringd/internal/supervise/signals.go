package supervise

import (
	"context"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/ringd/ringd/internal/process"
)

// catchEndingSignals returns a context that the first such signal ends, which cuts start-up short. It then passes each one on.
func catchEndingSignals(passed chan<- os.Signal) context.Context {
	ctx, cancel := context.WithCancelCause(context.Background())
	caught := make(chan os.Signal, cap(passed))
	process.Catch(caught, process.EndingSignals...)
	// A closed standard error must not kill the supervisor, and with it the ranks.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	go func() {
		for s := range caught {
			cancel(process.ExitCode(128 + s.(syscall.Signal)))
			passed <- s
		}
	}()
	return ctx
}

// catchOtherSignals comes just before the ranks start. A warning that had been queued earlier would kill them.
func (s *supervisor) catchOtherSignals() {
	process.Catch(s.signals, process.WarningSignals...)
	process.Catch(s.signals, syscall.SIGCONT)
	if s.Together {
		process.Catch(s.signals, syscall.SIGTSTP) // Ctrl-Z does not reach the ranks' own process groups
	}
}

// forward passes a signal to each rank's main process alone, as Slurm does, since a data loader's workers would die of it.
// Only what a terminal would send to all of a rank's processes goes to them.
func (s *supervisor) forward(caught os.Signal) {
	number := caught.(syscall.Signal)
	if s.Step.IsEcho(number) {
		return
	}
	isWarning := slices.Contains(process.WarningSignals, caught)
	if isWarning {
		s.warnedAt = time.Now()
	}
	own := statOf(os.Getpid())
	toAll := number == syscall.SIGTSTP || number == syscall.SIGCONT || (!isWarning && number != syscall.SIGTERM && own.TPGID == own.PGRP)
	for _, t := range s.tasks {
		if t.rank == nil {
			continue
		}
		if t.rank.hasGroup && toAll {
			t.rank.signalGroup(number)
		} else if err := t.rank.signalMain(number); err != nil {
			s.Report("ringd run: cannot signal rank %d: %v", t.job.Rank, err)
		}
	}
	if number == syscall.SIGTSTP {
		_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP) // which cannot fail
	}
}
