package mpi

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/wire"
)

// job is some ranks, and the marks that are on their way between them.
type job struct {
	ranks  []*program
	flying []letter
}

type letter struct {
	from, to int
	marks    []mark
}

type code struct{ hasFortran bool }

func (code) Describe(site uintptr) string { return fmt.Sprint("line", site) }

func (c code) MayLackCalls() bool { return c.hasFortran }

func newJob(size int) *job {
	layout, j := &wire.Layout{Nodes: []wire.Node{{Host: "n"}}}, new(job)
	for rank := range size {
		layout.Members = append(layout.Members, wire.Member{ID: rank})
	}
	for rank := range size {
		j.ranks = append(j.ranks, newProgram(layout, rank, code{}))
	}
	return j
}

func (j *job) post() {
	for from, p := range j.ranks {
		for to := range j.ranks {
			if marks := p.outbox[to]; marks != nil {
				j.flying = append(j.flying, letter{from, to, marks})
			}
		}
		clear(p.outbox)
	}
}

func (j *job) deliver() {
	for j.post(); len(j.flying) > 0; j.post() {
		l := j.flying[0]
		j.flying = j.flying[1:]
		j.ranks[l.to].hear(l.from, l.marks)
	}
}

func (j *job) run(ticks int) {
	for range ticks {
		for _, p := range j.ranks {
			p.tick()
		}
		j.deliver()
	}
}

func (j *job) said() (faults, warnings []string) {
	for _, p := range j.ranks {
		if p.fault != nil {
			faults = append(faults, p.fault.Message)
		}
		warnings = append(warnings, p.warnings...)
	}
	return faults, warnings
}

func sum(count int) *Signature {
	return Sign(wire.MPICall{Name: "MPI_Allreduce", Count: uint64(count), Type: "float32", Op: "MPI_SUM", Root: wire.NoRank})
}

func broadcast(bytes int) *Signature {
	return Sign(wire.MPICall{Name: "MPI_Bcast", Count: uint64(bytes), Type: "bytes"})
}

func (p *program) call(on Handle, call *Signature) {
	p.take(&Event{Role: Collective, Handle: on, Call: call, Site: 7})
}

// The twin keeps every call, and looks for the first that differs.
func TestTheFirstCallThatDiffersIsNamed(t *testing.T) {
	calls := []*Signature{sum(1), sum(2), sum(3), broadcast(8)}
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		j, common := newJob(2+random.IntN(4)), make([]*Signature, 1+random.IntN(3000))
		for i := range common {
			common[i] = calls[random.IntN(len(calls))]
			if i > 0 && random.IntN(3) == 0 {
				common[i] = common[i-1]
			}
		}
		left := slices.Repeat([][]*Signature{common}, len(j.ranks))
		odd, own := random.IntN(len(j.ranks)), slices.Clone(common)
		switch at := random.IntN(len(own)); seed % 4 {
		case 1:
			own[at] = sum(9)
		case 2:
			own = slices.Delete(own, at, at+1)
		case 3:
			other := random.IntN(len(own))
			own[at], own[other] = own[other], own[at]
		}
		left[odd] = own
		first := 0
		for first < len(own) && own[first] == common[first] {
			first++
		}

		for slices.ContainsFunc(left, func(rest []*Signature) bool { return len(rest) > 0 }) {
			rank := random.IntN(len(j.ranks))
			some := min(random.IntN(200), len(left[rank]))
			for _, call := range left[rank][:some] {
				if random.IntN(50) == 0 {
					j.ranks[rank].call(World, sum(99))
					j.ranks[rank].tick()
					j.ranks[rank].take(&Event{Role: Refusal, Handle: World})
				}
				j.ranks[rank].call(World, call)
			}
			left[rank] = left[rank][some:]
			j.deliver()
		}
		j.run(searchTicks)

		// In a real job the first fault ends the other ranks' search.
		faults, warnings := j.said()
		if first < len(own) {
			faults = slices.DeleteFunc(faults, func(fault string) bool { return strings.HasPrefix(fault, "mismatch on") })
		}
		if len(warnings) > 0 || (first < len(own)) != (len(faults) > 0) {
			t.Fatalf("seed %d: %d of %d calls are alike, and the ranks say %q and %q", seed, first, len(own), faults, warnings)
		}
		for _, fault := range faults {
			if !strings.Contains(fault, fmt.Sprintf(" #%d on MPI_COMM_WORLD mismatch", first+1)) || !strings.Contains(fault, common[first].String()) ||
				!strings.Contains(fault, fmt.Sprintf("rank %d (n) called %v from line7", odd, own[first])) {
				t.Fatalf("seed %d: call %d of rank %d differs, but: %s", seed, first+1, odd, fault)
			}
		}
	}
}

func TestSizesAloneAreAWarningAndHideNoLaterMismatch(t *testing.T) {
	j := newJob(2)
	for rank, p := range j.ranks {
		p.call(World, broadcast(8+rank))
		p.call(World, sum(1))
	}
	j.run(2 * searchTicks)
	if faults, warnings := j.said(); len(faults) > 0 || len(warnings) != 1 || j.ranks[0].differs() || len(j.ranks[1].unsettled) > 0 {
		t.Fatalf("faults %q, warnings %q", faults, warnings)
	}
	for rank, p := range j.ranks {
		p.call(World, broadcast(20+rank))
		p.call(World, sum(1+rank))
	}
	j.run(markTicks)
	if faults, _ := j.said(); len(faults) == 0 || !strings.HasPrefix(faults[0], "MPI_Allreduce #4 ") {
		t.Errorf("faults %q", faults)
	}
}

