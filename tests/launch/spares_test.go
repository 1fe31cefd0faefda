package launch_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/testbed"
)

// trainer sums until the file $FINISH is there. Its shell stays, so the rank is a grandchild of ringd run.
const trainer = `sh -c 'echo generation $RINGD_RESTART_COUNT $RANK/$WORLD_SIZE ${RINGD_NODE_NAME:-$(hostname)}; "$rank" sum "until=$FINISH"; exit'`

// A restartable is a job under --spares.
type restartable struct {
	*testing.T
	*testbed.Process
	mark
	finish string
	size   int
}

func startRestartable(t *testing.T, command testbed.Command, size int) *restartable {
	job := &restartable{T: t, mark: newMark(t), finish: filepath.Join(testbed.Folder(t), "finish"), size: size}
	command.Env = append(command.Env, string(job.mark), "FINISH="+job.finish, "RINGD_DEAD_AFTER=2s")
	job.Process = command.Start(t)
	job.await(0)
	return job
}

// await returns each rank's host, once a generation has made a sum.
func (j *restartable) await(restarts int) string {
	j.Helper()
	output, hosts := j.AwaitOutput("sum ", (restarts+1)*j.size), make([]string, j.size)
	for rank := range hosts {
		_, rest, _ := strings.Cut(output, fmt.Sprintf("generation %d %d/%d ", restarts, rank, j.size))
		hosts[rank], _, _ = strings.Cut(rest, "\n")
	}
	return strings.Join(hosts, " ")
}

func (j *restartable) expect(restarts int, hosts string) {
	j.Helper()
	if got := j.await(restarts); got != hosts {
		j.Fatalf("after %d restarts the ranks are on %q; want %q", restarts, got, hosts)
	}
}

// strike signals those of the job's processes whose command line and variables have the given parts.
func (j *restartable) strike(signal syscall.Signal, parts ...string) {
	j.Helper()
	reached := 0
	for _, pid := range j.pids(j.T) {
		line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		environ, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
		words := strings.Split(string(line)+string(environ), "\x00")
		if !slices.ContainsFunc(parts, func(part string) bool { return !slices.Contains(words, part) }) && syscall.Kill(pid, signal) == nil {
			reached++
		}
	}
	if reached == 0 {
		j.Fatalf("no process has %q", parts)
	}
}

// end lets the training finish, and wants one line for each restart.
func (j *restartable) end(restarts ...string) {
	j.Helper()
	if err := os.WriteFile(j.finish, nil, 0o600); err != nil {
		j.Fatal(err)
	}
	result := j.Wait()
	j.awaitGone(j.T)
	if result.Code != 0 || strings.Count(result.Stderr, `msg="restart `) != len(restarts) || strings.Count(result.Stdout, "until ") != j.size {
		j.Fatal(result)
	}
	for i, cause := range restarts {
		if !strings.Contains(result.Stderr, fmt.Sprintf(`restart %d of 10: %s`, i+1, cause)) {
			j.Errorf("restart %d is not for %q: %v", i+1, cause, result)
		}
	}
}

type jobStatus struct {
	Daemon   struct{ Pid int }
	Restarts struct {
		Count                 int
		History, Spares, Lost []string
	}
}

func statusOf(t *testing.T, command testbed.Command) jobStatus {
	t.Helper()
	var report struct{ Jobs []jobStatus }
	if result := command.MustRun(t); json.Unmarshal([]byte(result.Stdout), &report) != nil || len(report.Jobs) != 1 {
		t.Fatal(result)
	}
	return report.Jobs[0]
}

func rehearsal(t *testing.T, name string) *restartable {
	return startRestartable(t, shell(t, "exec ringd run -n 6 --nodes 3 --spares 1 --job "+name+" -- "+trainer), 4)
}

func TestAllRanksRestartAfterOneIsKilledOrFrozen(t *testing.T) {
	job := rehearsal(t, "ranks")
	job.strike(syscall.SIGKILL, "sum", "RANK=3")
	job.expect(1, "local0 local0 local1 local1")
	job.strike(syscall.SIGSTOP, "sum", "RANK=2")
	job.expect(2, "local0 local0 local2 local2")
	if text := shell(t, "ringd status ranks").MustRun(t).Stdout; !strings.Contains(text, "restarts: 2 of 10; spares: local1\n  restart 1 of 10: rank 3") {
		t.Error(text)
	}
	job.end("rank 3 (local1) ", "rank 2 (local1) has been stopped for 2s")
}

func TestASpareReplacesADaemonThatIsKilledOrFrozen(t *testing.T) {
	for signal, cause := range map[syscall.Signal]string{syscall.SIGKILL: "the daemon on local0 died", syscall.SIGSTOP: "local0 is frozen, down or cut off"} {
		t.Run(signal.String(), func(t *testing.T) {
			job, status := rehearsal(t, "daemons"), shell(t, "ringd status --json daemons")
			if err := syscall.Kill(statusOf(t, status).Daemon.Pid, signal); err != nil {
				t.Fatal(err)
			}
			job.expect(1, "local2 local2 local1 local1")
			job.strike(syscall.SIGKILL, "sum", "RANK=2")
			job.await(2)
			job.strike(syscall.SIGKILL, "sum", "RANK=2")
			job.expect(3, "local2 local2 local0 local0")
			job.end(cause+"; local2 takes the place of local0", "rank 2", "rank 2")
		})
	}
}

