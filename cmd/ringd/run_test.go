package main

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

// runScript returns ringd run with a shell script as the trainer, whose $0 is the ringd program.
func runScript(t *testing.T, variables, flags, script string) testbed.Command {
	t.Helper()
	return ringd(t, variables, slices.Concat([]string{"run"}, strings.Fields(flags), []string{"--", "sh", "-c", script, testbed.Ringd(t)})...)
}

func TestRunOutputAndExitCodes(t *testing.T) {
	const (
		layout = `echo $RANK/$WORLD_SIZE:$LOCAL_RANK/$LOCAL_WORLD_SIZE:$RINGD_NODE_NAME`
		gpu    = `echo $RANK:$CUDA_VISIBLE_DEVICES:$RINGD_DEVICES`
	)
	for _, c := range []struct {
		variables, flags, script, want string
		code                           int
	}{
		{"", "", layout, "0/1:0/1:", 0},
		{"RANK=7 WORLD_SIZE=9", "-n 2", layout, "0/2:0/2: 1/2:1/2:", 0},
		{"", "-n 3 --nodes 2", layout, "0/3:0/2:local0 1/3:1/2:local0 2/3:0/1:local1", 0},
		{"", "--layout 1,2", layout, "0/3:0/1:local0 1/3:0/2:local1 2/3:1/2:local1", 0},
		{"RINGD_RANKS=2", "", `"$0" run -- sh -c 'echo $RANK'`, "0 1", 0},
		{"RINGD_TIMEOUT=5s", "--timeout 30m --dead-after 3s", `[ "$0" = "$RINGD_BINARY" ] && echo $RINGD_TIMEOUT:$RINGD_DEAD_AFTER`, ":3s", 0},
		{"RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost MASTER_PORT=9", "", `echo $MASTER_ADDR:$MASTER_PORT`, "localhost:9", 0},
		{"", "-n 1", `RANK=2 WORLD_SIZE=3 "$0" env --json | cut -d, -f1-3`, `{"launcher":"plain","rank":2,"size":3`, 0},
		{"CUDA_VISIBLE_DEVICES=1,3", "-n 3 --bind-gpu", gpu, "0:1: 1:3: 2:1:", 0},
		{"CUDA_VISIBLE_DEVICES=4,5,6,7", "-n 2 --nodes 2 --bind-gpu --devices 1,3", gpu, "0:5: 1:7:", 0},
		{"CUDA_VISIBLE_DEVICES=-1", "--bind-gpu", gpu, "0:-1:", 0},
		{"", "", "exit 7", "", 7},
		{"", "", "kill -KILL $$", "", 137},
		{"", "-n 2", `[ $RANK = 1 ] && exit 3; sleep 1; echo survived; exit 4`, "survived", 3},
		{"", "-n 3 --min-ranks 2", `[ $RANK != 0 ]`, "", 0},
		{"", "-n 3 --min-ranks 2", `[ $RANK = 0 ]`, "", 1},
		{"", "--max-restarts 5", `echo $RINGD_RESTART_COUNT; [ $RINGD_RESTART_COUNT = 2 ]`, "0 1 2", 0},
		{"", "-n 1 --max-restarts 1", `echo $RINGD_RESTART_COUNT; exit 5`, "0 1", 5},
	} {
		if result := runScript(t, c.variables, c.flags, c.script).Run(t); result.Code != c.code || strings.Join(result.Lines(), " ") != c.want {
			t.Errorf("%+v: %v", c, result)
		}
	}
}

func TestStandardInputGoesToRankZero(t *testing.T) {
	for flags, want := range map[string]string{"": "0:typed", "-n 2": "0:typed 1:", "-n 2 --spares 0": "0: 1:"} {
		command := runScript(t, "", flags, `[ $RANK = 0 ] && sleep 0.2; echo $RANK:$(cat)`)
		command.Args = append([]string{"sh", "-c", `echo typed | "$@"`, "sh"}, command.Args...)
		if result := command.MustRun(t); strings.Join(result.Lines(), " ") != want {
			t.Errorf("%q: %v", flags, result)
		}
	}
}

func TestRunNamesEachOfManyNodes(t *testing.T) {
	lines := runScript(t, "", "-n 16 --nodes 16", `echo $RINGD_TASK_JOB $RINGD_TASK_SECRET $MASTER_PORT; echo $RINGD_NODE_NAME`).MustRun(t).Lines()
	if distinct := slices.Compact(slices.Clone(lines)); len(lines) != 32 || len(distinct) != 17 {
		t.Errorf("want one job and 16 names: %q", distinct)
	}
}

func TestRunPassesOnSignalsAndThenRestartsNothing(t *testing.T) {
	const script = `trap 'echo usr1' USR1; trap 'echo term; exit 9' TERM; echo ready; while :; do sleep 0.05; done`
	process := runScript(t, "", "-n 2 --max-restarts 3", script).Start(t)
	process.AwaitOutput("ready", 2)
	process.Signal(syscall.SIGUSR1)
	process.AwaitOutput("usr1", 2)
	process.Signal(syscall.SIGTERM)
	if result := process.Wait(); result.Code != 9 || strings.Join(result.Lines(), " ") != "ready ready term term usr1 usr1" {
		t.Error(result)
	}
}

func TestKillingRunKillsItsChildren(t *testing.T) {
	process := runScript(t, "", "-n 2", `echo rank $$; exec sleep 60`).Start(t)
	pids := awaitPids(t, process, "rank", 2)
	process.Signal(syscall.SIGKILL)
	for _, pid := range pids {
		awaitState(t, pid, "", "Z")
	}
}

// clusterLaunchers returns command lines that put three ranks on node02 and node03.
func clusterLaunchers() map[string]func(*testing.T) []string {
	launchers := map[string]func(*testing.T) []string{
		"srun": func(*testing.T) []string { return []string{"srun", "-N2", "-n3", "-w", "node02,node03"} },
	}
	for _, mpi := range testbed.MPIs() {
		launchers[mpi.Name] = func(t *testing.T) []string { return append(mpi.Mpirun(t, "node02:2,node03:1"), "-n", "3") }
	}
	return launchers
}

func TestRunUnderLaunchers(t *testing.T) {
	for name, launcher := range clusterLaunchers() {
		t.Run(name, func(t *testing.T) {
			cluster := testbed.Up(t)
			script := `echo $RANK/$WORLD_SIZE:$LOCAL_RANK/$LOCAL_WORLD_SIZE:$("$0" env --json | cut -d'"' -f4):$MASTER_ADDR:$MASTER_PORT`
			result := cluster.On("head", append(launcher(t), runScript(t, "", "--start-timeout 30s", script).Args...)...).MustRun(t)
			got := strings.Join(result.Lines(), " ")
			port := got[strings.LastIndex(got, ":")+1:]
			if port == "" || got != fmt.Sprintf("0/3:0/2:%s 1/3:1/2:%[1]s 2/3:0/1:%[1]s", "ringd:node02:"+port) {
				t.Error(result)
			}
			if result := cluster.On("head", append(launcher(t), runScript(t, "", "", `[ $RANK != 2 ]`).Args...)...).Run(t); result.Code == 0 {
				t.Errorf("a failed rank was hidden: %v", result)
			}
			inside := cluster.On("head", slices.Concat([]string{testbed.Ringd(t), "run", "--"}, launcher(t), []string{testbed.Ringd(t), "env", "--json"})...).MustRun(t)
			if strings.Count(inside.Stdout, `"size":3`) != 3 {
				t.Errorf("the launcher inside the wrapper lost: %v", inside)
			}
		})
	}
}
