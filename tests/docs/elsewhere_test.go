package docs_test

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

const python = "client/python/tests/"

// An excuse leaves a command to another test or to a step of CI, which the file must name. The command may have
// a * for any text.
type excuse struct{ command, file, name string }

var elsewhere = []excuse{
	{"make", ".ci/run", "demo"},
	{"make demo", ".ci/run", "demo"},
	{"make test", ".ci/run", "make test"},
	{"make quick", "make/test.mk", "quick:"},
	{"make lint", ".ci/run", "make --keep-going lint"},
	{"scripts/testcluster *", "tests/faults/cluster_test.go", "TestNetwork"},

	{"make install", "tests/install/install_test.go", "TestInstall"},
	{"pip install .", python + "test_install.py", "test_the_installed_wheel_works"},
	{"make wheel", python + "test_install.py", "def wheel"},

	{"srun * apptainer exec *", "tests/launch/containers_test.go", "TestApptainer"},

	// These need a job to look at.
	{"ringd status 81234", "tests/observe/status_test.go", "TestFromALoginNode"},
	{"ringd top", "tests/observe/top_test.go", "TestTopNamesASlowedRank"},

	// torch is slow to start. These tests run the same scripts under the same launchers, some with fewer ranks.
	{"RINGD_WATCH=1 srun -N3 python train.py", python + "test_watch_faults.py", "test_a_script_whose_last_call_is_mismatched_fails_under_srun"},
	{"sbatch examples/spares/train.sbatch *", python + "test_spares.py", "test_the_batch_script_of_the_manual"},
	{"srun * --compress int8 -- python *", python + "test_compress.py", "test_ddps_buckets_are_rounded"},
	{"srun * python examples/pytorch/train.py", python + "test_users.py", "test_ddp_under_plain_srun"},
	{"mpirun * python examples/pytorch/with_optuna.py", python + "test_users.py", "test_optuna_under_mpirun"},
	{"srun * python examples/pytorch/with_lightning.py", python + "test_users.py", "test_lightning_under_srun"},
	{"srun * python examples/pytorch/with_pot.py", python + "test_users.py", "test_pot_loss"},
	{"srun * python examples/pytorch/with_taichi.py", python + "test_users.py", "test_taichi_kernel"},
	{"sbatch * python examples/elastic/train.py", python + "test_elastic_slurm.py", "test_three_lines_make_the_example_elastic"},
	{"* python examples/jax/train.py checkpoints", python + "test_jax.py", "test_the_example_resumes_from_orbax_on_a_spare"},
	{"* python examples/mpi/train.py", python + "test_mpi.py", "test_mpi4py_trains_alike"},

	// The wheel is built as make gpu builds, and cuda-test with the same header and -L.
	{"make gpu", python + "test_install.py", "-tags=cuda"},
	{"ringd=$(go list *", "make/test.mk", "cuda-test:"},
	{"CGO_CFLAGS=* go build -tags cuda", "make/test.mk", "cuda-test:"},

	// No test runs these: one needs a GPU, and the other an idle machine.
	{"bin/ringd run * bench --device cuda *", "", ""},
	{"make bench*", "", ""},
}

func (e excuse) covers(command string) bool {
	return regexp.MustCompile("^" + strings.ReplaceAll(regexp.QuoteMeta(e.command), `\*`, ".*") + "$").MatchString(command)
}

func isExcused(command string) bool {
	return slices.ContainsFunc(elsewhere, func(e excuse) bool { return e.covers(command) })
}

func TestExcusesHold(t *testing.T) {
	var shown []string
	for _, b := range blocks(t, "sh", "console") {
		shown = append(shown, b.commands()...)
	}
	for _, e := range elsewhere {
		if !slices.ContainsFunc(shown, e.covers) {
			t.Errorf("no page shows %q any more", e.command)
		}
		if e.file != "" && !strings.Contains(read(t, e.file), e.name) {
			t.Errorf("%q is left to %q, which is not in %s", e.command, e.name, e.file)
		}
	}
}

// This also covers the commands that are left to others, and those in running text.
func TestNamedFilesAndTargetsExist(t *testing.T) {
	help := "\n" + testbed.Command{Args: []string{testbed.Tool(t, "make"), "-s", "-C", testbed.Root(t), "help"}}.MustRun(t).Stdout
	target := regexp.MustCompile("(?m)(?:^|`)make ([a-z][a-z-]*)(?:$|`| +[A-Z#])")
	file := regexp.MustCompile("[\\s`](?:\\./)?((?:examples|scripts|tests|internal|client)/[\\w./-]*\\w)")
	for _, p := range pages(t) {
		text := read(t, p.name)
		for _, match := range target.FindAllStringSubmatch(text, -1) {
			if !strings.Contains(help, "\n"+match[1]+" ") {
				t.Errorf("%s: make help lists no target %s", p.name, match[1])
			}
		}
		for _, match := range file.FindAllStringSubmatch(text, -1) {
			if !exists(t, match[1]) {
				t.Errorf("%s: there is no %s", p.name, match[1])
			}
		}
	}
}
