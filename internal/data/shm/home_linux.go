package shm

import (
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// lookEvery is how many waits that yielded pass between two looks at the thread's core.
	lookEvery = 16
	// stayFor bounds what it costs to disagree with the scheduler.
	stayFor = 2 * time.Millisecond
)

// Home spreads waiting ranks over the cores, where no core is spare. Threads that take turns by yielding look light to
// the scheduler, which leaves them on one core while another idles. So a thread that keeps being switched out
// moves to a core of its choice. It is not bound there.
type Home struct {
	// place is the rank's index among those that share its cores.
	place, sharers int

	waits    int
	switches int64
	movedAt  time.Duration
}

// NewHome returns nil where there are cores to spare, or none to choose from.
func NewHome(place, sharers, cores int) *Home {
	if sharers < cores || cores < 2 {
		return nil
	}
	return &Home{place: place % sharers, sharers: sharers}
}

func (h *Home) afterYielding(now time.Duration) {
	h.waits++
	if h.waits%lookEvery != 0 || now-h.movedAt < stayFor {
		return
	}
	var usage unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_THREAD, &usage) // it fails only for a bad argument
	crowded := usage.Nivcsw-h.switches >= lookEvery/2
	h.switches = usage.Nivcsw
	if crowded && h.move() {
		h.movedAt = now
	}
}

func (h *Home) move() bool {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var allowed, home unix.CPUSet
	if unix.SchedGetaffinity(0, &allowed) != nil {
		return false
	}
	core := -1
	for range h.place*allowed.Count()/h.sharers + 1 {
		for core++; !allowed.IsSet(core); {
			core++
		}
	}
	if current, _, _ := getcpu(); int(current) == core {
		return false
	}
	home.Set(core)
	return unix.SchedSetaffinity(0, &home) == nil && unix.SchedSetaffinity(0, &allowed) == nil
}

// getcpu says where this thread runs.
func getcpu() (core, node uint32, ok bool) {
	_, _, errno := unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&core)), uintptr(unsafe.Pointer(&node)), 0)
	return core, node, errno == 0
}
