package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/ringd/ringd/cmd/ringd/internal/doctor"
	"github.com/ringd/ringd/env"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/settings"
)

// The doctor's ranks have nothing to load or compute, so it gives up sooner than a trainer, unless told otherwise.
const doctorStartTimeout, doctorTimeout = 20 * time.Second, time.Minute

const formingRemedy = "compare the nodes' reports. Where fingerprints differ, give all nodes one --secret-file or RINGD_SECRET; " +
	"where addresses are on different networks, set --interface; where a report is missing, see why that task did not start. " +
	"Otherwise suspect a firewall, and give --port-range the ports that it leaves open"

func doctorCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "doctor [flags]",
		Short: "check a launch's addresses, links, secret, CPUs and GPUs, as one rank of it",
		Example: `  srun -N4 --ntasks-per-node=8 ringd doctor
  mpirun -np 32 ringd doctor --interface ib0
  ringd run -n 4 --nodes 2 -- ringd doctor`,
		Args: cobra.NoArgs,
	}
	return withSettings(c, runDoctor)
}

func runDoctor(s settings.Settings, _ []string) error {
	defaults := settings.Default()
	if s.StartTimeout == defaults.StartTimeout {
		s.StartTimeout = doctorStartTimeout
	}
	if s.Timeout == defaults.Timeout {
		s.Timeout = doctorTimeout
	}
	s.MinRanks = 0
	findings, err := examine(context.Background(), s)
	if findings == nil {
		return err
	}
	if _, printErr := fmt.Print(findings.Text()); printErr != nil || err != nil || findings.Problems() == 0 {
		return errors.Join(err, printErr)
	}
	return process.ExitCode(1)
}

// examine returns findings on the ranks that are to print them: rank 0, or each node's first if the group fails.
func examine(ctx context.Context, s settings.Settings) (*doctor.Findings, error) {
	id, err := env.Detect(job.LookupEnv)
	if err != nil {
		findings := new(doctor.Findings)
		findings.Problem("", err.Error(), "unset the variables of a launcher that did not start this process")
		return findings, nil
	}
	j, err := job.Resolve(ctx, id, s)
	own := doctor.Examine(id, j, s)
	alone := func(what, remedy string) (*doctor.Findings, error) {
		// Some launchers end the job at its first failure, so the other ranks give the node's first one time to print.
		if id.LocalRank > 0 && j.ID != "" {
			time.Sleep(time.Second)
			return nil, process.ExitCode(1)
		}
		findings := doctor.JudgeAlone(own, j.ID, j.Seeds)
		findings.Problem(own.Host, what, remedy)
		return findings, nil
	}
	if err != nil {
		return alone(doctor.Advise(err.Error(), "correct the setting that this names, alike on all nodes"))
	}
	comm, err := connectWith(ctx, s)
	if err != nil {
		return alone("the group cannot form: "+err.Error(), formingRemedy)
	}
	all, err := doctor.ExamineTogether(ctx, comm, own, j, s)
	closeErr := comm.Close()
	switch {
	case err != nil:
		return alone("the group formed, then failed: "+err.Error(), "let every node reach every other over TCP, with the same MTU; ringd status shows a job that hangs")
	case all == nil:
		return nil, closeErr
	}
	return doctor.Judge(all, j.ID), closeErr
}
