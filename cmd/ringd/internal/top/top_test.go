package top

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/cmd/ringd/internal/inspect"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

// ring is a healthy group after some seconds. Each node has one rank, whose id is 10 more than its index.
func ring(nodes int, seconds uint64) wire.GroupStatus {
	group, age := wire.GroupStatus{Layout: wire.Layout{Job: "job", Size: 10 + nodes}}, time.Duration(seconds)*time.Second
	for node := range nodes {
		group.Layout.Seat(10+node, wire.Node{Boot: uint64(1 + node), Host: fmt.Sprint("n", node)}, 0)
		group.Reports = append(group.Reports, wire.NodeReport{Node: node, Clock: age + time.Duration(node)*time.Hour,
			Ranks: []wire.RankReport{{Rank: node, Finished: 15 * seconds, Waited: age * 9 / 10}},
			Links: []wire.LinkReport{{Peer: (node + 1) % nodes, Sent: 81e6 * seconds, Samples: 100 * seconds, RoundTrip: 5 * time.Microsecond,
				Transport: "tcp", Devices: []string{"eth0"}},
				{Peer: (node + nodes - 1) % nodes, Samples: 100 * seconds}}})
	}
	return group
}

func (v *View) see(groups ...wire.GroupStatus) *View {
	v.Add(inspect.Snapshot{Jobs: []wire.Status{{Groups: groups}}})
	return v
}

func (v *View) frame(width, height int) (lines []string) {
	for _, l := range v.screen(width, height) {
		lines = append(lines, l.render(false))
	}
	return lines
}

func TestAFrameShowsRatesAndMarksWhatItNames(t *testing.T) {
	after := ring(3, 2)
	after.Reports[1].Ranks[0].Waited, after.Reports[2].Links[0].Queued = time.Second, 120
	after.Reports[0].Links[0].Transport, after.Reports[0].Links[0].Devices = "rdma", []string{"mlx5_0:1"}
	const want = `ringd top: job
ranks 3, nodes 3, epoch 0, 15.0 calls/s, 243 MB/s between nodes
straggler: rank 11 (n1); the others wait 90% of the time
slow link: n2 -> n0 at 81 MB/s, backed up 60% of the time

RING    TO NEXT BACKLOG     RTT VIA            RANK:WAIT
n0      81 MB/s      0%       - rdma mlx5_0:1  10:90%
n1      81 MB/s      0%    5 us tcp eth0       11:50%*
n2      81 MB/s    *60%    5 us tcp eth0       12:90%
`
	if got := new(View).see(ring(3, 0)).see(after).Text(); got != want {
		t.Errorf("\n%s\nwant:\n%s", got, want)
	}
}

