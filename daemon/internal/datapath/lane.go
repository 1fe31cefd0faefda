package datapath

import (
	"fmt"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/ring"
)

// longestSleep only matters if somebody scribbles on a bell.
const longestSleep = time.Second

// lane takes its share of the steps from the window, and runs them on one thread over its own sockets.
type lane struct {
	*Path
	queue *shm.Lane
	links *links
	pump  *ring.Pump
	// taken counts the queue's entries that have been started, and newest is the last of them.
	taken, newest uint64
	// stuck is set by a step that cannot be run. The steps before it still finish.
	stuck   bool
	step    ring.Step
	sources [][]byte
}

func newLane(path *Path, index int) (*lane, error) {
	links, err := newLinks(path, index)
	if err != nil {
		return nil, err
	}
	return &lane{Path: path, queue: &path.Window.Lanes[index], links: links, pump: ring.NewPump(path.Topology, path.Mark, links),
		sources: make([][]byte, path.Topology.Locals())}, nil
}

func (l *lane) run() {
	// The daemon inherits one task's binding, often to one core. The thread ends with the goroutine.
	runtime.LockOSThread()
	_ = unix.SchedSetaffinity(0, &l.CPUs) // the inherited binding works too
	backoff := shm.Backoff{Home: shm.NewHome(l.Topology, 0, l.CPUs.Count())}
	for l.ctx.Err() == nil {
		if l.advance() {
			backoff.Reset()
		} else if !backoff.Pause() {
			l.sleep()
		}
	}
}

func (l *lane) advance() bool {
	moved := false
	for l.take() {
		moved = true
	}
	if l.pump.Running() == 0 || !l.pump.Advance() {
		return moved
	}
	for {
		step, finished := l.pump.Finished()
		if !finished {
			return true
		}
		l.Window.Results[step%shm.Cells].Done.Store(step + 1)
		l.Window.RankBell.Ring()
	}
}

// sleep waits for the network alone while steps are running, since no step depends on a later one.
func (l *lane) sleep() {
	if l.pump.Running() > 0 {
		l.links.wait(l.pump, longestSleep)
		return
	}
	if armed := l.queue.Bell.Arm(); !l.take() && l.ctx.Err() == nil {
		l.queue.Bell.Sleep(armed, longestSleep)
	}
}

func (l *lane) wake() {
	l.queue.Bell.Ring()
	l.links.interrupt()
}

// take starts the next step, once all local ranks have done their part.
func (l *lane) take() bool {
	entry := l.queue.Steps[l.taken%shm.Cells].Load()
	if entry <= l.newest || l.stuck || l.pump.Running() == shm.Cells || !l.Window.AllPosted(entry-1) {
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
		l.Broken(l.Topology.Self, step.Signature.Seq, err)
		return false
	}
	if step.Plan.Mode == plan.Sliced && !l.Window.AllReduced(step.Number) {
		return false
	}
	_, count := step.Plan.Span(step.Chunk)
	step.Data = l.Window.Board(step.Number, step.Plan.Small(count), slot, count*step.Plan.Pieces*step.Plan.Carried.Size())
	// Adding a few cache lines here costs less than waking a rank to do it.
	if step.Plan.Mode == plan.Flat && count > 0 {
		for local, rank := range l.Window.Ranks {
			l.sources[local] = rank.Cells[step.Number%shm.Cells].Data(count * step.Plan.DType.Size())
		}
		kernel.Fold{In: step.Plan.DType, Out: step.Plan.Carried, Op: step.Plan.Op}.Run(step.Data, nil, l.sources)
	}
	l.pump.Add(step)
	l.taken, l.newest = l.taken+1, entry
	return true
}

// read copies a step out of the window and checks the copy.
func (l *lane) read(step *ring.Step) (slot int, err error) {
	first := &l.Window.Ranks[0].Cells[step.Number%shm.Cells]
	step.Signature, step.Chunk, slot = first.Signature, int(first.Chunk), int(first.Slot)
	for _, rank := range l.Window.Ranks[1:] {
		if other := rank.Cells[step.Number%shm.Cells].Signature; other != step.Signature {
			return 0, fmt.Errorf("%w: one rank called %v, another %v", ring.ErrUnexpectedFrame, step.Signature, other)
		}
	}
	if err := step.Signature.Check(l.Topology.Size()); err != nil {
		return 0, fmt.Errorf("%w: %w", shm.ErrScribbled, err)
	}
	step.Plan.Make(l.Topology, &step.Signature)
	if step.Chunk < 0 || step.Chunk >= step.Plan.Steps || slot >= l.Window.Slots {
		return 0, shm.ErrScribbled
	}
	return slot, nil
}
