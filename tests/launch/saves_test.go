package launch_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

// slowSave takes longer than a lease under --dead-after 2s, and ends with "whole".
const slowSave = `{ : >saving; for i in 1 2 3 4 5 6; do sleep 1; echo $i >&3; done; echo whole >&3; } 3>saved`

func TestASaveIsFinishedBeforeTheRestart(t *testing.T) {
	side := sideBySide(t)
	defer side.Wait()
	const dies = `[ $LIFE = 1 ] && exec cat saved; [ $RANK = 1 ] && { until [ -e saving ]; do sleep 0.05; done; kill -KILL $$; }; `
	for name, script := range map[string]string{
		"by the rank":               dies + slowSave + "; exit 1",
		"by a child":                dies + "(" + slowSave + ") & exec sleep 600",
		"by the failed one's child": `[ $LIFE = 1 ] && exec cat saved; [ $RANK = 0 ] && exec sleep 600; (` + slowSave + `) & until [ -e saving ]; do sleep 0.05; done; exit 1`,
		"in files of its own":       dies + `echo >first; : >saving; sleep 3; echo >second; sleep 3; echo whole >saved; exit 1`,
		"in answer to TERM":         dies + `trap '` + slowSave + `; exit' TERM; sleep 600 & : >saving; wait`,
	} {
		side.run(name, func(t *testing.T) {
			result := shell(t, threeNodes, folderIn(t, "/var/tmp"), script, "").MustRun(t)
			if strings.Count(result.Stdout, "whole") != 2 || !strings.Contains(result.Stderr, "to finish its save: process") {
				t.Error(result)
			}
		})
	}
}

// folderIn chooses the file system: only on a disk do files that are closed at once leave a trace, and so does any new file.
func folderIn(t *testing.T, parent string) string {
	folder, err := os.MkdirTemp(parent, "ringd-")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(folder) })
	return folder
}

func TestASaveByTheChildOfARankThatHasSucceededIsFinished(t *testing.T) {
	const script = `cd $FOLDER; [ $RINGD_RESTART_COUNT = 1 ] && exec cat saved; [ $RANK = 1 ] && { sleep 1; exit 1; }
		{ sleep 3; echo whole >&3; } 3>saved & sleep 0.2`
	result := on(t, "head", `FOLDER=$1 exec srun -N2 ringd run --spares 0 -- sh -c "$2"`, testbed.Folder(t), script).MustRun(t)
	if strings.Count(result.Stdout, "whole") != 2 {
		t.Error(result)
	}
}

func TestWhatIsNotWaitedFor(t *testing.T) {
	side := sideBySide(t)
	defer side.Wait()
	const dies = `[ $LIFE = 1 ] && exit; [ $RANK = 1 ] && { sleep 2; kill -KILL $$; }; `
	for name, c := range map[string]struct {
		flags, script string
		isAwaited     bool
	}{
		"a rank that waits":             {"", `sleep 600`, false},
		"a rank that writes a log":      {"", `exec 3>>notes 4>train.log; while :; do echo step >&3; echo step >&4; sleep 0.05; done`, false},
		"a save that exceeds the limit": {"--timeout 3s", `exec 3>saved; while :; do echo more >&3; sleep 0.05; done`, true},
	} {
		side.run(name, func(t *testing.T) {
			result := shell(t, threeNodes, folderIn(t, "/dev/shm"), dies+c.script, c.flags).MustRun(t)
			if strings.Contains(result.Stderr, "finish its save") != c.isAwaited || strings.Count(result.Stdout, "generation") != 4 {
				t.Error(result)
			}
		})
	}
}

func TestASaveOutlastsTheLossOfAnotherNodeButNotOfItsOwn(t *testing.T) {
	// It would show in the file if the first generation wrote while the second ran.
	const script = `cd $FOLDER; [ $RINGD_RESTART_COUNT = 1 ] && { a=$(cat saved); sleep 1.5; [ "$a" = "$(cat saved)" ] && echo kept $a; exit; }
		[ $RANK = 0 ] || exec sleep 600; echo ready; exec 3>saved; for i in 1 2 3 4 5 6 7 whole; do echo $i >&3; sleep 1; done; exit 1`
	for node, isWhole := range map[string]bool{"node02": true, "node01": false} {
		t.Run(node, func(t *testing.T) {
			job := on(t, "head", `FOLDER=$1 exec srun -N3 --no-kill -K0 ringd run --spares 1 --dead-after 2s -- sh -c "$2"`, testbed.Folder(t), script).Start(t)
			job.AwaitOutput("ready", 1)
			heal := testbed.Up(t).Cut(t, node)
			output := job.AwaitOutput("kept", 2)
			heal()
			if result := job.Wait(); strings.Contains(output, "whole") != isWhole {
				t.Error(result)
			}
		})
	}
}

func TestATornCheckpointIsSetAside(t *testing.T) {
	side := sideBySide(t)
	defer side.Wait()
	// A rank resumes from the last entry, and fails if that is not whole.
	const resume = `last=$(ls out | tail -1); echo from $last; [ -z "$last" ] || [ -e out/$last/whole ] || exit 1; `
	const first = `[ $LIFE = 0 ] && { [ $RANK = 1 ] && { mkdir -p out/1; : >out/1/whole; }; rank train; [ $RANK = 1 ] || exec sleep 600; sleep 0.1; mkdir out/2; `
	for name, c := range map[string]struct{ script, says, left string }{
		"torn":                     {resume + first + `kill -KILL $$; }; rank train`, "so that is now out/.torn/2.", "1"},
		"resumed from":             {resume + first + `: >out/2/whole; kill -KILL $$; }; rank train; [ $LIFE = 2 ]`, "restart 2 of 10", "1 2"},
		"not the cause":            {resume + first + `: >out/2/whole; kill -KILL $$; }; [ $LIFE = 3 ] || { sleep $LIFE; exit 1; }`, "out/2 is back", "1 2"},
		"not the cause of the end": {resume + first + `: >out/2/whole; }; exit 1`, "out/2 is back", "1 2"},
		"killed again":             {resume + first + `: >out/2/whole; kill -KILL $$; }; [ $LIFE = 2 ] || kill -KILL $$`, "restart 2 of 10", "1 2"},
	} {
		side.run(name, func(t *testing.T) {
			folder := t.TempDir()
			result := shell(t, threeNodes, folder, "mkdir -p out; "+c.script, "--checkpoints out").Run(t)
			left, _ := filepath.Glob(folder + "/out/[0-9]")
			if (result.Code != 0) != strings.HasSuffix(c.script, "}; exit 1") || !strings.Contains(result.Stderr, c.says) || strings.ReplaceAll(strings.Join(left, " "), folder+"/out/", "") != c.left {
				t.Errorf("%v are left: %v", left, result)
			}
		})
	}
}