func TestASuspendedJobIsNotRestarted(t *testing.T) {
	job := rehearsal(t, "suspended")
	job.signal(t, syscall.SIGSTOP)
	time.Sleep(5 * time.Second) // longer than a lease
	job.signal(t, syscall.SIGCONT)
	time.Sleep(time.Second)
	job.end()
}

func TestWhatRestartsAndWhatEndsAJob(t *testing.T) {
	const three = "-n 3 --nodes 3 --spares 1 --dead-after 1s "
	for _, c := range []struct {
		name, flags, script, says string
		generations, code         int
	}{
		{"no restart left", three + "--max-restarts 1", `[ $RANK = 0 ] || exit 7; sleep 60`, "exited with code 7; no restart is left (--max-restarts 1), so the job ends", 2, 7},
		{"a rank that takes TERM for success", three, `trap 'exit 0' TERM; [ $RINGD_RESTART_COUNT = 1 ] && exit; sleep 60 & [ $RANK = 0 ] && wait || { sleep 1; false; }`, "restart 1 of 10: rank 1", 2, 0},
		{"a rank that ignores TERM", three, `trap '' TERM; [ $RINGD_RESTART_COUNT = 1 ] && exit; [ $RANK = 0 ] && sleep 600 || { sleep 1; false; }`, "restart 1 of 10: rank 1", 2, 0},
		{"a process in a session of its own", three, `[ $RINGD_RESTART_COUNT = 1 ] && exit; [ $RANK = 0 ] && setsid sleep 600 || { sleep 1; false; }`, "restart 1 of 10: rank 1", 2, 0},
		{"a fault that the program sits on", three, `[ $RINGD_RESTART_COUNT = 1 ] && exit; rank "sit=$RANK"`, "restart 1 of 10: all-reduce #1 mismatch", 2, 0},
		{"the cause, not its consequence", three + "--max-restarts 0", `[ $RANK = 0 ] && exec rank sum; rank; sleep 60`, "ringd run: rank 1 (local1) closed the group", 1, 1},
		{"one node", "-n 2 --spares 0", `rank sum && [ $RINGD_RESTART_COUNT = 1 ]`, "restart 1 of 10", 2, 0},
		{"a trace for each generation", three + `--trace "$1/trace"`, `rank sum && [ $RINGD_RESTART_COUNT = 1 ]`, "trace.restart1", 2, 0},
		{"too many spares", "-n 3 --nodes 3 --spares 2", "true", "at most half can be spares", 0, 2},
		{"a small spare", "-n 5 --nodes 3 --spares 1", "true", "the spare local2 could not replace local0", 0, 2},
		{"both kinds of recovery", three + "--min-ranks 1", "true", "choose one", 0, 2},
	} {
		t.Run(c.name, func(t *testing.T) {
			result := shell(t, `ringd run `+c.flags+` -- sh -c "echo generation \$RANK; $2"; ls "$1" >&2`, t.TempDir(), c.script).Run(t)
			log := summaryLine.ReplaceAllString(result.Stderr, "")
			if result.Code != c.code || strings.Count(result.Stdout, "generation 1") != c.generations || strings.Count(log, c.says) != 1 {
				t.Errorf("want %d generations, code %d and %q: %v", c.generations, c.code, c.says, result)
			}
		})
	}
}

const underSrun = "exec srun -N3 --ntasks-per-node=2 --no-kill -K0 ringd run --spares 1 -- "

func TestSparesUnderSrun(t *testing.T) {
	cluster, job := testbed.Up(t), startRestartable(t, on(t, "head", underSrun+trainer), 4)
	job.expect(0, "node01 node01 node02 node02")
	heal := cluster.Cut(t, "node01")
	job.expect(1, "node03 node03 node02 node02")
	for _, pid := range job.pids(t) {
		if environ, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid)); strings.Contains(string(environ), "RINGD_RESTART_COUNT=0\x00") {
			t.Errorf("process %d of the first generation is alive", pid)
		}
	}
	status := on(t, "node02", "ringd status --json")
	if seen := statusOf(t, status).Restarts; seen.Count != 1 || !slices.Equal(seen.Lost, []string{"node01"}) || len(seen.History) != 1 {
		t.Errorf("%+v", seen)
	}
	heal()
	eventually(t, "node01 is a spare", func() bool { return slices.Equal(statusOf(t, status).Restarts.Spares, []string{"node01"}) })
	heal = cluster.Cut(t, "node02")
	job.expect(2, "node03 node03 node01 node01")
	// node02 hears of the end only from the others' absence.
	if err := os.WriteFile(job.finish, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	eventually(t, "node03 has left", func() bool { return on(t, "node03", "ringd status").Run(t).Code != 0 })
	heal()
	job.end("node01 is frozen, down or cut off; node03 takes the place of node01", "node02 is frozen")
}

