package supervise

import (
	"context"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"github.com/ringd/ringd/internal/process"
)

var (
	endingSignals = []os.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGQUIT}
	// warningSignals go to a rank's main process alone. A data loader's workers would die of them.
	warningSignals = []os.Signal{syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGALRM, syscall.SIGXCPU}
)

// catchEndingSignals returns a context that the first of them ends, which cuts start-up short. It then passes each one on.
func catchEndingSignals(passed chan<- os.Signal) context.Context {
	ctx, cancel := context.WithCancelCause(context.Background())
	caught := make(chan os.Signal, cap(passed))
	catch(caught, endingSignals...)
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
	catch(s.signals, warningSignals...)
	catch(s.signals, syscall.SIGCONT)
	if s.Together {
		catch(s.signals, syscall.SIGTSTP) // Ctrl-Z does not reach the ranks' own process groups
	}
}

// catch leaves out ignored signals, because what nohup ignores must stay ignored in the ranks.
func catch(to chan<- os.Signal, signals ...os.Signal) {
	for _, s := range signals {
		if !signal.Ignored(s) {
			signal.Notify(to, s)
		}
	}
}

func (s *supervisor) forward(caught os.Signal) {
	number := caught.(syscall.Signal)
	for _, t := range s.tasks {
		if t.rank == nil {
			continue
		}
		if t.rank.hasGroup && !slices.Contains(warningSignals, caught) {
			t.rank.signalGroup(number)
		} else if err := t.rank.signalMain(number); err != nil {
			s.Report("ringd run: cannot signal rank %d: %v", t.job.Rank, err)
		}
	}
	if number == syscall.SIGTSTP {
		_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP) // which cannot fail
	}
}
