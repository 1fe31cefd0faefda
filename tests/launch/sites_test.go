package launch_test

import (
	"crypto/rand"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

// brief ends a start-up that cannot succeed a little after its cause is due.
const brief = "export RINGD_START_TIMEOUT=5s; "

// wantWarning demands the cause in a warning, and so before the timeout's error.
func wantWarning(t *testing.T, result testbed.Result, cause string) {
	t.Helper()
	for line := range strings.Lines(result.Stdout + result.Stderr) {
		if strings.Contains(line, "level=WARN") && strings.Contains(line, cause) {
			return
		}
	}
	t.Errorf("want a warning that says %q: %v", cause, result)
}

func TestPMIxAlone(t *testing.T) {
	prterun := testbed.Cached(t, "ompi5/bin/prterun")
	const launch = `LD_LIBRARY_PATH=${1%/bin/*}/lib "$1" --allow-run-as-root --bind-to none -x LD_LIBRARY_PATH -n 3 -H "$2" `
	for _, trainer := range trainers {
		wantSum(t, on(t, "head", launch+trainer+" sum", prterun, "node01:2,node02:1"), uneven)
		wantSum(t, on(t, "head", launch+trainer+" sum", prterun, "node02:3"), "node02 node02 node02")
	}
	wantSum(t, on(t, "head", launch+`sh -c 'PALS_RANKID=$PMIX_RANK exec "$0" sum' "$rank"`, prterun, "node01:2,node02:1"), uneven)
}

func TestOpenMPIWithNoPMIxLibrary(t *testing.T) {
	// Only the ranks lose the library, as if the launcher's copy were inside its own plugins.
	const hide = ` -n 3 unshare -m sh -ec 'for file in /usr/lib/*/libpmix.so.2; do mount --bind /dev/null $file; done; exec "$0" sum' "$rank"`
	mpi := testbed.MPIs()[0]
	wantSum(t, on(t, "head", `"$@" -x MASTER_ADDR=node01`+hide, mpi.Mpirun(t, "node01:2,node02:1")...), uneven)
	wantSum(t, on(t, "head", `salloc -Q -N2 -n3 "$@"`+hide, mpi.Mpirun(t, "")...), uneven)
	wantFailure(t, on(t, "head", `"$@"`+hide, mpi.Mpirun(t, "node01:2,node02:1")...).Run(t), "libpmix.so.2", "MASTER_ADDR")
}

func TestVariablesThatAreLeftOver(t *testing.T) {
	result := on(t, "head", `"$@" -x RANK=0 -x WORLD_SIZE=1 -n 2 "$rank" sum`, testbed.MPIs()[0].Mpirun(t, "node01,node02")...).MustRun(t)
	wantWarning(t, result, "RANK=0 and WORLD_SIZE=1 make this process run alone, although openmpi")
	wantWarning(t, shell(t, "RINGD_TIMOUT=5s rank sum").MustRun(t), "Did you mean RINGD_TIMEOUT?")
}

func TestAJobThatAStepSubmits(t *testing.T) {
	// On the same nodes, the old step's variables fit the new job in every way.
	for _, nodes := range []string{"-N1 -wnode03", "-N2 -n2 -wnode01,node02"} {
		for _, plugin := range []string{"none", "pmi2"} {
			out := filepath.Join(testbed.Folder(t), "out")
			result := on(t, "head", `srun --mpi=$3 -N2 -n2 -wnode01,node02 sh -c '[ $SLURM_PROCID = 1 ] || sbatch -Q -o "$0" $1 --wrap "rank sum"' "$1" "$2"
				while [ -n "$(squeue -h)" ]; do sleep 0.1; done; cat "$1"`, out, nodes, plugin).MustRun(t)
			hostsOf(t, result, "sum", 1, 1)
		}
	}
}

func TestATrainerTypedIntoAnInteractiveStep(t *testing.T) {
	testbed.Tool(t, "script")
	result := on(t, "head", brief+`script -qec "srun -N1 -n4 --pty sh -c '[ \$SLURM_PROCID != 0 ] || rank sum; :'" /dev/null`).Run(t)
	wantWarning(t, result, "srun --pty")
}

func TestHomes(t *testing.T) {
	// Each node has a /tmp of its own.
	const own, unwritable = `sh -c 'mkdir -p /tmp/$0; HOME=/tmp/$0 exec "$@"' $1 `, `env HOME=/proc/none `
	const ownOnOne = `sh -c '[ $SLURM_NODEID != 2 ] || export HOME=/tmp/$0; exec "$@"' $1 `
	for name, trainer := range trainers {
		for _, plugin := range []string{"pmi2", "pmix"} {
			for home, setup := range map[string]string{"own": own, "unwritable": unwritable, "own on one node": ownOnOne} {
				t.Run(fmt.Sprint(name, " ", plugin, " ", home), func(t *testing.T) {
					wantSum(t, on(t, "head", "srun -N3 --ntasks-per-node=2 --mpi="+plugin+" "+setup+trainer+" sum", rand.Text()), block)
				})
			}
		}
	}
	t.Run("no channel", func(t *testing.T) {
		wantWarning(t, on(t, "head", brief+"srun -N2 "+own+"rank sum", rand.Text()).Run(t), "wrong secret, as when nodes share no home folder")
		wantFailure(t, on(t, "head", "srun -N2 "+unwritable+"rank sum").Run(t), "cannot create the secret file", "RINGD_SECRET")
	})
	t.Run("no variables", func(t *testing.T) {
		// The entry names a scratch folder, so that the real home stays as it is.
		const script = `echo "root:x:0:0::$1:/bin/sh" >"$1/passwd"
			srun --export=NONE -N2 -n3 /usr/bin/unshare -m /bin/sh -ec '/bin/mount --bind "$0/passwd" /etc/passwd; exec "$1" sum' "$1" "$rank"
			test -s "$1/.ringd/secret"`
		wantSum(t, on(t, "head", script, testbed.Folder(t)), uneven)
	})
	t.Run("no hard links", func(t *testing.T) {
		const script = `HOME=$1 srun -N3 --ntasks-per-node=2 "$2" -fqq -b execve -o /dev/null -e trace=linkat -e inject=linkat:error=EPERM rank sum`
		wantSum(t, on(t, "head", script, testbed.Folder(t), testbed.Tool(t, "strace")), block)
	})
}

func TestNamesThatOnlySlurmKnows(t *testing.T) {
	on(t, "head", `for n in 1 2; do scontrol update NodeName=node0$n NodeAddr=10.77.0.$n; done`).MustRun(t)
	const hide = `unshare -m sh -ec 'hosts=$(mktemp); grep -v node /etc/hosts >"$hosts"; mount --bind "$hosts" /etc/hosts; rm "$hosts"; exec rank sum'`
	wantSum(t, on(t, "head", "srun -N2 -n3 -wnode01,node02 "+hide), uneven)
}

func TestManyInterfacesThatCarryNoTCP(t *testing.T) {
	const setup = `for i in 1 2 3 4 5 6 7 8; do ip addr add 10.78.$i.$n/24 dev rail$i; done; ip addr add 10.78.0.$n/24 dev slow
		nft 'add table inet rails; add chain inet rails in { type filter hook input priority 0; }; add rule inet rails in iifname "rail*" drop'`
	newPair(t, "rail1 rail2 rail3 rail4 rail5 rail6 rail7 rail8 slow", setup, "10.78.0.1")
	sumOnPair(t, "")
}

func TestInfiniBandThatGivesNoSpeed(t *testing.T) {
	newPair(t, "eth0 ib0", "ip addr add 10.78.0.$n/24 dev eth0; ip addr add 10.78.1.$n/24 dev ib0", "10.78.0.1")
	const disguise = `for fact in ib0/type=32 ib0/speed=-1 eth0/speed=1000; do
		file=$(mktemp); echo ${fact#*=} >$file; mount --bind $file /sys/class/net/${fact%=*}; rm $file; done; `
	script := disguise + "ringd run --job " + rand.Text() + " -- rank sum; cat /sys/class/net/ib0/statistics/tx_bytes"
	result := merged(t, onPair(t, 1, script), onPair(t, 2, script))
	hostsOf(t, result, "sum", 2, 1)
	if len(result.Lines()[0]) < len("4000000") {
		t.Errorf("the tensors went another way: %v", result)
	}
}

func TestAFirstPeerWhoseNameResolvesLate(t *testing.T) {
	for name, before := range map[string]string{"not at all": "", "to another host": "10.78.0.9"} {
		t.Run(name, func(t *testing.T) {
			newPair(t, "eth0", "ip addr add 10.78.0.$n/24 dev eth0", before)
			script := "ringd run --join first:29650 --job " + rand.Text() + " -- rank sum"
			mend := on(t, "head", `sleep 2; echo "10.78.0.1 first" >/tmp/pair-hosts`)
			hostsOf(t, merged(t, onPair(t, 1, script), onPair(t, 2, script), mend), "sum", 2, 1)
		})
	}
}

func TestAMuteNameServer(t *testing.T) {
	newPair(t, "eth0", `ip addr add 10.78.0.$n/24 dev eth0
		nft 'add table inet mute; add chain inet mute in { type filter hook input priority 0; }; add rule inet mute in udp dport 53 drop'`, "10.78.0.1")
	const slow = `put() { file=$(mktemp); printf "$2" >$file; mount --bind $file $1; rm $file; }
		put /etc/nsswitch.conf 'hosts: dns files\n'; put /etc/resolv.conf 'nameserver 10.78.0.2\noptions timeout:3 attempts:1\n'; `
	script := slow + "RINGD_JOIN=first:29651 RINGD_JOB=" + rand.Text() + " rank sum"
	hostsOf(t, merged(t, onPair(t, 1, script), onPair(t, 2, script)), "sum", 2, 1)
}

func TestAStepThatInheritsAnothersPMIx(t *testing.T) {
	wantSum(t, on(t, "head", "PMIX_NAMESPACE=slurm.pmix.999.0 PMIX_RANK=0 srun -N2 -n3 rank sum"), uneven)
}

func TestAFirewallIsNamedEarly(t *testing.T) {
	newPair(t, "eth0", `ip addr add 10.78.0.$n/24 dev eth0
		nft 'add table inet wall; add chain inet wall in { type filter hook input priority 0; policy drop; }'`, "10.78.0.1")
	wantWarning(t, onPair(t, 2, brief+"rank sum").Run(t), "no answer")
}

func TestSpareStandingDaemonsEndWell(t *testing.T) {
	daemons := newMark(t)
	result := on(t, "head", allocate, `srun -Q -K1 --overlap env "$1" ringd daemon &`+awaitDaemons+`
		sleep 1; srun --overlap rank standing sum`, string(daemons)).MustRun(t)
	hostsOf(t, result, "sum", 6, 1)
	daemons.awaitGone(t)
}

func TestMoreBusySubgroupsThanDescriptorsOrThreads(t *testing.T) {
	for _, nodes := range []string{"1", "2"} {
		hostsOf(t, shell(t, "prlimit --nofile=256 ringd run -n 2 --nodes $1 -- rank subgroups=400", nodes).MustRun(t), "subgroups", 2, 1)
	}
}

func TestLowLimits(t *testing.T) {
	hostsOf(t, shell(t, "prlimit --fsize=107374182400 ringd run -n 2 --nodes 2 --min-ranks 1 -- rank sum").MustRun(t), "sum", 2, 1)
	for limit, script := range map[string]string{
		"ulimit -f": "prlimit --fsize=100000 ringd run -n 2 -- rank sum",
		// Root has no limit on processes. The programs' folder is closed to others, so they are run through descriptors.
		"ulimit -u": `exec 7<"$ringd"; prlimit --nproc=14 setpriv --reuid=54322 /proc/self/fd/7 run -n 8 -- /bin/true`,
	} {
		testbed.Up(t) // for its check that this is root
		result := shell(t, script).Run(t)
		wantFailure(t, result, limit)
		if strings.Count(result.Stderr, "\n") > 8 {
			t.Errorf("want a line for each process at most: %v", result)
		}
	}
}
