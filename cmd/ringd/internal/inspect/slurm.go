package inspect

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const (
	slurmWithin = 10 * time.Second
	// mostNodes bounds the steps that one question starts.
	mostNodes = 8
)

// Allocation is a running Slurm job, seen from outside.
type Allocation struct {
	// ID is the job's own number, also for an element of an array.
	ID    string
	nodes int
}

// FindAllocation asks Slurm about a job id.
func FindAllocation(ctx context.Context, id string) (Allocation, error) {
	ctx, cancel := context.WithTimeout(ctx, slurmWithin)
	defer cancel()
	listed, err := output(ctx, slurmCommand(ctx, "squeue", "--noheader", "--states=all", "--jobs="+id, "--format=%A %T %D"))
	if err != nil {
		return Allocation{}, fmt.Errorf("cannot look up Slurm job %s: %w", id, err)
	}
	state := "not in the queue"
	var running []Allocation
	for line := range strings.Lines(string(listed)) {
		var a Allocation
		if _, err := fmt.Sscan(line, &a.ID, &state, &a.nodes); err != nil {
			return Allocation{}, fmt.Errorf("cannot read squeue's line %.80q: %w", line, err)
		}
		if state == "RUNNING" {
			running = append(running, a)
		}
	}
	if own := slices.IndexFunc(running, func(a Allocation) bool { return a.ID == id }); own >= 0 {
		return running[own], nil
	}
	switch len(running) {
	case 0:
		return Allocation{}, fmt.Errorf("job %s is %s, so it has no daemon to ask", id, strings.ToLower(state))
	case 1:
		return running[0], nil
	}
	return Allocation{}, fmt.Errorf("job %s has %d running parts; name one, such as %s", id, len(running), running[0].ID)
}

// Ask runs ringd status on one node of the job after another, until one has a daemon that answers.
// It returns that node's place in the allocation.
func (a Allocation) Ask(ctx context.Context) (Report, int, error) {
	var problems []error
	for node := range min(a.nodes, mostNodes) {
		report, err := a.askNode(ctx, node)
		if err == nil || ctx.Err() != nil {
			return report, node, err
		}
		problems = append(problems, err)
	}
	return Report{}, 0, fmt.Errorf("no daemon of Slurm job %s answered on %d of its %d nodes:\n%w", a.ID, len(problems), a.nodes, errors.Join(problems...))
}

func (a Allocation) askNode(ctx context.Context, node int) (report Report, err error) {
	ctx, cancel := context.WithTimeout(ctx, slurmWithin)
	defer cancel()
	command, err := a.Step(ctx, node, false, "status", "--json")
	if err != nil {
		return report, err
	}
	printed, err := output(ctx, command)
	if err == nil {
		err = json.Unmarshal(printed, &report)
	}
	return report, err
}

// Step prepares a subcommand of this program as a step beside the job's own, which it takes nothing from.
func (a Allocation) Step(ctx context.Context, node int, terminal bool, args ...string) (*exec.Cmd, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	options := []string{"--jobid=" + a.ID, "--overlap", "--nodes=1", "--ntasks=1", "--relative=" + strconv.Itoa(node), "--cpus-per-task=1",
		"--gres=none", "--mpi=none", "--chdir=/", "--quiet", "--job-name=ringd-" + args[0]}
	if terminal {
		options = append(options, "--pty")
	}
	return slurmCommand(ctx, "srun", slices.Concat(options, []string{self}, args, []string{"--here", a.ID})...), nil
}

// slurmCommand drops the variables of an allocation around the caller, which srun would apply to another job.
func slurmCommand(ctx context.Context, program string, args ...string) *exec.Cmd {
	command := exec.CommandContext(ctx, program, args...)
	command.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool {
		has := func(prefix string) bool { return strings.HasPrefix(entry, prefix) }
		return has("SQUEUE_") || has("SRUN_") || has("SLURM_") && !slices.ContainsFunc([]string{"SLURM_CONF", "SLURM_JWT", "SLURM_CLUSTERS"}, has)
	})
	// SIGTERM lets srun end its step.
	command.Cancel = func() error { return command.Process.Signal(syscall.SIGTERM) }
	command.WaitDelay = time.Second
	return command
}

// output returns the first line of a failed command's complaint as the error.
func output(ctx context.Context, command *exec.Cmd) ([]byte, error) {
	printed, err := command.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && ctx.Err() != nil {
		err = fmt.Errorf("%s did not answer within %v", command.Args[0], slurmWithin)
	} else if ok && len(exit.Stderr) > 0 {
		first, _, _ := bytes.Cut(exit.Stderr, []byte("\n"))
		err = errors.New(string(first))
	}
	return printed, err
}
