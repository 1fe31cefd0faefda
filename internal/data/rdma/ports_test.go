package rdma

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/wire"
)

// machine has two InfiniBand cards on two sockets, a slower RoCE card whose second port is down, and an EFA.
func machine() Sysfs {
	files := fstest.MapFS{}
	add := func(folder string, pairs ...string) {
		for pair := range slices.Chunk(pairs, 2) {
			files[folder+"/"+pair[0]] = &fstest.MapFile{Data: []byte(pair[1] + "\n")}
		}
	}
	for i, cpus := range []string{"0-3,8", "4-7,9"} {
		add(fmt.Sprint("mlx5_", i), "node_type", "1: CA", "device/local_cpulist", cpus, "ports/1/state", "4: ACTIVE", "ports/1/link_layer", "InfiniBand",
			"ports/1/rate", "400 Gb/sec (4X NDR)", "ports/1/gids/0", fmt.Sprint("fe80:0000:0000:0000:0002:c903:0001:000", i), "ports/1/gids/1", "fe80::",
			"ports/1/pkeys/1", "0x8012", "ports/1/pkeys/2", "0x8000")
	}
	add("mlx5_2", "node_type", "1: CA", "ports/2/state", "1: DOWN")
	add("mlx5_2/ports/1", "state", "4: ACTIVE", "link_layer", "Ethernet", "rate", "2.5 Gb/sec (1X SDR)",
		"gids/0", "::", "gids/4", "fe80::1", "gids/5", "fe80::1", "gids/6", "::ffff:192.0.2.7", "gids/7", "::ffff:192.0.2.7", "gids/8", "2001:db8::7",
		"gid_attrs/types/4", "IB/RoCE v1", "gid_attrs/types/5", "RoCE v2", "gid_attrs/types/6", "IB/RoCE v1", "gid_attrs/types/7", "RoCE v2", "gid_attrs/types/8", "RoCE v2")
	add("efa_0", "node_type", "7: unspecified", "ports/1/state", "4: ACTIVE")
	return Sysfs{files}
}

func cpus(list ...int) (set unix.CPUSet) {
	for _, cpu := range list {
		set.Set(cpu)
	}
	return set
}

func TestPortsAreFoundWithTheirGIDsAndNearestFirst(t *testing.T) {
	found := machine().Inventory(Choice{GIDIndex: -1})
	var got []string
	for _, port := range found.Ports(cpus(5, 9), cpus(9)) {
		got = append(got, fmt.Sprint(port, " ", port.GIDIndex, " ", port.Gigabits, " ", port.Subnet, " ", port.Near))
	}
	if want := []string{"mlx5_1:1 0 400 fe80::/64 true", "mlx5_0:1 0 400 fe80::/64 false", "mlx5_2:1 7 2 192.0.2.7 false"}; !slices.Equal(got, want) || found.Rails() != 2 {
		t.Errorf("%q, %d rails", got, found.Rails())
	}
}

func TestSettingsChoosePorts(t *testing.T) {
	for choice, want := range map[Choice]string{
		{Devices: "mlx5_1, mlx5_2:1", GIDIndex: -1}: "[mlx5_1:1 mlx5_2:1]",
		{Devices: "^mlx5_0,", GIDIndex: -1}:         "[mlx5_1:1 mlx5_2:1]",
		{Devices: "", GIDIndex: 8}:                  "[mlx5_2:1]",
		{Devices: "mlx5_0", GIDIndex: 1}:            "has no usable RDMA port: mlx5_0:1 has no GID with index 1, mlx5_1:1 is left out by --rdma-device",
		{Devices: "mlx5_2:2", GIDIndex: -1}:         "mlx5_2:2 is down",
		{Devices: "mlx5", GIDIndex: -1}:             "mlx5_0:1 is left out by --rdma-device",
	} {
		found := machine().Inventory(choice)
		got := fmt.Sprint(found.Ports(cpus(), cpus()))
		if got == "[]" {
			got = found.Lack()
		}
		if !strings.Contains(got, want) {
			t.Errorf("%v: %s", choice, got)
		}
	}
	if efa := (Sysfs{fstest.MapFS{"efa_0/node_type": {Data: []byte("7: unspecified\n")}}}); efa.HasDevice() || !machine().HasDevice() {
		t.Error("only a channel adapter counts")
	}
}

func TestLanesTakeLikePortsInTurnAndMailTheNearest(t *testing.T) {
	port := func(name, subnet string, gigabits int, near bool) wire.Port {
		return wire.Port{Device: name, Number: 1, Subnet: subnet, Gigabits: gigabits, Near: near}
	}
	leader := &message{Ports: []wire.Port{port("slow", "m", 25, true), port("a", "1", 200, false), port("b", "2", 200, true)}}
	follower := &message{Ports: []wire.Port{port("a", "2", 200, true), port("b", "1", 200, false), port("slow", "m", 25, true)}}
	for lane, want := range map[int]string{1: "a-b b-a slow-slow ", 2: "b-a a-b slow-slow ", 3: "a-b b-a slow-slow ", 0: "b-a a-b slow-slow ", wire.Mail: "b-a a-b slow-slow "} {
		got := ""
		for _, p := range choose(leader, follower, true, lane) {
			got += p.ours.Device + "-" + p.theirs.Device + " "
		}
		if got != want {
			t.Errorf("lane %d tries %s", lane, got)
		}
	}
}

func TestBothEndsChooseAlike(t *testing.T) {
	for seed := range uint64(2000) {
		random := rand.New(rand.NewPCG(seed, 0))
		var hellos [2]message
		for i := range hellos {
			hellos[i].Local = random.IntN(8)
			for _, name := range random.Perm(6)[:random.IntN(7)] {
				hellos[i].Ports = append(hellos[i].Ports, wire.Port{Device: fmt.Sprint(name), InfiniBand: random.IntN(4) == 0,
					Gigabits: 100 << random.IntN(2), Subnet: fmt.Sprint(random.IntN(3)), Near: random.IntN(2) == 0})
			}
		}
		lane := random.IntN(10) - 1
		a, b := choose(&hellos[0], &hellos[1], true, lane), choose(&hellos[1], &hellos[0], false, lane)
		if len(a) > mostTries || !slices.EqualFunc(a, b, func(a, b pair) bool {
			return a.ours == b.theirs && a.theirs == b.ours && a.ours.InfiniBand == b.ours.InfiniBand && a.ours == hellos[0].Ports[a.index] && b.ours == hellos[1].Ports[b.index]
		}) {
			t.Fatalf("seed %d: %v and %v", seed, a, b)
		}
	}
}
