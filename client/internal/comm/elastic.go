package comm

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

// elastic runs a group's collectives one at a time, so that a node never holds more than one result.
type elastic struct {
	comm         *Comm
	contributors atomic.Pointer[[]int]
	// loss is the fault that ended the previous epoch. It is kept until this epoch's first collective has ended, since
	// some ranks had begun that call before the loss. If they cannot repeat it, it must fail for the others too.
	// Until then, sends and receives fail as well.
	loss atomic.Pointer[wire.Fault]
	// stopped is this rank's own reason to end the group. If a loss ends the epoch first, it ends the next.
	stopped atomic.Pointer[wire.Fault]
	// waiting ends when a call gives up waiting for its turn. That also ends the recovery of the call that has the turn.
	waiting context.Context
	giveUp  context.CancelCauseFunc

	// turn is held by whoever runs a call, and guards committed.
	turn sync.Mutex
	// committed counts the calls that this rank has finished in the present epoch.
	committed uint64
	// newcomer is set until this rank's first Admit.
	newcomer atomic.Bool
	retired  atomic.Bool

	mu sync.Mutex
	// last is the newest call that was left to a goroutine.
	last *task
}

func newElastic(c *Comm, first *epoch) *elastic {
	e := &elastic{comm: c}
	e.waiting, e.giveUp = context.WithCancelCause(context.Background())
	e.newcomer.Store(first.layout.Epoch > 0)
	e.contributors.Store(&first.ids)
	return e
}

func (e *elastic) submit(ctx context.Context, spec *engine.Spec, patience time.Duration) Request {
	if e.newcomer.Load() {
		return Failed(errs.Invalid(spec.Kind, "this rank has joined a running group, so its first call must be admit"))
	}
	if spec.Kind >= plan.Send {
		if loss := e.loss.Load(); loss != nil {
			return Failed(loss)
		}
		current := e.comm.current.Load()
		placed, err := e.place(current, spec)
		if err != nil {
			return Failed(err)
		}
		return Request{plain: current.engine.Submit(ctx, &placed, patience)}
	}
	if patience == engine.Forever {
		e.takeTurn(ctx)
		defer e.turn.Unlock()
		_, err := e.run(ctx, spec)
		return Failed(err)
	}
	call, copied := &task{done: make(chan struct{})}, *spec
	e.mu.Lock()
	before := e.last
	e.last = call
	e.mu.Unlock()
	go func() {
		e.follow(ctx, before)
		defer e.turn.Unlock()
		_, call.err = e.run(ctx, &copied)
		call.contributors = *e.contributors.Load()
		close(call.done)
	}()
	return Request{task: call}
}

// follow takes the turn after an earlier call. If ctx ends first, that call fails too.
func (e *elastic) follow(ctx context.Context, earlier *task) {
	if (earlier == nil || earlier.ended()) && e.turn.TryLock() {
		return
	}
	defer context.AfterFunc(ctx, func() {
		fault := e.comm.current.Load().engine.GaveUp("a call that was waiting for its turn", ctx.Err())
		e.stop(fault)
		e.giveUp(&fault)
	})()
	if earlier != nil {
		<-earlier.done
	}
	e.turn.Lock()
}

// takeTurn waits for the calls that were submitted earlier.
func (e *elastic) takeTurn(ctx context.Context) {
	e.mu.Lock()
	last := e.last
	e.mu.Unlock()
	e.follow(ctx, last)
}

func (e *elastic) stop(fault wire.Fault) {
	e.stopped.CompareAndSwap(nil, &fault)
	_ = e.comm.current.Load().engine.Stop(fault) // the calls return it
}

// abort also queues a barrier, which never finishes. If a loss has ended the epoch first, that call recovers, and
// raises the abort again in the next epoch.
func (e *elastic) abort(fault wire.Fault) {
	e.stop(fault)
	e.submit(context.Background(), &engine.Spec{Kind: plan.Barrier}, engine.Async)
}

// retire fails the pending calls. They no longer recover by themselves, except to deliver an abort.
func (e *elastic) retire(ctx context.Context) {
	if e.stopped.Load() == nil {
		e.retired.Store(true)
		current := e.comm.current.Load()
		_ = current.engine.Stop(current.layout.Blame(current.rank, wire.Regroup, recovering)) // the calls return it
	}
	e.takeTurn(ctx)
	defer e.turn.Unlock()
	e.retired.Store(true)
}

// place turns a call's root or peer from an id into a rank of the epoch.
func (e *elastic) place(current *epoch, spec *engine.Spec) (engine.Spec, error) {
	placed := *spec
	if (!spec.Kind.Rooted() && spec.Kind < plan.Send) || (spec.Kind == plan.Receive && spec.Root == engine.AnySource) {
		return placed, nil
	}
	if spec.Root < 0 || spec.Root >= current.layout.Size {
		return placed, errs.Invalid(spec.Kind, "there is no rank %d in a group of %d", spec.Root, current.layout.Size)
	}
	placed.Root = e.comm.index(current, spec.Root)
	if placed.Root < 0 {
		return placed, &wire.Fault{Cause: wire.RankLost, Ranks: []int{spec.Root},
			Message: spec.Kind.String() + " needs " + wire.RankList([]int{spec.Root}) + ", which has been lost"}
	}
	return placed, nil
}
