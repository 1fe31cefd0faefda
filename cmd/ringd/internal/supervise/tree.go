package supervise

import (
	"os"
	"slices"
	"syscall"

	"github.com/prometheus/procfs"
)

// tree finds the descendants of this process. It reads the parent of every process, because not all kernels list a process's
// children, and the list may skip some while others exit. That is slow on a large node, so it is done only while ranks are
// being ended or paused, and at most once between two rounds of reaping.
type tree struct {
	// byParent is nil until it is needed.
	byParent map[int][]procfs.ProcStat
	// exempted has the daemons, and signalled the processes of this generation that signal has reached.
	exempted, signalled map[identity]bool
}

// An identity tells a process from a later one with the same pid.
type identity struct {
	pid     int
	started uint64
}

func identify(pid int) identity {
	stat := statOf(pid)
	return identity{stat.PID, stat.Starttime}
}

// statOf is zero for a process that has gone.
func statOf(pid int) (stat procfs.ProcStat) {
	if proc, err := procfs.NewProc(pid); err == nil {
		stat, _ = proc.Stat()
	}
	return stat
}

func (t *tree) forget() { t.byParent = nil }

func (t *tree) childrenOf(pid int) []procfs.ProcStat {
	if t.byParent == nil {
		t.byParent = readParents()
	}
	return t.byParent[pid]
}

// readParents finds nothing if /proc is missing, or shows the pids of another namespace.
func readParents() map[int][]procfs.ProcStat {
	byParent := map[int][]procfs.ProcStat{}
	if self, err := procfs.Self(); err != nil || self.PID != os.Getpid() {
		return byParent
	}
	all, _ := procfs.AllProcs()
	for _, proc := range all {
		if stat, err := proc.Stat(); err == nil {
			byParent[stat.PPID] = append(byParent[stat.PPID], stat)
		}
	}
	return byParent
}

// exempt keeps signals from a child and its descendants.
func (t *tree) exempt(pid int) { t.exempted[identify(pid)] = true }

func (t *tree) isExempt(p procfs.ProcStat) bool { return t.exempted[identity{p.PID, p.Starttime}] }

// hasStrangers reports, before the first rank starts, whether this process may get orphans that come from no rank. It may
// as a container's first process, or if it has taken the place of a shell with children.
func (t *tree) hasStrangers() bool {
	return os.Getpid() == 1 || slices.ContainsFunc(t.childrenOf(os.Getpid()), func(p procfs.ProcStat) bool { return !t.isExempt(p) })
}

// walk visits some processes and all their descendants, parents first.
func (t *tree) walk(roots []procfs.ProcStat, visit func(procfs.ProcStat)) {
	for _, p := range roots {
		visit(p)
		t.walk(t.childrenOf(p.PID), visit)
	}
}

// signal reaches the chosen children of this process, with their descendants, and reports whether there was such a child.
// A zombie counts: it may have left an orphan just after that was passed over. So once this reports none, there is none.
func (t *tree) signal(signal syscall.Signal, chosen func(child procfs.ProcStat) bool) (found bool) {
	for _, child := range t.childrenOf(os.Getpid()) {
		if chosen(child) && !t.isExempt(child) {
			found = t.send(child, signal) || found
			t.walk(t.childrenOf(child.PID), func(p procfs.ProcStat) { t.send(p, signal) })
		}
	}
	return found
}

// send signals a process unless it has gone, or is another user's. The handle is opened before the identity is checked, so on a
// kernel with pidfds the signal cannot reach a later process with the same pid.
func (t *tree) send(to procfs.ProcStat, signal syscall.Signal) bool {
	t.signalled[identity{to.PID, to.Starttime}] = true
	handle, err := os.FindProcess(to.PID)
	if err != nil {
		return false
	}
	defer func() { _ = handle.Release() }()
	return identify(to.PID) == identity{to.PID, to.Starttime} && handle.Signal(signal) == nil
}
