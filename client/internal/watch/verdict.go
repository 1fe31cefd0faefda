package watch

import (
	"cmp"
	"errors"
	"os"
	"time"

	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// heldAfter is longer than the time between two reports, so one of them has confirmed that the call still runs.
	heldAfter = 3 * tickEvery
	// afterCrash is how long a call gets to finish without a rank that has crashed. NCCL's watchdog may take a second
	// to tell of a call's end.
	afterCrash = 1500 * time.Millisecond
)

// judgement is what has been decided about a group.
type judgement struct {
	// fault is the job's own, and every new call raises it.
	fault *wire.Fault
	// callsAtFault counts the calls, in all groups, that the program had launched by then.
	callsAtFault uint64
	// raising says that this rank has found a fault, which the daemons are explaining.
	raising bool
	// heldAtDeparture is how long the backend had held its call up when a rank left.
	heldAtDeparture time.Duration
	// silence is the fault of a silent node. The backend may still reach that node, as over another network, which
	// shows if a collective that is tried since then finishes.
	silence           *wire.Fault
	triedSinceSilence bool
	// unwatched says that ringd has had a fault of its own, and that the job goes on without it.
	unwatched bool
}

// isOnlyRingds reports whether a fault says nothing about the program or its backend.
func isOnlyRingds(fault *wire.Fault) bool {
	switch fault.Cause {
	case wire.LinkBroken, wire.Exhausted, wire.Corrupt:
		return true
	case wire.NodeLost:
		return !fault.Silent
	}
	return false
}

// faultForCall returns the fault that a new call raises, if there is one.
func (o *Order) faultForCall(isCollective bool) error {
	o.judge()
	if o.fault != nil {
		return o.fault
	}
	if err := LaunchedMismatch(); err != nil {
		return err
	}
	if isCollective && !o.unwatched && o.silence == nil && o.made != wire.Uncounted {
		if departure := o.neverMade(o.comm.Engine().View().Faults, o.made+1); departure != nil {
			o.raise(*departure)
			return departure
		}
	}
	return nil
}

// judge brings the judgement up to date. It is called with the lock, and never waits.
func (o *Order) judge() {
	if o.fault != nil || o.unwatched {
		return
	}
	running := o.comm.Engine()
	faults := running.View().Faults
	ending := faults.Ending()
	if own, isFault := errors.AsType[*wire.Fault](running.Err()); isFault && ending == nil {
		ending = own
	}
	switch {
	case ending == nil:
		if found := o.findFault(faults); found != nil {
			o.raise(*found)
		}
	case isOnlyRingds(ending):
		o.goOnUnwatched(ending)
	case ending.Cause == wire.NodeLost || ending.Cause == wire.Excluded:
		o.judgeSilence(ending)
	default:
		o.fault, o.callsAtFault = ending, self.calls.Load()
		if ending.Cause == wire.Mismatch && o.mayHaveLaunched() {
			self.launchedMismatch.CompareAndSwap(nil, ending)
		}
	}
}

// mayHaveLaunched reports whether a mismatched call may have reached the backend: whether a call that was launched
// without a verdict still has none.
func (o *Order) mayHaveLaunched() bool {
	return o.unnoted > 0 || len(o.waiting) > 0 || o.comm.Engine().HasLaunchedUnchecked()
}

// findFault looks for what only this rank can tell: that its backend needs a rank which has left, or has waited too long.
func (o *Order) findFault(faults wire.Faults) *wire.Fault {
	if departure := o.neverMade(faults, o.made); departure != nil && !o.isLaunching() {
		return departure
	}
	if len(faults) == 0 {
		o.heldAtDeparture = o.held
	}
	o.heldAtDeparture = min(o.heldAtDeparture, o.held)
	// ringd cannot see that a replayed graph is stuck, and nor can NCCL's watchdog. So there any crash is a fault at once.
	isBlind := o.made == wire.Uncounted
	for _, departure := range faults {
		if !departure.Goodbye && (isBlind || o.report.Failed || o.held-o.heldAtDeparture >= afterCrash) {
			return &departure
		}
	}
	running := o.comm.Engine()
	if o.report.Failed && !o.report.TimedOut && running.Uncompared().Messages > 0 && len(faults) > 0 {
		return faults.First()
	}
	if call := running.OldestPending(); (o.report.TimedOut && call != "") || (hasOwnDeadline() && o.held > o.comm.Settings().Timeout) {
		return new(running.GaveUp(cmp.Or(call, "a call that its backend has launched"), nil))
	}
	return nil
}

// hasOwnDeadline reports whether the user has set a timeout for ringd. Otherwise the backend keeps its own, which ringd cannot always know.
func hasOwnDeadline() bool { return os.Getenv(settings.Variable("timeout")) != "" }

// neverMade returns the departure of a rank that has made fewer collectives than some number.
func (o *Order) neverMade(faults wire.Faults, collectives uint64) *wire.Fault {
	for _, departure := range faults {
		if departure.Latent && o.made != wire.Uncounted && max(departure.Made, departure.From) < collectives {
			return &departure
		}
	}
	return nil
}

func (o *Order) raise(fault wire.Fault) {
	if !o.raising {
		o.raising = true
		running := o.comm.Engine()
		go func() { _ = running.Stop(fault) }() // judge finds the outcome
	}
}

func (o *Order) judgeSilence(silence *wire.Fault) {
	o.silence = silence
	switch {
	case o.report.Failed || o.held >= o.comm.Settings().DeadAfter:
		o.fault, o.callsAtFault = silence, self.calls.Load()
	case o.triedSinceSilence && o.report.Awaits == 0:
		o.goOnUnwatched(silence)
	}
}

func (o *Order) goOnUnwatched(fault *wire.Fault) {
	o.unwatched = true
	if !self.hasSaidUnwatched.Swap(true) {
		o.comm.Settings().Logger(process.Stderr).Warn("ringd no longer watches this rank, which goes on without it: " + fault.Message)
	}
}
