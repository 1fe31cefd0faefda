package watch

import (
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

const (
	tickEvery = 100 * time.Millisecond
	// stuckAfter gives a backend time to fail a call by itself, which lets the program deal with that.
	stuckAfter = 2 * time.Second
)

// watcher holds all that this process watches.
type watcher struct {
	// calls counts those that the program has launched.
	calls atomic.Uint64
	// launchedMismatch is a mismatch that has reached a backend, so that any result may be wrong. No recovery undoes it.
	launchedMismatch atomic.Pointer[wire.Fault]
	hasSaidUnwatched atomic.Bool

	// mu guards the rest, and is never taken while an order's is held.
	mu sync.Mutex
	// orders is oldest first, so the first is that of the whole job.
	orders   []*Order
	settings settings.Settings
	ticking  bool
}

var self watcher

// LaunchedMismatch returns the mismatch that has reached one of this process's backends, or nil.
func LaunchedMismatch() error {
	if fault := self.launchedMismatch.Load(); fault != nil {
		return fault
	}
	return nil
}

// MustFail reports whether a process that is exiting must do so with code 1, and then logs why.
func MustFail() bool {
	fault := self.launchedMismatch.Load()
	if fault != nil {
		self.say("its results may be wrong", fault)
	}
	return fault != nil
}

func (w *watcher) say(why string, fault *wire.Fault) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.settings.Logger(process.Stderr).Error(fmt.Sprintf("ringd ends this rank with code 1, since %s. The fault was: %s", why, fault.Message))
}

func (w *watcher) add(o *Order) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.orders, w.settings = append(w.orders, o), o.comm.Settings()
	if !w.ticking {
		w.ticking = true
		go w.run(w.settings)
	}
}

func (w *watcher) remove(o *Order) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.orders = slices.DeleteFunc(w.orders, func(other *Order) bool { return other == o })
}

// open returns the orders to tick, and whether to go on at all.
func (w *watcher) open() ([]*Order, bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.ticking = len(w.orders) > 0 || w.launchedMismatch.Load() != nil
	return slices.Clone(w.orders), w.ticking
}

// run needs nothing of the program, which may be stuck with Python's lock. It counts ticks, so a suspended job loses no time.
func (w *watcher) run(s settings.Settings) {
	countdown := countdown{patience: s.DeadAfter, limit: s.Timeout}
	var saves process.Saves
	hasToldOthers := false
	for orders, goOn := w.open(); goOn; orders, goOn = w.open() {
		time.Sleep(tickEvery)
		for _, o := range orders {
			o.tick()
		}
		if fault := w.launchedMismatch.Load(); fault != nil && !hasToldOthers {
			hasToldOthers = true
			for _, o := range orders {
				o.abort(fault)
			}
		}
		fault, isStuck := w.loss(orders)
		if fault == nil {
			saves = process.Saves{}
		} else {
			saves.Look(process.Family(os.Getpid()), process.SinceBoot(), true)
		}
		if why := countdown.tick(fault != nil, isStuck, saves.Saving() != ""); why != "" {
			w.say(why, fault)
			os.Exit(1)
		}
	}
}

// loss returns the fault for which the job is lost, if it is, and whether a backend holds the program up.
func (w *watcher) loss(orders []*Order) (fault *wire.Fault, isStuck bool) {
	fault = w.launchedMismatch.Load()
	hasShrunk := len(orders) > 0 && len(orders[0].view().Left) > 0
	hasCrashed := slices.ContainsFunc(orders, (*Order).hasCrashed)
	for _, o := range orders {
		own, isHeld := o.loss(hasShrunk, hasCrashed)
		isStuck = isStuck || (isHeld && (own != nil || w.launchedMismatch.Load() != nil))
		if fault == nil {
			fault = own
		}
	}
	return fault, isStuck
}

func (o *Order) view() *wire.View {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.comm.Engine().View()
}

// hasCrashed reports whether a rank has ended by a signal or an error.
func (o *Order) hasCrashed() bool { return slices.ContainsFunc(o.view().Faults, wire.IsCrash) }

// loss returns the group's fault, unless the program may outlive it. Some programs catch a timeout and go on: their
// job is lost only once a rank has crashed, or has left one that waits. Nor is a rank lost that has gone on to make
// calls in other groups.
func (o *Order) loss(hasShrunk, hasCrashed bool) (fault *wire.Fault, isHeld bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	isHeld = o.held >= heldAfter
	if o.fault == nil {
		return nil, isHeld
	}
	isFinal := hasShrunk
	switch o.fault.Cause {
	case wire.RankLost, wire.NodeLost, wire.Excluded, wire.Aborted:
		isFinal = true
	case wire.Timeout:
		isFinal = (hasShrunk && (isHeld || hasCrashed)) || hasOwnDeadline()
	case wire.Regroup:
		isFinal = isFinal || (isHeld && o.report.Awaits == wire.AwaitsMail) // its partner has left the scope
	}
	if isFinal && (isHeld || self.calls.Load() == o.callsAtFault) {
		return o.fault, isHeld
	}
	return nil, isHeld
}

// abort passes a mismatch on to the ranks of another group.
func (o *Order) abort(fault *wire.Fault) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.fault == nil {
		go o.comm.Abort("another of its groups has failed: " + fault.Message)
	}
}

// countdown is the time that a rank of a lost job gets to end by itself.
type countdown struct {
	// patience is for a rank that no backend holds up. One that is saving gets up to limit.
	patience, limit time.Duration
	// total runs from the loss, and quiet from the end of the last save.
	total, quiet time.Duration
}

// tick returns why the process must end now, or "".
func (c *countdown) tick(isLost, isStuck, isSaving bool) string {
	if !isLost {
		c.total, c.quiet = 0, 0
		return ""
	}
	c.total += tickEvery
	c.quiet += tickEvery
	if isSaving {
		c.quiet = 0
	}
	switch {
	case isStuck && c.quiet >= stuckAfter:
		return "its backend holds it up in a call that cannot finish"
	case c.quiet >= max(c.patience, stuckAfter) || c.total >= max(c.limit, c.patience):
		return fmt.Sprintf("it has not ended by itself within %v", c.total.Round(time.Second))
	}
	return ""
}
