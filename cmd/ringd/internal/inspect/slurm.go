package inspect

import (
	"bytes"
	"cmp"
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

// An allocation is a running Slurm job, seen from outside.
type allocation struct {
	// id is the job's own number, also for an element of an array.
	id    string
	nodes int
}

// findAllocation asks Slurm about a job id.
func findAllocation(ctx context.Context, id string) (allocation, error) {
	ctx, cancel := context.WithTimeout(ctx, slurmWithin)
	defer cancel()
	listed, err := output(ctx, slurmCommand(ctx, "squeue", "--noheader", "--states=all", "--jobs="+id, "--format=%A %T %D"))
	if err != nil {
		return allocation{}, fmt.Errorf("cannot look up Slurm job %s: %w", id, err)
	}
	state := "not in the queue"
	var running []allocation
	for line := range strings.Lines(string(listed)) {
		var a allocation
		if _, err := fmt.Sscan(line, &a.id, &state, &a.nodes); err != nil {
			return allocation{}, fmt.Errorf("cannot read squeue's line %.80q: %w", line, err)
		}
		if state == "RUNNING" {
			running = append(running, a)
		}
	}
	if own := slices.IndexFunc(running, func(a allocation) bool { return a.id == id }); own >= 0 {
		return running[own], nil
	}
	switch len(running) {
	case 0:
		return allocation{}, fmt.Errorf("job %s is %s, so it has no daemon to ask", id, strings.ToLower(state))
	case 1:
		return running[0], nil
	}
	return allocation{}, fmt.Errorf("job %s has %d running parts; name one, such as %s", id, len(running), running[0].id)
}

// AskSlurm runs ringd status on one node of a Slurm job after another, until one has a daemon that answers.
func AskSlurm(ctx context.Context, id string) (SlurmNode, Report, error) {
	a, findErr := findAllocation(ctx, id)
	self, selfErr := os.Executable()
	if err := cmp.Or(findErr, selfErr); err != nil {
		return SlurmNode{}, Report{}, err
	}
	var problems []error
	for place := range min(a.nodes, mostNodes) {
		node := SlurmNode{a.id, place, self}
		report, err := node.ask(ctx)
		if err == nil || ctx.Err() != nil {
			return node, report, err
		}
		problems = append(problems, err)
	}
	return SlurmNode{}, Report{}, fmt.Errorf("no daemon of Slurm job %s answered on %d of its %d nodes:\n%w", a.id, len(problems), a.nodes, errors.Join(problems...))
}

// A SlurmNode is a node of a Slurm job, on which this program has the same path.
type SlurmNode struct {
	job     string
	place   int
	program string
}

func (n SlurmNode) ask(ctx context.Context) (report Report, err error) {
	ctx, cancel := context.WithTimeout(ctx, slurmWithin)
	defer cancel()
	printed, err := output(ctx, n.Step(ctx, false, "status", "--json"))
	if err == nil {
		err = json.Unmarshal(printed, &report)
	}
	return report, err
}

// Step prepares a subcommand of this program as a step beside the job's own, which it takes no resources from.
func (n SlurmNode) Step(ctx context.Context, terminal bool, args ...string) *exec.Cmd {
	options := []string{"--jobid=" + n.job, "--overlap", "--nodes=1", "--ntasks=1", "--relative=" + strconv.Itoa(n.place), "--cpus-per-task=1",
		"--gres=none", "--mpi=none", "--chdir=/", "--quiet", "--job-name=ringd-" + args[0]}
	if terminal {
		options = append(options, "--pty")
	}
	return slurmCommand(ctx, "srun", slices.Concat(options, []string{n.program}, args, []string{"--here", n.job})...)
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
