package supervise

import (
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// children starts and reaps the children of this process. As a subreaper it adopts their orphans, so every descendant of a
// rank stays below it, whatever its session or environment, and the last one to go is its own child.
//
// It reaps every child, which makes os/exec useless to the rest of the process, except between two calls of reap. Only
// daemons are started that way, and their status matters only until they have answered.
type children struct {
	// exited has a value when there may be something to reap.
	exited chan os.Signal
	ranks  map[int]child
	// exits is an epoll set of the ranks' pidfds. It lists them in the order of their deaths, which wait does not.
	exits int
	tree
}

type child struct {
	*rank
	// pidfd is -1 on a kernel that has none.
	pidfd int
}

// adoptOrphans never fails. A sandbox that refuses one of its calls only leaves the supervisor knowing less.
func adoptOrphans() *children {
	c := &children{exited: make(chan os.Signal, 1), ranks: map[int]child{}}
	c.exempted, c.signalled = map[identity]bool{}, map[identity]bool{}
	signal.Notify(c.exited, syscall.SIGCHLD)
	_ = unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
	c.exits, _ = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	return c
}

// start runs the main process of a rank. The command's streams must be files, since nothing calls its Wait.
func (c *children) start(r *rank, command *exec.Cmd) error {
	if err := command.Start(); err != nil {
		return err
	}
	r.pid = command.Process.Pid
	_ = command.Process.Release() // it fails only on Windows
	pidfd, err := unix.PidfdOpen(r.pid, 0)
	if err == nil {
		_ = unix.EpollCtl(c.exits, unix.EPOLL_CTL_ADD, pidfd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(r.pid)})
	}
	c.ranks[r.pid] = child{r, pidfd}
	return nil
}

// reap collects all children that have exited, and returns the ranks among them, earliest first.
func (c *children) reap() (exited []*rank) {
	c.forget()
	for {
		var status syscall.WaitStatus
		pid, _ := syscall.Wait4(-1, &status, syscall.WNOHANG, nil) // it fails if there is no child
		if pid <= 0 {
			break
		}
		if known, ok := c.ranks[pid]; ok {
			known.exitedAt, known.status = time.Now(), status
			exited = append(exited, known.rank)
		}
	}
	if len(exited) > 1 {
		c.sortByDeath(exited)
	}
	for _, r := range exited {
		_ = unix.Close(c.ranks[r.pid].pidfd)
		delete(c.ranks, r.pid)
	}
	return exited
}

// sortByDeath matters because the first failure gives the job its exit code, and the others often follow from it.
func (c *children) sortByDeath(exited []*rank) {
	events := make([]unix.EpollEvent, len(c.ranks))
	count, _ := unix.EpollWait(c.exits, events, 0)
	place := map[int]int{}
	for i, event := range events[:max(count, 0)] {
		place[int(event.Fd)] = i
	}
	slices.SortStableFunc(exited, func(a, b *rank) int { return place[a.pid] - place[b.pid] })
}
