package main

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/testbed"
)

// escape defines a shell function that leaves an orphan with a session of its own and no environment, and prints its pid.
const escape = `escape() { echo "orphan $(env -i setsid sh -c 'sleep 600 >/dev/null 2>&1 & echo $!') of $RANK"; }; `

// awaitPids returns the numbers that follow a word in the output. They are killed when the test ends.
func awaitPids(t *testing.T, job *testbed.Process, word string, count int) (pids []int) {
	t.Helper()
	for line := range strings.Lines(job.AwaitOutput(word+" ", count)) {
		var pid int
		if _, err := fmt.Sscanf(line, word+" %d", &pid); err == nil {
			handle, _ := os.FindProcess(pid) // it never fails on Linux
			t.Cleanup(func() { _ = handle.Kill() })
			pids = append(pids, pid)
		}
	}
	return pids
}

// statOf has no state if the process has been reaped.
func statOf(pid int) (stat procfs.ProcStat) {
	if proc, err := procfs.NewProc(pid); err == nil {
		stat, _ = proc.Stat()
	}
	return stat
}

func awaitState(t *testing.T, pid int, states ...string) {
	t.Helper()
	for start := time.Now(); ; time.Sleep(5 * time.Millisecond) {
		state := statOf(pid).State
		if slices.Contains(states, state) {
			return
		}
		if time.Since(start) > 20*time.Second {
			t.Fatalf("process %d stays in state %q, want %q", pid, state, states)
		}
	}
}

func kill(t *testing.T, pid int, signal syscall.Signal) {
	t.Helper()
	if err := syscall.Kill(pid, signal); err != nil {
		t.Fatal(err)
	}
}

func TestOrphansAreReapedButNeitherKilledNorAwaited(t *testing.T) {
	for flags, ranks := range map[string]int{"": 1, "-n 2": 2, "-n 2 --max-restarts 1": 2, "-n 2 --spares 0": 2} {
		t.Run(flags, func(t *testing.T) {
			finish := filepath.Join(t.TempDir(), "finish")
			job := runScript(t, "FINISH="+finish, flags, escape+`escape; escape; until [ -e $FINISH ]; do sleep 0.02; done`).Start(t)
			orphans := awaitPids(t, job, "orphan", 2*ranks)
			if parent := statOf(orphans[0]).PPID; parent != job.Pid {
				t.Errorf("an orphan went to process %d, not to ringd run", parent)
			}
			kill(t, orphans[0], syscall.SIGKILL)
			awaitState(t, orphans[0], "")
			if err := os.WriteFile(finish, nil, 0o600); err != nil {
				t.Fatal(err)
			}
			if result := job.Wait(); result.Code != 0 || result.Stderr != "" {
				t.Error(result)
			}
			awaitState(t, orphans[1], "S")
		})
	}
}

