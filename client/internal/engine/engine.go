// Package engine is one rank's side of the data path, for one epoch of one group.
//
// Calls wait in a queue, and one goroutine at a time drives them: a caller that is waiting anyway, or
// else a background goroutine. Everything not marked otherwise belongs to that driver.
package engine

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// ErrClosed is the error of calls on a group that this rank has closed.
var ErrClosed = errors.New("the communicator is closed")

// Config is what an engine needs from the daemon and the user.
type Config struct {
	Epoch *wire.Epoch
	// Window may be closed once New has returned.
	Window *os.File
	Heap   *Heap
	Flags  plan.Flags
	// Timeout holds a time.Duration, which may change while calls wait.
	Timeout *atomic.Int64
	// Raise tells the daemon of a fault.
	Raise func(wire.Fault)
	// PeerPath asks for all-reduces between the node's GPUs. Log hears which path they take.
	PeerPath bool
	Log      *slog.Logger
}

// Engine runs a rank's calls. Its methods may be called from any goroutine.
type Engine struct {
	layout      *wire.Layout
	topology    *plan.Topology
	rank, local int
	oneNode     bool
	flags       plan.Flags
	timeout     *atomic.Int64
	raise       func(wire.Fault)
	window      *shm.Window
	self        *shm.Rank
	heap        *Heap
	// tracer is nil unless the job is traced. Then every call takes the pipeline, and none may be quick.
	tracer     *tracer
	mayBeQuick bool

	// attention tells the driver that something under mu has changed.
	attention atomic.Bool
	// work wakes the background goroutine and viewed a driver that waits for a fault's explanation.
	work, viewed chan struct{}

	mu sync.Mutex
	// changed is signalled when a call ends and when the driver leaves.
	changed  sync.Cond
	driving  bool
	incoming []*call
	spare    []*call
	latest   *wire.View
	// stop is a fault raised from outside the driver.
	stop    *wire.Fault
	closed  bool
	failure error

	view  *wire.View
	limit uint64
	pipeline
	post       post
	backoff    shm.Backoff
	lastPatrol time.Duration
	devices    devices
	peer       peerPath
}

// New maps the window and starts the background goroutine.
func New(config Config) (*Engine, error) {
	layout, rank := &config.Epoch.Layout, config.Epoch.Rank
	if rank < 0 || rank >= len(layout.Members) {
		return nil, errors.New("the daemon gave this process a rank outside its group")
	}
	topology, err := layout.Topology(layout.Members[rank].Node)
	if err != nil {
		return nil, err
	}
	window, err := shm.OpenWindow(config.Window, topology)
	if err != nil {
		return nil, err
	}
	e := &Engine{layout: layout, topology: topology, rank: rank, local: topology.LocalOf[rank], oneNode: topology.Nodes() == 1,
		flags: config.Flags, timeout: config.Timeout, raise: config.Raise, window: window, heap: config.Heap,
		work: make(chan struct{}, 1), viewed: make(chan struct{}, 1), latest: &wire.View{}, limit: math.MaxUint64}
	e.changed.L, e.view, e.self = &e.mu, e.latest, window.Ranks[e.local]
	// Between nodes every wait involves the daemon, which has no core of its own.
	e.backoff.OwnCore = e.oneNode && topology.Locals() <= config.Epoch.Cores
	e.backoff.Home = shm.NewHome(topology, e.local, config.Epoch.Cores)
	e.tracer = newTracer(window, e.local)
	e.mayBeQuick = e.oneNode && e.tracer == nil
	e.slotFree, e.sources = make([]uint64, window.Slots), make([][]byte, len(window.Ranks))
	e.post.open(window, e.local)
	e.devices.ports.Host, e.devices.log, e.peer.wanted = window.Memory(), config.Log, config.PeerPath
	go func() {
		for range e.work {
			e.drive(nil, Forever)
			e.handOver()
		}
	}()
	return e, nil
}

// Patience is how long a caller drives its own call before it leaves it to the background.
const (
	Async   time.Duration = 0
	Forever time.Duration = math.MaxInt64
)

