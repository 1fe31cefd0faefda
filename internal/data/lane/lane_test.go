package lane

import (
	"errors"
	"testing"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/testbed/fixture"
	"github.com/ringd/ringd/ring"
)

// noNetwork has no links, and keeps what it is told.
type noNetwork struct{ broken []error }

func (*noNetwork) Link(int) ring.Link                  { return nil }
func (f *noNetwork) Broken(_ int, _ uint64, err error) { f.broken = append(f.broken, err) }

// newLane is on a node of two ranks, whose first step is listed.
func newLane(t testing.TB) (*Lane, *noNetwork) {
	topology, network := fixture.Topology(t, fixture.Layout(2, 1), 0), new(noNetwork)
	window, _ := fixture.Window(t, topology)
	window.Lanes[0].Steps[0].Store(1)
	return New(window, topology, 0, 1, network), network
}

func (l *Lane) post(local int, signature plan.Signature) *shm.Cell {
	cell := &l.window.Ranks[local].Cells[0]
	cell.Signature = signature
	cell.Stamp.Store(1)
	return cell
}

func sum(count uint64) plan.Signature {
	return plan.Signature{Kind: plan.AllReduce, DType: kernel.Uint8, Op: kernel.Sum, Count: count}
}

func TestASmallStepStartsOnceAllHavePostedAndIsSummedHere(t *testing.T) {
	l, _ := newLane(t)
	l.post(0, sum(1)).Data(1)[0] = 3
	if l.Advance() {
		t.Fatal("it started without the second rank")
	}
	l.post(1, sum(1)).Data(1)[0] = 4
	if !l.Advance() || l.window.Board(0, true, 0, 1)[0] != 7 {
		t.Fatal("it has not summed the node's chunks")
	}
}

func TestASlicedStepAlsoWaitsForEverySlice(t *testing.T) {
	l, _ := newLane(t)
	l.post(0, sum(1<<20))
	l.post(1, sum(1<<20))
	for _, rank := range l.window.Ranks {
		if l.Advance() {
			t.Fatal("it started early")
		}
		rank.Reduced.Store(1)
	}
	if !l.Advance() {
		t.Fatal("it has not started")
	}
}

func TestNoStepStartsAtTheLimitOrWithoutAgreement(t *testing.T) {
	l, network := newLane(t)
	l.post(0, sum(1))
	l.post(1, sum(1))
	l.Limit(0)
	l.Limit(5)
	if l.Advance() || network.broken != nil {
		t.Fatalf("it passed its limit, or reported %v", network.broken)
	}
	l.post(1, sum(2))
	if first, again := l.Advance(), l.Advance(); first || again || len(network.broken) != 1 || !errors.Is(network.broken[0], ring.ErrUnexpectedFrame) {
		t.Fatalf("it reported %v", network.broken)
	}
}

func TestASlotOutsideTheWindowIsRefused(t *testing.T) {
	l, network := newLane(t)
	for local, rank := range l.window.Ranks {
		l.post(local, sum(1<<16)).Slot = uint16(l.window.Slots)
		rank.Reduced.Store(1)
	}
	if l.Advance() || len(network.broken) != 1 || !errors.Is(network.broken[0], shm.ErrScribbled) {
		t.Fatalf("it reported %v", network.broken)
	}
}

// The ranks agree on a step, whatever it says. The lane runs it within the window, or refuses it.
func FuzzStep(f *testing.F) {
	for kind := plan.AllReduce; kind < plan.Send; kind++ {
		f.Add(uint8(kind), uint8(kernel.Float16), uint8(kernel.Avg), uint8(0), uint64(100), int32(0), uint64(0), uint16(0))
		f.Add(uint8(kind), uint8(kernel.Float32), uint8(kernel.Sum), uint8(1), uint64(1<<30), int32(2), uint64(1), uint16(3))
	}
	f.Fuzz(func(t *testing.T, kind, dtype, op, flags uint8, count uint64, root int32, chunk uint64, slot uint16) {
		l, network := newLane(t)
		for local, rank := range l.window.Ranks {
			cell := l.post(local, plan.Signature{Count: count, Root: root, Kind: plan.Kind(kind), DType: kernel.DType(dtype), Op: kernel.Op(op), Flags: plan.Flags(flags)})
			cell.Chunk, cell.Slot = uint32(chunk), slot
			rank.Reduced.Store(1)
		}
		if l.Advance() == (network.broken != nil) {
			t.Fatalf("the step was neither run nor refused")
		}
	})
}
