package shm

import (
	"math"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const futexWaitBitset, futexWakeBitset = 9, 10

// Sleepers is a set of those who sleep on a Bell. Ranks whose indices differ by 32 count as one.
type Sleepers uint32

// Everyone is all sleepers.
const Everyone Sleepers = math.MaxUint32

// Sleeper is the set of one local rank.
func Sleeper(local int) Sleepers { return 1 << (local % 32) }

// Bell lets processes sleep until something changes. Ringing costs one load when nobody is asleep.
type Bell struct {
	rings, armed atomic.Uint32
	_            [lineBytes - 8]byte
}

// Arm announces a sleep. The caller must look at its condition once more, then call Sleep with the result.
func (b *Bell) Arm(who Sleepers) uint32 {
	rings := b.rings.Load()
	b.armed.Or(uint32(who))
	return rings
}

// Armed reports whether Ring might wake anybody.
func (b *Bell) Armed(who Sleepers) bool { return b.armed.Load()&uint32(who) != 0 }

// HasRung takes what Arm has returned. It is for a sleeper that polls.
func (b *Bell) HasRung(rings uint32) bool { return b.rings.Load() != rings }

// Sleep returns when the bell has rung since Arm, after the limit, or for no reason.
func (b *Bell) Sleep(who Sleepers, rings uint32, limit time.Duration) {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // Linux always has this clock
	deadline := unix.NsecToTimespec(now.Nano() + int64(limit))
	// Every error means "look again".
	_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&b.rings)), futexWaitBitset, uintptr(rings),
		uintptr(unsafe.Pointer(&deadline)), 0, uintptr(who))
}

// Ring wakes some sleepers.
func (b *Bell) Ring(who Sleepers) {
	if b.Armed(who) && b.armed.And(^uint32(who))&uint32(who) != 0 {
		b.rings.Add(1)
		_, _, _ = unix.RawSyscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&b.rings)), futexWakeBitset, math.MaxInt32, 0, 0, uintptr(who))
	}
}

func yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