// Submit queues a call. Calls start in the order that they are submitted.
func (e *Engine) Submit(ctx context.Context, spec *Spec, patience time.Duration) Request {
	count, err := spec.Check(e.rank, e.topology.Size())
	if err != nil {
		return Failed(err)
	}
	e.mu.Lock()
	if err := e.failure; err != nil {
		e.mu.Unlock()
		return Failed(err)
	}
	if e.mayBeQuick && !e.driving && patience != Async && e.quick(ctx, spec, count, patience) {
		e.mu.Unlock()
		return Request{}
	}
	var c *call
	if last := len(e.spare) - 1; last >= 0 {
		c, e.spare = e.spare[last], e.spare[:last]
	} else {
		c = e.newCall()
	}
	c.Spec, c.ctx, c.signature.Count = *spec, ctx, uint64(count)
	request := Request{engine: e, call: c, generation: c.generation}
	if e.driving || patience == Async {
		e.incoming = append(e.incoming, c)
		e.rouse()
		e.mu.Unlock()
		return request
	}
	e.driving = true
	e.mu.Unlock()

	e.accept(c)
	succeeded := e.drive(&request, patience)
	e.handOver()
	if succeeded {
		return Request{}
	}
	return request
}

// rouse gets a driver to look at what is under mu, which the caller holds.
func (e *Engine) rouse() {
	if e.attention.Swap(true) && e.driving {
		return
	}
	if e.driving {
		e.window.RankBell.Ring()
	} else if !e.closed {
		e.driving = true
		e.work <- struct{}{}
	}
}

// handOver ends a turn as the driver.
func (e *Engine) handOver() {
	e.mu.Lock()
	if e.busy() || e.attention.Load() {
		e.work <- struct{}{}
	} else if e.driving = false; e.closed {
		e.changed.Broadcast()
	}
	e.mu.Unlock()
}

func (e *Engine) finish(c *call, err error) {
	e.mu.Lock()
	if c.err = err; err == nil {
		c.generation++
		e.recycle(c)
		c.Spec, c.ctx, c.issued, c.released, c.waited = Spec{}, nil, 0, 0, 0
		c.port, c.patrolled = nil, false
		clear(c.inParts)
		clear(c.outParts)
	}
	e.changed.Broadcast()
	e.mu.Unlock()
}

// Update passes on the daemon's news.
func (e *Engine) Update(view *wire.View) {
	e.mu.Lock()
	e.latest = view
	e.rouse()
	e.mu.Unlock()
	select {
	case e.viewed <- struct{}{}:
	default:
	}
}

// View returns the latest news.
func (e *Engine) View() *wire.View {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.latest
}

// TendMail empties the mailboxes of a rank that is busy elsewhere, so that the daemon's relay can go on.
func (e *Engine) TendMail() {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.failure == nil && !e.driving && !e.post.inboxes[e.topology.Locals()].Empty() {
		e.rouse()
	}
}

// Stop ends the epoch for everyone, unless it has failed here already. Once no call is pending it returns
// the error that later calls get.
func (e *Engine) Stop(fault wire.Fault) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.failure == nil {
		e.stop = &fault
		e.rouse()
	}
	for e.failure == nil {
		e.changed.Wait()
	}
	return e.failure
}

// MarkHeld publishes for how many elastic calls this rank has put its part of the result by. It reports
// whether the daemon is sure to see that: it may have looked already if a local rank has given up.
func (e *Engine) MarkHeld(calls uint64) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return false
	}
	e.self.Held.Store(calls)
	return !slices.ContainsFunc(e.window.Ranks, func(rank *shm.Rank) bool { return rank.Withdrawn.Load() != 0 })
}

// Close fails the pending calls and unmaps the window.
func (e *Engine) Close() error {
	e.mu.Lock()
	if e.closed {
		e.mu.Unlock()
		return nil
	}
	e.rouse()
	for e.closed = true; e.driving; {
		e.changed.Wait()
	}
	close(e.work)
	e.mu.Unlock()
	e.borrowed.release()
	return e.closeWindow()
}

// Err returns what has ended the epoch on this rank, or nil.
func (e *Engine) Err() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.failure
}
