package rdma

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/tests/internal/puppet"
	"github.com/ringd/ringd/tests/rdma/agent"
)

var (
	onePerNode = []int{0, 1, 2}
	small      = puppet.Order{Call: puppet.Call{Kind: plan.AllReduce, Op: client.Sum, Count: 1000}}
	// large has a chunk for each of two lanes.
	large = puppet.Order{Call: puppet.Call{Kind: plan.AllReduce, Op: client.Sum, Count: 1 << 20}}
)

// adaptive has a node send its large data in plain writes, as it would on InfiniBand.
const adaptive = "env NCCL_IB_ADAPTIVE_ROUTING=1 NCCL_IB_SL=3"

const fellBack = "using TCP, not RDMA"

// The guests take long to boot, so the tests share them.
func TestOnGuests(t *testing.T) {
	g := boot(t)
	t.Run("every call goes over both ports", g.everyCall)
	t.Run("a killed rank is named", g.kill)
	t.Run("an elastic job outlives a port and then a cut", g.outlivePorts)
	t.Run("a node that cannot use its card says why", g.fallBack)
	t.Run("a link that must take RDMA fails", g.required)
	t.Run("TCP takes like interfaces at once", g.tcpRails)
	t.Run("doctor shows ports and links", g.doctor)
	t.Run("a node with no device says nothing", g.noDevice)
}

func (g *guests) everyCall(t *testing.T) {
	const overTCP = "net/eth0/statistics/tx_bytes"
	before := []int{g.packets(t, 1, "rxe1"), g.packets(t, 1, "rxe2"), g.counter(t, 1, overTCP)}
	l := g.launch(t, []int{0, 0, 1, 2}, "RINGD_METRICS=127.0.0.1:9400", map[int]string{1: adaptive})
	l.succeed("Call", large)
	// The ring has sent more than the tensor, in packets of 4 KiB.
	if one, two := g.packets(t, 1, "rxe1")-before[0], g.packets(t, 1, "rxe2")-before[1]; min(one, two) < 400 || one+two < 1024 {
		t.Errorf("the ports have sent %d and %d packets", one, two)
	}
	for kind := plan.AllReduce; kind <= plan.Scatter; kind++ {
		for _, count := range []int{3, 70_000} {
			l.succeed("Call", puppet.Order{Call: puppet.Call{Kind: kind, Op: client.Sum, Count: count, Root: 2, Uneven: true}})
		}
	}
	l.succeed("Work", puppet.Order{Seed: 1, Count: 15})
	sending := l.order("Call", puppet.Order{Call: puppet.Call{Kind: plan.Send, Count: 600_000, Root: 1}}, 2)
	l.succeed("Call", puppet.Order{Call: puppet.Call{Kind: plan.Receive, Count: 600_000, Root: 2}}, 1)
	l.check(sending())
	l.succeed("Subgroup", puppet.Order{Group: "pair", Ranks: []int{1, 2}}, 1, 2)
	l.succeed("Work", puppet.Order{Group: "pair", Seed: 2, Count: 5}, 1, 2)
	if sent := g.counter(t, 1, overTCP) - before[2]; sent > 1<<20 {
		t.Errorf("%d bytes have gone over TCP", sent)
	}
	expect(t, l.status(""), "links over rdma rxe1:1,rxe2:1: ")
	expect(t, l.status("--json"), `"transport":"rdma"`, `"rxe2:1"`)
	expect(t, g.shell(t, 1, `exec 3<>/dev/tcp/127.0.0.1/9400; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3`),
		`ringd_link_info{devices="rxe1:1,rxe2:1"`, `transport="rdma"`)
	if logs := strings.Join(l.end(), ""); logs != "" {
		t.Errorf("the ranks have printed:\n%s", logs)
	}
}

func (g *guests) kill(t *testing.T) {
	l := g.launch(t, onePerNode, "RINGD_TRANSPORT=rdma", nil)
	l.succeed("Call", large)
	working := l.order("Work", puppet.Order{Seed: 3}, 0, 1)
	l.order("Work", puppet.Order{Seed: 3}, 2)
	g.shell(t, 2, "sleep 2; kill -9 $(cat /run/"+l.puppetOf(2)+")")
	for _, report := range working() {
		if report.Cause != client.RankLost || !slices.Equal(report.Ranks, []int{2}) || report.Wrong != "" {
			t.Errorf("%+v", report)
		}
	}
}

