//go:build site

package launch_test

import (
	"slices"
	"strings"
	"testing"
)

// These need a test cluster with TC_SITE=1.

func TestABatchJobOutlivesAnOOMKill(t *testing.T) {
	job := submit(t, "--mem=200M", `[ $RINGD_RESTART_COUNT$RANK = 01 ] && exec tail /dev/zero; rank sum`)
	job.wantEnd("JobState=COMPLETED")
	job.await("rank 1 (node02) was killed by signal 9 (SIGKILL) after an OOM kill: its cgroup, which may use 200 MiB, ran out of memory", 1)
}

func TestStepsHaveTheGPUsThatSrunWouldGive(t *testing.T) {
	for flags, want := range map[string]string{
		"--gres=gpu:2":                          "0,1 0,1",
		"--gpus-per-node=1":                     "0 0",
		"--gpus=6":                              "0,1 0,1",
		"--ntasks-per-node=2 --gpus-per-task=1": "0 0 1 1",
	} {
		job := submit(t, flags, `echo $CUDA_VISIBLE_DEVICES`)
		job.wantEnd("JobState=COMPLETED")
		if got := slices.Sorted(strings.FieldsSeq(job.output())); strings.Join(got, " ") != want {
			t.Errorf("%s: %q", flags, got)
		}
	}
}
