// Package supervise is ringd run: it starts ranks, passes signals on to them, and ends them.
//
// One goroutine owns all state. It starts and reaps every child, so a rank's pid cannot be reused behind its back. It obeys
// orders, which come from each node's daemon under --spares. Otherwise it gives itself the only order there is: to start.
package supervise

import (
	"context"
	"errors"
	"io/fs"
	"os/exec"
	"strconv"

	"github.com/ringd/ringd/cmd/ringd/internal/steps"
	"github.com/ringd/ringd/env"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/settings"
)

// Options are the command line of ringd run.
type Options struct {
	Argv []string
	// Together says that all ranks restart together: --spares was given, if only as 0.
	Together            bool
	Spares, MaxRestarts int
	BindGPU             bool
	// Checkpoints is the folder of the job's checkpoints, if it is known.
	Checkpoints string
	// Step is nil unless another ringd run has started this one, in a Slurm step for its node.
	Step *steps.Step
	// Consumed names the variables of these options, which a ringd run inside a rank must not apply again.
	Consumed []string
	// Report writes a line for the user.
	Report func(format string, args ...any)
}

// Wrap runs the one rank that a launcher gave this process. A rank's failure is a process.ExitCode.
// The caller must exit afterwards, because the process keeps its signal handlers and stays a subreaper.
func Wrap(o Options, id env.Identity, s settings.Settings) error {
	sup := newSupervisor(o)
	job.KeepForChild()
	j, err := sup.resolve(id, s)
	if err != nil {
		return sup.explain(err)
	}
	host, port := launcherMaster(sup.ctx, id, j)
	if err := sup.addTask(j, s, j.LocalRank, host, port); err != nil {
		return err
	}
	if err := sup.run(); err != nil {
		return err
	}
	if sup.ctx.Err() != nil {
		o.Step.Left(sup.firstFailure())
	}
	// A failed rank does not finalize, so the launcher reacts as it would without a wrapper.
	if len(sup.failures) == 0 || s.MinRanks > 0 {
		if err := job.Finalize(); err != nil {
			o.Report("ringd run: warning: rank %d: %v", j.Rank, err)
		}
	}
	return sup.firstFailure()
}

func (s *supervisor) resolve(id env.Identity, set settings.Settings) (job.Job, error) {
	if s.Step != nil {
		return s.Step.Begin(id.LocalRank), nil
	}
	return job.Resolve(s.ctx, id, set)
}

// Launch is Wrap for a whole job on this machine. The layout has the number of ranks on each node.
func Launch(o Options, layout []int, s settings.Settings) error {
	sup := newSupervisor(o)
	sup.oneMachine = true
	jobs := job.OnLoopback(layout)
	port, err := freeMasterPort(sup.ctx, jobs[0].ID)
	if err != nil {
		return err
	}
	if s.Job != "" {
		for i := range jobs {
			jobs[i].ID = "job/" + s.Job + "/" + jobs[i].ID
		}
	}
	s.Join, s.Job = "", ""
	for node, ranks := range layout {
		if len(layout) > 1 {
			s.NodeName, s.Interface = jobs[0].Hosts[node], "lo"
		}
		for _, j := range jobs[len(sup.tasks):][:ranks] {
			if err := sup.addTask(j, s, j.Rank, loopback, strconv.Itoa(port)); err != nil {
				return err
			}
		}
	}
	if err := sup.run(); err != nil {
		return err
	}
	if s.MinRanks > 0 && len(jobs)-len(sup.failures) >= s.MinRanks {
		return nil
	}
	return sup.firstFailure()
}

// StartFailure returns the exit code of a shell that could not start a command.
func StartFailure(err error) process.ExitCode {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return 127
	}
	return 126
}

func (s *supervisor) firstFailure() error {
	if len(s.failures) == 0 {
		return nil
	}
	return s.failures[0]
}

// explain replaces an error that may come from a signal by that signal's exit code.
func (s *supervisor) explain(err error) error {
	if cause := context.Cause(s.ctx); cause != nil {
		return cause
	}
	return err
}
