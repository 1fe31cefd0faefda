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
	"sync"
	"sync/atomic"
	"time"

	"github.com/ringd/ringd/client/internal/heap"
	"github.com/ringd/ringd/client/internal/mail"
	"github.com/ringd/ringd/client/internal/queue"
	"github.com/ringd/ringd/internal/data/link"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// Config is what an engine needs from the daemon and the user.
type Config struct {
	Epoch *wire.Epoch
	// Window may be closed once New has returned.
	Window *os.File
	Heap   *heap.Heap
	Flags  plan.Flags
	// Timeout holds a time.Duration, which may change while calls wait.
	Timeout *atomic.Int64
	// Raise tells the daemon of a fault.
	Raise func(wire.Fault)
	// NotFinite hears of a sum whose input has a NaN or an infinity.
	NotFinite func(plan.Signature)
	// Keeper is the daemon too, as the lender of links.
	Keeper link.Keeper
	// PeerPath and Log become the Member's.
	PeerPath bool
	Log      *slog.Logger
}

// Engine runs a rank's calls. Its methods may be called from any goroutine.
type Engine struct {
	Member
	flags   plan.Flags
	timeout *atomic.Int64
	raise   func(wire.Fault)
	// NotFinite is that of the Config.
	NotFinite func(plan.Signature)

	// sites holds the Site of the recent collectives, by number, for any goroutine.
	sites [shm.History]atomic.Pointer[string]
	// attention tells the driver that something under mu has changed.
	attention atomic.Bool
	// work wakes the background goroutine. viewed wakes a driver that waits for a fault's explanation, and woken one
	// that the lookout polls for.
	work, viewed, woken chan struct{}

	// mu guards the fields down to failure.
	mu sync.Mutex
	// changed is signalled when a call ends and when the driver leaves.
	changed sync.Cond
	driving bool
	// parked says that there is work with no driver. The first caller to wait takes it, or else the timer, which runs if timed.
	// parkedAnew says that the timer was started for earlier work.
	parked, timed, parkedAnew bool
	timer                     *time.Timer
	incoming                  []*Call
	spare                     []*Call
	ahead                     ahead
	latest                    *wire.View
	// awaited is what a caller has last found unfinished. waiters counts the callers that are blocked, and asked says
	// that one has looked since the driver last slept.
	awaited Request
	waiters int
	asked   bool
	// stop is a fault raised from outside the driver.
	stop   *wire.Fault
	closed bool
	// uncompared counts the watched calls that have not ended.
	uncompared Uncompared
	// Only the driver writes failure, so it may read it without the lock.
	failure error

	// view is the driver's copy of latest, and limit the first collective that it stops.
	view     *wire.View
	limit    uint64
	accepted []*Call
	pipeline
	// messages holds the unfinished sends and receives.
	messages queue.List[*Call]
	network
	backoff   shm.Backoff
	ownCore   bool
	lastCheck time.Duration
	// lastMoves is how far the oldest collective had got at that check.
	lastMoves uint64
	// unscanned is the time that the checks have counted since they last looked at all calls.
	unscanned time.Duration
	// comparesBehind says that the engine compares watched calls after their launch. The program does not wait for that.
	comparesBehind bool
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
	if topology.Nodes() > 1 && len(config.Epoch.Drivers) != topology.Lanes {
		return nil, errors.New("the daemon has not said who runs each lane")
	}
	window, err := shm.OpenWindow(config.Window, topology)
	if err != nil {
		return nil, err
	}
	local, links := topology.LocalOf[rank], link.NewSet(config.Keeper, &window.Packed.Uint64)
	if topology.Locals() > 1 {
		window.Claim(local)
	}
	e := &Engine{flags: config.Flags, timeout: config.Timeout, raise: config.Raise, NotFinite: config.NotFinite, work: make(chan struct{}, 1),
		viewed: make(chan struct{}, 1), woken: make(chan struct{}, 1), latest: &wire.View{}, limit: math.MaxUint64}
	e.Member = Member{Layout: layout, Topology: topology, Window: window, Self: window.Ranks[local], Rank: rank, Local: local,
		OneNode: topology.Nodes() == 1, PeerPath: config.PeerPath, Log: config.Log, View: e.latestView,
		post: mail.New(layout, topology, rank, window, links), borrower: heap.Borrower{Heap: config.Heap}, sources: make([][]byte, topology.Locals())}
	e.changed.L, e.view, e.slotFree = &e.mu, e.latest, make([]uint64, window.Slots)
	e.openNetwork(links, config.Epoch)
	e.timer = time.AfterFunc(Forever, e.takeOver)
	if window.Traced.Load() != 0 {
		e.spans = window.Spans(local)
	}
	e.ownCore = config.Epoch.Sharers <= config.Epoch.Cores
	e.backoff.Crowded = !e.ownCore && topology.Locals() > 1
	e.haveCore(e.ownCore)
	e.backoff.Home = shm.NewHome(config.Epoch.Place, config.Epoch.Sharers, config.Epoch.Cores)
	go func() {
		for range e.work {
			// The caller goes on computing, so the core is not this goroutine's own.
			e.haveCore(false)
			background.Add(1)
			e.drive(nil, Forever)
			background.Add(-1)
			e.haveCore(e.ownCore)
			e.handOver()
		}
	}()
	return e, nil
}

func (e *Engine) haveCore(isOwn bool) { e.backoff.OwnCore, e.links.HasCore = isOwn, isOwn }

// takeOverWithin is how long work is left for a caller that may be about to wait for it.
const takeOverWithin = time.Millisecond

// Patience is how long a caller drives its own call before it leaves it to the background.
const (
	Async   time.Duration = 0
	Forever time.Duration = math.MaxInt64
)

