package steps

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
	"syscall"
	"time"

	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

const (
	variable = "RINGD_TASK_STEP"
	// echoWithin is how far apart a signal from Slurm and its copy from the batch script may arrive.
	echoWithin = 2 * time.Second
)

// A task tells the ringd run that has started it of these, in a line on standard error: the step's token, the word, and a code.
// That needs no open port, and srun's own exit code would not do, since it also counts OOM kills that the job has outlived.
const (
	began  = "began"
	joined = "joined"
	// ended is the end of the whole job. gaveUp is this node's alone, and left follows a signal.
	ended  = "ended"
	gaveUp = "gave-up"
	left   = "left"
)

// Step is what the tasks of one step inherit. Its methods do nothing on a nil one.
type Step struct {
	// Job is as the node's first task sees it.
	Job   job.Job
	Token string
	// Rejoins says that the node has had a step before.
	Rejoins bool

	signalledAt map[syscall.Signal]time.Time
}

// Inherit returns nil in a process that Run has not started. Its children inherit nothing.
func Inherit() (*Step, error) {
	text := os.Getenv(variable)
	if text == "" {
		return nil, nil
	}
	s := &Step{signalledAt: map[syscall.Signal]time.Time{}}
	if err := errors.Join(json.Unmarshal([]byte(text), s), os.Unsetenv(variable)); err != nil {
		return nil, fmt.Errorf("%s is not as ringd run left it: %w", variable, err)
	}
	return s, nil
}

// Begin returns a task's view of the job. From then on, the process gets the signals that are sent to the batch script's ringd run.
func (s *Step) Begin(localRank int) job.Job {
	s.say(began, 0)
	go func() {
		for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
			if number, err := strconv.Atoi(lines.Text()); err == nil {
				_ = syscall.Kill(os.Getpid(), syscall.Signal(number)) // it fails only for a number that is no signal
			}
		}
	}()
	j := s.Job
	j.Rank, j.LocalRank = j.Rank+localRank, localRank
	return j
}

// IsEcho reports whether a signal has just come by the other way.
func (s *Step) IsEcho(signal syscall.Signal) bool {
	if s == nil || signal == syscall.SIGCONT || signal == syscall.SIGTSTP {
		return false
	}
	if time.Since(s.signalledAt[signal]) < echoWithin {
		return true
	}
	s.signalledAt[signal] = time.Now()
	return false
}

// Joined says that the node is part of the job's newest plan.
func (s *Step) Joined() { s.say(joined, 0) }

// Ended passes on the daemon's last order.
func (s *Step) Ended(end wire.End) {
	if end.Agreed {
		s.say(ended, end.Code)
	} else {
		s.say(gaveUp, end.Code)
	}
}

// Left says how a task has ended after a signal: with nil, or with a process.ExitCode.
func (s *Step) Left(outcome error) {
	code, _ := errors.AsType[process.ExitCode](outcome)
	s.say(left, int(code))
}

func (s *Step) say(word string, code int) {
	if s != nil {
		fmt.Fprintln(os.Stderr, s.Token, word, code)
	}
}
