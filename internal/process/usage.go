package process

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"time"
)

// Usage is what a process and its descendants hold, and what they have done so far.
type Usage struct {
	// Memory leaves out the pages of files, which the kernel can take back. Room is what they can still get before one is killed.
	Memory, Room uint64
	CPU          time.Duration
	// Passed counts the bytes read and written. IsFlushing says that a process waits for the disk with a file half written.
	Passed     uint64
	IsFlushing bool
}

// UsageOf is zero for a process that cannot be seen.
func UsageOf(pid int) (usage Usage) {
	const tick = 10 * time.Millisecond
	for _, member := range Family(pid) {
		folder := fmt.Sprintf("/proc/%d/", member)
		stat := statFields(folder + "stat")
		if stat == nil {
			continue
		}
		usage.CPU += time.Duration(cpuTicks(stat)) * tick
		if member == pid {
			var size, resident, shared uint64
			text, _ := os.ReadFile(folder + "statm")                  // it may have ended
			_, _ = fmt.Sscan(string(text), &size, &resident, &shared) // and then holds nothing
			usage.Memory += (resident - shared) * uint64(os.Getpagesize())
		} else {
			// A fork shares most of its pages. Finding those that it does not would hold up the trainer, but a worker runs ahead.
			usage.Memory += field(folder+"smaps_rollup", "Private_Dirty:") << 10
		}
		usage.IsFlushing = usage.IsFlushing || (stat[stateField][0] == 'D' && isWritingFile(member))
		counts, _ := os.ReadFile(folder + "io") // it may have ended
		usage.Passed += fieldIn(counts, "rchar: ") + fieldIn(counts, "wchar: ")
	}
	usage.Room = room(cgroups(cgroupMount, fmt.Sprintf("/proc/%d/cgroup", pid), "memory"), field("/proc/meminfo", "MemAvailable:")<<10)
	return usage
}

func isWritingFile(pid int) bool {
	seen, _ := takeSample(pid)
	return slices.ContainsFunc(slices.Collect(maps.Values(seen.files)), func(file openFile) bool { return file.isWriteOnly && !file.isLog })
}

// room is the least that the node and some cgroups have left.
func room(folders []string, least uint64) uint64 {
	for _, folder := range folders {
		if most := memoryLimit(folder); most > 0 {
			stat, _ := os.ReadFile(folder + "/memory.stat") // the cgroup may have gone
			used := fieldIn(stat, "anon ") + fieldIn(stat, "total_rss ") + fieldIn(stat, "total_shmem ")
			if number(folder+"/memory.max") > 0 { // version 1 has this line too, without the cgroups below
				used += fieldIn(stat, "shmem ")
			}
			least = min(least, most-min(used, most))
		}
	}
	return least
}
