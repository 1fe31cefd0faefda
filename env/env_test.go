package env

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// lookupIn lets later entries replace earlier ones.
func lookupIn(entries ...string) func(string) (string, bool) {
	vars := make(map[string]string)
	for _, entry := range entries {
		name, value, _ := strings.Cut(entry, "=")
		vars[name] = value
	}
	return func(name string) (string, bool) {
		value, ok := vars[name]
		return value, ok
	}
}

func layout(id Identity) string {
	return fmt.Sprintf("%s %d/%d %d/%d", id.Launcher, id.Rank, id.Size, id.LocalRank, id.LocalSize)
}

func readLines(t *testing.T, path ...string) []string {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(path...))
	if err != nil {
		t.Fatal(err)
	}
	return strings.Split(strings.TrimSpace(string(content)), "\n")
}

func TestCapturesMatchTheTruePlacement(t *testing.T) {
	folders, err := filepath.Glob("testdata/*/hosts.txt")
	if err != nil || len(folders) == 0 {
		t.Fatalf("no captures: %v", err)
	}
	for _, placement := range folders {
		folder := filepath.Dir(placement)
		name := filepath.Base(folder)
		launcher := "slurm"
		for prefix, other := range map[string]string{"hydra": "hydra", "ompi": "openmpi", "torchrun": "torchrun", "salloc": "none", "sbatch": "none"} {
			if strings.HasPrefix(name, prefix) {
				launcher = other
			}
		}
		var hostOf []string
		for _, line := range readLines(t, placement) {
			hostOf = append(hostOf, strings.Fields(line)[1])
		}
		var first Identity
		for rank, host := range hostOf {
			onHost := func(hosts []string) int { return strings.Count(strings.Join(hosts, " "), host) }
			want := Identity{Launcher: launcher, Rank: rank, Size: len(hostOf), LocalRank: onHost(hostOf[:rank]), LocalSize: onHost(hostOf)}
			if name == "hydra4-pmiport" {
				want.Size = 0
			}
			if launcher == "slurm" {
				want.Hosts = slices.Compact(slices.Sorted(slices.Values(hostOf)))
			}
			got, err := Detect(lookupIn(readLines(t, folder, fmt.Sprintf("rank%d.env", rank))...))
			if rank == 0 {
				first = got
			}
			if err != nil || layout(got) != layout(want) || !slices.Equal(got.Hosts, want.Hosts) || (got.Warnings != nil) != (launcher == "none") {
				t.Errorf("%s: got %+v, %v; want %s on %v", name, got, err, layout(want), want.Hosts)
			}
			if got.Allocation != first.Allocation || launcher != "openmpi" && got.Launch != first.Launch {
				t.Errorf("%s: ranks 0 and %d name different launches: %+v, %+v", name, rank, first, got)
			}
		}
	}
}

const (
	step = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0 SLURM_NODEID=1 " +
		"SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_STEP_NODELIST=n[1-2] "
	wrapped = step + "RINGD_TASK_JOB=j RINGD_TASK_RANK=1 RINGD_TASK_SIZE=2 RANK=1 WORLD_SIZE=2 "
)

