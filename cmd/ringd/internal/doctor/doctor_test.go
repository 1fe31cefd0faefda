package doctor

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/env"
	"github.com/ringd/ringd/internal/gpu"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/settings"
)

// healthy is three nodes of two ranks each, of which the first node has linked GPUs.
func healthy() []Facts {
	var ranks []Facts
	for rank := range 6 {
		ranks = append(ranks, Facts{Rank: rank, Host: fmt.Sprint("n", rank/2), Launcher: "slurm", Addresses: []string{"192.0.2.1"},
			Secret: "from RINGD_SECRET", Fingerprint: "abcd", CPUs: []int{0, 1, 2}})
		if rank%2 == 0 {
			ranks[rank].Link = &Link{Address: "192.0.2.1", Latency: 50 * time.Microsecond, BytesPerSecond: 3e9}
		}
	}
	both := []gpu.UUID{{1}, {2}}
	for rank, id := range both {
		ranks[rank].GPU, ranks[rank].Visible, ranks[rank].GPUPath = &gpu.Surveyed{Info: gpu.Info{UUID: id}, Peers: both}, both, "peer"
	}
	return ranks
}

func TestEachFlawOfALaunchGetsOneFinding(t *testing.T) {
	for _, c := range []struct {
		change             func([]Facts)
		want               string
		problems, warnings int
	}{
		{func([]Facts) {}, "n0: peer, if it passes its probe", 0, 0},
		{func(r []Facts) { r[0].Launcher = "none" }, "warning: no launcher started this process", 0, 1},
		{func(r []Facts) { r[2].AddressError, r[4].AddressError = "no ib0\x1b", "no ib0\x1b" }, "problem: n1, n2: no ib0?\n  remedy: give --interface", 1, 0},
		{func(r []Facts) { r[2].Addresses = nil }, "warning: n1: there is no address but loopback", 0, 1},
		{func(r []Facts) { r[3].Warnings = []string{"One. Two. Do this"} }, "warning: n1: One. Two\n  remedy: Do this\n", 0, 1},
		{func(r []Facts) { r[3].Warnings = []string{"odd"} }, "warning: n1: odd\n  remedy: compare the launcher's", 0, 1},

		{func(r []Facts) { r[2].CPUs, r[3].CPUs = []int{5}, []int{5} }, "warning: n1: 2 ranks share CPU 5", 0, 1},
		{func(r []Facts) { r[2].CPUs, r[3].CPUs = nil, nil }, "n1: unknown", 0, 0},

		{func(r []Facts) { r[4].Link.BytesPerSecond = 1e9 }, "n2 -> n0 (192.0.2.1): latency 50 us, bandwidth 1 GB/s", 0, 0},
		{func(r []Facts) { r[4].Link.BytesPerSecond = 0.9e9 }, "warning: slow link: n2 -> n0 carries 900 MB/s, and others 3 GB/s", 0, 1},
		{func(r []Facts) { r[2].Link.Latency = time.Millisecond }, "latency 1.0 ms", 0, 0},
		{func(r []Facts) { r[2].Link.Latency = 2 * time.Millisecond }, "warning: late link: n1 -> n2 takes 2.0 ms, and others 50 us", 0, 1},
		{func(r []Facts) { r[0].Link.BytesPerSecond, r[2].Link.BytesPerSecond = 1e8, 1e8 }, "warning: the ring carries less than 1 Gbit/s", 0, 1},

		{func(r []Facts) { r[0].GPU, r[1].GPU = nil, nil }, "none: there is no NVIDIA driver", 0, 0},
		{func(r []Facts) { r[1].GPU, r[1].GPUError = nil, "no GPU 7" }, "warning: n0: no GPU 7\n  remedy: check --devices", 0, 1},
		{func(r []Facts) { r[1].GPU = r[0].GPU }, "warning: n0: several ranks take the same GPU", 0, 1},
		{func(r []Facts) { r[0].GPUPath = "" }, "the GPUs would allow --gpu-path peer", 0, 0},
		{func(r []Facts) { r[1].Visible = r[1].Visible[1:] }, "fall back to the staged path: the ranks do not see each other's GPUs", 0, 1},
		{func(r []Facts) { r[1].GPU.Peers = nil }, "fall back to the staged path: the driver has no direct path", 0, 1},
		{func(r []Facts) { r[1].GPU.Peers, r[0].GPUPath = nil, "" }, "host memory, because the driver has no direct path", 0, 0},
	} {
		ranks := healthy()
		c.change(ranks)
		findings, total := Judge(ranks, "job"), fmt.Sprintf("\nproblems: %d, warnings: %d\n", c.problems, c.warnings)
		if text := findings.Text(); !strings.Contains(text, c.want) || !strings.HasSuffix(text, total) || findings.Problems() != c.problems {
			t.Errorf("want %q and %q in:\n%s", c.want, total, text)
		}
	}
}

func TestOneNodeNeedsNoCPUForItsDaemon(t *testing.T) {
	text := Judge([]Facts{{Rank: 0, Host: "a", CPUs: []int{0}}, {Rank: 1, Host: "a", CPUs: []int{1}}}, "job").Text()
	if !strings.Contains(text, "a: rank 0 on CPU 0; rank 1 on CPU 1") || !strings.Contains(text, "warnings: 0") {
		t.Error(text)
	}
}

func TestNodesStandInTheOrderOfTheirLowestRanks(t *testing.T) {
	nodes := byNode([]Facts{{Rank: 0, Host: "z"}, {Rank: 1, Host: "z"}, {Rank: 2, Host: "a"}, {Rank: 3, Host: "z"}, {Rank: 4, Host: "m"}})
	if len(nodes) != 3 || len(nodes[0]) != 3 || nodes[1].host() != "a" || nodes[2].host() != "m" {
		t.Errorf("the nodes are %+v", nodes)
	}
}

func TestRanksThatCannotMeetCanCompareTheirSecretsWithoutShowingThem(t *testing.T) {
	examine := func(secret string) Facts {
		return Examine(env.Identity{}, job.Job{ID: "job", Secret: []byte(secret)}, settings.Settings{Secret: secret, Interface: "lo"})
	}
	first, same, other := examine("swordfish"), examine("swordfish"), examine("catfish")
	if len(first.Fingerprint) != 4 || same.Fingerprint != first.Fingerprint || other.Fingerprint == first.Fingerprint {
		t.Errorf("the fingerprints are %q, %q and %q", first.Fingerprint, same.Fingerprint, other.Fingerprint)
	}
	text := JudgeAlone(first, "job", []string{"n0"}).Text()
	if !strings.Contains(text, "from RINGD_SECRET, fingerprint "+first.Fingerprint) || !strings.Contains(text, "first peer n0") || strings.Contains(text, "swordfish") {
		t.Error(text)
	}
}
