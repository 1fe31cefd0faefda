package diagnose

import (
	"slices"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

// Reports come from other nodes, which read them from shared memory.
func FuzzReports(f *testing.F) {
	layout := wire.Layout{Size: 4, Lanes: 1}
	for id := range layout.Size {
		layout.Seat(id, wire.Node{Boot: uint64(1 + id/2), Host: "host"}, 0)
	}
	seed, err := wire.Marshal([]wire.NodeReport{{Ranks: []wire.RankReport{
		{Rank: 0, Pending: &plan.Signature{Kind: plan.AllReduce, Count: 1}, Stalled: time.Minute},
		{Rank: 1, Pending: &plan.Signature{Kind: plan.Barrier}, Stopped: time.Minute},
		{Rank: 2, Mail: &plan.Signature{Kind: plan.Send, Root: 3}, Recovering: true}}}})
	if err != nil {
		f.Fatal(err)
	}
	f.Add(seed)
	f.Fuzz(func(t *testing.T, input []byte) {
		group := wire.GroupStatus{Layout: layout}
		if wire.Unmarshal(input, &group.Reports) != nil {
			return
		}
		survey := New(&group)
		var named []int
		if fault, sides := survey.Mismatch(); fault != nil {
			named = append(fault.Ranks, sides...)
		}
		found := NewJob([]wire.GroupStatus{group}, nil).Diagnose()
		for _, culprit := range found.Culprits {
			named = append(named, culprit.Rank)
		}
		for _, wait := range survey.Waits() {
			named = slices.Concat(named, wait.Waiting, wait.Missing)
		}
		for _, report := range survey.Frozen(time.Second) {
			named = append(named, report.Rank)
		}
		if slices.ContainsFunc(named, func(id int) bool { return id < 0 || id >= layout.Size }) {
			t.Fatalf("named %v in a group of %d", named, layout.Size)
		}
	})
}