func (g *guests) outlivePorts(t *testing.T) {
	l := g.launch(t, onePerNode, "RINGD_MIN_RANKS=3 RINGD_DEAD_AFTER=15s", nil)
	training := l.order("Train", puppet.Order{Call: puppet.Call{Kind: plan.AllReduce, Op: client.Sum, Count: 70_000}, Pause: 200 * time.Millisecond})
	goesOn := func(epoch int, parts ...string) {
		t.Helper()
		steps := func() int64 { return l.succeed("Progress", puppet.Order{}, 2)[0].Steps }
		for start, first := time.Now(), int64(-1); first < 0 || steps() < first+2; time.Sleep(time.Second) {
			if first < 0 && strings.Contains(l.status(""), fmt.Sprint("epoch ", epoch)) {
				first = steps()
			}
			if time.Since(start) > patience {
				t.Fatal("training has stopped:\n", l.status(""))
			}
		}
		expect(t, l.status(""), parts...)
	}
	goesOn(0, "links over rdma rxe1:1: ")
	t.Cleanup(func() { g.shell(t, 2, "ip link set eth1 up; tc qdisc del dev eth2 root || true") })
	g.shell(t, 2, "ip link set eth1 down")
	goesOn(1, "links over rdma rxe2:1: ")
	// A write may fail before the daemon can see that the port is down.
	if status := l.status(""); !strings.Contains(status, "port rxe1:1 of node2 is down") {
		expect(t, status, "broke (RDMA from node2's rxe1:1 ", "Work Request Flushed Error)")
	}
	g.shell(t, 2, "tc qdisc add dev eth2 root netem loss 100%")
	goesOn(2, "node2 broke (RDMA from node", "'s rxe2:1: ", "links over tcp eth0: ", "links over rdma")
	// The card's own retries may run out before --dead-after does.
	if status := l.status(""); !strings.Contains(status, "'s rxe2:1: Work Request Flushed Error)") {
		expect(t, status, "'s rxe2:1: no answer for 15s)")
	}
	l.succeed("Halt", puppet.Order{}, 0)
	l.check(training())
	expect(t, l.end()[2], fellBack, "rxe2:1 from rxe2:1: ")
}

const (
	lowLimit  = "prlimit --memlock=65536 setpriv --bounding-set -ipc_lock"
	softLimit = "prlimit --memlock=65536:unlimited setpriv --bounding-set -ipc_lock"
	noLibrary = `unshare -m sh -c 'mount --bind /dev/null $(realpath /usr/lib/*/libibverbs.so.1) && exec $0'`
)

func (g *guests) fallBack(t *testing.T) {
	l := g.launch(t, onePerNode, "", map[int]string{0: softLimit, 1: lowLimit, 2: noLibrary})
	l.succeed("Call", large)
	l.succeed("Work", puppet.Order{Seed: 4, Count: 5})
	logs := l.end()
	expect(t, logs[0], "node1 may lock too little memory (ulimit -l is 64 KiB at most)", "node2 cannot load the library of rdma-core")
	for _, log := range logs {
		if strings.Count(log, "node1 may lock") > 1 || strings.Contains(log, "node0 may lock") {
			t.Error(log)
		}
	}
}

func (g *guests) required(t *testing.T) {
	l := g.launch(t, []int{0, 1}, "RINGD_TRANSPORT=rdma", map[int]string{1: "env RINGD_RDMA_DEVICE=^rxe1,^rxe2"})
	for _, report := range l.order("Call", small)() {
		expect(t, report.Error, "--transport is rdma, but node1 has no usable RDMA port: rxe1:1 is left out by --rdma-device")
	}
}

func (g *guests) tcpRails(t *testing.T) {
	sent := func(nic string) int { return g.counter(t, 1, "net/"+nic+"/statistics/tx_bytes") }
	one, two := sent("eth1"), sent("eth2")
	l := g.launch(t, []int{0, 1}, "RINGD_TRANSPORT=tcp RINGD_INTERFACE=", nil)
	l.succeed("Call", large)
	one, two = sent("eth1")-one, sent("eth2")-two
	// Each gets 2 MiB of floats, which shrink if the link happens to be slow enough to pack them.
	if min(one, two) < 256<<10 {
		t.Errorf("the interfaces have sent %d and %d bytes", one, two)
	}
	expect(t, l.status(""), "links over tcp eth1,eth2: ")
}

func (g *guests) doctor(t *testing.T) {
	script := "RANK=$NODE WORLD_SIZE=2 RINGD_SECRET=the-guests-share-this " + g.ringd +
		" doctor --job doctor --join node0:7399 --dead-after 1m --start-timeout 5m --rdma-device rxe2 --rdma-gid-index 1 --rdma-traffic-class 104"
	other := g.start(t, 1, agent.Job{Script: script})
	expect(t, g.shell(t, 0, script), "node0, node1: rxe2:1 (RoCE, 100 Gbit/s, GID 1 in 10.77.2.0/24)\n", ", over rdma rxe2:1\n")
	other()
}

func (g *guests) noDevice(t *testing.T) {
	g.shell(t, 2, "rdma link delete rxe1; rdma link delete rxe2")
	l := g.launch(t, onePerNode, "", nil)
	l.succeed("Call", large)
	l.succeed("Work", puppet.Order{Seed: 5, Count: 5})
	expect(t, l.status(""), "links over rdma rxe1:1: node0 -> node1", "links over tcp eth0: ")
	logs := l.end()
	if strings.Count(logs[0], fellBack+": node2 has no RDMA device") != 1 || logs[2] != "" {
		t.Errorf("%q", logs)
	}
}
