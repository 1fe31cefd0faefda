package attach

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

// Spawned is what a daemon that a task starts reads from its standard input. Its socket is descriptor 3.
type Spawned struct {
	Job      job.Job           `msgpack:"job"`
	Settings settings.Settings `msgpack:"settings"`
}

// daemonThreads is how many a daemon has before it can look at the limits itself.
const daemonThreads = 6

// spawn binds the socket and hands it to a new daemon, so that connections queue until that is ready.
// A detached daemon is no child of this process, because a trainer may kill, count or wait for all its children.
func spawn(socket string, spawned Spawned, detached bool) (<-chan error, error) {
	binary, err := findBinary(spawned.Settings.Binary)
	if err != nil {
		return nil, err
	}
	if shortage := process.RoomForTasks(daemonThreads); shortage != nil {
		return nil, shortage
	}
	input, err := wire.Frame(spawned)
	if err != nil {
		return nil, err
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket, Net: "unix"})
	if err != nil {
		return nil, err
	}
	file, err := listener.File()
	_ = listener.Close() // file keeps the socket open
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()

	command := exec.Command(binary, "daemon", "--spawned")
	if detached {
		command.Args = append(command.Args, "--detach")
	}
	command.Stdin, command.ExtraFiles = bytes.NewReader(input), []*os.File{file}
	// A launcher waits for whoever holds its pipes, so a crash report passes through this process instead.
	command.Stderr = process.Stderr
	// Its own group keeps the daemon clear of signals that are meant for one task. Its own session would
	// also put it in another scheduling autogroup, to which a waiting rank cannot yield.
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := startWithTimerSlack(command); err != nil {
		return nil, err
	}
	exited := make(chan error, 1)
	go func() { exited <- command.Wait() }()
	return exited, nil
}

// startWithTimerSlack lets the kernel delay the daemon's timers. Whenever a lane wakes, Go's monitor thread would otherwise
// poll every 20 µs for some milliseconds, on the cores that the call needs. Threads can only inherit this.
func startWithTimerSlack(command *exec.Cmd) error {
	const slack = time.Millisecond
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if own, err := unix.PrctlRetInt(unix.PR_GET_TIMERSLACK, 0, 0, 0, 0); err == nil {
		_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(slack), 0, 0, 0) // it is only slower otherwise
		defer func() { _ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(own), 0, 0, 0) }()
	}
	return command.Start()
}

func findBinary(chosen string) (string, error) {
	if chosen != "" {
		return chosen, nil
	}
	if folder := filepath.Dir(codeFile()); filepath.IsAbs(folder) {
		for _, beside := range []string{"ringd", "../bin/ringd"} {
			if path, err := exec.LookPath(filepath.Join(folder, beside)); err == nil {
				return path, nil
			}
		}
	}
	path, err := exec.LookPath("ringd")
	if err != nil {
		return "", fmt.Errorf("no ringd program beside %s or on PATH; set RINGD_BINARY", codeFile())
	}
	return path, nil
}

// codeFile is the shared library or the program that holds this code.
func codeFile() string {
	here := reflect.ValueOf(JoinRequest).Pointer()
	maps, _ := os.ReadFile("/proc/self/maps") // without /proc, PATH is left
	for line := range strings.Lines(string(maps)) {
		var start, end uintptr
		if _, err := fmt.Sscanf(line, "%x-%x", &start, &end); err == nil && start <= here && here < end {
			if slash := strings.IndexByte(line, '/'); slash >= 0 {
				return strings.TrimSuffix(line[slash:], "\n")
			}
		}
	}
	return "this program"
}
