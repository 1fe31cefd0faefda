package launch_test

import (
	"regexp"
	"strings"
	"syscall"
	"testing"
)

// threeNodes runs a script as the ranks of two nodes and a spare, in a folder of its own. $LIFE counts the restarts.
const threeNodes = `cd "$1"; exec ringd run -n 3 --nodes 3 --spares 1 --dead-after 2s $3 -- sh -c "LIFE=\$RINGD_RESTART_COUNT; echo generation \$RANK; $2"`

func TestWhatIsBlamedAndWhatIsNotRestarted(t *testing.T) {
	side := sideBySide(t)
	defer side.Wait()
	const replaced, second = "; local2 takes the place of local1", `[ $RINGD_NODE_NAME = local1 ]`
	for _, c := range []struct {
		name, flags, script, says string
		generations, code         int
	}{
		{"all exit on purpose", "", `rank sum; sleep 0.$((3 * RANK)); exit 99`, "all ranks have exited with code 99", 1, 99},
		{"one saves for long before it does", "", `[ $RANK = 0 ] && for i in 1 2 3 4; do echo >part$i; sleep 1; done; exit 99`, "all ranks have exited with code 99", 1, 99},
		{"all exit alike after a fault", "", `[ $LIFE = 1 ] || rank sum=$((1 + RANK)) || exit 3`, "restart 1 of 10: .* #1 mismatch", 2, 0},
		{"a failure that repeats", "", `rank sum sum exit=7@1 sum`, `rank 1 \(local2\) exited with code 7; it has failed in the same place three times`, 3, 7},
		{"a failure that comes later each time", "", `[ $LIFE = 4 ] || rank $(yes sum | head -$((1 + 3 * LIFE))) exit=7@1 sum`, "restart 4 of 10", 5, 0},
		{"a failure after each checkpoint", "", `[ $LIFE = 4 ] && exit; [ $RANK = 1 ] && { head -c 1M /dev/zero >saved; sleep 2; }; rank sum exit=7@1 sum`, "restart 4 of 10", 5, 0},
		{"a failure after each small checkpoint", "--checkpoints .", `[ $LIFE = 4 ] && exit; sleep 0.1; : >saved; rank train exit=7@1 sum`, "restart 4 of 10", 5, 0},
		{"kills that repeat", "", `[ $LIFE = 4 ] || rank sum die@1 sum`, "restart 4 of 10", 5, 0},
		{"a fault that was outlived", "", second + ` && exec rank outlive sum exit=7; rank outlive sum sum`, `rank 1 \(local1\) exited with code 7` + replaced, 3, 0},
		{"a rank that never connects", "--start-timeout 2s", second + ` && sleep 600; rank sum`, "a rank on local1 never got as far as connecting: .*" + replaced, 2, 0},
		{"a rank that is stopped before it connects", "", `[ $LIFE$RANK = 01 ] && kill -STOP $$; rank sum`, `restart 1 of 10: rank 1 \(local1\) has been stopped for 2s`, 2, 0},
		{"a rank that is stopped after its last call", "", `rank sum; [ $LIFE$RANK != 01 ] || kill -STOP $$`, `restart 1 of 10: rank 1 \(local1\) has been stopped for 2s`, 2, 0},
		{"a kill that others follow at once", "", `trap '' TERM; mkdir -p $LIFE; rank sum; [ -e 2 ] && exit; ` + second + ` && { (sleep 0.2; rmdir $LIFE; kill -KILL $$) & wait; }; while [ -e $LIFE ]; do :; done; exit 1`, `restart 2 of 10: rank 1 \(local1\) was killed.*` + replaced, 3, 0},
		{"exits that come together", "--max-restarts 1", `rank sum; trap '' TERM; while [ ! -e $LIFE.$((1 - RANK)) ]; do : >$LIFE.$RANK; done; : >$LIFE.$RANK; exit 1`, "exited with code 1, and other nodes failed at the same time; no restart", 2, 1},
		{"a hang", "--hang-after 1s", `[ $LIFE = 1 ] || rank sum sleep=1h`, `restart 1 of 10: no rank has made a call for 1s \(--hang-after\); culprit: ranks 0-1`, 2, 0},
		{"pauses that are no hang", "--hang-after 3s", `rank sum sleep=1s sum sleep=1s sum sleep=1s sum sleep=1s sum; sleep 4`, `^$`, 1, 0},
		{"a checkpoint that may be torn", "", `[ $LIFE = 0 ] && exec rank train die@1 sum; rank sum; exit 1`, "its first failure was: rank 1 .* was killed.*--checkpoints DIR", 4, 1},
	} {
		side.run(c.name, func(t *testing.T) {
			result := shell(t, threeNodes, folderIn(t, "/var/tmp"), c.script, c.flags).Run(t)
			if result.Code != c.code || strings.Count(result.Stdout, "generation 1") != c.generations || !regexp.MustCompile(c.says).MatchString(result.Stderr) {
				t.Errorf("want %d generations, code %d and %q: %v", c.generations, c.code, c.says, result)
			}
		})
	}
}

func TestAHangEndsAJobWithoutSpares(t *testing.T) {
	side := sideBySide(t)
	defer side.Wait()
	for _, steps := range []string{"sum sleep=1h", "sum sleep=1h@1 sum", "trap sum sleep=1h"} {
		side.run(steps, func(t *testing.T) {
			result := shell(t, `ringd run -n 2 --nodes 2 --hang-after 1s --dead-after 2s -- rank `+steps).Run(t)
			wantFailure(t, result, "no rank has made a call for 1s (--hang-after)", "the job has hung: culprit: rank")
		})
	}
}

func TestASignalEndsTheJobWithTheRanksCode(t *testing.T) {
	side := sideBySide(t)
	defer side.Wait()
	// The worker would die of the signal, and the rank then saves nothing.
	const saver = `sleep 60 & trap "sleep 0.5; kill $! && echo saved; exit $CODE" TERM INT USR2; rank sum; echo ready; wait`
	for _, c := range []struct {
		name, script string
		signal       syscall.Signal
		saved, code  int
	}{
		{"TERM", "CODE=0; " + saver, syscall.SIGTERM, 2, 0},
		{"USR2", "CODE=75; " + saver, syscall.SIGUSR2, 2, 75},
		{"USR2 that only one rank answers", `CODE=1; [ $RANK = 0 ] || { trap '' USR2; rank sum; echo ready; exec sleep 60; }; ` + saver, syscall.SIGUSR2, 1, 1},
		{"USR2 that one rank is slow to answer", `[ $RANK = 0 ] && trap 'exit 75' USR2 || trap 'sleep 4; echo saved; exit 75' USR2; rank sum; echo ready; sleep 60 & wait`, syscall.SIGUSR2, 1, 75},
		{"USR2 that none catches", `rank sum; echo ready; exec sleep 60`, syscall.SIGUSR2, 0, 128 + int(syscall.SIGUSR2)},
	} {
		side.run(c.name, func(t *testing.T) {
			job := shell(t, threeNodes, t.TempDir(), c.script, "--timeout 6s").Start(t)
			job.AwaitOutput("ready", 2)
			job.Signal(c.signal)
			if result := job.Wait(); result.Code != c.code || strings.Count(result.Stdout, "saved") != c.saved || strings.Count(result.Stdout, "generation") != 2 {
				t.Error(result)
			}
		})
	}
}