func TestWhatHoldsAGroupBackIsNamedAndNothingElse(t *testing.T) {
	const nothing, ms = "no straggler, no slow link", time.Millisecond
	type group = *wire.GroupStatus
	rank := func(g group, node int) *wire.RankReport { return &g.Reports[node].Ranks[0] }
	out := func(g group, node int) *wire.LinkReport { return &g.Reports[node].Links[0] }
	for i, c := range []struct {
		change func(group)
		want   string
	}{
		{func(g group) { rank(g, 1).Waited = 760 * ms }, nothing},
		{func(g group) { rank(g, 1).Waited = 740 * ms }, "straggler: rank 11 (n1); the others wait 90% of the time"},
		{func(g group) { rank(g, 1).Waited, rank(g, 2).Waited = 0, 0 }, "straggler: ranks 11-12 (n1, n2); the others wait 90% of the time"},
		{func(g group) { rank(g, 1).Waited, rank(g, 1).Stalled = 0, 900*ms }, nothing},

		{func(g group) { out(g, 1).Queued = 29 }, nothing},
		{func(g group) { out(g, 1).Queued = 30 }, "slow link: n1 -> n2 at 81 MB/s, backed up 30% of the time"},
		{func(g group) { out(g, 1).Queued, out(g, 1).Samples = 9, 9 }, nothing},
		{func(g group) { out(g, 1).Unacknowledged = 80 }, "slow link: n1 -> n2 at 81 MB/s, backed up 80% of the time"},
		{func(g group) { out(g, 1).Unacknowledged, g.Reports[2].Links[1].Unread = 80, 70 }, nothing},
		{func(g group) { out(g, 1).Unacknowledged, out(g, 2).Queued = 80, 50 }, "slow link: n2 -> n3 at 81 MB/s, backed up 50% of the time"},
		{func(g group) { out(g, 0).Queued, out(g, 1).Queued, out(g, 2).Queued = 50, 50, 50 }, "network-bound: most links are backed up, and none stands out"},

		{func(g group) { out(g, 2).Queued, g.Reports = 90, g.Reports[:3] }, "no answer: n3"},
		{func(g group) { rank(g, 1).Waited, g.Faults = 0, wire.Faults{{Message: "died\x1b"}} }, "fault: died?"},
		{func(g group) {
			rank(g, 0).Mail, rank(g, 0).Stalled = &plan.Signature{Kind: plan.Send, Root: 1}, 2000*ms
		}, "stalled: rank 10 waited 2s in a send with tag 0 for rank 11 (n1)"},
		{func(g group) { g.Layout.Epoch++ }, "measuring..."},
	} {
		after := ring(4, 1)
		c.change(&after)
		if text := new(View).see(ring(4, 0)).see(after).Text(); !strings.Contains(text, " between nodes\n"+c.want+"\n\n") {
			t.Errorf("case %d: want only %q in:\n%s", i, c.want, text)
		}
	}
}

func TestABurstCountsForThreeSurveys(t *testing.T) {
	view := new(View).see(ring(3, 0))
	for i, want := range []string{"75.0", "45.0", "35.0", "15.0"} {
		group := ring(3, uint64(i+1))
		group.Reports[0].Ranks[0].Finished += 60
		if text := view.see(group).Text(); !strings.Contains(text, want+" calls/s") {
			t.Errorf("want %s calls/s in:\n%s", want, text)
		}
	}
}

func TestTheScreenFitsAnyTerminal(t *testing.T) {
	view := new(View).see(ring(20, 0)).see(ring(20, 1))
	for _, width := range []int{1, 2, 10, 30, 59, 60, 200} {
		for _, height := range []int{1, 2, 5, 24} {
			lines := view.frame(width, height)
			for _, l := range lines {
				if length(l) > width || len(lines) != height {
					t.Fatalf("%dx%d has %d lines, with %q", width, height, len(lines), l)
				}
			}
			if text := strings.Join(lines, "\n"); height == 24 && strings.Contains(text, "BACKLOG") != (width >= 60) {
				t.Errorf("in %d columns:\n%s", width, text)
			}
		}
	}
}

func TestKeysScrollWithinTheTableAndTabStaysWithItsGroup(t *testing.T) {
	first, second := ring(20, 0), ring(3, 0)
	second.Layout.Group = 1
	view := new(View).see(first, second)
	for _, step := range [][2]string{{"k", "j/k 1-4 of 11"}, {"j\x1b[Bj\x1b[A", "j/k 3-6 of 11"}, {strings.Repeat("j", 99), "j/k 8-11 of 11"},
		{"k", "j/k 7-10 of 11"}, {"\t", "group 2 of 2"}, {"\t", "j/k 1-4 of 11  tab group 1 of 2"}} {
		if quit, help := view.press(step[0], 10), view.frame(59, 10)[9]; quit || !strings.Contains(help, step[1]) {
			t.Errorf("after %q: %q, want %q (quit: %v)", step[0], help, step[1], quit)
		}
	}
	if help := view.see(second, first).frame(59, 10)[9]; !strings.Contains(help, "group 2 of 2") {
		t.Errorf("after the groups changed places: %q", help)
	}
	if !view.press("q", 10) || !view.press("\x03", 10) {
		t.Error("q or Ctrl-C does not quit")
	}
}
