package launch_test

import (
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

const (
	bubblewrap = "bwrap --dev-bind / / "
	pidsApart  = bubblewrap + "--unshare-pid --proc /proc "
)

func TestEachNamespaceInTurn(t *testing.T) {
	testbed.Tool(t, "bwrap")
	for _, flags := range []string{"", "--unshare-user", "--unshare-pid --proc /proc", "--unshare-ipc --tmpfs /dev/shm", "--unshare-uts", "--unshare-cgroup"} {
		for name, wrapper := range map[string]string{"bare": "", "wrapped outside": "ringd run -- "} {
			t.Run(name+" "+flags, func(t *testing.T) {
				wantSum(t, on(t, "head", "srun -N2 -n3 "+wrapper+bubblewrap+flags+" rank sum"), uneven)
			})
		}
	}
	t.Run("--unshare-net", func(t *testing.T) {
		wantWarning(t, on(t, "head", brief+"srun -N1 -n2 "+bubblewrap+"--unshare-net rank sum").Run(t), "must share a network namespace")
	})
}

func TestAnElasticJobInPidNamespaces(t *testing.T) {
	testbed.Tool(t, "bwrap")
	const srun = "export RINGD_MIN_RANKS=1; srun -N1 -n3 -K0 --wait=0 "
	wantWarning(t, on(t, "head", srun+pidsApart+"rank sum").Run(t), "put ringd run before the container's command")
	if result := on(t, "head", "srun -N1 -n2 "+pidsApart+"ringd doctor").Run(t); !strings.Contains(result.Stdout, "pid namespaces of their own") {
		t.Error(result)
	}
	for _, victim := range []string{"0", "1", "2"} {
		result := on(t, "head", srun+"ringd run -- "+pidsApart+"rank agree die@"+victim+" agree").Run(t)
		if strings.Count(result.Stdout, "agree") != 5 || strings.Contains(result.Stderr, "pid namespaces") {
			t.Errorf("without rank %s: %v", victim, result)
		}
	}
}

func TestARankInAUserNamespaceIsKilled(t *testing.T) {
	// Its parent leaves it a zombie for a while, whose exit code the daemon in a sibling namespace may not read.
	const task = `case $SLURM_PROCID in 0) exec unshare -Ur rank sum sum;; *) sleep 0.5; unshare -Ur rank sum die & exec sleep 2;; esac`
	result := on(t, "head", `srun -N1 -n2 sh -c "$1"`, task).Run(t)
	wantFailure(t, result, "rank 1 (node01)")
	if strings.Contains(result.Stderr, "exited with code 0") {
		t.Error(result)
	}
}

func TestApptainer(t *testing.T) {
	apptainer, image := testbed.Cached(t, "apptainer/bin/apptainer"), testbed.Folder(t)
	// The image has only the programs and the C library that the loader needs.
	shell(t, `cd "$1"; mkdir -p bin etc tmp proc sys dev var/tmp root; touch etc/passwd etc/group etc/hosts etc/resolv.conf
		cp "$ringd" "$rank" /bin/sh bin; cp -L --parents $(ldd "$ringd" "$rank" /bin/sh | grep -o '[[:space:]]/[^ ]*') .`, image).MustRun(t)
	for _, line := range []string{`--mpi=pmi2 "$1" -q exec --userns --no-home`, `ringd run -- "$1" -q exec --userns --no-home --pid --ipc`} {
		wantSum(t, on(t, "head", `srun -N2 -n3 `+line+` --pwd / "$2" /bin/rank sum`, apptainer, image), uneven)
	}
}
