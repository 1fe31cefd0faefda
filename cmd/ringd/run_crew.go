package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/ringd/ringd/internal/attach"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/settings"
)

// restartPause keeps a broken trainer from spinning, and lets a signal to the whole job arrive first.
const restartPause = 200 * time.Millisecond

var (
	endingSignals = []os.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGQUIT}
	otherSignals  = []os.Signal{syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGALRM, syscall.SIGXCPU, syscall.SIGCONT}
)

// A task is one rank, through all its restarts.
type task struct {
	job      job.Job
	settings settings.Settings
	environ  []string
	stdin    io.Reader
	daemon   *attach.Held
}

// A crew is the children of one ringd run. Without --spares they stay in its process group, where the terminal and
// the launcher expect them.
type crew struct {
	argv    []string
	options *runOptions
	// starting ends, with an exitCode as its cause, once a signal has asked the job to end.
	starting context.Context

	mutex    sync.Mutex
	running  map[*task]*exec.Cmd
	failures []exitCode
}

// newCrew passes signals on from now until the process exits.
func newCrew(argv []string, options *runOptions) *crew {
	starting, stop := context.WithCancelCause(context.Background())
	c := &crew{argv: argv, options: options, starting: starting, running: make(map[*task]*exec.Cmd)}
	signals := make(chan os.Signal, 16)
	for _, s := range slices.Concat(endingSignals, otherSignals) {
		// What nohup ignores must stay ignored in the children.
		if !signal.Ignored(s) {
			signal.Notify(signals, s)
		}
	}
	if options.together && !signal.Ignored(syscall.SIGTSTP) {
		signal.Notify(signals, syscall.SIGTSTP) // Ctrl-Z does not reach the ranks' own groups
	}
	// A closed standard error must not kill the wrapper, and with it the children.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	go c.forward(signals, stop)
	return c
}

func (c *crew) forward(signals <-chan os.Signal, stop context.CancelCauseFunc) {
	for s := range signals {
		c.mutex.Lock()
		if slices.Contains(endingSignals, s) {
			stop(exitCode(128 + s.(syscall.Signal)))
		}
		for t, child := range c.running {
			// A data loader's workers would die of a signal that only their trainer expects.
			if child.SysProcAttr.Setpgid && (s == syscall.SIGCONT || !slices.Contains(otherSignals, s)) {
				_ = syscall.Kill(-child.Process.Pid, s.(syscall.Signal)) // all of it may have ended
			} else if err := child.Process.Signal(s); err != nil && !errors.Is(err, os.ErrProcessDone) {
				report("ringd run: cannot signal rank %d: %v", t.job.Rank, err)
			}
		}
		if c.mutex.Unlock(); s == syscall.SIGTSTP {
			_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP) // which cannot fail
		}
	}
}

// run waits for all tasks, and returns the exit codes of those that failed, earliest first. One failure
// ends no other rank: each gets its own error from its next call, and may recover.
func (c *crew) run(tasks []*task) ([]exitCode, error) {
	// Each task holds a thread while it waits for its child.
	if shortage := process.ReserveThreads(len(tasks) + 1); shortage != nil {
		return nil, fmt.Errorf("%s %w", tasks[0].settings.Host(), shortage)
	}
	if err := c.holdDaemons(tasks); err != nil {
		return nil, c.explain(err)
	}
	var done sync.WaitGroup
	for _, t := range tasks {
		done.Go(func() {
			if c.options.together {
				c.failWith(t, c.follow(t))
			} else {
				c.supervise(t)
			}
			t.daemon.Close()
		})
	}
	done.Wait()
	return c.failures, nil
}

// holdDaemons comes before any child starts, so that no daemon exits with its node's first rank.
func (c *crew) holdDaemons(tasks []*task) error {
	problems := make([]error, len(tasks))
	hold := attach.Hold
	if c.options.together {
		hold = attach.HoldOwn
	}
	var done sync.WaitGroup
	for i, t := range tasks {
		done.Go(func() { t.daemon, problems[i] = hold(c.starting, t.job, t.settings) })
	}
	done.Wait()
	first := slices.IndexFunc(problems, func(err error) bool { return err != nil })
	if first < 0 {
		return nil
	}
	for i, t := range tasks {
		if problems[i] == nil {
			t.daemon.Close()
		}
	}
	return fmt.Errorf("rank %d: %w", tasks[first].job.Rank, problems[first])
}

func (c *crew) supervise(t *task) {
	// The kernel sends Pdeathsig when the thread that started the child ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	for restarts := 0; ; restarts++ {
		pid, status, err := c.runOnce(t, restarts)
		if err != nil {
			c.failWith(t, err)
			return
		}
		code, how := exitCode(process.ShellCode(status)), process.Fate(status)
		again := code != 0 && restarts < c.options.maxRestarts && c.starting.Err() == nil && !t.daemon.JobOver()
		if code != 0 && !again {
			c.fail(code)
		}
		// Only now, or a rank that fails because of this news might be counted first.
		t.daemon.Exited(t.job.Rank, pid, status, !again)
		if !again {
			if code != 0 && c.starting.Err() == nil {
				report("ringd run: rank %d %s", t.job.Rank, how)
			}
			return
		}
		report("ringd run: rank %d %s; restart %d of %d", t.job.Rank, how, restarts+1, c.options.maxRestarts)
		time.Sleep(restartPause)
	}
}

func (c *crew) command(t *task, environ []string, restarts int) *exec.Cmd {
	child := exec.Command(c.argv[0], c.argv[1:]...)
	child.Env = append(slices.Clone(environ), fmt.Sprint("RINGD_RESTART_COUNT=", restarts))
	if secret := t.daemon.Secret(); secret != nil {
		child.Env = append(child.Env, fmt.Sprintf("RINGD_TASK_SECRET=%x", secret))
	}
	child.Stdin, child.Stdout, child.Stderr = t.stdin, os.Stdout, os.Stderr
	child.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return child
}

func (c *crew) runOnce(t *task, restarts int) (pid int, status syscall.WaitStatus, err error) {
	child := c.command(t, t.environ, restarts)
	if err := c.start(t, child); err != nil {
		return 0, 0, err
	}
	if err := child.Wait(); child.ProcessState == nil {
		return 0, 0, err
	}
	return child.Process.Pid, child.ProcessState.Sys().(syscall.WaitStatus), nil
}

// start holds the lock, so that a signal either prevents the child or reaches it.
func (c *crew) start(t *task, child *exec.Cmd) error {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if cause := context.Cause(c.starting); cause != nil {
		return cause
	}
	if err := child.Start(); err != nil {
		report("ringd run: rank %d: %v", t.job.Rank, err)
		return startFailure(err)
	}
	c.running[t] = child
	return nil
}

// forget keeps signals from a process group whose number may be used again.
func (c *crew) forget(t *task) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	delete(c.running, t)
}

// failWith reports an error, unless it is a bare exit code.
func (c *crew) failWith(t *task, err error) {
	if err == nil {
		return
	}
	code := exitCode(1)
	if !errors.As(err, &code) {
		report("ringd run: rank %d: %v", t.job.Rank, err)
	}
	c.fail(code)
}

func (c *crew) fail(code exitCode) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.failures = append(c.failures, code)
}
