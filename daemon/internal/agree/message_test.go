package agree

import (
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/wire"
)

var badMessages = map[string]Message{
	"no kind":                 {},
	"another's ballot":        {Kind: kindPrepare, Ballot: 3},
	"ballot zero":             {Kind: kindAccept},
	"a vote for another":      {Kind: kindAccepted, Ballot: 2},
	"a ballot near overflow":  {Kind: kindRefuse, Ballot: math.MaxUint64},
	"accepted above promised": {Kind: kindPromise, Ballot: 1, Accepted: 2},
	"an unknown resignation":  {Kind: kindResigned, Resigned: []byte{8}},
	"a long resigned set":     {Kind: kindResigned, Resigned: []byte{0, 0}},
	"the receiver resigned":   {Kind: kindResigned, Resigned: []byte{1}},
	"no version":              {Kind: kindReport},
	"a negative rank":         {Kind: kindReport, Version: 1, Report: Report{Ranks: []int{-1}}},
	"too many ranks":          {Kind: kindReport, Version: 1, Report: Report{Ranks: upTo(maxRanks/3 + 1)}},
	"too many applicants":     {Kind: kindReport, Version: 1, Report: Report{Applicants: make([]Applicant, maxApplicants+1)}},
	"a long host":             {Kind: kindDecided, Decision: admit(Applicant{Node: wire.Node{Host: strings.Repeat("h", 256)}})},
	"unsorted newcomers":      {Kind: kindDecided, Decision: admit(Applicant{Rank: 2}, Applicant{Rank: 1})},
	"an unknown survivor":     {Kind: kindDecided, Decision: survivors(3)},
	"unsorted survivors":      {Kind: kindDecided, Decision: survivors(1, 0)},
	"a rank twice":            {Kind: kindDecided, Decision: Decision{Survivors: survivors(0).Survivors, Admitted: []Applicant{{}}}},
}

func admit(applicants ...Applicant) Decision {
	return Decision{Admitted: applicants}
}

func TestABadMessageIsRefusedAndChangesNothing(t *testing.T) {
	for name, message := range badMessages {
		machine := New(0, 3)
		if err := machine.Step(1, message); err == nil || !reflect.DeepEqual(machine, New(0, 3)) {
			t.Errorf("%s: error %v, machine %+v", name, err, machine)
		}
	}
	for _, from := range []int{-1, 0, 3} {
		if New(0, 3).Step(from, Message{Kind: kindAsk}) == nil {
			t.Errorf("node 0 of 3 took a message from node %d", from)
		}
	}
}

func TestTheLargestDecisionFitsInAControlMessage(t *testing.T) {
	const ranksPerNode = maxRanks / MaxNodes
	node := wire.Node{
		Boot:  math.MaxUint64,
		Host:  strings.Repeat("h", maxHostBytes),
		Addrs: slices.Repeat([]string{strings.Repeat("a", maxAddrBytes)}, maxAddrs),
	}
	reports := map[int]versionedReport{}
	for i := range MaxNodes {
		var report Report
		for j := range ranksPerNode {
			report.Ranks = append(report.Ranks, math.MaxInt32-i*ranksPerNode-j)
		}
		for j := range 2 {
			report.Applicants = append(report.Applicants, Applicant{1<<20 + 2*i + j, node, math.MaxUint64, math.MaxInt})
		}
		reports[i] = versionedReport{Report: report}
	}
	sent := Message{Kind: kindDecided, Decision: merge(upTo(MaxNodes), reports)}
	encoded, err := wire.Marshal(sent)
	if err != nil {
		t.Fatal(err)
	}
	var received Message
	if err := wire.Unmarshal(encoded, &received); err != nil {
		t.Fatal(err)
	}
	if err := New(0, MaxNodes).Step(1, received); err != nil || !reflect.DeepEqual(received, sent) {
		t.Fatalf("the decision did not arrive whole: %v", err)
	}
}

// FuzzStep interrupts a recovery with one message. Whatever the machine makes of it, it must send
// only what its peers accept, and decide only on a well-formed list.
func FuzzStep(f *testing.F) {
	decision := survivors(1, 2)
	decision.Admitted = []Applicant{{Rank: 7, Node: wire.Node{Boot: 1, Host: "node07", Addrs: []string{"127.0.0.1:1"}}}}
	for kind := kindReport; kind <= kindDecided; kind++ {
		for _, message := range []Message{
			{Kind: kind, Ballot: 2, Accepted: 1, Decision: decision},
			{Kind: kind, Ballot: 3, Version: 2, Report: Report{Ranks: []int{1}, Applicants: decision.Admitted}, Resigned: []byte{1}},
		} {
			encoded, err := wire.Marshal(message)
			if err != nil {
				f.Fatal(err)
			}
			f.Add(encoded, 2, uint8(kind))
		}
	}
	f.Fuzz(func(t *testing.T, encoded []byte, from int, hops uint8) {
		var message Message
		if wire.Unmarshal(encoded, &message) != nil {
			return
		}
		c := newCluster(t, 3)
		c.ready(1, 2)
		c.kill(0)
		for range hops % 7 {
			c.hop()
		}
		leader := c.machines[1]
		if leader.Step(from, message) != nil {
			return
		}
		for range maxResendTicks {
			leader.Tick()
		}
		for _, envelope := range leader.Outbox() {
			// A peer that names the last ballot leaves none above it.
			if err := envelope.Message.validate(1, envelope.To, 3); err != nil && envelope.Message.Ballot <= maxBallot {
				t.Fatalf("sent %+v: %v", envelope, err)
			}
		}
		decided, _ := leader.Decided()
		if err := decided.validate(3); err != nil {
			t.Fatal(err)
		}
	})
}