func TestARestartKillsEveryDescendantAndNothingElse(t *testing.T) {
	// The shell leaves ringd run a child, and another that becomes an orphan with a session of its own once the ranks run.
	const bystanders = `setsid sleep 600 >/dev/null 2>&1 & echo bystander $!
		(until [ -e $BEGUN ]; do sleep 0.02; done; setsid sleep 600 >/dev/null 2>&1 & echo bystander $!) & exec "$@"`
	const script = `[ $RINGD_RESTART_COUNT = 0 ] || { echo restarted; exec sleep 600; }
		trap 'exit 0' USR1; escape; touch $BEGUN; echo rank$RANK $$; while :; do sleep 0.02; done`
	for _, c := range []struct{ HasBystanders, LastSucceeds bool }{{false, false}, {false, true}, {true, false}, {true, true}} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			var shell []string
			escape, count := escape, 0
			if c.HasBystanders { // beside which an orphan is known only by its environment
				shell, escape, count = []string{"sh", "-c", bystanders, "sh"}, strings.Replace(escape, "env -i", "", 1), 2
			}
			command := runScript(t, "BEGUN="+filepath.Join(t.TempDir(), "begun"), "-n 2 --nodes 2 --spares 0", escape+script)
			command.Args = append(shell, command.Args...)
			job := command.Start(t)
			orphans, others := awaitPids(t, job, "orphan", 2), awaitPids(t, job, "bystander", count)
			first, last := awaitPids(t, job, "rank0", 1)[0], awaitPids(t, job, "rank1", 1)[0]
			job.Signal(syscall.SIGSTOP)
			awaitState(t, job.Pid, "T")
			kill(t, first, syscall.SIGKILL)
			awaitState(t, first, "Z")
			if c.LastSucceeds {
				kill(t, last, syscall.SIGUSR1)
				awaitState(t, last, "Z")
			}
			job.Signal(syscall.SIGCONT)
			job.AwaitOutput("restarted", 1)
			for _, pid := range orphans {
				if state := statOf(pid).State; state != "" {
					t.Errorf("an orphan of the first generation is in state %s", state)
				}
			}
			for _, pid := range others {
				awaitState(t, pid, "S")
			}
			job.AwaitOutput("restarted", 2)
			job.Signal(syscall.SIGTERM)
			if result := job.Wait(); strings.Count(result.Stderr, `msg="restart `) != 1 {
				t.Error(result)
			}
		})
	}
}

// delayDeath holds a process in the middle of its exit, as a GPU's driver may, until the returned function is called.
func delayDeath(t *testing.T, pid int) (release func()) {
	attached, released := make(chan unix.Errno), make(chan struct{})
	go func() {
		runtime.LockOSThread() // the tracer is a thread, and lets go by ending
		_, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_SEIZE, uintptr(pid), 0, unix.PTRACE_O_TRACEEXIT, 0, 0)
		attached <- errno
		<-released
		_ = unix.PtraceDetach(pid)
	}()
	release = sync.OnceFunc(func() { close(released) })
	t.Cleanup(release)
	if errno := <-attached; errno != 0 {
		t.Skip("cannot trace a process:", errno)
	}
	return release
}

// startTasks gives each of a node's two ranks a ringd run of its own, as srun does.
func startTasks(t *testing.T, script string) (tasks [2]*testbed.Process) {
	variables := fmt.Sprintf("RINGD_JOB=%s WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 ", rand.Text())
	for rank := range tasks {
		tasks[rank] = runScript(t, variables+fmt.Sprintf("RANK=%d LOCAL_RANK=%[1]d", rank), "--spares 0 --dead-after 2s", script).Start(t)
	}
	return tasks
}

func TestNoRankStartsWhileAKilledGrandchildLives(t *testing.T) {
	tasks := startTasks(t, escape+`[ $RINGD_RESTART_COUNT = 0 ] || exec echo restarted; escape; echo rank $$; exec sleep 600`)
	healthy, orphan := awaitPids(t, tasks[0], "rank", 1)[0], awaitPids(t, tasks[1], "orphan", 1)[0]
	release := delayDeath(t, orphan)
	kill(t, awaitPids(t, tasks[1], "rank", 1)[0], syscall.SIGKILL)
	awaitState(t, healthy, "")  // the failure is known at once
	time.Sleep(4 * time.Second) // longer than a daemon gives a wrapper that is frozen
	for rank, task := range tasks {
		if strings.Contains(task.AwaitOutput("", 0), "restarted") {
			t.Errorf("rank %d has started while the orphan is in state %q", rank, statOf(orphan).State)
		}
	}
	release()
	said := fmt.Sprintf("rank 1 has been killed, and gets up to 2m0s to die: process %d (sleep) is still there", orphan)
	for rank, task := range tasks {
		if result := task.Wait(); result.Code != 0 || !strings.Contains(result.Stdout, "restarted") || strings.Contains(result.Stderr, said) != (rank == 1) {
			t.Error(result)
		}
	}
}

