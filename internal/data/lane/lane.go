// Package lane takes a share of an epoch's steps from the window, and runs them over links to the other nodes.
package lane

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"sync/atomic"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
	"github.com/ringd/ringd/ring"
)

// Lane belongs to one goroutine at a time, except for Limit. Its network also hears of a window that is damaged,
// or whose ranks disagree, as of this node.
type Lane struct {
	// Memory, if set, says where a step works in place of the board, if anywhere.
	Memory func(step uint64) ring.Memory

	window   *shm.Window
	topology *plan.Topology
	queue    *shm.Lane
	network  ring.Network
	pump     *ring.Pump
	// limit is the first call that the lane leaves alone.
	limit atomic.Uint64
	// taken counts the queue's entries that have been started, and newest is the last of them.
	taken, newest uint64
	// stuck is set by a step that cannot be run. The steps before it still finish.
	stuck   bool
	step    ring.Step
	sources [][]byte
	carries carries
}

// New returns the lane with an index. mark stands for the group and the epoch in frames.
func New(window *shm.Window, topology *plan.Topology, index int, mark uint64, network ring.Network) *Lane {
	l := &Lane{window: window, topology: topology, queue: &window.Lanes[index], network: network,
		pump: ring.NewPump(topology, mark, network), step: ring.Step{Lend: true}, sources: make([][]byte, topology.Locals()), carries: carries{}}
	l.limit.Store(math.MaxUint64)
	return l
}

// Limit stops the lane from starting the calls from seq on. It never rises.
func (l *Lane) Limit(seq uint64) { l.limit.Store(min(seq, l.limit.Load())) }

// Spent reports whether all calls before the limit have finished.
func (l *Lane) Spent() bool {
	return slices.ContainsFunc(l.window.Ranks, func(rank *shm.Rank) bool { return rank.Finished.Load() >= l.limit.Load() })
}

// Advance moves what can be moved without blocking, and reports whether anything did.
func (l *Lane) Advance() bool {
	moved := false
	for l.take() {
		moved = true
	}
	if l.pump.Running() == 0 || !l.pump.Advance() {
		return moved
	}
	shm.Publish(&l.queue.Moves.Uint64, l.queue.Moves.Load()+1)
	for {
		step, finished := l.pump.Finished()
		if !finished {
			return true
		}
		l.window.Results[step%shm.Cells].Done.Store(step + 1)
		l.window.RankBell.Ring(shm.Everyone)
	}
}

// Fault describes an error that a lane has given its network.
func Fault(id wire.LinkID, seq uint64, err error) wire.LinkFault {
	fault := wire.LinkFault{ID: id, Seq: seq, Cause: wire.LinkBroken, How: err.Error()}
	if errors.Is(err, shm.ErrScribbled) {
		fault.Cause = wire.Corrupt
	} else if errors.Is(err, ring.ErrUnexpectedFrame) {
		fault.Cause = wire.Mismatch
	} else if shortage := process.ShortageOf(err); shortage != nil {
		fault.Cause, fault.How = wire.Exhausted, shortage.Error()
	}
	return fault
}

// take starts the next step, once all local ranks have done their part.
func (l *Lane) take() bool {
	entry := l.queue.Steps[l.taken%shm.Cells].Load()
	if entry <= l.newest || l.stuck || l.pump.Running() == shm.Cells || !l.window.AllPosted(entry-1, shm.Nobody) {
		return false
	}
	step := &l.step
	step.Number = entry - 1
	slot, err := l.read(step)
	if step.Signature.Seq >= l.limit.Load() && err == nil {
		return false
	}
	if err != nil {
		l.stuck = true
		l.network.Broken(l.topology.Self, step.Signature.Seq, err)
		return false
	}
	if step.Plan.Mode == plan.Sliced && !l.window.AllReduced(step.Number, shm.Nobody) {
		return false
	}
	_, count := step.Plan.Span(step.Chunk)
	step.Data = l.window.Board(step.Number, step.Plan.Small(count), slot, count*step.Plan.Pieces*step.Plan.Carried.Size())
	// Adding a few cache lines here costs less than waking a rank to do it.
	if step.Plan.Mode == plan.Flat && count > 0 {
		for local, rank := range l.window.Ranks {
			l.sources[local] = rank.Cells[step.Number%shm.Cells].Data(count * step.Plan.DType.Size())
		}
		kernel.Fold{In: step.Plan.DType, Out: step.Plan.Carried, Op: step.Plan.Op}.Run(step.Data, nil, l.sources)
	}
	if l.Memory != nil {
		step.Memory = l.Memory(step.Number)
	}
	step.Carry = nil
	if step.Plan.Rounding == kernel.ToInt8 {
		step.Carry = l.carries.find(l.window.Ranks[0].Cells[step.Number%shm.Cells].Buffer, step.Signature, step.Chunk)
	}
	if saved := l.pump.Add(step); saved > 0 {
		l.window.Rounded.Add(uint64(saved))
	}
	l.taken, l.newest = l.taken+1, entry
	return true
}

// read copies a step out of the window and checks the copy.
func (l *Lane) read(step *ring.Step) (slot int, err error) {
	first := &l.window.Ranks[0].Cells[step.Number%shm.Cells]
	step.Signature, step.Chunk, slot = first.Signature, int(first.Chunk), int(first.Slot)
	for _, rank := range l.window.Ranks[1:] {
		if other := rank.Cells[step.Number%shm.Cells].Signature; other != step.Signature {
			return 0, fmt.Errorf("%w: one rank called %v, another %v", ring.ErrUnexpectedFrame, step.Signature, other)
		}
	}
	if err := step.Signature.Check(l.topology.Size()); err != nil {
		return 0, fmt.Errorf("%w: %w", shm.ErrScribbled, err)
	}
	step.Plan.Make(l.topology, &step.Signature)
	if step.Chunk < 0 || step.Chunk >= step.Plan.Steps || slot >= l.window.Slots {
		return 0, shm.ErrScribbled
	}
	return slot, nil
}