func TestPrecedence(t *testing.T) {
	for _, c := range []struct{ vars, want, mention string }{
		{"", "none 0/1 0/1", ""},
		{"SLURM_JOB_ID=500 SLURM_NTASKS=4 SLURM_PROCID=0", "none 0/1 0/1", "srun"},
		{"SLURM_JOB_ID=501", "none 0/1 0/1", ""},
		{step + "SLURM_STEP_ID=4294967290", "none 0/1 0/1", ""},
		{step + "SLURM_STEP_ID=-5", "none 0/1 0/1", ""},
		{"WORLD_SIZE=4 RANK=", "none 0/1 0/1", "RANK is not set"},
		{"SLURM_PROCID=0 SLURM_NTASKS=2 OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8", "openmpi 5/8 -1/0", "SLURM_PROCID=0 SLURM_NTASKS=2"},
		{"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 RANK=6 WORLD_SIZE=8 LOCAL_RANK=2", "plain 6/8 2/0", "SLURM_STEP_NUM_TASKS=2"},
		{"RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", "openmpi 1/2 -1/0", "RANK=1"},
		{"RANK=1 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", "openmpi 1/2 -1/0", ""},
		{"RANK=1 WORLD_SIZE=2 PMI_ID=1 PMI_PORT=n:1 MPI_LOCALRANKID=0", "hydra 1/0 0/0", ""},
		{step + "RANK=1 WORLD_SIZE=2 TORCHELASTIC_RUN_ID=x", "torchrun 1/2 -1/0", ""},
		{step + "RANK=0 WORLD_SIZE=2", "plain 0/2 -1/0", "set RANK in each task"},
		{step + "PMI_RANK=1 PMI_SIZE=2", "slurm 1/2 0/1", "PMI_RANK=1"},
		{step + "RANK=1 WORLD_SIZE=2 PMI_RANK=1 PMI_SIZE=2", "slurm 1/2 0/1", ""},
		{step + "PMI_RANK=5 PMI_SIZE=8", "pmi 5/8 -1/0", ""},
		{step + "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", "hydra 1/2 1/2", ""},
		{step + "SLURM_STEP_NUM_TASKS=7 SLURM_PROCID=6 SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_NODEID=3", "slurm 6/7 0/1", ""},
		{step + "SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=2(x2) SLURM_GTIDS=0,2 SLURM_PROCID=2 SLURM_LOCALID=1", "slurm 2/4 1/2", ""},
		{step + "MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_RANK=1 MV2_COMM_WORLD_LOCAL_SIZE=2", "mvapich 3/4 1/2", ""},
		{step + "FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1 PMI_RANK=3 PMI_SIZE=4", "flux 3/4 1/0", ""},
		{step + "PALS_RANKID=3 PALS_LOCAL_RANKID=1 PMI_SIZE=4", "pals 3/4 1/0", ""},
		{step + "PALS_RANKID=1 PALS_APID=7.0", "slurm 1/2 0/1", ""},
		{step + "PALS_RANKID=1 PALS_LOCAL_RANKID=0 PALS_APID=7.0 PMI_RANK=1 PMI_SIZE=2", "slurm 1/2 0/1", ""},
		{step + "PALS_RANKID=1 PALS_APID=6.3 PMI_RANK=1 PMI_SIZE=8", "slurm 1/2 0/1", ""},
		{step + "PMIX_RANK=1 PMIX_NAMESPACE=slurm.pmix.7.0", "slurm 1/2 0/1", ""},
		{step + "PMIX_RANK=5 PMIX_NAMESPACE=prterun-n1-9@1", "pmix 5/0 -1/0", ""},
		{"PALS_RANKID=3 PALS_LOCAL_RANKID=1 PMIX_RANK=3 PMIX_NAMESPACE=a", "pals 3/0 1/0", ""},
		{"RANK=0 WORLD_SIZE=1 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", "plain 0/1 -1/0", "RANK=0 and WORLD_SIZE=1 make this process run alone, although openmpi"},
		{"RANK=0 WORLD_SIZE=2 PMIX_RANK=0 PMIX_NAMESPACE=a", "plain 0/2 -1/0", ""},
		{"PMIX_RANK=1 PMIX_NAMESPACE=slurm.pmix.7.0", "pmix 1/0 -1/0", ""},
		{"RANK=0 WORLD_SIZE=1 PMIX_RANK=0 PMIX_NAMESPACE=a", "plain 0/1 -1/0", "although pmix"},
		{step + "ENVIRONMENT=BATCH SLURM_GTIDS=0 SLURM_PROCID=0 SLURM_NODEID=0 SLURMD_NODENAME=n1", "slurm 0/2 0/1", ""},
		{step + "ENVIRONMENT=BATCH SLURM_GTIDS=0 SLURM_PROCID=0 SLURM_NODEID=0 SLURMD_NODENAME=n3 PMI_JOBID=6.0 PMI_RANK=0 PMI_SIZE=2", "none 0/1 0/1", ""},
		{wrapped + "RINGD_TASK_RANK=0", "ringd 0/2 -1/0", ""},
	} {
		id, err := Detect(lookupIn(strings.Fields(c.vars)...))
		said := strings.Join(slices.Concat(id.Ignored, id.Warnings), " ")
		if err != nil || layout(id) != c.want || !strings.Contains(said, c.mention) || id.Hosts != nil && id.Launcher != "slurm" {
			t.Errorf("%s: got %+v, %v; want %s and %q", c.vars, id, err, c.want, c.mention)
		}
	}
}

