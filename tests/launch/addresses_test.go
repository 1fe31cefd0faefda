package launch_test

import (
	"crypto/rand"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

func TestOwnNameResolvesToLoopback(t *testing.T) {
	const debianHosts = `unshare -m sh -ec 'hosts=$(mktemp); sed "s/.* $(hostname)$/127.0.1.1 $(hostname)/" /etc/hosts >"$hosts"
		mount --bind "$hosts" /etc/hosts; rm "$hosts"; getent hosts "$(hostname)" | grep -q ^127.0.1.1; exec "$@"' sh `
	script := `"$@" -n 3 ` + debianHosts + trainers["wrapped"] + " sum"
	wantSum(t, on(t, "head", script, "srun", "-N2"), uneven)
	wantSum(t, on(t, "head", script, testbed.MPIs()[2].Mpirun(t, "node01:2,node02:1")...), uneven)
}

func TestEveryNodeHasTheSameDockerAddress(t *testing.T) {
	for _, node := range []string{"node01", "node02", "node03"} {
		on(t, node, `ip link add docker0 up type veth peer name container; ip link set container up
			ip addr add 172.17.0.1/16 dev docker0`).MustRun(t)
		t.Cleanup(func() { on(t, node, "ip link del docker0").MustRun(t) })
	}
	for _, flags := range []string{"", "--interface docker0,eth0"} {
		script := `"$@" -n 6 "$ringd" run ` + flags + ` -- "$rank" sum`
		wantSum(t, on(t, "head", script, "srun", "-N3", "--ntasks-per-node=2"), block)
		wantSum(t, on(t, "head", script, testbed.MPIs()[2].Mpirun(t, "node01:2,node02:2,node03:2")...), block)
	}
}

// newPair makes two more hosts inside the cluster, host1 and host2, with cables between them that Slurm does
// not depend on. setup runs on each, with $n set to its number. The name "first" resolves to the addresses given.
func newPair(t *testing.T, cables, setup, firstAddresses string) {
	t.Helper()
	on(t, "head", `ip netns add host1; ip netns add host2
		for cable in $1; do ip link add $cable netns host1 type veth peer name $cable netns host2; done
		for n in 1 2; do
			for cable in lo $1; do ip -n host$n link set $cable up; done
			n=$n ip netns exec host$n sh -ec "$2"
		done
		for address in $3; do echo "$address first"; done >/tmp/pair-hosts`, cables, setup, firstAddresses).MustRun(t)
	t.Cleanup(func() { on(t, "head", "ip netns del host1; ip netns del host2").MustRun(t) })
}

func onPair(t *testing.T, n int, script string) testbed.Command {
	t.Helper()
	return on(t, "head", fmt.Sprintf(`RANK=%d WORLD_SIZE=2 MASTER_ADDR=first MASTER_PORT=29500 ip netns exec host%d unshare -u \
		sh -ec 'hostname host%[2]d; mount --bind /tmp/pair-hosts /etc/hosts; eval "$0"' "$1"`, n-1, n), script)
}

func sumOnPair(t *testing.T, flags string) {
	t.Helper()
	script := "ringd run --job " + rand.Text() + " " + flags + " -- rank sum"
	hostsOf(t, merged(t, onPair(t, 1, script), onPair(t, 2, script)), "sum", 2, 1)
}

func TestAddressFamilies(t *testing.T) {
	const v4, v6 = "ip addr add 10.78.0.$n/24 dev eth0; ", "ip addr add fd77::$n/64 dev eth0 nodad; "
	for name, network := range map[string]struct{ setup, first string }{
		"IPv6 only":         {v6, "fd77::1"},
		"IPv6 switched off": {v4 + "echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6", "10.78.0.1"},
		"both":              {v4 + v6, "fd77::1 10.78.0.1"},
	} {
		t.Run(name, func(t *testing.T) {
			newPair(t, "eth0", network.setup, network.first)
			sumOnPair(t, "")
		})
	}
}

func TestChoosingAnInterface(t *testing.T) {
	newPair(t, "bond0 bond0.20", "ip addr add 10.78.0.$n/24 dev bond0; ip addr add 10.78.20.$n/24 dev bond0.20", "10.78.0.1 10.78.20.1")
	sent := func(cable string) int {
		bytes, err := strconv.Atoi(strings.TrimSpace(onPair(t, 2, "cat /sys/class/net/"+cable+"/statistics/tx_bytes").MustRun(t).Stdout))
		if err != nil {
			t.Fatal(err)
		}
		return bytes
	}
	for choice, cables := range map[string][2]string{
		"bond0": {"bond0", "bond0.20"}, "^bond0.20": {"bond0", "bond0.20"}, "^bond0": {"bond0.20", "bond0"}, "10.78.20.0/24": {"bond0.20", "bond0"},
	} {
		used, spared := sent(cables[0]), sent(cables[1])
		sumOnPair(t, "--interface "+choice)
		used, spared = sent(cables[0])-used, sent(cables[1])-spared
		if used < 4<<20 || spared > 64<<10 {
			t.Errorf("--interface %s sent %d bytes over %s and %d over %s", choice, used, cables[0], spared, cables[1])
		}
	}
	wantFailure(t, onPair(t, 2, "ringd run --start-timeout 1s -- rank sum").Run(t), "10.78.0.1:", "10.78.20.1:", "refused")
	wantFailure(t, onPair(t, 2, "ringd run --job typo --interface bond -- rank sum").Run(t), "bond0.20")
}

func TestJobsOnTheSameNodesStaySeparate(t *testing.T) {
	// The last rank is late, so both jobs' daemons look for peers at the same time.
	const job = `-N2 -n3 --overcommit sh -c '[ $SLURM_PROCID != 2 ] || sleep 1; exec rank sum'`
	t.Run("jobs", func(t *testing.T) {
		const srun = "srun -w node01,node02 "
		hostsOf(t, merged(t, on(t, "head", "SALT=1 "+srun+job), on(t, "head", "SALT=2 "+srun+job)), "sum", 3, 2)
	})
	t.Run("steps", func(t *testing.T) {
		steps := "SALT=1 srun --overlap " + job + " & SALT=2 srun --overlap " + job + "; wait $!"
		hostsOf(t, on(t, "head", `salloc -Q -N2 -n3 sh -ec "$1"`, steps).MustRun(t), "sum", 3, 2)
	})
	t.Run("array elements", func(t *testing.T) {
		hostsOf(t, sbatch(t, "--array=1-2", "-N2", "-w", "node01,node02", "--wrap", "SALT=$SLURM_ARRAY_TASK_ID srun "+job), "sum", 3, 2)
	})
}

func TestStrangerOnTheDerivedPort(t *testing.T) {
	const job = "MASTER_ADDR=node01 MASTER_PORT=29502 "
	listening := func() []string {
		sockets := on(t, "node01", `ss -Hltnp | grep '"ringd"' || :`).MustRun(t).Stdout
		var ports []string
		for _, match := range regexp.MustCompile(`:(\d+) `).FindAllStringSubmatch(sockets, -1) {
			ports = append(ports, match[1])
		}
		return ports
	}
	// A first attempt, whose second rank never comes, shows the port.
	eventually(t, "earlier daemons have left", func() bool { return len(listening()) == 0 })
	attempt := newMark(t)
	process := byHand(t, "node01 node02", job+string(attempt)+" rank")[0].Start(t)
	var ports []string
	eventually(t, "the daemon listens", func() bool { ports = listening(); return len(ports) > 0 })
	attempt.signal(t, syscall.SIGKILL)
	process.Wait()
	attempt.awaitGone(t)

	stranger := newMark(t)
	on(t, "node01", `exec env "$@"`, append([]string{string(stranger), testbed.Build(t, "./tests/launch/testdata/stranger")}, ports...)...).
		Start(t).AwaitOutput("listening", 1)
	hostsOf(t, merged(t, byHand(t, uneven, job+"rank sum")...), "sum", 3, 1)
}

func TestTensorsThatLeaveTheSiteAreEncrypted(t *testing.T) {
	// Each host is the other's router.
	newPair(t, "eth0", `ip addr add 203.0.113.$n/32 dev eth0; ip addr add 10.78.0.$n/24 dev eth0
		ip route add 203.0.113.$((3 - n)) via 10.78.0.$((3 - n)) src 203.0.113.$n`, "203.0.113.1")
	for flags, lines := range map[string]int{"203.0.113.0/24": 1, "203.0.113.0/24 --encrypt=false": 0, "10.78.0.0/24": 0} {
		script := "ringd run --job " + rand.Text() + " --interface " + flags + " -- rank sum"
		result := merged(t, onPair(t, 1, script), onPair(t, 2, script))
		hostsOf(t, result, "sum", 2, 1)
		if strings.Count(result.Stderr, "ringd encrypts its links to host") != lines {
			t.Errorf("--interface %s: %v", flags, result)
		}
	}
}
