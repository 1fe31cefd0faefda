package process

import (
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
)

const cgroupMount = "/sys/fs/cgroup"

// cgroups lists the folders of a controller that limit a process, innermost first. membership is /proc/PID/cgroup.
func cgroups(mount, membership, controller string) (folders []string) {
	text, _ := os.ReadFile(membership) // then no limit is known
	for line := range strings.Lines(string(text)) {
		parts := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3)
		if len(parts) < 3 || (parts[1] != "" && !slices.Contains(strings.Split(parts[1], ","), controller)) {
			continue
		}
		for group := path.Join("/", parts[2]); ; group = path.Dir(group) {
			folders = append(folders, path.Join(mount, parts[1], group))
			if group == "/" {
				break
			}
		}
	}
	return folders
}

// Kills counts the out-of-memory kills in a process's cgroups, so that its death can later be put down to one.
type Kills struct {
	folders []string
	before  []uint64
}

// CountKills must be called while the process lives.
func CountKills(pid int) Kills { return countKills(cgroupMount, fmt.Sprintf("/proc/%d/cgroup", pid)) }

func countKills(mount, membership string) (k Kills) {
	for _, folder := range cgroups(mount, membership, "memory") {
		k.folders, k.before = append(k.folders, folder), append(k.before, killsIn(folder))
	}
	return k
}

func memoryLimit(folder string) uint64 {
	return number(folder+"/memory.max") + number(folder+"/memory.limit_in_bytes")
}

func killsIn(folder string) uint64 {
	return field(folder+"/memory.events", "oom_kill ") + field(folder+"/memory.oom_control", "oom_kill ")
}

// Since describes the memory limit behind any kill since CountKills, or returns nothing. Only the innermost cgroup
// that is still there counts, since those above it also hold other jobs.
func (k Kills) Since() string {
	// Version 1 spells "no limit" as a huge number.
	const unlimited = 1 << 60
	index := slices.IndexFunc(k.folders, func(folder string) bool {
		_, current := os.Stat(folder + "/memory.events")
		_, older := os.Stat(folder + "/memory.oom_control")
		return current == nil || older == nil
	})
	if index < 0 || killsIn(k.folders[index]) == k.before[index] {
		return ""
	}
	least := uint64(unlimited)
	for _, folder := range k.folders[index:] {
		if most := memoryLimit(folder); most > 0 {
			least = min(least, most)
		}
	}
	if least == unlimited {
		return "the node ran out of memory"
	}
	return fmt.Sprintf("its cgroup, which may use %d MiB, ran out of memory", least>>20)
}
