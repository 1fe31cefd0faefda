package launch_test

import (
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/testbed"
)

func TestTensorLargerThanDevShm(t *testing.T) {
	wantSum(t, on(t, "head", `srun -N2 -n3 unshare -m sh -ec 'mount -t tmpfs -o size=64m tmpfs /dev/shm; exec rank sum=67108864'`), uneven)
}

func TestKillingEverythingLeavesNothing(t *testing.T) {
	leftovers := on(t, "node01", `ls -A /dev/shm /tmp /run; ipcs; ss -Hlntu; grep -c @ringd/ /proc/net/unix || :`)
	before := leftovers.MustRun(t).Stdout
	job := newMark(t)
	for range 20 {
		process := on(t, "node01", `exec env "$1" ringd run -n 4 --nodes 2 -- rank sum=1 loop`, string(job)).Start(t)
		process.AwaitOutput("sum", 4)
		if reached := job.signal(t, syscall.SIGKILL); reached < 3 {
			t.Fatalf("found only %d processes of the job", reached)
		}
		process.Wait()
	}
	job.awaitGone(t)
	eventually(t, "node01 is back to:\n"+before, func() bool { return leftovers.MustRun(t).Stdout == before })
	wantSum(t, on(t, "node01", "ringd run -n 2 --nodes 2 -- rank sum"), "node01 node01")
}

func TestLongTMPDIRThatDiffers(t *testing.T) {
	folder := testbed.Folder(t) + "/"
	folder += strings.Repeat("x", 119-len(folder))
	script := `mkdir "$1"d "$1"t; TMPDIR="$1"d ringd run -n 4 --nodes 2 -- env TMPDIR="$1"t rank sum`
	hostsOf(t, shell(t, script, folder).MustRun(t), "sum", 4, 1)
}

func TestDeathIsSeenAlthoughAForkedChildHoldsTheSocket(t *testing.T) {
	// No wrapper reports the death, and the child outlives the test's timeout.
	job := newMark(t)
	ranks := byHand(t, uneven, "MASTER_ADDR=node01 MASTER_PORT=29501 RINGD_DEAD_AFTER=10m "+string(job)+" rank fork fork sum fork=600@1 die@1 loop")
	for rank, result := range together(t, ranks...) {
		if !strings.Contains(result.Stdout, "sum") {
			t.Errorf("the forks did harm: %v", result)
		}
		if rank != 1 {
			wantFailure(t, result, "rank 1 (node01)")
		}
	}
}

func TestSignalsToEveryProcessLeaveTimeToSave(t *testing.T) {
	job := newMark(t)
	process := on(t, "head", `srun -N2 -n3 env "$1" ringd run -- rank trap await=SIGUSR1 sum await=SIGTERM sleep=300ms sum exit=7`, string(job)).Start(t)
	process.AwaitOutput("trap", 3)
	if reached := job.signal(t, syscall.SIGUSR1); reached != 3+3+2 {
		t.Fatalf("found %d processes, not 3 wrappers, 3 trainers and 2 daemons", reached)
	}
	process.AwaitOutput("sum", 3)
	job.signal(t, syscall.SIGTERM)
	result := process.Wait()
	hostsOf(t, result, "sum", 3, 2)
	if result.Code != 7 {
		t.Errorf("want the trainers' exit code: %v", result)
	}
	job.awaitGone(t)
}

func TestEndingTheLauncherEndsEverything(t *testing.T) {
	end := func(t *testing.T, launcher []string, trainer, ending string) {
		job := newMark(t)
		process := on(t, "head", `echo "launcher $$"; exec "$@" env `+string(job)+" "+trainer+" sum=1 loop", launcher...).Start(t)
		pid := regexp.MustCompile(`launcher (\d+)`).FindStringSubmatch(process.AwaitOutput("sum", 3))[1]
		if len(job.pids(t)) < 3+2 {
			t.Fatal("did not find the trainers and their daemons")
		}
		on(t, "head", ending, pid).MustRun(t)
		process.Wait()
		job.awaitGone(t)
	}
	srun := []string{"srun", "-N2", "-n3", "-J", "doomed"}
	for name, trainer := range trainers {
		t.Run("scancel "+name, func(t *testing.T) { end(t, srun, trainer, "scancel -n doomed") })
		t.Run("srun "+name, func(t *testing.T) { end(t, srun, trainer, `kill -KILL "$1"`) })
	}
	for _, mpi := range testbed.MPIs() {
		t.Run(mpi.Name, func(t *testing.T) {
			end(t, append(mpi.Mpirun(t, "node01:2,node02:1"), "-n", "3"), trainers["wrapped"], `kill -KILL "$1"`)
		})
	}
	t.Run("ringd run", func(t *testing.T) {
		job := newMark(t)
		process := shell(t, `exec env "$1" ringd run -n 3 --nodes 2 -- rank sum=1 loop`, string(job)).Start(t)
		process.AwaitOutput("sum", 3)
		process.Signal(syscall.SIGKILL)
		process.Wait()
		job.awaitGone(t)
	})
}

