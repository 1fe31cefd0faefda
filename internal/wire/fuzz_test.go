package wire

import (
	"bytes"
	"strings"
	"testing"
	"unicode"
)

// fuzzFrames checks that what is accepted can be used, and passed on.
func fuzzFrames[M any](f *testing.F, use func(*testing.T, *M), seeds ...M) {
	for _, seed := range seeds {
		frame, err := Frame(seed)
		if err != nil {
			f.Fatal(err)
		}
		f.Add(frame)
	}
	f.Add([]byte{5, 0, 0, 0, 0xdd, 0xff, 0xff, 0xff, 0xff})
	f.Fuzz(func(t *testing.T, input []byte) {
		var message, again M
		if ReadFrame(bytes.NewReader(input), &message) != nil {
			return
		}
		use(t, &message)
		first, err := Frame(message)
		if err == nil {
			err = ReadFrame(bytes.NewReader(first), &again)
		}
		if err != nil {
			t.Fatalf("%+v does not come back: %v", message, err)
		}
	})
}

func checkClean(t *testing.T, fault *Fault) {
	if fault == nil {
		return
	}
	fault.Clean()
	for _, text := range []string{string(fault.Cause), fault.Host, fault.Reason, fault.Message} {
		if len(text) > MaxText || strings.ContainsFunc(text, unicode.IsControl) {
			t.Fatalf("%q is not fit to print", text)
		}
	}
}

func FuzzRequest(f *testing.F) {
	join := Join{Job: "job", Rank: 1, Size: 2, Hosts: []string{"a", "b"}, Subgroup: &Subgroup{Name: "pair", Leader: Node{Boot: 1}}}
	fuzzFrames(f, func(t *testing.T, request *Request) { checkClean(t, request.Raise) },
		Request{Version: Version, Join: &join}, Request{Exited: &Exit{Pid: 1, Join: join}},
		Request{Epoch: 1, Raise: &Fault{Cause: Aborted, Ranks: []int{1}, Message: "\x1b[2J"}}, Request{Recover: &Recover{Admit: true}})
}

func FuzzReply(f *testing.F) {
	layout := Layout{Size: 3, MinRanks: 1, Lanes: 1}
	for id := range layout.Size {
		layout.Seat(id, Node{Boot: uint64(1 + id/2), Host: "host"}, uint64(id))
	}
	fuzzFrames(f, func(t *testing.T, reply *Reply) {
		checkClean(t, reply.Excluded)
		if reply.Epoch == nil {
			return
		}
		layout := &reply.Epoch.Layout
		if topology, err := layout.Topology(0); err == nil {
			for rank := range topology.Size() {
				if !strings.Contains(layout.Who(rank), layout.Nodes[topology.NodeOf[rank]].Host) {
					t.Fatalf("rank %d is misplaced in %+v", rank, layout)
				}
			}
		}
	}, Reply{Epoch: &Epoch{Layout: layout, Rank: 1}}, Reply{View: &View{Faults: Faults{{Cause: RankLost, From: 3}}, Left: []int{1}}},
		Reply{Excluded: &Fault{Message: "\n"}}, Reply{Status: &Status{Groups: []GroupStatus{{Layout: layout}}}})
}
