package launch_test

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

const (
	block  = "node01 node01 node02 node02 node03 node03"
	uneven = "node01 node01 node02"
)

// trainers are the two ways to start a rank.
var trainers = map[string]string{"wrapped": `"$ringd" run -- "$rank"`, "bare": `"$rank"`}

func TestWithoutALauncher(t *testing.T) {
	for script, size := range map[string]int{"rank": 1, "ringd run -- rank": 1, "ringd run -n 4 -- rank": 4,
		"ringd run -n 4 --nodes 2 -- rank": 4, "ringd run --layout 3,1,1 -- rank": 5} {
		t.Run(script, func(t *testing.T) { hostsOf(t, shell(t, script+" sum").MustRun(t), "sum", size, 1) })
	}
}

func TestSrun(t *testing.T) {
	for flags, hosts := range map[string]string{
		"-N3 --ntasks-per-node=2":                   block,
		"-N3 --ntasks-per-node=2 --mpi=pmi2":        block,
		"-N3 --ntasks-per-node=2 --mpi=pmix":        block,
		"-N3 --ntasks-per-node=2 --mpi=cray_shasta": block,
		"-N3 -n6 --ntasks-per-node=2 -m cyclic":     "node01 node02 node03 node01 node02 node03",
		"-N3 -n5":                                   "node01 node01 node01 node02 node03",
		"-N1 -n3 -wnode02":                          "node02 node02 node02",
	} {
		for name, trainer := range trainers {
			t.Run(name+" "+flags, func(t *testing.T) { wantSum(t, on(t, "head", "srun "+flags+" "+trainer+" sum"), hosts) })
		}
	}
}

func TestMpirun(t *testing.T) {
	for _, mpi := range testbed.MPIs() {
		for name, trainer := range trainers {
			t.Run(mpi.Name+" "+name, func(t *testing.T) {
				script := `"$@" -n 6 ` + trainer + " sum"
				wantSum(t, on(t, "head", script, mpi.Mpirun(t, "node01:2,node02:2,node03:2")...), block)
				wantSum(t, on(t, "head", "salloc -Q -N3 --ntasks-per-node=2 "+script, mpi.Mpirun(t, "")...), block)
			})
		}
	}
}

// mpirun runs on the first node there, which then has no step variables.
func TestMpirunInABatchScript(t *testing.T) {
	for _, mpi := range testbed.MPIs() {
		t.Run(mpi.Name, func(t *testing.T) {
			wrap := strings.Join(mpi.Mpirun(t, ""), " ") + " -n 6 " + trainers["wrapped"] + " sum"
			hostsOf(t, sbatch(t, "-N3", "--ntasks-per-node=2", "--wrap", wrap), "sum", 6, 1)
		})
	}
}

// sbatch runs a job to its end, and returns its output. sbatch --wait would poll too slowly.
func sbatch(t *testing.T, args ...string) testbed.Result {
	t.Helper()
	return on(t, "head", `out=$1; shift
		job=$(sbatch --parsable --open-mode=append -o "$out" "$@")
		while [ -n "$(squeue -h -j "$job")" ]; do sleep 0.1; done
		cat "$out"
		! scontrol -o show job "$job" | grep -v 'JobState=COMPLETED'`,
		append([]string{filepath.Join(testbed.Folder(t), "out")}, args...)...).MustRun(t)
}

func TestTrainerThatAlsoUsesMPI(t *testing.T) {
	testbed.Up(t)
	testbed.Tool(t, "cc")
	client, library := filepath.Join(testbed.Root(t), "client", "c"), tools(t)
	testbed.Command{Args: []string{client + "/build", library}, Env: []string{"GPU=0"}, Timeout: buildTimeout}.MustRun(t)
	for _, mpi := range testbed.MPIs() {
		t.Run(mpi.Name, func(t *testing.T) {
			program := mpi.Compile(t, "testdata/with_mpi.c", "-I"+client, library+"/libringd.so.1", "-Wl,-rpath,"+library)
			launchers := [][]string{append(mpi.Mpirun(t, "node01:2,node02:1"), "-n", "3")}
			if plugin := map[string]string{"openmpi4": "pmix", "hydra4": "pmi2"}[mpi.Name]; plugin != "" {
				launchers = append(launchers, []string{"srun", "-N2", "-n3", "--mpi=" + plugin})
			}
			for _, launcher := range launchers {
				refused := on(t, "head", `"$@" "$ringd" run --spares 0 -- sh -c '[ $RINGD_RESTART_COUNT = 1 ] && exec "$0" mpi-only; "$0" mpi-only; exit 1' `+program, launcher...).Run(t)
				hostsOf(t, refused, "mpi", 3, 1)
				wantFailure(t, refused, "has called MPI_Init")
				for _, trainer := range []string{
					`"$ringd" run -- ` + program + " mpi-first",
					`"$ringd" run -- ` + program + " ringd-first",
					`"$ringd" run -- sh -ec '"$0" sum; "$1" mpi-only' "$rank" ` + program,
					program + " mpi-first",
				} {
					result := on(t, "head", `"$@" `+trainer, launcher...).MustRun(t)
					hostsOf(t, result, "mpi", 3, 1)
					if hostsOf(t, result, "sum", 3, 1) != uneven {
						t.Errorf("%s: %v", trainer, result)
					}
				}
			}
		})
	}
}

// byHand starts one rank per host, with variables in place of a launcher.
func byHand(t *testing.T, hosts, script string) (ranks []testbed.Command) {
	t.Helper()
	for rank, host := range strings.Fields(hosts) {
		ranks = append(ranks, on(t, host, fmt.Sprintf("export RANK=%d WORLD_SIZE=%d; %s", rank, len(strings.Fields(hosts)), script)))
	}
	return ranks
}

func TestVariablesInPlaceOfALauncher(t *testing.T) {
	for name, script := range map[string]string{
		"plain":         "MASTER_ADDR=node01 MASTER_PORT=29500 rank sum",
		"torchrun":      "MASTER_ADDR=node01 MASTER_PORT=29500 TORCHELASTIC_RUN_ID=run7 ringd run -- rank sum",
		"join flags":    "ringd run --join node01:29600 --job mine -- rank sum",
		"join variable": "RINGD_JOIN=node01:29601 rank sum",
	} {
		t.Run(name, func(t *testing.T) {
			if result := merged(t, byHand(t, uneven, script)...); hostsOf(t, result, "sum", 3, 1) != uneven {
				t.Error(result)
			}
		})
	}
}