func TestCommunicatorsAreComparedApartAndForgotten(t *testing.T) {
	j := newJob(3)
	for rank, p := range j.ranks {
		if rank > 0 {
			p.take(&Event{Role: Made, Handle: 9, Parent: World, Sides: Sides{Local: []int{2, 1}}})
		}
		twins := []Handle{Handle(20 + rank), Handle(10 + rank)}
		for _, twin := range twins {
			p.take(&Event{Role: Made, Handle: twin, Parent: World})
		}
		for i := range twins {
			p.call(twins[(i+rank)%2], sum((i+rank)%2))
		}
		for _, twin := range twins {
			p.take(&Event{Role: Freed, Handle: twin})
		}
	}
	j.run(markTicks)
	if faults, _ := j.said(); len(faults) > 0 || len(j.ranks[0].byID) != 1 || len(j.ranks[1].byID) != 2 {
		t.Errorf("faults %q, with %d and %d communicators left", faults, len(j.ranks[0].byID), len(j.ranks[1].byID))
	}
}

func TestEverNewTagsTakeBoundedMemoryAndMakeNoFalseMismatch(t *testing.T) {
	j := newJob(3)
	for tag := range mostRecipes + 9 {
		j.ranks[0].take(&Event{Role: Made, Handle: 2, Parent: World, Sides: Sides{Tag: tag, Local: []int{0, 2}}})
		j.ranks[0].take(&Event{Role: Freed, Handle: 2})
	}
	// Only rank 1 has room to follow the first of these, and so its child.
	for _, p := range j.ranks[:2] {
		pair := Sides{Local: []int{0, 1}}
		for i, parent := range []Handle{World, 3, 0} {
			p.take(&Event{Role: Made, Handle: Handle(3 + i), Parent: parent, Sides: pair})
			p.call(Handle(3+i), sum(i))
		}
	}
	j.run(2 * searchTicks)
	if faults, _ := j.said(); len(faults) > 0 || len(j.ranks[0].world.children) > mostRecipes {
		t.Errorf("faults %q, with %d recipes", faults, len(j.ranks[0].world.children))
	}
}

func TestAHistoryStaysSmall(t *testing.T) {
	j, calls := newJob(2), []*Signature{sum(1), sum(2)}
	for i := range 3 * mostRuns {
		j.ranks[0].call(World, calls[i%2])
	}
	if runs := len(j.ranks[0].world.runs); runs > mostRuns {
		t.Errorf("%d runs while the neighbour lags", runs)
	}
	// The mismatch is older than what rank 0 has kept.
	for i := range 3 * mostRuns {
		j.ranks[1].call(World, calls[max(i, 1)%2])
	}
	j.run(2 * searchTicks)
	if faults, _ := j.said(); len(faults) == 0 || !strings.Contains(faults[0], "differ in one of their first") {
		t.Errorf("faults %q", faults)
	}

	j = newJob(2)
	for i := range 1000 {
		j.ranks[0].call(World, calls[i%2])
		j.ranks[1].call(World, calls[i%2])
		j.run(1)
	}
	if runs := len(j.ranks[0].world.runs); runs > 3*markTicks {
		t.Errorf("%d runs are kept of calls that are agreed", runs)
	}
}

func TestACallThatOneRankMayHaveMissedIsNoFault(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		j := newJob(2 + random.IntN(4))
		odd, missed := random.IntN(len(j.ranks)), random.IntN(40)
		for i := range 50 {
			for rank, p := range j.ranks {
				if rank == odd && i == missed {
					p.code = code{hasFortran: true}
				} else {
					p.call(World, sum(i))
				}
			}
		}
		// It ends before it can answer any probe.
		j.ranks[odd].hurry()
		j.post()
		j.ranks[odd] = newJob(len(j.ranks)).ranks[odd]
		j.run(2 * searchTicks)
		if faults, warnings := j.said(); len(faults) > 0 || len(warnings) == 0 {
			t.Fatalf("seed %d: faults %q and warnings %q; want only warnings", seed, faults, warnings)
		}
	}
}

func FuzzMarks(f *testing.F) {
	j := newJob(2)
	for rank, p := range j.ranks {
		p.call(World, sum(rank))
		p.hurry()
	}
	j.ranks[1].hear(0, j.ranks[0].outbox[1])
	seed, err := wire.Marshal(j.ranks[1].outbox[0])
	if err != nil {
		f.Fatal(err)
	}
	f.Add(seed)
	f.Fuzz(func(t *testing.T, data []byte) {
		var marks []mark
		if wire.Unmarshal(data, &marks) != nil {
			return
		}
		p := newJob(2).ranks[0]
		p.hear(1, marks)
		for i := range 40 {
			p.call(World, sum(i%3))
			p.tick()
		}
		p.hear(1, marks)
		if p.fault != nil && p.fault.Message != wire.Printable(p.fault.Message) {
			t.Errorf("%q is not printable", p.fault.Message)
		}
	})
}