func TestOnlyALauncherInsideTheWrapperBeatsIt(t *testing.T) {
	stamp := Stamp(lookupIn(strings.Fields(wrapped)...))
	for inner, want := range map[string]string{
		"":                    "ringd 1/2 -1/0",
		"MASTER_PORT=29500":   "ringd 1/2 -1/0",
		"SLURM_PROCID= RANK=": "ringd 1/2 -1/0",
		"RANK=3 WORLD_SIZE=4": "plain 3/4 -1/0",
		"SLURM_STEP_ID=1":     "slurm 1/2 0/1",
		"TORCHELASTIC_RUN_ID=x LOCAL_RANK=1 LOCAL_WORLD_SIZE=2":           "torchrun 1/2 1/2",
		"OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8":                   "openmpi 5/8 -1/0",
		"PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=0 RANK=5 WORLD_SIZE=8":     "hydra 5/8 0/0",
		"SLURM_STEP_ID=1 SLURM_PROCID=0 PMI_RANK=0 PMI_SIZE=2 PMI_FD=100": "slurm 0/2 0/1",
	} {
		if id, err := Detect(lookupIn(strings.Fields(wrapped + stamp + " " + inner)...)); err != nil || layout(id) != want {
			t.Errorf("%s: got %s, %v; want %s", inner, layout(id), err, want)
		}
	}
}

func TestBadValuesAreNamedAndNeverFallThrough(t *testing.T) {
	for vars, culprit := range map[string]string{
		"RANK=one WORLD_SIZE=2":                         `RANK="one"`,
		"RANK=2 WORLD_SIZE=2":                           "RANK=2 is not below WORLD_SIZE=2",
		"RANK=-1 WORLD_SIZE=2":                          "RANK",
		"RANK=0 WORLD_SIZE=0":                           "WORLD_SIZE",
		"RANK=0":                                        "WORLD_SIZE is not",
		"RANK=\x1b WORLD_SIZE=2":                        `RANK="\x1b"`,
		"PMI_RANK=2 PMI_SIZE=2":                         "PMI_RANK",
		"SLURM_PROCID=2":                                "SLURM_PROCID",
		"SLURM_LOCALID=1":                               "SLURM_LOCALID",
		"SLURM_NODEID=2":                                "SLURM_NODEID",
		"SLURM_STEP_NODELIST=n[":                        "SLURM_STEP_NODELIST",
		"SLURM_JOB_NODELIST=n[x]":                       "SLURM_JOB_NODELIST",
		"RANK=0 WORLD_SIZE=99999999999":                 "WORLD_SIZE",
		"SLURM_STEP_TASKS_PER_NODE=1(x2":                "SLURM_STEP_TASKS_PER_NODE",
		"RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE=5":        "LOCAL_WORLD_SIZE",
		"OMPI_COMM_WORLD_RANK=8 OMPI_COMM_WORLD_SIZE=8": "OMPI_COMM_WORLD_RANK",
	} {
		if id, err := Detect(lookupIn(strings.Fields(step + vars)...)); err == nil || !strings.Contains(err.Error(), culprit) {
			t.Errorf("%q: got %s, %v", vars, layout(id), err)
		}
	}
}
