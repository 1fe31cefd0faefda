package shm

import (
	"math"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const futexWait, futexWake = 0, 1

// Bell lets processes sleep until something changes. The word is odd while somebody may be asleep, so
// ringing costs one load when nobody is.
type Bell struct {
	word atomic.Uint32
	_    [lineBytes - 4]byte
}

// Arm announces a sleep. The caller must look at its condition once more, then call Sleep with the result.
func (b *Bell) Arm() uint32 { return b.word.Or(1) | 1 }

// Armed reports whether Ring would wake anybody.
func (b *Bell) Armed() bool { return b.word.Load()&1 != 0 }

// Sleep returns when the bell has rung since Arm, after the limit, or for no reason.
func (b *Bell) Sleep(armed uint32, limit time.Duration) {
	timeout := unix.NsecToTimespec(int64(limit))
	// Every error means "look again".
	_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&b.word)), futexWait, uintptr(armed),
		uintptr(unsafe.Pointer(&timeout)), 0, 0)
}

// Ring wakes all sleepers.
func (b *Bell) Ring() {
	if word := b.word.Load(); word&1 != 0 && b.word.CompareAndSwap(word, word+1) {
		_, _, _ = unix.RawSyscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&b.word)), futexWake, math.MaxInt32, 0, 0, 0)
	}
}

func yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
