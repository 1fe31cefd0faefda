package inspect

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/wire"
)

// These tests take Collect's steps one by one, since it would reach every daemon on this machine.

func TestOnlyThisUsersListeningSocketsAreAsked(t *testing.T) {
	const table = `Num       RefCount Protocol Flags    Type St Inode Path
0000: 00000002 00000000 00010000 0001 01 101 @ringd/7/b
0000: 00000003 00000000 00000000 0001 03 102 @ringd/7/accepted
0000: 00000002 00000000 00010000 0001 01 103 @ringd/77/c
0000: 00000002 00000000 00010000 0001 01 104
0000: 00000002 00000000 00010000 0001 01 105 @ringd/7/a
`
	if got := listeners(table, "@ringd/7/"); !slices.Equal(got, []string{"@ringd/7/a", "@ringd/7/b"}) {
		t.Errorf("the sockets are %q", got)
	}
}

func TestANameIsASlurmJobAJobNameOrTheStartOfAnId(t *testing.T) {
	step := wire.Status{Job: "slurm/test/812/0/step/0", Allocation: "slurm/test/812/0"}
	for _, c := range []struct {
		status wire.Status
		name   string
		want   bool
	}{
		{step, "", true}, {step, "812", true}, {step, "81", false}, {step, "0", false}, {step, "slurm/te", true}, {step, "test", false},
		{wire.Status{Job: "job/train"}, "train", true}, {wire.Status{Job: "job/train/local/X"}, "train", true},
		{wire.Status{Job: "job/training"}, "train", false}, {wire.Status{Job: "job/812"}, "812", true},
	} {
		if matches(&c.status, c.name) != c.want {
			t.Errorf("%q matches %s: %v", c.name, c.status.Job, !c.want)
		}
	}
}

func TestWhatPointsOutsideItsLayoutIsDropped(t *testing.T) {
	damaged := stuck()
	damaged.Reports[0].Ranks = append(damaged.Reports[0].Ranks, wire.RankReport{Rank: 4}, wire.RankReport{Rank: -1})
	damaged.Reports[0].Links = []wire.LinkReport{{Peer: 2}, {Peer: -1}}
	damaged.Reports = append(damaged.Reports, wire.NodeReport{Node: 2})
	status := wire.Status{Groups: []wire.GroupStatus{{}, damaged}}
	sanitize(&status)
	if len(status.Groups) != 1 {
		t.Fatalf("%d groups are left", len(status.Groups))
	}
	if reports := status.Groups[0].Reports; len(reports) != 2 || len(reports[0].Ranks) != 2 || len(reports[0].Links) != 0 {
		t.Errorf("the reports are %+v", reports)
	}
}

// pretend puts a script first on PATH.
func pretend(t *testing.T, program, script string) {
	t.Helper()
	folder := t.TempDir()
	if err := os.WriteFile(filepath.Join(folder, program), []byte("#!/bin/sh\n"+script), 0o700); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", folder+":"+os.Getenv("PATH"))
}

func TestOnlyOneRunningSlurmJobCanBeAsked(t *testing.T) {
	for squeue, want := range map[string]string{
		"echo 13 RUNNING 2; echo 12 RUNNING 4":    "{12 4} <nil>",
		"echo 13 RUNNING 2; echo 14 PENDING 4":    "{13 2} <nil>",
		"echo 13 RUNNING 2; echo 14 RUNNING 4":    "job 12 has 2 running parts; name one, such as 13",
		"echo 12 PENDING 4":                       "job 12 is pending",
		"":                                        "job 12 is not in the queue",
		"echo what":                               "cannot read squeue's line",
		"echo no such job >&2; echo 2 >&2; false": "cannot look up Slurm job 12: no such job",
	} {
		pretend(t, "squeue", squeue)
		if got := fmt.Sprint(findAllocation(t.Context(), "12")); !strings.Contains(got, want) {
			t.Errorf("%q: %s, want %s", squeue, got, want)
		}
	}
}

func TestTheFirstOfEightNodesThatAnswersSpeaksForASlurmJob(t *testing.T) {
	t.Setenv("SLURM_NTASKS", "64")
	t.Setenv("SLURM_CONF", "kept")
	pretend(t, "squeue", "echo 12 RUNNING 20")
	for answering, want := range map[int]string{2: "kept, from node 2", 7: "kept, from node 7", 8: "answered on 8 of its 20 nodes:\nno daemon"} {
		pretend(t, "srun", fmt.Sprintf(`case "$*" in
--jobid=12\ --overlap*--relative=%d*status\ --json\ --here\ 12) echo "{\"jobs\":[{\"id\":\"$SLURM_CONF$SLURM_NTASKS\"}]}";;
*) echo no daemon >&2; exit 1;;
esac`, answering))
		node, report, err := AskSlurm(t.Context(), "12")
		got := fmt.Sprint(err)
		if len(report.Jobs) == 1 {
			got = fmt.Sprint(report.Jobs[0].ID, ", from node ", node.place)
		}
		if !strings.Contains(got, want) {
			t.Errorf("%q, want %q", got, want)
		}
	}
}