func TestARunWithoutItsDaemonGivesUpOnAGrandchildThatCannotDie(t *testing.T) {
	job := runScript(t, "", "-n 1 --spares 0 --dead-after 1s", escape+`escape; exec sleep 600`).Start(t)
	orphan := awaitPids(t, job, "orphan", 1)[0]
	delayDeath(t, orphan)
	all, _ := procfs.AllProcs()
	for _, proc := range all {
		if argv, _ := proc.CmdLine(); slices.Contains(argv, "--spawned") && statOf(proc.PID).PPID == job.Pid {
			kill(t, proc.PID, syscall.SIGKILL)
		}
	}
	awaitState(t, job.Pid, "", "Z")
}

func TestTheDaemonEndsTheDescendantsOfAKilledOrFrozenRun(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP} {
		t.Run(signal.String(), func(t *testing.T) {
			tasks := startTasks(t, `(setsid sleep 600 >/dev/null 2>&1 & echo orphan $!); echo rank $$; exec sleep 600`)
			orphan := awaitPids(t, tasks[1], "orphan", 1)[0]
			awaitPids(t, tasks[0], "orphan", 1)
			other := awaitPids(t, tasks[0], "rank", 1)[0]
			tasks[1].Signal(signal)
			_ = syscall.Kill(other, syscall.SIGKILL) // the loss of the other task may have ended it already
			awaitState(t, orphan, "", "Z")
		})
	}
}

func TestAStoppedRankDoesNotOutlastAFailedJob(t *testing.T) {
	for name, c := range map[string]struct {
		flags, others, last string
		code                int
		killed              bool
	}{
		"stopped":                    {"", "exit 3", `kill -STOP $$`, 3, true},
		"stopped under a shell":      {"", "exit 3", `sh -c 'kill -STOP $$'; exit`, 3, true},
		"left behind":                {"--min-ranks 2", "exit 0", `kill -STOP $$`, 0, true},
		"slow":                       {"", "exit 3", `sleep 4`, 3, false},
		"busy, with a stopped child": {"", "exit 3", `sleep 600 & p=$!; kill -STOP $p; sleep 4 & while [ -e /proc/$!/fd/1 ]; do :; done; kill -KILL $p`, 3, false},
		"in a job with no fault":     {"", "exit 0", `(sleep 4; kill -CONT $$) & kill -STOP $$`, 0, false},
		"while another still runs":   {"", `[ $RANK = 0 ] || sleep 5; exit 3`, `(sleep 4; kill -CONT $$) & kill -STOP $$`, 3, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			result := runScript(t, "", "-n 3 --dead-after 1s "+c.flags, fmt.Sprintf("if [ $RANK = 2 ]; then %s; else %s; fi", c.last, c.others)).Run(t)
			if result.Code != c.code || strings.Contains(result.Stderr, "rank 2 has been stopped for 1s") != c.killed {
				t.Error(result)
			}
		})
	}
}

func TestTheFirstRankToDieGivesTheExitCode(t *testing.T) {
	job := runScript(t, "", "-n 3", `echo rank$RANK $$; exec sleep 600`).Start(t)
	var pids []int
	for rank := range 3 {
		pids = append(pids, awaitPids(t, job, "rank"+strconv.Itoa(rank), 1)...)
	}
	time.Sleep(100 * time.Millisecond) // the last rank may print before ringd run has finished starting it
	job.Signal(syscall.SIGSTOP)
	awaitState(t, job.Pid, "T")
	kill(t, pids[1], syscall.SIGUSR1)
	awaitState(t, pids[1], "Z")
	for _, pid := range []int{pids[0], pids[2]} {
		kill(t, pid, syscall.SIGKILL)
		awaitState(t, pid, "Z")
	}
	job.Signal(syscall.SIGCONT)
	if result := job.Wait(); result.Code != 128+int(syscall.SIGUSR1) {
		t.Error(result)
	}
}
