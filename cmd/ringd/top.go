package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/ringd/ringd/cmd/ringd/internal/inspect"
	"github.com/ringd/ringd/cmd/ringd/internal/top"
)

// Less than shortestInterval gives too few samples of a link.
const shortestInterval, longestInterval = 200 * time.Millisecond, time.Minute

func topCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "top [flags] [JOB]",
		Short: "watch a running job's links and waits, and name its straggler",
		Example: `  ringd top
  ringd top 81234    # a Slurm job id, also from a login node
  ringd top --interval 5s > frame.txt`,
	}
	interval := c.Flags().Duration("interval", time.Second, "the `time` between two surveys")
	return withJobChoice(c, func(choice jobChoice) error { return watch(choice, *interval) })
}

func watch(choice jobChoice, interval time.Duration) error {
	if interval < shortestInterval || interval > longestInterval {
		return usagef("--interval wants %v to %v, not %v", shortestInterval, longestInterval, interval)
	}
	ctx := context.Background()
	snapshot, err := inspect.Collect(ctx, choice.name)
	switch {
	case err != nil:
		return err
	case len(snapshot.Jobs) == 0 && choice.slurmJob != "":
		return watchThroughSlurm(ctx, choice, interval)
	case len(snapshot.Jobs) == 0:
		return choice.notFound(snapshot.Silent)
	}
	var view top.View
	view.Add(snapshot)
	if top.OnTerminal() {
		return view.Watch(ctx, choice.name, interval)
	}
	time.Sleep(interval)
	snapshot, err = inspect.Collect(ctx, choice.name)
	if err != nil {
		return err
	}
	view.Add(snapshot)
	_, err = fmt.Print(view.Text())
	return err
}

// watchThroughSlurm becomes srun, which then owns the terminal and gets the signals.
func watchThroughSlurm(ctx context.Context, choice jobChoice, interval time.Duration) error {
	node, _, err := inspect.AskSlurm(ctx, choice.slurmJob)
	if err != nil {
		return err
	}
	step := node.Step(ctx, top.OnTerminal(), "top", "--interval="+interval.String())
	return errors.Join(step.Err, os.NewSyscallError("run srun", syscall.Exec(step.Path, step.Args, step.Env)))
}
