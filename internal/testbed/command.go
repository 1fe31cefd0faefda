package testbed

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// launcherVariables are the prefixes that a test's child does not inherit, so that tests also pass inside a job.
var launcherVariables = []string{"RINGD_", "SLURM_", "OMPI_", "PMI_", "PMIX_", "MPI_LOCAL", "MV2_", "FLUX_", "PALS_",
	"TORCHELASTIC_", "RANK=", "WORLD_SIZE=", "LOCAL_RANK=", "LOCAL_WORLD_SIZE=", "MASTER_"}

// Command is a program to run.
type Command struct {
	Args []string
	// Env holds NAME=value entries on top of the test's own environment, less any launcher's variables.
	Env []string
	// Timeout, one minute by default, kills the process group and fails the test.
	Timeout time.Duration
}

// Result is how a command ended.
type Result struct {
	Stdout, Stderr string
	// Code is 128 plus the signal's number if one killed the process.
	Code int
}

func (r Result) String() string {
	return fmt.Sprintf("exit code %d\n--- stdout\n%s--- stderr\n%s", r.Code, r.Stdout, r.Stderr)
}

// Lines returns the lines of standard output, sorted, since ranks print in any order.
func (r Result) Lines() []string {
	return slices.Sorted(strings.FieldsFuncSeq(r.Stdout, func(r rune) bool { return r == '\n' }))
}

// Process is a command that has been started in a process group of its own.
type Process struct {
	Pid int

	t              testing.TB
	cmd            *exec.Cmd
	deadline       context.Context
	stdout, stderr output
	// err is set before ended is closed.
	ended chan struct{}
	err   error
}

// Run runs the command to its end.
func (c Command) Run(t testing.TB) Result {
	t.Helper()
	return c.Start(t).Wait()
}

// MustRun fails the test unless the command succeeds.
func (c Command) MustRun(t testing.TB) Result {
	t.Helper()
	result := c.Run(t)
	if result.Code != 0 {
		t.Fatalf("%q: %v", c.Args, result)
	}
	return result
}

// Start starts the command. If it still runs when the test ends, its process group is killed.
func (c Command) Start(t testing.TB) *Process {
	t.Helper()
	deadline, cancel := context.WithTimeout(context.Background(), cmp.Or(c.Timeout, time.Minute))
	cmd := exec.CommandContext(deadline, c.Args[0], c.Args[1:]...)
	p := &Process{t: t, cmd: cmd, deadline: deadline, ended: make(chan struct{})}
	cmd.Env = append(slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return slices.ContainsFunc(launcherVariables, func(prefix string) bool { return strings.HasPrefix(entry, prefix) })
	}), c.Env...)
	cmd.Stdout, cmd.Stderr = &p.stdout, &p.stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = 5 * time.Second
	if err := cmd.Start(); err != nil {
		cancel()
		t.Fatal(err)
	}
	p.Pid = cmd.Process.Pid
	go func() {
		p.err = cmd.Wait()
		close(p.ended)
	}()
	t.Cleanup(func() {
		cancel()
		<-p.ended
	})
	return p
}

// Wait fails the test if the command timed out, or succeeded but left a process that holds its output open.
func (p *Process) Wait() Result {
	p.t.Helper()
	<-p.ended
	result := Result{p.stdout.String(), p.stderr.String(), p.cmd.ProcessState.ExitCode()}
	if status := p.cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
		result.Code = 128 + int(status.Signal())
	}
	if p.err != nil && p.deadline.Err() != nil {
		p.t.Fatalf("%q timed out: %v", p.cmd.Args, result)
	}
	if errors.Is(p.err, exec.ErrWaitDelay) {
		p.t.Fatalf("%q left a process behind that holds its output: %v", p.cmd.Args, result)
	}
	return result
}

// Signal sends a signal to the process alone, not to its group.
func (p *Process) Signal(signal syscall.Signal) {
	p.t.Helper()
	if err := p.cmd.Process.Signal(signal); err != nil {
		p.t.Fatal(err)
	}
}

// AwaitOutput waits until standard output holds text count times, and returns that output.
func (p *Process) AwaitOutput(text string, count int) string {
	p.t.Helper()
	for ended := false; ; {
		if out := p.stdout.String(); strings.Count(out, text) >= count {
			return out
		}
		if ended {
			p.t.Fatalf("%q ended before it printed %q %d times: %v", p.cmd.Args, text, count, p.Wait())
		}
		select {
		case <-p.ended:
			ended = true
		case <-time.After(5 * time.Millisecond):
		}
	}
}

type output struct {
	mutex  sync.Mutex
	buffer bytes.Buffer
}

func (o *output) Write(data []byte) (int, error) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	return o.buffer.Write(data)
}

func (o *output) String() string {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	return o.buffer.String()
}
