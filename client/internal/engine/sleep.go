package engine

import (
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/process"
)

const (
	// nap is how late a sleeping call may notice that its context has ended. A long wait's naps grow to longestNap.
	nap, longestNap = 20 * time.Millisecond, 100 * time.Millisecond
	// deviceNap replaces it while a device copy is pending, since a device rings no bell.
	deviceNap = 100 * time.Microsecond
	// ThreadsPerSleeper is what a driver blocks that waits for a bell and for links.
	ThreadsPerSleeper = 2
	// mostSleepers is how many background drivers may block threads at once, and as many again whose calls are being
	// waited for. The others leave it to the lookout to wake them.
	mostSleepers = 8
)

// background counts the background drivers of all groups that are at work, and sleepers those that block threads.
var background, sleepers atomic.Int64

func (e *Engine) sleep(until *Request) {
	rings := e.Window.RankBell.Arm(shm.Sleeper(e.Local))
	e.links.Rearm()
	if e.attention.Load() || e.advance() || !e.busy() {
		e.waitEnded()
		return
	}
	limit := min(max(nap, e.backoff.Waited()/4), longestNap)
	onDevice := e.Pins != nil && e.Pins.Polled()
	if onDevice {
		limit = deviceNap
	}
	if onDevice && until == nil {
		// The C library's own threads start with a timer slack that is longer than this nap.
		_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(deviceNap/2), 0, 0, 0) // the nap is only longer otherwise
	}
	isAwaited, onLinks := e.showWait(until, onDevice), e.links.Blocked()
	switch {
	case until != nil:
		e.block(rings, onLinks, limit)
	case takeThreads(isAwaited):
		e.block(rings, onLinks, limit)
		sleepers.Add(-1)
	default:
		lookout.await(e.woken, limit, func() bool { return e.Window.RankBell.HasRung(rings) || e.links.Ready() })
	}
}

// takeThreads reports whether one more background driver may block threads, and counts it if so.
func takeThreads(isAwaited bool) bool {
	most := int64(mostSleepers)
	if isAwaited {
		most *= 2
	}
	count := sleepers.Add(1)
	if count <= most && !lacksThreads.Load() && process.ReserveThreads(int(count)*ThreadsPerSleeper) != nil {
		lacksThreads.Store(true)
	}
	if count <= most && process.HasThreads(int(count)*ThreadsPerSleeper) {
		return true
	}
	sleepers.Add(-1)
	return false
}

// lacksThreads is set once a limit has refused more, since finding that out is slow.
var lacksThreads atomic.Bool

// block sleeps in the kernel.
func (e *Engine) block(rings uint32, onLinks bool, limit time.Duration) {
	bell, self := &e.Window.RankBell, shm.Sleeper(e.Local)
	switch {
	case !onLinks:
		bell.Sleep(self, rings, limit)
	case e.direct, !e.post.Busy() && len(e.lanes) == len(e.drivers), e.calls.Len() == 0 && !e.post.AwaitsThisNode():
		e.links.Wait(limit) // the oldest step, or all mail, is on this rank's links, and depends on nothing more from this node
	default:
		var relaying sync.WaitGroup
		relaying.Go(func() {
			bell.Sleep(self, rings, limit)
			e.links.Interrupt()
		})
		e.links.Wait(limit)
		bell.Ring(self)
		relaying.Wait()
	}
}
