package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/ringd/ringd/cmd/ringd/internal/inspect"
)

func statusCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "status [flags] [JOB]",
		Short: "show where each rank of your running jobs is, and who waits for whom",
		Example: `  ringd status
  ringd status 81234    # a Slurm job id, also from a login node
  ringd status --json`,
	}
	asJSON := c.Flags().Bool("json", false, "print one line of JSON")
	return withJobChoice(c, func(choice jobChoice) error { return printStatus(choice, *asJSON) })
}

// jobChoice is which job to look at.
type jobChoice struct {
	// name is empty for all jobs on this machine.
	name string
	// slurmJob is where to look if nothing is found here, or empty.
	slurmJob string
}

// withJobChoice gives a command the argument JOB, and what to run with it.
func withJobChoice(c *cobra.Command, run func(jobChoice) error) *cobra.Command {
	here := c.Flags().Bool("here", false, "look only on this machine, never through srun")
	c.Args = cobra.MaximumNArgs(1)
	c.RunE = func(*cobra.Command, []string) error {
		choice := jobChoice{name: c.Flags().Arg(0)}
		if id := cmp.Or(choice.name, os.Getenv("SLURM_JOB_ID")); inspect.IsSlurmJob(id) && !*here {
			choice.slurmJob = id
		}
		return run(choice)
	}
	return c
}

func (c jobChoice) notFound(silent []inspect.SilentDaemon) error {
	host, _ := os.Hostname() // only for the message
	switch {
	case len(silent) > 0:
		return fmt.Errorf("the daemon on %s (pid %d) does not answer: %s; ask on another node of the job", host, silent[0].Pid, silent[0].Reason)
	case c.name != "":
		return fmt.Errorf("no daemon of job %.80q runs on %s", c.name, host)
	}
	return fmt.Errorf("no ringd job of yours runs on %s; from a login node, give the Slurm job id", host)
}

func printStatus(choice jobChoice, asJSON bool) error {
	ctx := context.Background()
	snapshot, err := inspect.Collect(ctx, choice.name)
	if err != nil {
		return err
	}
	found := snapshot.Report()
	var failure error
	if len(found.Jobs) == 0 && choice.slurmJob == "" {
		failure = choice.notFound(snapshot.Silent)
	} else if len(found.Jobs) == 0 {
		var remote inspect.Report
		_, remote, failure = inspect.AskSlurm(ctx, choice.slurmJob)
		found.Jobs = append(found.Jobs, remote.Jobs...)
	}
	if asJSON {
		err = json.NewEncoder(os.Stdout).Encode(found)
	} else if failure == nil {
		_, err = fmt.Print(found.Text())
	}
	return errors.Join(failure, err)
}