func TestAChildSeesOneWorld(t *testing.T) {
	const script = `sh -c '[ $RINGD_RESTART_COUNT = 2 ] || { [ $RANK = 0 ] && exit 1; sleep 60; }
		echo $RANK $SLURM_PROCID $WORLD_SIZE $SLURM_NTASKS $LOCAL_RANK $SLURM_LOCALID $GROUP_RANK $SLURM_NODEID $SLURM_NNODES $SLURM_NODELIST $MASTER_ADDR'`
	result := on(t, "head", "export MASTER_ADDR=node01; "+underSrun+script).MustRun(t)
	for rank, line := range result.Lines() {
		if want := fmt.Sprintf("%d %[1]d 4 4 %d %[2]d %d %[3]d 2 node03,node02 10.77.0.3", rank, rank%2, rank/2); line != want || len(result.Lines()) != 4 {
			t.Errorf("want %q: %v", want, result)
		}
	}
}

func TestASpareReplacesANodeWhoseTasksAreGone(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		t.Run(signal.String(), func(t *testing.T) {
			job := startRestartable(t, on(t, "head", underSrun+trainer), 4)
			job.strike(signal, "--spares", "SLURMD_NODENAME=node01")
			job.expect(1, "node03 node03 node02 node02")
			if err := os.WriteFile(job.finish, nil, 0o600); err != nil {
				t.Fatal(err)
			}
			// srun counts the lost tasks' own codes.
			if result := job.Wait(); strings.Count(result.Stdout, "until ") != 4 || result.Code != 128+int(signal) {
				t.Error(result)
			}
			job.awaitGone(t)
		})
	}
}

func TestScancelRestartsNothing(t *testing.T) {
	job := startRestartable(t, on(t, "head", strings.Replace(underSrun, "srun", "srun -J cancelled", 1)+trainer), 4)
	on(t, "head", "scancel -n cancelled").MustRun(t)
	if result := job.Wait(); result.Code == 0 || strings.Contains(result.Stdout, "generation 1") || strings.Contains(result.Stderr, `msg="restart`) {
		t.Error(result)
	}
	job.awaitGone(t)
}

// A rank may take longer over its last checkpoint than it would get in a restart.
func TestPreemptionLetsRanksSave(t *testing.T) {
	// TERM ends the outer shell at once. The last process to start says that the rank is ready, because one that started after the
	// signal would never get it, and would be waited for as the one that saves is.
	const saver = `sh -c '(trap "[ $RANK = 0 ] || exit 143; sleep 5; echo saved; exit 143" TERM; echo generation $RINGD_RESTART_COUNT $RANK; sh -c "rank sum >/dev/null; echo sum done; exec sleep 60" & wait); exit'`
	job := startRestartable(t, shell(t, "exec ringd run -n 3 --nodes 3 --spares 1 -- "+saver), 2)
	job.Signal(syscall.SIGTERM)
	if result := job.Wait(); result.Code != 143 || !strings.Contains(result.Stdout, "saved") || strings.Contains(result.Stdout, "generation 1") {
		t.Error(result)
	}
}

func TestASignalToOneTaskHoldsNobodyUp(t *testing.T) {
	const stubborn = `sh -c 'trap "" TERM; echo generation $RINGD_RESTART_COUNT $RANK/2 $(hostname); "$rank" sum; [ $RINGD_RESTART_COUNT = 1 ] || sleep 600'`
	job := startRestartable(t, on(t, "head", "exec srun -N3 -K0 ringd run --spares 1 -- "+stubborn), 2)
	job.strike(syscall.SIGTERM, "--spares", "SLURMD_NODENAME=node02")
	job.strike(syscall.SIGKILL, "-c", "RANK=0")
	job.expect(1, "node01 node03")
	job.Wait()
}

func TestAWarningSignalReachesOnlyTheTrainer(t *testing.T) {
	const script = `sh -c 'trap "echo warned" USR1; sleep 2 & echo sum ready; wait $! || wait $!'`
	job := startRestartable(t, shell(t, "exec ringd run -n 1 --spares 0 -- "+script), 1)
	job.Signal(syscall.SIGUSR1)
	if result := job.Wait(); result.Code != 0 || !strings.Contains(result.Stdout, "warned") || result.Stderr != "" {
		t.Error(result)
	}
}

func TestSparesUnderMpirun(t *testing.T) {
	for _, mpi := range testbed.MPIs() {
		t.Run(mpi.Name, func(t *testing.T) {
			job := startRestartable(t, on(t, "head", `exec "$@" env rank="$rank" FINISH="$FINISH" MARK="$MARK" "$ringd" run --spares 1 -- `+trainer,
				mpi.Mpirun(t, "node01:1,node02:1,node03:1")...), 2)
			for restarts, hosts := range []string{"node01 node02", "node03 node02"} {
				job.strike(syscall.SIGKILL, "sum", "RANK=0")
				job.expect(restarts+1, hosts)
			}
			job.end("rank 0 (node01)", "rank 0 (node01)")
		})
	}
}
