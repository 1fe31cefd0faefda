package shm

import (
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/plan"
)

const (
	// lookEvery is how many waits that yielded pass between two looks at the thread's core.
	lookEvery = 16
	// stayFor bounds what it costs to disagree with the scheduler.
	stayFor = 2 * time.Millisecond
)

// Home sorts waiters onto cores where they have none to spare. Threads that take turns by yielding look light to
// the scheduler, which leaves them on one core while another idles. So a thread that keeps being switched out
// moves to a core of its choice. It is not bound there.
type Home struct {
	// place counts round the cores that the thread may use.
	place int

	waits    int
	switches int64
	movedAt  time.Duration
}

// NewHome spreads the ranks of a one-node group, and keeps a node's only rank and its lane together, where they share
// a cache. It returns nil for other layouts, and where the node has cores to spare.
func NewHome(t *plan.Topology, local, cores int) *Home {
	crowded := t.Nodes() == 1 && cores <= t.Locals()
	if alone := t.Nodes() > 1 && t.Locals() == 1 && t.Lanes == 1 && cores <= 2; crowded || alone {
		return &Home{place: t.Self + local}
	}
	return nil
}

func (h *Home) afterYielding(now time.Duration) {
	if h.waits++; h.waits%lookEvery != 0 || now-h.movedAt < stayFor {
		return
	}
	var usage unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_THREAD, &usage) // it fails only for a bad argument
	crowded := usage.Nivcsw-h.switches >= lookEvery/2
	if h.switches = usage.Nivcsw; crowded && h.move() {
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
	for range h.place%allowed.Count() + 1 {
		for core++; !allowed.IsSet(core); {
			core++
		}
	}
	if core == currentCore() {
		return false
	}
	home.Set(core)
	return unix.SchedSetaffinity(0, &home) == nil && unix.SchedSetaffinity(0, &allowed) == nil
}

func currentCore() int {
	var core uint32
	_, _, _ = unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&core)), 0, 0)
	return int(core)
}