func TestCallAfterARankHasClosed(t *testing.T) {
	for _, layout := range []string{"2", "1,1"} {
		// Rank 0 has to close while rank 1 sleeps; the call's own deadline is far beyond the test's.
		result := shell(t, `ringd run --layout "$1" -- rank sum=9 sum=9 sum=9 sleep=300ms@1 sum=9@1`, layout).Run(t)
		hostsOf(t, result, "sum", 2, 3)
		wantFailure(t, result, "sum failed on 1/2", "rank 0 (")
		if strings.Contains(result.Stderr, "rank 0 exited with") {
			t.Errorf("rank 0 failed too: %v", result)
		}
	}
}

func TestSlowRankIsReportedAndNotDead(t *testing.T) {
	for _, layout := range []string{"3", "1,2"} {
		t.Run(layout, func(t *testing.T) {
			t.Parallel()
			result := shell(t, `ringd run --layout "$1" --dead-after 1s -- rank sleep=3s@0 sum`, layout).MustRun(t)
			hostsOf(t, result, "sum", 3, 1)
			if !regexp.MustCompile(`wait.* rank 0`).MatchString(result.Stderr) {
				t.Errorf("nobody said whom it waits for: %v", result)
			}
		})
	}
}

// Spinning against the daemon would cost a time slice per hand-off, which the timeout does not leave room for.
func TestEverythingOnOneCore(t *testing.T) {
	command := on(t, "head", `core=$(sed -n 's/^Cpus_allowed_list:\s*\([0-9]*\).*/\1/p' /proc/self/status)
		srun -N2 -n3 taskset -c "$core" ringd run -- ringd bench --json --sizes 8,8,8,4K,1M`)
	command.Timeout = 40 * time.Second
	if result := command.MustRun(t); strings.Count(result.Stdout, `"wrong":0`) != 5 {
		t.Error(result)
	}
}

func TestARestartedRankEndsWithItsJob(t *testing.T) {
	// Rank 2 fails after its last call, and the others never admit it again.
	const trainer = `--min-ranks 2 --max-restarts 50 --dead-after 2s -- sh -c 'echo generation; exec rank sum=9 sleep=500ms@0 exit=3@2'`
	for name, command := range map[string]func(*testing.T) testbed.Command{
		"one node":    func(t *testing.T) testbed.Command { return shell(t, "ringd run -n 3 "+trainer) },
		"three nodes": func(t *testing.T) testbed.Command { return shell(t, "ringd run -n 3 --nodes 3 "+trainer) },
		"srun": func(t *testing.T) testbed.Command {
			return on(t, "head", "srun -N3 -n3 -K0 --wait=0 ringd run "+trainer)
		},
	} {
		t.Run(name, func(t *testing.T) {
			result := command(t).Run(t)
			// The wrapper may see the rank's exit before the daemon's word, and then restarts it once more.
			if restarts := strings.Count(result.Stdout, "generation") - 3; restarts < 1 || restarts > 2 || !strings.Contains(result.Stderr, "the job has ended") {
				t.Errorf("want the restarts to end with the job: %v", result)
			}
		})
	}
}

func TestRestartsOutlastALongCut(t *testing.T) {
	const elastic = `ringd run --min-ranks 2 --max-restarts 8 --start-timeout 2s -- sh -c 'exec "$rank" $([ $RINGD_RESTART_COUNT = 0 ] && echo sum) admit'`
	job := startRestartable(t, on(t, "head", "exec srun -N3 --no-kill -K0 "+elastic), 3)
	heal := testbed.Up(t).Cut(t, "node03")
	time.Sleep(9 * time.Second) // several start-ups time out
	heal()
	if result := job.Wait(); result.Code != 0 || strings.Count(result.Stdout, "admit ") != 3 || !strings.Contains(result.Stderr, "restart 2 of 8") {
		t.Error(result)
	}
}
