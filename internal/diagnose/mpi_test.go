package diagnose

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

func mpiGroup(states ...*wire.MPIState) wire.GroupStatus {
	group := wire.GroupStatus{Layout: wire.Layout{Nodes: []wire.Node{{Host: "n"}}}, Reports: make([]wire.NodeReport, 1)}
	for rank, state := range states {
		group.Layout.Members = append(group.Layout.Members, wire.Member{ID: rank})
		report := wire.RankReport{Rank: rank, MPI: state, InBackend: state.Wait != nil, Stalled: time.Second}
		group.Reports[0].Ranks = append(group.Reports[0].Ranks, report)
	}
	return group
}

var threeRanks = wire.Strides([]int{0, 1, 2})

func inBroadcast(bytes uint64) *wire.MPIState {
	return &wire.MPIState{Wait: &wire.MPIWait{Call: wire.MPICall{Name: "MPI_Bcast", Count: bytes, Type: "bytes"}, Communicator: 1, Members: threeRanks, Number: 5}}
}

func inMessage(name string, to, from, tag int) *wire.MPIState {
	return &wire.MPIState{Wait: &wire.MPIWait{Call: wire.MPICall{Name: name}, Communicator: 1, Members: threeRanks, To: to, From: from, SendTag: tag, ReceiveTag: tag}}
}

func TestWaitsInMPI(t *testing.T) {
	idle, past := new(wire.MPIState), &wire.MPIState{Made: []wire.MPICount{{Communicator: 1, Calls: 5}}}
	anyWait := inMessage("MPI_Wait", wire.Any, wire.Any, wire.Any)
	otherRoot, unsure := inBroadcast(8), inBroadcast(8)
	otherRoot.Wait.Call.Root, unsure.Wait.Call.Root, unsure.Wait.IsUnsure = 1, 1, true
	for name, c := range map[string]struct {
		states     []*wire.MPIState
		culprits   []int
		isDeadlock bool
		mismatch   string
	}{
		"a root that has left early is not missing": {states: []*wire.MPIState{past, inBroadcast(8), idle}, culprits: []int{2}},
		"waits for anything lead to who is in none": {states: []*wire.MPIState{anyWait, anyWait, idle}, culprits: []int{2}},
		"a long transfer has no culprit":            {states: []*wire.MPIState{inMessage("MPI_Send", 1, wire.NoRank, 3), inMessage("MPI_Recv", wire.NoRank, 0, 3), idle}},
		"tags that differ are a deadlock": {states: []*wire.MPIState{inMessage("MPI_Send", 1, wire.NoRank, 3), inMessage("MPI_Recv", wire.NoRank, 0, 4), idle},
			culprits: []int{0, 1}, isDeadlock: true},
		"sizes may differ while a rank is late": {states: []*wire.MPIState{inBroadcast(8), inBroadcast(9), idle}, culprits: []int{2}},
		"and while MPI is slow":                 {states: []*wire.MPIState{inBroadcast(8), inBroadcast(9), inBroadcast(8)}},
		"roots may not": {states: []*wire.MPIState{inBroadcast(8), otherRoot, inBroadcast(8)},
			mismatch: "rank 1 (n) called MPI_Bcast of 8 bytes with root 1; ranks 0,2 (n) called MPI_Bcast of 8 bytes with root 0"},
		"unless one may have missed a call": {states: []*wire.MPIState{inBroadcast(8), unsure, inBroadcast(8)}},
	} {
		group := mpiGroup(c.states...)
		var culprits []int
		for _, culprit := range NewJob([]wire.GroupStatus{group}, nil).Diagnose().Culprits {
			if culprits = append(culprits, culprit.Rank); c.isDeadlock != (culprit.Deadlock > 0) {
				t.Errorf("%s: %+v", name, culprit)
			}
		}
		survey := New(&group)
		fault, _ := survey.Mismatch()
		if !slices.Equal(culprits, c.culprits) || (fault != nil) != (c.mismatch != "") || (fault != nil && !strings.Contains(fault.Message, c.mismatch)) {
			t.Errorf("%s: culprits %v, mismatch %v", name, culprits, fault)
		}
		if fault := survey.Standstill(time.Millisecond); fault != nil {
			t.Errorf("%s: %v", name, fault)
		}
	}
}

func TestAWaitThatLacksNoRankShowsTheSizesThatDiffer(t *testing.T) {
	group := mpiGroup(inBroadcast(8), inBroadcast(9), inBroadcast(8))
	const want = "no rank is missing, but there is an MPI_Bcast mismatch: rank 1 (n) called MPI_Bcast of 9 bytes with root 0; ranks 0,2 (n) called MPI_Bcast of 8 bytes"
	if waits := New(&group).Waits(); len(waits) != 1 || !strings.Contains(waits[0].Text, want) {
		t.Errorf("%+v", waits)
	}
}

func TestStridesKeepAnySetOfRanks(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		ranks := random.Perm(40)[:1+random.IntN(40)]
		if got := wire.Ranks(wire.Strides(ranks), 40); !slices.Equal(got, slices.Sorted(slices.Values(ranks))) {
			t.Fatalf("%v became %v", ranks, got)
		}
	}
	if got := wire.Ranks([]wire.Stride{{Count: 1 << 60}}, 40); len(got) != 1 {
		t.Errorf("a stride that stands still gave %d ranks", len(got))
	}
}
