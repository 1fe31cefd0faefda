// Package watch looks on while another backend carries a program's calls.
//
// It compares the calls behind their launch, so a comparison that stalls or fails proves little: the backend may finish
// the call all the same. order.go takes the calls in, verdict.go decides which faults are the job's own, and ending.go
// ends a process whose job is lost.
package watch

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/ringd/ringd/client/internal/comm"
	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// A rank stops comparing once this many of its calls wait, which happens where another rank's calls go unseen.
const mostCollectives, mostMessages = 1 << 16, 1 << 12

const (
	// A call waits for refusalTicks before it is compared, so that the backend has time to refuse it.
	refusalTicks = 4
	// A collective that is still being launched waits for up to launchTicks. That is long for a refusal, also on a
	// crowded node. A launch that takes longer is waiting for other ranks.
	launchTicks = 20
)

// Order is the calls that a program gives to one backend of one group. Its methods may be called from any goroutine.
type Order struct {
	mu   sync.Mutex
	comm *comm.Comm
	epoch
}

// epoch is what a recovery starts afresh.
type epoch struct {
	// ticks is the clock. It stands still while the job is suspended.
	ticks int
	// waiting holds the calls that have not gone to the engine yet, oldest first.
	waiting []notedCall
	// launchingUntil is the tick until which the backend may still refuse the newest collective.
	launchingUntil int
	// made counts the collectives, or is wire.Uncounted.
	made uint64
	// unnoted counts the calls that the order has only been told the number of, since they are compared elsewhere.
	unnoted uint64
	// skipsMessages is set once too many sends and receives have found no partner.
	skipsMessages bool
	report        Report
	// isBusy is from the backend's last report alone, and so a fair sample.
	isBusy bool
	// held is for how long the program has awaited the backend, and made no new call.
	held time.Duration
	judgement
}

type notedCall struct {
	engine.Spec
	// due is the tick at which the call is compared.
	due int
}

// Report is what a backend is doing.
type Report struct {
	// Awaits is the kind of call that the backend has yet to finish, if any.
	Awaits wire.Awaits
	// Failed says that the backend has failed a call, and TimedOut that its own deadline was the cause.
	Failed, TimedOut bool
	// Urgent has the calls so far compared at once.
	Urgent bool
}

// Open makes a group watch a backend.
func Open(c *comm.Comm, backend string) *Order {
	c.SetRole(wire.Watches + backend)
	o := &Order{comm: c}
	self.add(o)
	return o
}

// Close must come before the group's own.
func (o *Order) Close() { self.remove(o) }

// Recovered moves on to the group's next epoch.
func (o *Order) Recovered(next *comm.Comm) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.comm, o.epoch = next, epoch{}
}

// Size is the group's.
func (o *Order) Size() int {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.comm.Size()
}

// Note takes a call that is about to be launched, and never waits. It returns a fault that is known already.
func (o *Order) Note(spec *engine.Spec) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	isCompared, err := o.admit(spec)
	if !isCompared {
		return err
	}
	if spec.Kind < plan.Send {
		o.launchingUntil = o.ticks + launchTicks
	}
	spec.Patient, spec.MadeAt = true, shm.NodeClock()
	o.waiting = append(o.waiting, notedCall{*spec, o.ticks + refusalTicks})
	return nil
}

// Compare takes a call whose launch waits for the verdict.
func (o *Order) Compare(ctx context.Context, spec *engine.Spec, patience time.Duration) Comparison {
	o.mu.Lock()
	isCompared, err := o.admit(spec)
	o.submit(len(o.waiting))
	c := o.comm
	o.mu.Unlock()
	if !isCompared {
		return Comparison{comm.Failed(err)}
	}
	return Comparison{c.Submit(ctx, spec, patience)}
}

// Comparison follows a call of Compare.
type Comparison struct{ comm.Request }

// Wait hides a fault that is only ringd's own, so that the call is launched.
func (c Comparison) Wait(limit time.Duration) (ended bool, err error) {
	ended, err = c.Request.Wait(limit)
	if fault, isFault := errors.AsType[*wire.Fault](err); isFault && isOnlyRingds(fault) {
		return ended, nil
	}
	return ended, err
}

// admit counts a call, and says whether it is to be compared.
func (o *Order) admit(spec *engine.Spec) (isCompared bool, err error) {
	if _, err := spec.Check(o.comm.Rank(), o.comm.Size()); err != nil {
		return false, err
	}
	isCollective := spec.Kind < plan.Send
	if err := o.faultForCall(isCollective); err != nil {
		return false, err
	}
	self.calls.Add(1)
	o.held = 0
	if isCollective {
		o.report, o.triedSinceSilence = Report{Awaits: wire.AwaitsCollective}, o.silence != nil
	}
	if o.unwatched || o.silence != nil || o.made == wire.Uncounted || (!isCollective && o.skipsMessages) {
		return false, nil
	}
	if isCollective {
		o.count(1)
	}
	return true, nil
}

