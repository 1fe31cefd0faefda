// Package process watches another process on this node, and names the limits that processes run into.
package process

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// State is what a process is doing, as far as its peers care.
type State int

// A process that cannot be seen, as in another pid namespace, counts as Running.
const (
	Running State = iota
	Stopped
	Exited
)

// Watcher follows one process. It holds descriptors, so a reused pid cannot mislead it.
type Watcher struct {
	stat  *os.File
	pidfd int
}

// Watch never fails: without /proc there is only less to know.
func Watch(pid int) *Watcher {
	w := &Watcher{pidfd: -1}
	if pid > 0 {
		w.stat, _ = os.Open(fmt.Sprintf("/proc/%d/stat", pid))
		if fd, err := unix.PidfdOpen(pid, 0); err == nil {
			w.pidfd = fd
		}
	}
	return w
}

// Close releases the descriptors.
func (w *Watcher) Close() {
	if w.stat != nil {
		_ = w.stat.Close()
	}
	if w.pidfd >= 0 {
		_ = unix.Close(w.pidfd)
	}
}

// The fields of proc_pid_stat(5), counted from the state.
const stateField, userTimeField, systemTimeField, threadsField, waitingField, exitField = 0, 11, 12, 17, 32, 49

// splitStat skips the command's name, which may hold anything.
func splitStat(line []byte) [][]byte { return bytes.Fields(line[bytes.LastIndexByte(line, ')')+1:]) }

// read returns nil once the process has been reaped.
func (w *Watcher) read() (fields [][]byte, state State) {
	var room [1024]byte
	n, err := unix.Pread(int(w.stat.Fd()), room[:], 0)
	if err == unix.ESRCH { //nolint:errorlint // an Errno, straight from the call
		return nil, Exited
	}
	fields = splitStat(room[:max(n, 0)])
	if len(fields) <= exitField {
		return nil, Running
	}
	switch fields[stateField][0] {
	case 'T', 't':
		return fields, Stopped
	case 'Z', 'X':
		switch string(fields[threadsField]) { // with more, only the main thread has ended
		case "0": // it is being reaped
			return nil, Exited
		case "1":
			return fields, Exited
		}
	}
	return fields, Running
}

// State looks at the process.
func (w *Watcher) State() State {
	if w.stat == nil {
		return Running
	}
	_, state := w.read()
	return state
}

// ExitStatus is known while the process is a zombie, and from Linux 6.15 afterwards too.
func (w *Watcher) ExitStatus() (syscall.WaitStatus, bool) {
	if w.stat != nil {
		if fields, state := w.read(); state == Exited && fields != nil && mayRead(fields) {
			status, err := strconv.ParseUint(string(fields[exitField]), 10, 32)
			return syscall.WaitStatus(status), err == nil
		}
	}
	info := unix.PidfdInfo{Mask: unix.PIDFD_INFO_EXIT}
	if w.pidfd < 0 || unix.IoctlPidfdInfo(w.pidfd, &info) != nil {
		return 0, false
	}
	return syscall.WaitStatus(info.Exit_code), info.Mask&unix.PIDFD_INFO_EXIT != 0
}

// mayRead reports whether the exit status can be believed. For a process in a user namespace that is closed to this one, the
// kernel shows zero there, and also in the field that is otherwise 1 for a process that does not run.
func mayRead(fields [][]byte) bool {
	return string(fields[waitingField]) != "0" || string(fields[exitField]) != "0"
}

// Fate completes a sentence about a process that has ended.
func Fate(status syscall.WaitStatus) string {
	if status.Signaled() {
		return fmt.Sprintf("was killed by signal %d (%s)", status.Signal(), unix.SignalName(status.Signal()))
	}
	return fmt.Sprintf("exited with code %d", status.ExitStatus())
}

// ExitCode is an error that has been reported already, so that only the exit with this code is left to do.
type ExitCode int

func (c ExitCode) Error() string { return fmt.Sprintf("exit code %d", int(c)) }

// ShellCode is the exit code that a shell would give.
func ShellCode(status syscall.WaitStatus) int {
	if status.Signaled() {
		return 128 + int(status.Signal())
	}
	return status.ExitStatus()
}

// SinceBoot reads a clock that all processes of a node share, and that goes on while it sleeps.
func SinceBoot() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // every Linux that Go runs on has it
	return time.Duration(now.Nano())
}
