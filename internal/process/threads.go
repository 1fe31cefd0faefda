package process

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

// Go's runtime ends the process if it cannot start a thread. It keeps those that it has, so they are started ahead of
// their use, once the limits are known to allow them.

const (
	// MostProcs bounds the threads that run ringd's own Go code at once, and so those that a collection starts.
	MostProcs = 8
	// stackBytes is the usual size of a thread's stack.
	stackBytes = 8 << 20
	// helpers are the threads that the runtime needs beside those for its processors.
	helpers = 2
)

var threads struct {
	sync.Mutex
	// sleepers is how many goroutines may block in the kernel, plus one once any threads have been reserved.
	sleepers atomic.Int64
}

// HasThreads reports whether so many have been reserved.
func HasThreads(sleepers int) bool { return threads.sleepers.Load() > int64(sleepers) }

// ReserveThreads makes sure that so many goroutines can block in the kernel at once.
func ReserveThreads(sleepers int) *Shortage {
	if HasThreads(sleepers) {
		return nil
	}
	threads.Lock()
	defer threads.Unlock()
	had, running := int(threads.sleepers.Load()), min(runtime.GOMAXPROCS(0), MostProcs)+helpers
	if had > sleepers {
		return nil
	}
	idle, more := running+sleepers, running+sleepers
	if had > 0 {
		more = sleepers + 1 - had
		idle = running + more
	}
	if shortage := RoomForTasks(more + helpers); shortage != nil {
		return shortage
	}
	if addressSpace()+uint64(more+helpers)*stackBytes > limit(unix.RLIMIT_AS) {
		return memoryShortage(unix.ENOMEM)
	}
	var locked, done sync.WaitGroup
	locked.Add(idle)
	for range idle {
		done.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			locked.Done()
			locked.Wait()
		})
	}
	done.Wait()
	threads.sleepers.Store(int64(sleepers) + 1)
	return nil
}

// RoomForTasks returns the limit that forbids so many more threads or processes, if one does.
func RoomForTasks(more int) *Shortage {
	short := func(name string, most, used uint64) *Shortage {
		return &Shortage{"threads", fmt.Sprintf("%s is %d, %d are in use, and %d more are needed", name, most, used, more), unix.EAGAIN}
	}
	for _, folder := range cgroups(cgroupMount, "/proc/self/cgroup", "pids") {
		if most, used := number(folder+"/pids.max"), number(folder+"/pids.current"); most > 0 && used+uint64(more) > most {
			return short("the cgroup's pids.max", most, used)
		}
	}
	// Counting one user's threads is slow, and needless while those of all users fit.
	if most := limit(unix.RLIMIT_NPROC); os.Getuid() != 0 && nodeThreads()+uint64(more) > most {
		if used := userThreads(); used+uint64(more) > most {
			return short("ulimit -u", most, used)
		}
	}
	return nil
}

func nodeThreads() (count uint64) {
	text, _ := os.ReadFile("/proc/loadavg") // without /proc nothing can be counted
	var skipped float64
	_, _ = fmt.Sscanf(string(text), "%f %f %f %f/%d", &skipped, &skipped, &skipped, &skipped, &count)
	return count
}

func userThreads() (count uint64) {
	folders, _ := filepath.Glob("/proc/[0-9]*") // the pattern is valid
	for _, folder := range folders {
		var owner syscall.Stat_t
		if syscall.Stat(folder, &owner) == nil && int(owner.Uid) == os.Getuid() {
			count += field(folder+"/status", "Threads:")
		}
	}
	return count
}
