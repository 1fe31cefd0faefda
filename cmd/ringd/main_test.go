package main

import (
	"os"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

// ringd returns a command line with variables such as "A=1 B=2".
func ringd(t *testing.T, variables string, args ...string) testbed.Command {
	t.Helper()
	return testbed.Command{Args: append([]string{testbed.Ringd(t)}, args...), Env: strings.Fields(variables)}
}

func TestEveryCommandHasHelpDespiteABadVariable(t *testing.T) {
	overview := ringd(t, "", "--help").MustRun(t).Stdout
	for _, c := range rootCommand().Commands() {
		help := ringd(t, "RINGD_TIMEOUT=soon", c.Name(), "--help").MustRun(t).Stdout
		if !strings.Contains(overview, c.Short) || !strings.Contains(help, "Usage:\n  ringd "+c.Name()) ||
			strings.Contains(help, "--dead-after duration") != (c.Flag("timeout") != nil) {
			t.Errorf("%s:\n%s", c.Name(), help)
		}
	}
	if result := ringd(t, "", "version").MustRun(t); !strings.Contains(result.Stdout, "protocol") {
		t.Error(result)
	}
}

func TestHelpShowsDefaultsWhateverTheVariablesSay(t *testing.T) {
	if help := ringd(t, "RINGD_TIMEOUT=7s", "help", "run").MustRun(t).Stdout; !strings.Contains(help, "(default 30m0s)") {
		t.Error(help)
	}
}

func TestBadCommandLines(t *testing.T) {
	for _, c := range []struct {
		variables, args string
		code            int
		want            string
	}{
		{"", "", 2, "Usage"},
		{"", "rum", 2, `unknown command "rum"`},
		{"", "status 1 2", 2, "at most 1 arg"},
		{"", "env extra", 2, `"extra"`},
		{"", "env --\x1b[2J", 2, `\x1b[2J`},
		{"RINGD_JSON=maybe", "env", 2, "RINGD_JSON"},
		{"RANK=x WORLD_SIZE=2", "env", 1, `RANK="x"`},
		{"", "run -n 2", 2, "no command"},
		{"", "run -n 0 true", 2, "-n wants"},
		{"", "run -n -1 true", 2, "-n wants"},
		{"", "run --nodes 2 true", 2, "-n wants"},
		{"", "run -n 2 --nodes 3 true", 2, "--nodes wants"},
		{"", "run --layout 2,0 true", 2, "--layout wants"},
		{"", "run -n 2 --layout 2,1 true", 2, "contradicts"},
		{"", "run -n 2 --min-ranks 3 true", 2, "--min-ranks 3"},
		{"", "run --dead-after 10 true", 2, "with a unit"},
		{"RINGD_STREAMS=9", "run true", 2, "RINGD_STREAMS"},
		{"", "run -n 2 no-such-program", 127, "no-such-program"},
		{"", "run /etc/passwd", 126, "permission denied"},
		{"RANK=0 WORLD_SIZE=2", "run true", 1, "MASTER_ADDR"},
	} {
		if result := ringd(t, c.variables, strings.Fields(c.args)...).Run(t); result.Code != c.code || !strings.Contains(result.Stderr, c.want) {
			t.Errorf("%s ringd %q: want code %d and %q: %v", c.variables, c.args, c.code, c.want, result)
		}
	}
}

func TestEnv(t *testing.T) {
	const underMpirun = "SLURM_PROCID=0 SLURM_NTASKS=2 OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8"
	want := `{"launcher":"openmpi","rank":5,"size":8,"local_rank":null,"local_size":null,"hosts":null}` + "\n"
	if result := ringd(t, underMpirun+" RINGD_JSON=1", "env").MustRun(t); result.Stdout != want {
		t.Error(result)
	}
	if result := ringd(t, underMpirun, "env").MustRun(t); !strings.Contains(result.Stdout, "5 of 8") ||
		!strings.Contains(result.Stdout, "ignored     SLURM_PROCID=0 SLURM_NTASKS=2") {
		t.Error(result)
	}
	if result := ringd(t, "SLURM_JOB_ID=500 SLURM_NTASKS=4 SLURM_PROCID=0", "env", "--json").MustRun(t); !strings.Contains(result.Stderr, "srun") {
		t.Error(result)
	}
}
