package launch_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/testbed"
)

// A batchJob runs examples/spares/train.sbatch, in which ringd run starts a step on each node.
type batchJob struct {
	*testing.T
	id, folder string
}

// submit runs a script as each rank, in the job's folder.
func submit(t *testing.T, flags, script string) *batchJob {
	j := &batchJob{T: t, folder: testbed.Folder(t)}
	example := filepath.Join(testbed.Root(t), "examples/spares/train.sbatch")
	j.id = strings.TrimSpace(on(t, "head", `cd "$1"; RINGD_DEAD_AFTER=2s sbatch --parsable -o out $2 "$3" sh -c "$4"`, j.folder, flags, example, script).MustRun(t).Stdout)
	t.Cleanup(func() { j.slurm("scancel --quiet $1") })
	return j
}

func (j *batchJob) slurm(script string) string {
	return strings.TrimSpace(on(j.T, "head", script, j.id).MustRun(j.T).Stdout)
}

func (j *batchJob) output() string {
	text, _ := os.ReadFile(filepath.Join(j.folder, "out"))
	return string(text)
}

func (j *batchJob) until(what string, holds func() bool) {
	j.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(100 * time.Millisecond) {
		if time.Now().After(deadline) {
			j.Fatalf("gave up waiting for %s:\n%s", what, j.output())
		}
	}
}

func (j *batchJob) await(text string, count int) {
	j.Helper()
	j.until(fmt.Sprintf("%q", text), func() bool { return strings.Count(j.output(), text) >= count })
}

func (j *batchJob) touch(name string) {
	if err := os.WriteFile(filepath.Join(j.folder, name), nil, 0o600); err != nil {
		j.Fatal(err)
	}
}

func (j *batchJob) wantEnd(want ...string) {
	j.Helper()
	var described string
	j.until("the end", func() bool {
		described = j.slurm("scontrol show job $1")
		return !regexp.MustCompile("JobState=(PENDING|RUNNING|COMPLETING)").MatchString(described)
	})
	for _, part := range want {
		if !strings.Contains(described, part) {
			j.Fatalf("want %s: %s\n%s", part, described, j.output())
		}
	}
}

const untilFinish = `rank sum; echo generation $RINGD_RESTART_COUNT on $(hostname); exec rank until=finish`

func TestABatchJobOutlivesRebootsAndANodeThatIsSetDown(t *testing.T) {
	cluster, job := testbed.Up(t), submit(t, "--ntasks-per-node=2", untilFinish)
	job.await("generation 0", 4)
	cluster.Reboot(t, "node03")
	job.await("node03 is back, as a spare", 1)
	cluster.Reboot(t, "node02")
	job.await("generation 1 on node03", 2)
	job.await("node02 is back, as a spare", 1)
	if status := job.slurm("ringd status $1"); !strings.Contains(status, "restarts: 1 of 10") {
		t.Error(status)
	}
	t.Cleanup(func() { on(t, "head", "scontrol update nodename=node03 state=resume").Run(t) }) // it may have come back by itself
	job.slurm("scontrol update nodename=node03 state=down reason=test")
	job.await("generation 2 on node02", 2)
	job.touch("finish")
	job.wantEnd("JobState=COMPLETED")
}

func TestABatchJobEndsWithoutALostNode(t *testing.T) {
	cluster, job := testbed.Up(t), submit(t, "", untilFinish)
	job.await("generation 0", 2)
	heal := cluster.Cut(t, "node02")
	job.await("generation 1", 2)
	job.touch("finish")
	job.until("the script's end", func() bool { return job.slurm("squeue -h -tall -j $1 -o%T") != "RUNNING" })
	heal()
	job.wantEnd("JobState=COMPLETED")
}

func TestStepsHaveTheAllocationsTasksAndProcessors(t *testing.T) {
	for flags, want := range map[string]string{
		"--ntasks-per-node=2 --cpus-per-task=2": "0/4 0 2 node01,1/4 1 2 node01,2/4 0 2 node02,3/4 1 2 node02",
		"--export=PATH":                         "0/2 0  node01,1/2 0  node02",
	} {
		job := submit(t, flags, `echo "$SLURM_PROCID/$SLURM_NTASKS $LOCAL_RANK $SLURM_CPUS_PER_TASK $(hostname)$RINGD_TASK_STEP"`)
		job.wantEnd("JobState=COMPLETED")
		if got := slices.Sorted(strings.SplitSeq(strings.TrimSpace(job.output()), "\n")); strings.Join(got, ",") != want {
			t.Errorf("%s: %q", flags, got)
		}
	}
}

func TestABatchJobPassesSignalsAndCodesOn(t *testing.T) {
	const script = `trap 'echo warned; [ -e stay ] || exit 75' USR1; trap 'sleep 1; echo saved; exit 0' TERM; echo ready; while :; do sleep 0.1 & wait; done`
	job := submit(t, "", script)
	job.await("ready", 2)
	job.slurm("scancel --batch --signal=USR1 $1")
	job.wantEnd("ExitCode=75:0")
	if strings.Count(job.output(), "warned") != 2 || strings.Count(job.output(), "ready") != 2 {
		t.Error(job.output())
	}
	job = submit(t, "", `[ $RINGD_RESTART_COUNT = 0 ] && echo waits && exec sleep 600; `+script)
	job.await("waits", 2)
	job.slurm(`scancel --ctld --signal=TERM $(squeue -hs -o '%i %N' | sed -n 's/ node02//p')`) // as an orderly reboot does
	job.await("node02 is back, as a spare", 1)
	job.await("ready", 2)
	job.slurm("scancel --batch --signal=TERM $1")
	job.wantEnd("JobState=COMPLETED")
	job.await("saved", 2)
}

func TestABatchJobThatCannotStartSaysWhy(t *testing.T) {
	job := submit(t, "--nodes=1 --ntasks-per-node=2", "true")
	job.wantEnd("ExitCode=2:0")
	job.await("at most half can be spares", 1)
}
