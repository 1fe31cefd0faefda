package job_test

import (
	"bytes"
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/testbed"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

const twoNodes = "node01:2,node02:1"

func goTrainer(t *testing.T) string { return testbed.Build(t, "./internal/job/testdata/trainer") }

// launch runs a trainer on three ranks, checks that they agree, and returns rank 0's job.
func launch(t *testing.T, launcher []string, trainer ...string) job.Job {
	t.Helper()
	result := testbed.Up(t).On("head", slices.Concat(launcher, trainer)...).MustRun(t)
	var jobs []job.Job
	for _, line := range result.Lines() {
		var j job.Job
		if err := json.Unmarshal([]byte(line), &j); err != nil {
			t.Fatalf("%v: %v", err, result)
		}
		jobs = append(jobs, j)
	}
	if len(jobs) != 3 {
		t.Fatalf("want 3 ranks: %v", result)
	}
	slices.SortFunc(jobs, func(a, b job.Job) int { return a.Rank - b.Rank })
	first := jobs[0]
	for rank, j := range jobs {
		if j.Rank != rank || j.Size != 3 || j.ID == "" || j.ID != first.ID || j.OneNode != first.OneNode ||
			!bytes.Equal(j.Secret, first.Secret) || !slices.Equal(j.Seeds, first.Seeds) || (j.Secret == nil) != j.OneNode {
			t.Fatalf("the ranks disagree: %v", result)
		}
	}
	return first
}

func mpirun(t *testing.T, mpi testbed.MPI, hosts string) []string {
	return append(mpi.Mpirun(t, hosts), "-n", "3")
}

func TestGoTrainerUnderMpirun(t *testing.T) {
	for _, mpi := range testbed.MPIs() {
		t.Run(mpi.Name, func(t *testing.T) {
			testbed.Up(t)
			trainer := goTrainer(t)
			alone := launch(t, mpirun(t, mpi, twoNodes), trainer)
			if !slices.Equal(alone.Seeds, []string{"10.77.0.1", "node01"}) || alone.LocalSize != 2 || alone.Allocation != "" {
				t.Errorf("alone: %+v", alone)
			}
			allocated := launch(t, append([]string{"salloc", "-Q", "-N3", "-n3"}, mpirun(t, mpi, "")...), trainer)
			if allocated.ID == alone.ID || bytes.Equal(allocated.Secret, alone.Secret) || len(allocated.AllocationHosts) != 3 {
				t.Errorf("in an allocation: %+v", allocated)
			}
			// On one node the ranks wait for nothing, and Open MPI 5's mpirun may hang if any program exits that soon.
			unhurried := append(mpirun(t, mpi, "node01:3"), "sh", "-c", `sleep 1; exec "$0"`)
			one, another := launch(t, unhurried, trainer), launch(t, unhurried, trainer)
			if !one.OneNode || one.ID == another.ID {
				t.Errorf("on one node: %+v and %+v", one, another)
			}
			if mpi.Hydra {
				launch(t, append(mpirun(t, mpi, twoNodes), "-pmi-port"), trainer)
				if j := launch(t, append(mpirun(t, mpi, "node01:3"), "-pmi-port"), trainer); !j.OneNode {
					t.Errorf("on one node with -pmi-port: %+v", j)
				}
			}
		})
	}
}

func TestGoTrainerUnderSrun(t *testing.T) {
	testbed.Up(t)
	seen := make(map[string]bool)
	for _, flag := range []string{"--mpi=none", "--mpi=pmi2", "--mpi=pmix", "--distribution=cyclic"} {
		j := launch(t, []string{"srun", "-N2", "-n3", "-w", "node02,node03", flag}, goTrainer(t))
		if seen[j.ID] || j.ID == j.Allocation || !slices.Equal(j.Seeds, []string{"node02", "node03"}) {
			t.Errorf("%s: %+v", flag, j)
		}
		seen[j.ID] = true
	}
}

func TestTrainerThatAlsoUsesMPI(t *testing.T) {
	// These orders need the wrapper, as the manual says. Without it they must fail, not hang.
	refused := map[string]string{"hydra4/port/irf": "MPI_Init has taken", "openmpi5/mpirun/rif": "MPI_Init"}
	for _, mpi := range testbed.MPIs() {
		t.Run(mpi.Name, func(t *testing.T) {
			testbed.Up(t)
			trainer := mpi.Compile(t, "testdata/trainer.c", testbed.Build(t, "./internal/job/testdata/library", "-buildmode=c-shared"))
			launchers := map[string][]string{"mpirun": mpirun(t, mpi, twoNodes)}
			switch mpi.Name {
			case "openmpi4":
				launchers["srun"] = []string{"srun", "-N2", "-n3", "--mpi=pmix"}
			case "hydra4":
				launchers["srun"] = []string{"srun", "-N2", "-n3", "--mpi=pmi2"}
				launchers["port"] = append(mpirun(t, mpi, twoNodes), "-pmi-port")
			}
			for name, launcher := range launchers {
				for _, steps := range []string{"r", "rif", "irf"} {
					if want := refused[mpi.Name+"/"+name+"/"+steps]; want != "" {
						result := testbed.Up(t).On("head", append(slices.Clone(launcher), trainer, steps)...).Run(t)
						if result.Code == 0 || !strings.Contains(result.Stderr, want) {
							t.Error(result)
						}
						continue
					}
					t.Run(name+"/"+steps, func(t *testing.T) { launch(t, launcher, trainer, steps) })
				}
				for _, steps := range []string{"r", "irf"} {
					t.Run(name+"/wrapped/"+steps, func(t *testing.T) { launch(t, launcher, testbed.Ringd(t), "run", "--", trainer, steps) })
				}
			}
		})
	}
}

func TestRankThatNeverStartsIsATimeout(t *testing.T) {
	for _, mpi := range testbed.MPIs() {
		t.Run(mpi.Name, func(t *testing.T) {
			cluster := testbed.Up(t)
			script := `[ "$PMI_RANK$PMIX_RANK" = 2 ] && exec sleep 3; RINGD_START_TIMEOUT=500ms exec "$0"`
			result := cluster.On("head", append(mpirun(t, mpi, twoNodes), "sh", "-c", script, goTrainer(t))...).Run(t)
			if result.Code == 0 || !strings.Contains(result.Stderr, "no answer in 500ms") {
				t.Error(result)
			}
		})
	}
}
