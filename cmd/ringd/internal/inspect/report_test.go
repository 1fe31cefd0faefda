package inspect

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

// stuck is the job in docs/troubleshooting.md.
func stuck() wire.GroupStatus {
	group := wire.GroupStatus{Layout: wire.Layout{Group: 0xab, Job: "job", Size: 4, Lanes: 1}, Reports: []wire.NodeReport{{Node: 0}, {Node: 1}}}
	for rank := range 4 {
		group.Layout.Seat(rank, wire.Node{Boot: uint64(1 + rank/2), Host: fmt.Sprint("node0", 1+rank/2)}, 0)
		report := wire.RankReport{Rank: rank, Finished: 3, Last: &plan.Signature{Kind: plan.Barrier, Seq: 2}}
		if rank != 2 {
			report.Pending, report.Stalled = &plan.Signature{Kind: plan.Barrier, Seq: 3}, 12400*time.Millisecond
		}
		group.Reports[rank/2].Ranks = append(group.Reports[rank/2].Ranks, report)
	}
	return group
}

func describe(group wire.GroupStatus) Report {
	return Snapshot{Jobs: []wire.Status{{Job: "job", Host: "node01", Pid: 257, Groups: []wire.GroupStatus{group}, LastFault: group.Faults.Ending()}}}.Report()
}

func TestStatusLooksAsTheManualShows(t *testing.T) {
	const want = `job job, as seen from node01 (daemon pid 257)

group: 4 ranks on 2 nodes, epoch 0
wait: ranks 0-1,3 waited 12.4s in barrier #4 for rank 2 (node02)
RING  NODE    RANKS  STATE    LAST CALL   PENDING CALL
0     node01  0-1    calling  barrier #3  barrier #4
1     node02  2      running  barrier #3  -
1     node02  3      calling  barrier #3  barrier #4
`
	if got := describe(stuck()).Text(); got != want {
		t.Errorf("\n%s\nwant:\n%s", got, want)
	}
}

func TestStatusSaysWhatBecameOfARank(t *testing.T) {
	for want, change := range map[string]func(*wire.GroupStatus, *wire.RankReport){
		"node02 2 stopped":    func(_ *wire.GroupStatus, r *wire.RankReport) { r.Stopped, r.Recovering = 1, true },
		"node02 2 recovering": func(_ *wire.GroupStatus, r *wire.RankReport) { r.Recovering = true },
		"node02 2 calling barrier #3 send to rank 1 with tag 7": func(_ *wire.GroupStatus, r *wire.RankReport) {
			r.Mail, r.MailTag = &plan.Signature{Kind: plan.Send, Root: 1}, 7
		},
		"node02 2 left - -":        func(g *wire.GroupStatus, _ *wire.RankReport) { g.Left = []int{2} },
		"node02 2-3 no answer - -": func(g *wire.GroupStatus, _ *wire.RankReport) { g.Reports = g.Reports[:1] },
		"(daemon pid 257) group: 4 ranks on 2 nodes, epoch 0 fault: died?[2J": func(g *wire.GroupStatus, _ *wire.RankReport) {
			g.Faults = wire.Faults{{Message: "left", Latent: true}, {Message: "died\x1b[2J"}}
		},
	} {
		group := stuck()
		change(&group, &group.Reports[1].Ranks[0])
		if text := describe(group).Text(); !strings.Contains(strings.Join(strings.Fields(text), " "), want) {
			t.Errorf("want %q in:\n%s", want, text)
		}
	}
}

func TestTheJSONKeepsItsFieldsAndIsNullOnlyForTheUnknown(t *testing.T) {
	group := wire.GroupStatus{Layout: wire.Layout{Group: 0xab, Job: "job", Epoch: 1}, Faults: wire.Faults{{Cause: wire.Timeout, Message: "late"}},
		Reports: []wire.NodeReport{{Links: []wire.LinkReport{{Peer: 1, Sent: 9, Transport: "tcp"}},
			Ranks: []wire.RankReport{{Pid: 42, Pending: &plan.Signature{Kind: plan.Barrier}, Stalled: time.Second, Waited: 2 * time.Second}}}}}
	group.Layout.Seat(5, wire.Node{Boot: 1, Host: "a"}, 0)
	group.Layout.Seat(7, wire.Node{Boot: 2, Host: "b"}, 0)
	report := describe(group)
	report.Jobs[0].Groups[0].Waits[0].Message = "text"
	const fault = `{"cause":"timeout","ranks":[],"host":null,"message":"late"}`
	for want, report := range map[string]Report{`{"jobs":[],"silent_daemons":[]}`: Snapshot{}.Report(),
		`{"jobs":[{"id":"job","slurm_job":null,"daemon":{"host":"node01","pid":257,"metrics":null},"culprits":[],"findings":[],"forming":[],` +
			`"groups":[{"id":"00000000000000ab","launch":"job","subgroup":false,"name":null,"role":null,"epoch":1,` +
			`"nodes":[{"host":"a","addresses":[],"ranks":[5],"answered":true},{"host":"b","addresses":[],"ranks":[7],"answered":false}],` +
			`"ranks":[{"rank":5,"host":"a","state":"calling","pid":42,"last_call":null,` +
			`"pending_call":{"kind":"barrier","number":1,"description":"barrier #1"},"stalled_seconds":1,"waited_seconds":2},` +
			`{"rank":7,"host":"b","state":"unknown","pid":null,"last_call":null,"pending_call":null,"stalled_seconds":null,"waited_seconds":null}],` +
			`"links":[{"from":"a","to":"b","bytes":9,"transport":"tcp","devices":[]}],"waits":[{"call":"barrier #1","waiting":[5],"missing":[7],"seconds":1,"message":"text"}],` +
			`"fault":` + fault + `}],"last_fault":` + fault + `,"restarts":null}],"silent_daemons":[]}`: report,
	} {
		if got, err := json.Marshal(report); string(got) != want {
			t.Errorf("%v\n%s\nwant:\n%s", err, got, want)
		}
	}
}
