package shm

import "time"

const (
	// spins is a few microseconds of polling: longer than a peer on another core needs to answer.
	spins = 200
	// yieldFor outlasts a chunk's work and a network round trip, so that only a late peer sends us to sleep.
	yieldFor = 500 * time.Microsecond
	// A yield that takes longer than hogged gave a whole time slice to a busy stranger. A sleeper is woken
	// ahead of such a process and a yielder is not, so after hogStreak of those, waits sleep at once for shunFor.
	hogged    = 2 * time.Millisecond
	hogStreak = 3
	shunFor   = 100 * time.Millisecond
	// A yield that is back within instant has let nobody else run. Linux does not yield to another scheduling group, such
	// as one of Slurm's cgroups, even if that waits for the core. So where cores are short, a wait sleeps after idleYields of those.
	instant    = 2 * time.Microsecond
	idleYields = 8
)

var origin = time.Now()

// Now is a cheap monotonic clock.
func Now() time.Duration { return time.Since(origin) }

// Backoff paces one waiter: spin if it has a core of its own, then yield, then sleep.
type Backoff struct {
	// OwnCore lets the waiter spin. Crowded says that its cores have more ranks than they can run at once.
	OwnCore, Crowded bool
	// Home is nil where the scheduler is best left alone.
	Home *Home

	polls                  int
	since, last, shunUntil time.Duration
	hogs, idle             int
}

// Reset ends a wait, and returns how long it lasted beyond spinning.
func (b *Backoff) Reset() time.Duration {
	b.polls, b.idle = 0, 0
	if b.since == 0 {
		return 0
	}
	return b.endYielding()
}

func (b *Backoff) endYielding() time.Duration {
	now := Now()
	waited := now - b.since
	b.since = 0
	if b.Home != nil {
		b.Home.afterYielding(now)
	}
	return waited
}

// Yielding reports whether the wait has outlasted spinning.
func (b *Backoff) Yielding() bool { return b.since != 0 }

// Waited is how long it has done so.
func (b *Backoff) Waited() time.Duration { return Now() - b.since }

// Outlasts reports whether it has done so for longer than a limit. It reads no clock.
func (b *Backoff) Outlasts(limit time.Duration) bool { return b.since != 0 && b.last-b.since > limit }

// Pause waits a moment. It returns false when the caller should sleep instead.
func (b *Backoff) Pause() bool {
	b.polls++
	if b.OwnCore && b.polls < spins {
		relax()
		return true
	}
	if b.since == 0 {
		b.since = Now()
		b.last = b.since
	}
	if b.last-b.since > yieldFor || b.last < b.shunUntil || (b.Crowded && b.idle >= idleYields) {
		b.last = b.since + yieldFor + 1
		return false
	}
	before := Now()
	yield()
	now := Now()
	b.idle++
	if now-before > instant {
		b.idle = 0
	}
	if now-b.last < hogged {
		b.hogs = max(b.hogs-1, 0)
	} else {
		b.hogs += hogStreak
		if b.hogs > hogStreak*(hogStreak-1) {
			b.shunUntil = now + shunFor
		}
	}
	b.last = now
	return true
}
