package launch_test

import (
	"path/filepath"
	"regexp"
	"strconv"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

// wantTrained checks the output of some runs of examples/trainer, and returns the digest of its weights.
func wantTrained(t *testing.T, result testbed.Result, ranks int) string {
	t.Helper()
	digests := regexp.MustCompile(`weights (\w+)`).FindAllStringSubmatch(result.Stdout, -1)
	losses := regexp.MustCompile(`loss ([\d.]+)`).FindAllStringSubmatch(result.Stdout, -1)
	if len(digests) != ranks || len(losses) < 2 {
		t.Fatalf("want losses, and weights from %d ranks: %v", ranks, result)
	}
	for _, digest := range digests {
		if digest[1] != digests[0][1] {
			t.Fatalf("the weights differ: %v", result)
		}
	}
	first, _ := strconv.ParseFloat(losses[0][1], 64)
	if last, err := strconv.ParseFloat(losses[len(losses)-1][1], 64); err != nil || last > first/100 {
		t.Fatalf("the loss did not fall: %v", result)
	}
	return digests[0][1]
}

func TestExampleTrainer(t *testing.T) {
	trainer := testbed.Build(t, "./examples/trainer")
	want := wantTrained(t, shell(t, `ringd run -n 6 --nodes 3 -- "$1"`, trainer).MustRun(t), 6)
	check := func(t *testing.T, result testbed.Result, ranks int) {
		t.Helper()
		if got := wantTrained(t, result, ranks); got != want {
			t.Errorf("the same layout gave weights %s without a launcher: %v", want, result)
		}
	}
	scripts := filepath.Join(testbed.Root(t), "scripts")
	t.Run("train.sbatch", func(t *testing.T) { check(t, sbatch(t, scripts+"/train.sbatch", trainer), 6) })
	t.Run("daemons.sbatch", func(t *testing.T) { check(t, sbatch(t, scripts+"/daemons.sbatch", trainer, trainer), 12) })
	for _, mpi := range testbed.MPIs() {
		t.Run("mpirun.sh "+mpi.Name, func(t *testing.T) {
			check(t, on(t, "head", `MPIRUN=$1 "$2" node01,node02,node03 "$3"`, mpi.Mpirun(t, "")[0], scripts+"/mpirun.sh", trainer).MustRun(t), 6)
		})
	}
}