// Submit queues a call. Calls start in the order that they are submitted.
func (e *Engine) Submit(ctx context.Context, spec *Spec, patience time.Duration) Request {
	count, err := spec.Check(e.Rank, e.Topology.Size())
	if err != nil {
		return Failed(err)
	}
	e.mu.Lock()
	if err := e.failure; err != nil {
		e.mu.Unlock()
		return Failed(err)
	}
	short := e.mayBeShort(ctx, spec, count)
	if short && patience != Async && e.runShort(spec, count, patience) {
		e.mu.Unlock()
		return Request{}
	}
	var c *Call
	if last := len(e.spare) - 1; last >= 0 {
		c, e.spare = e.spare[last], e.spare[:last]
	} else {
		c = &Call{Member: &e.Member}
	}
	c.Spec, c.ctx, c.Signature.Count = *spec, ctx, uint64(count)
	if e.spans != nil {
		c.submitted = shm.NodeClock()
	}
	request := Request{engine: e, call: c, uses: c.uses}
	if short && patience == Async && !spec.listed() && e.postAhead(c) {
		e.mu.Unlock()
		return request
	}
	e.uncompared.add(spec, 1)
	if e.driving || len(e.incoming) > 0 || (patience == Async && c.Kind < plan.Send) || !e.collectAhead(0, Async) {
		e.wakeDriverLocked()
		e.incoming = append(e.incoming, c)
		e.mu.Unlock()
		return request
	}
	e.driving, e.parked = true, false
	e.mu.Unlock()

	e.accept(c)
	if patience == Async {
		if e.advance() {
			e.advance() // the first turn may have found that a send's data is wanted
		}
		e.park()
		return request
	}
	succeeded := e.drive(&request, patience)
	e.handOver()
	if succeeded {
		return Request{}
	}
	return request
}

// wakeDriverLocked gets a driver to look at what is under mu.
func (e *Engine) wakeDriverLocked() {
	for ; e.ahead.calls.Len() > 0; e.ahead.calls.Pop() {
		e.incoming = append(e.incoming, e.ahead.calls.All()[0])
	}
	if e.attention.Swap(true) && e.driving {
		return
	}
	if e.driving {
		e.Window.RankBell.Ring(shm.Sleeper(e.Local))
		e.links.Interrupt()
		signal(e.woken)
	} else if !e.closed {
		e.driving, e.parked = true, false
		e.work <- struct{}{}
	}
}

// handOver ends a turn as the driver.
func (e *Engine) handOver() {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.busy() || e.attention.Load() {
		e.work <- struct{}{}
		return
	}
	e.driving = false
	if e.closed {
		e.changed.Broadcast()
	}
}

// park is handOver for a send or receive. Its caller usually waits next, and so saves two hand-overs between threads.
func (e *Engine) park() {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.attention.Load() {
		e.work <- struct{}{}
		return
	}
	e.driving, e.parked, e.parkedAnew = false, e.busy(), e.timed
	if e.parked {
		e.startTimerLocked()
	}
}

func (e *Engine) startTimerLocked() {
	if !e.timed {
		e.timed = true
		e.timer.Reset(takeOverWithin)
	}
}

// takeOver gives the background what nobody has waited for.
func (e *Engine) takeOver() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.timed = false
	if e.parked && e.parkedAnew {
		e.parkedAnew = false
		e.startTimerLocked()
	} else if e.parked || len(e.incoming) > 0 || !e.collectAhead(0, Async) {
		e.wakeDriverLocked()
	}
}

func (e *Engine) succeed(c *Call) {
	c.trace(0)
	e.mu.Lock()
	e.uncompared.add(&c.Spec, -1)
	c.reset()
	e.recycle(c)
	e.changed.Broadcast()
	e.mu.Unlock()
}

// recycle shows a call's requests that it has succeeded, and keeps it for reuse. It needs the lock.
func (e *Engine) recycle(c *Call) {
	c.Spec, c.ctx = Spec{}, nil
	c.uses++
	e.spare = append(e.spare, c)
}

// Update passes on the daemon's news.
func (e *Engine) Update(view *wire.View) {
	e.mu.Lock()
	e.latest = view
	e.wakeDriverLocked()
	e.mu.Unlock()
	signal(e.viewed)
}

func (e *Engine) latestView() *wire.View {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.latest
}

// Lend passes on the daemon's news of a link, and takes over its socket.
func (e *Engine) Lend(news wire.LinkNews, socket *os.File) {
	link.AwaitTending()
	e.links.Give(news, socket)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.wakeDriverLocked()
}

// Stop ends the epoch for everyone, unless it has failed here already. Once no call is pending it returns
// the error that later calls get.
func (e *Engine) Stop(fault wire.Fault) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.failure == nil {
		e.stop = &fault
		e.wakeDriverLocked()
	} else if ending := e.latest.Faults.Ending(); ending != nil && ending.Cause == wire.Timeout && fault.Cause == wire.Aborted && !e.closed {
		// An abort after a timeout stops no further call. It only tells the others that this rank gives up.
		fault.From = ending.From
		e.raise(fault)
	}
	for e.failure == nil {
		e.changed.Wait()
	}
	return e.failure
}

// Close fails the pending calls and unmaps the window.
func (e *Engine) Close() error {
	e.mu.Lock()
	if e.closed {
		e.mu.Unlock()
		return nil
	}
	e.wakeDriverLocked()
	e.closed = true
	for e.driving {
		e.changed.Wait()
	}
	close(e.work)
	e.timer.Stop()
	e.mu.Unlock()
	e.borrower.Release()
	e.links.Close()
	return Unmap(e.Pins, e.Window.Close)
}

// Err returns what has ended the epoch on this rank, or nil.
func (e *Engine) Err() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.failure
}
