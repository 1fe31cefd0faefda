package process

import (
	"os"
	"os/signal"
	"slices"
	"syscall"
)

// A launcher ends a job with one of EndingSignals, and tells it with one of WarningSignals that its time is nearly up.
var (
	EndingSignals  = []os.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGQUIT}
	WarningSignals = []os.Signal{syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGALRM, syscall.SIGXCPU}
)

// Catch leaves out ignored signals, because what nohup ignores must stay ignored in the ranks.
func Catch(to chan<- os.Signal, signals ...os.Signal) {
	for _, s := range signals {
		if !signal.Ignored(s) {
			signal.Notify(to, s)
		}
	}
}

// A Death is the kind of signal that has ended a process.
type Death int

const (
	// NoSignal is an exit.
	NoSignal Death = iota
	// Killed, Terminated and Warned come from outside.
	Killed
	Terminated
	Warned
	// Aborted is how a backend ends a rank whose peer has failed, and Crashed is any other signal.
	Aborted
	Crashed
)

// DeathOf takes a ShellCode, so that it also sees through a shell that has passed on its command's death.
func DeathOf(code int) Death {
	const lastSignal = 64
	switch signal := syscall.Signal(code - 128); {
	case signal < 1 || signal > lastSignal:
		return NoSignal
	case signal == syscall.SIGKILL:
		return Killed
	case slices.Contains(EndingSignals, os.Signal(signal)):
		return Terminated
	case slices.Contains(WarningSignals, os.Signal(signal)):
		return Warned
	case signal == syscall.SIGABRT || signal == syscall.SIGPIPE:
		return Aborted
	}
	return Crashed
}
