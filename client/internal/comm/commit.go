package comm

import (
	"context"
	"errors"
	"slices"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

// mostFutile is how many epochs in a row may finish nothing, before new connections are no longer thought to help.
const mostFutile = 2

// run makes a collective atomic. Its result is stored aside, then a barrier shows that every node has done so,
// and only then is the caller's buffer written. So after a loss either all survivors hold the result,
// or no input has been overwritten. run reports whether it finished the call in a later epoch than it made it in.
func (e *elastic) run(ctx context.Context, spec *engine.Spec) (bool, error) {
	if spec.Device != nil {
		defer spec.Device.Discard()
	}
	for {
		if err := e.comm.session.failure(); err != nil {
			return false, err
		}
		current := e.comm.current.Load()
		if fault := e.stopped.Load(); fault != nil {
			_ = current.engine.Stop(*fault) // the attempt returns it
		}
		placed, err := e.place(current, spec)
		if err != nil {
			return false, err
		}
		// Only these mean the same for fewer ranks, and leave their input intact when they fail.
		if spec.Kind != plan.AllReduce && spec.Kind != plan.Barrier && spec.Kind != plan.Broadcast {
			if loss := e.loss.Swap(nil); loss != nil {
				return false, loss
			}
		}
		err = e.attempt(ctx, current, &placed)
		if err == nil {
			e.committed++
			e.loss.Store(nil)
			return false, e.conclude(current, spec)
		}
		loss, err := e.survivable(current, err)
		if err != nil {
			return false, err
		}
		e.loss.Store(loss)
		call := e.committed
		next, recoverErr := e.advance(ctx, current, false)
		if recoverErr != nil {
			return false, recoverErr
		}
		if next.layout.Finishes(call) {
			return true, errors.Join(e.conclude(current, spec), current.close())
		}
		if closeErr := current.close(); closeErr != nil {
			return false, closeErr
		}
	}
}

// survivable returns a call's fault if the group can go on after it, and otherwise the error for the caller. The call
// may have failed for a rank that had left, while a mistake such as a mismatch is what has ended the epoch.
func (e *elastic) survivable(current *epoch, err error) (*wire.Fault, error) {
	fault, ok := errors.AsType[*wire.Fault](err)
	if !ok || e.retired.Load() || current.engine.Err() == nil || !isLoss(fault) {
		return nil, err
	}
	if ending := current.engine.View().Faults.Ending(); ending != nil && !isLoss(ending) {
		return nil, ending
	}
	if fault.Cause == wire.LinkBroken && e.committed == 0 && current.layout.Futile >= mostFutile {
		return nil, err
	}
	return fault, nil
}

func isLoss(fault *wire.Fault) bool {
	return slices.Contains([]wire.Cause{wire.RankLost, wire.NodeLost, wire.LinkBroken, wire.Regroup}, fault.Cause)
}

// advance moves to the next epoch. The caller closes the old one.
func (e *elastic) advance(ctx context.Context, old *epoch, admit bool) (*epoch, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(e.waiting, func() { cancel(context.Cause(e.waiting)) })()
	next, err := old.session.recover(ctx, old, admit, 0)
	if err == nil {
		e.comm.current.Store(next)
		e.committed = 0
	}
	return next, err
}

func (e *elastic) attempt(ctx context.Context, current *epoch, spec *engine.Spec) error {
	if err := prepare(ctx, current, spec); err != nil {
		return err
	}
	if !current.engine.MarkHeld(e.committed + 1) {
		fault := current.layout.Blame(current.rank, wire.Regroup, "saw another rank give up")
		if known := current.engine.AwaitFault(wire.Faults.First); known != nil {
			fault = *known
		}
		return current.engine.Stop(fault)
	}
	return runOn(ctx, current, &engine.Spec{Kind: plan.Barrier})
}

func prepare(ctx context.Context, current *epoch, spec *engine.Spec) error {
	if spec.Kind == plan.AllReduce {
		if _, err := spec.Check(current.rank, len(current.ids)); err != nil {
			return err
		}
		current.holding.Lock()
		defer current.holding.Unlock()
		held, err := current.held(spec.In.Len())
		if shortage := process.ShortageOf(err); shortage != nil {
			return current.engine.Stop(*current.layout.RanOut(current.rank, "hold the result of an elastic all-reduce", shortage))
		} else if err != nil {
			return err
		}
		spec.Out = buffer.Held(held)
	}
	return runOn(ctx, current, spec)
}

func runOn(ctx context.Context, current *epoch, spec *engine.Spec) error {
	_, err := current.engine.Submit(ctx, spec, engine.Forever).Wait(engine.Forever)
	return err
}

// conclude hands the caller the result of a call that was made in the given epoch.
func (e *elastic) conclude(made *epoch, spec *engine.Spec) error {
	e.contributors.Store(&made.ids)
	if spec.Kind != plan.AllReduce || spec.Out.Len() == 0 {
		return nil
	}
	made.holding.Lock()
	defer made.holding.Unlock()
	result, err := made.held(spec.Out.Len())
	if err != nil {
		return err
	}
	if spec.Device != nil {
		return e.storeOnDevice(made, spec)
	}
	made.engine.CopyHeld(spec.Out.Bytes(), result, spec.DType.Size())
	return nil
}

// storeOnDevice hands a held result to a GPU. The call has been committed, so only the group's timeout ends the wait.
func (e *elastic) storeOnDevice(made *epoch, spec *engine.Spec) error {
	ctx, cancel := context.WithTimeout(context.Background(), made.session.callTimeout())
	defer cancel()
	err := spec.Device.StoreHeld(ctx, spec.Out, made.hold, &made.holdPins)
	if err == nil {
		return nil
	}
	current := e.comm.current.Load()
	fault := current.layout.DeviceFailed(current.rank, spec.Kind, err)
	_ = current.engine.Stop(*fault) // an earlier cause must not hide that the output is missing
	return fault
}
