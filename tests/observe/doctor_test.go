package observe

import (
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/gpu/testdriver"
	"github.com/ringd/ringd/internal/testbed"
)

func TestDoctorMeasuresTheRing(t *testing.T) {
	cluster := testbed.Up(t)
	shape(t, cluster, "node02", "eth0")
	report := cluster.On("head", words(t, "srun -N3 --ntasks-per-node=2 taskset -c 0 ringd doctor")...).MustRun(t).Stdout
	expect(t, report, "slurm: ranks 6, nodes 3", "from ~/.ringd/secret", "node03: 10.77.0.3", "node02: ranks 2-3 on CPU 0",
		"node01 -> node02 (10.77.0.2): latency", "node03 -> node01 (10.77.0.1): latency",
		"warning: slow link: node02 -> node03", "--exclude=node02", "node01, node02, node03: 2 ranks share CPU 0", "problems: 0")
	if strings.Count(report, "warning: ") != strings.Count(report, "remedy: ") || strings.Count(report, "slow link") != 1 {
		t.Error(report)
	}
}

func TestDoctorUnderMpirun(t *testing.T) {
	cluster := testbed.Up(t)
	mpirun := testbed.MPIs()[0].Mpirun(t, "node01:1,node02:1")
	expect(t, cluster.On("head", append(mpirun, words(t, "ringd doctor")...)...).MustRun(t).Stdout,
		"openmpi: ranks 2, nodes 2", "passed on by the launcher", "node01 -> node02", "node02 -> node01")
}

func TestDoctorWhenTheGroupCannotForm(t *testing.T) {
	cluster := testbed.Up(t)
	// Each node has a /tmp of its own, and so makes its own secret.
	result := cluster.On("head", words(t, "srun -N2 env HOME=/tmp ringd doctor --start-timeout 1s")...).Run(t)
	expect(t, result.Stdout, "rank 0, on node01", "rank 1, on node02", "node02: 10.77.0.2", "problem: node02: the group cannot form", "one --secret-file")
	if result.Code == 0 || strings.Count(result.Stdout, ", fingerprint ") != 2 {
		t.Error(result)
	}

	m := newMachine(t)
	for env, want := range map[string][]string{
		"RANK=0 WORLD_SIZE=2": {"cannot find the other ranks", "remedy: set MASTER_ADDR"},
		"RANK=x WORLD_SIZE=2": {`problem: RANK="x"`},
		"RANK=0 WORLD_SIZE=2 RINGD_JOIN=127.0.0.1:7400 RINGD_SECRET=s RINGD_INTERFACE=ib9": {`"ib9" matches no address`, "ip -br addr"},
	} {
		if result := m.command("ringd doctor", strings.Fields(env)...).Run(t); result.Code != 1 || lacks(result.Stdout, want...) {
			t.Errorf("%s: want %q: %v", env, want, result)
		}
	}
}

func TestDoctorOnGPUs(t *testing.T) {
	testbed.Tool(t, "g++")
	driver, err := testdriver.Build()
	if err != nil {
		testbed.Missing(t, "the stand-in CUDA driver: "+err.Error())
	}
	m := newMachine(t)
	for _, c := range []struct {
		flags, env string
		want       []string
	}{
		{"", "", []string{"rank 1 takes GPU 1", strings.TrimPrefix(testdriver.GPULabel(1), "GPU-"), "would allow --gpu-path peer"}},
		{"--gpu-path peer --devices 3,2", "", []string{"rank 0 takes GPU 3", "peer, if it passes its probe"}},
		{"--gpu-path peer", "TESTCUDA_NO_PEER=1", []string{"will fall back", "no direct path"}},
		{"--gpu-path peer --bind-gpu", "CUDA_VISIBLE_DEVICES=0,1", []string{"do not see each other's GPUs", "remedy: use --gpus-per-node"}},
		{"", "CUDA_VISIBLE_DEVICES=2", []string{"several ranks take the same GPU"}},
		{"", "CUDA_VISIBLE_DEVICES=", []string{"shows this process no device", "remedy: Check CUDA_VISIBLE_DEVICES"}},
	} {
		env := append(strings.Fields(c.env), "LD_LIBRARY_PATH="+driver)
		expect(t, m.command("ringd run -n 2 "+c.flags+" -- ringd doctor", env...).MustRun(t).Stdout, c.want...)
	}
}