// count tells the daemon at once, since the rank may be gone before the next tick.
func (o *Order) count(calls int) {
	if o.made != wire.Uncounted {
		o.made += uint64(calls)
	}
	o.comm.Engine().Show(o.backend())
}

func (o *Order) backend() engine.Backend {
	return engine.Backend{Made: o.made + o.unnoted, IsBusy: o.isBusy}
}

// Advance hears of calls that have been launched, and that its caller compares by itself.
func (o *Order) Advance(calls uint64) {
	o.mu.Lock()
	defer o.mu.Unlock()
	self.calls.Add(calls)
	o.unnoted, o.held, o.triedSinceSilence = o.unnoted+calls, 0, o.silence != nil
	o.count(0)
}

// Raise ends the group with a fault that such a comparison has found.
func (o *Order) Raise(fault wire.Fault) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.raise(fault)
}

// BeforeOwnCall submits the waiting calls ahead of a collective that ringd itself carries in the group, and counts that one.
func (o *Order) BeforeOwnCall() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.submit(len(o.waiting))
	o.count(1)
}

// NotFinite hears that the input of the newest collective is not.
func (o *Order) NotFinite(call plan.Signature) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.made > 0 && o.made != wire.Uncounted {
		call.Seq = o.made - 1
		o.comm.Engine().NotFinite(call)
	}
}

// Launched hears that the backend has taken the newest collective.
func (o *Order) Launched() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.launchingUntil = 0
}

// Retract forgets the newest collective, or the newest send or receive, which the backend has refused. Another thread may
// have made calls of the other kind since. A call that has gone to the engine stays, since it failed too late for a refusal.
func (o *Order) Retract(isCollective bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.report.Awaits = 0
	if isCollective {
		o.launchingUntil = 0
	}
	i := o.newest(isCollective)
	if i < 0 || (!isCollective && o.skipsMessages) {
		return
	}
	o.waiting = slices.Delete(o.waiting, i, i+1)
	if isCollective {
		o.count(-1)
	}
}

// newest returns the index of the last waiting collective, or of the last send or receive, or -1.
func (o *Order) newest(isCollective bool) int {
	for i := range slices.Backward(o.waiting) {
		if (o.waiting[i].Kind < plan.Send) == isCollective {
			return i
		}
	}
	return -1
}

func (o *Order) isLaunching() bool { return o.ticks < o.launchingUntil }

// LoseCount compares no further call. A graph's replay passes no host code, so after a capture the rank's calls cannot be numbered.
func (o *Order) LoseCount() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.loseCount()
}

func (o *Order) loseCount() {
	o.made = wire.Uncounted
	o.count(0)
}

// Follow hears what the backend is doing. It returns the kinds of call that are still to be compared, and the job's fault.
func (o *Order) Follow(report Report) (uncompared wire.Awaits, err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if report.Awaits == 0 {
		o.held = 0
	}
	o.report, o.isBusy = report, report.Awaits != 0
	if report.Urgent {
		o.submit(len(o.waiting))
	}
	left := o.comm.Engine().Uncompared() // first, since a fault empties it
	o.judge()
	if o.fault != nil {
		return 0, o.fault
	}
	if left.Collectives > 0 || o.raising {
		uncompared |= wire.AwaitsCollective
	}
	if left.Messages > 0 {
		uncompared |= wire.AwaitsMail
	}
	return uncompared, nil
}

// tick compares the calls that have aged, and shows the daemon what holds the program up.
func (o *Order) tick() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.ticks++
	o.submit(o.countDue())
	left := o.comm.Engine().Uncompared()
	if left.Collectives > mostCollectives {
		o.loseCount()
	}
	o.skipsMessages = o.skipsMessages || left.Messages > mostMessages
	shown := o.backend()
	if o.report.Awaits != 0 {
		o.held += tickEvery
	}
	if o.held >= heldAfter {
		shown.Awaits, shown.Waited = o.report.Awaits, tickEvery
	}
	o.comm.Engine().Show(shown)
	o.judge()
}

// countDue counts the oldest calls that the backend can no longer refuse.
func (o *Order) countDue() (due int) {
	for due < len(o.waiting) && o.waiting[due].due <= o.ticks {
		due++
	}
	if launching := o.newest(true); launching >= 0 && o.isLaunching() {
		return min(due, launching)
	}
	return due
}

// submit gives some of the oldest calls to the engine.
func (o *Order) submit(calls int) {
	for i := range calls {
		o.comm.Submit(context.Background(), &o.waiting[i].Spec, engine.Async) // judge finds any fault
	}
	o.waiting = slices.Delete(o.waiting, 0, calls)
}
