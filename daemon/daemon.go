// Package daemon is the process that serves a job's trainers on one node. Programs start it with the ringd command.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"os/signal"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/daemon/internal/server"
	"github.com/ringd/ringd/internal/attach"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

// Stand serves launch after launch, until it has been told to end and its trainers are gone. It returns nil
// at once if the node has such a daemon already.
func Stand(j job.Job, s settings.Settings) error {
	name := job.SocketName(j.ID, s.NodeName)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: name, Net: "unix"})
	if errors.Is(err, syscall.EADDRINUSE) {
		// A step may have several tasks on a node, and must not fail for that. Another user's socket is no daemon, though.
		ctx, cancel := context.WithTimeout(context.Background(), s.DeadAfter)
		defer cancel()
		conn, _, err := attach.Ask(ctx, name, wire.Request{Status: true, Local: true})
		if err != nil {
			return fmt.Errorf("the socket of job %s is taken on this node: %w", j.ID, err)
		}
		conn.Close()
		s.Logger(os.Stderr).Info("this node already has a daemon for the job", "job", j.ID, "pid", conn.Pid)
		return nil
	} else if err != nil {
		return err
	}
	return serve(listener, j, s, true)
}

const listenerFd = 3

// Detach starts ServeSpawned in another process, which is an orphan once this one has exited.
func Detach() error {
	binary, err := os.Executable()
	if err != nil {
		return err
	}
	files := []*os.File{os.Stdin, os.Stdout, os.Stderr, os.NewFile(listenerFd, "the daemon's socket")}
	_, err = os.StartProcess(binary, []string{os.Args[0], "daemon", "--spawned"}, &os.ProcAttr{Files: files})
	return err
}

// ServeSpawned is the daemon that a task has started. It ends when its trainers are gone.
func ServeSpawned() error {
	var spawned attach.Spawned
	if err := wire.ReadFrame(os.Stdin, &spawned); err != nil {
		return fmt.Errorf("read the job from the task that started this daemon: %w", err)
	}
	closeInherited(listenerFd)
	// A connection's credentials name whoever listened last, which so far is the task.
	if err := unix.Listen(listenerFd, math.MaxInt32); err != nil {
		return fmt.Errorf("listen on descriptor %d: %w", listenerFd, err)
	}
	file := os.NewFile(listenerFd, "the daemon's socket")
	inherited, err := net.FileListener(file)
	if err := errors.Join(err, file.Close(), spawned.Settings.Validate()); err != nil {
		return err
	}
	listener, ok := inherited.(*net.UnixListener)
	if !ok {
		return errors.New("descriptor 3 is not a Unix socket")
	}
	return serve(listener, spawned.Job, spawned.Settings, false)
}

func serve(listener *net.UnixListener, j job.Job, s settings.Settings, standing bool) error {
	// Launchers signal every process of a job, and trainers answer by saving their work, which takes collectives.
	signal.Ignore(syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGPIPE, syscall.SIGTTOU)
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
	defer stop()
	runtime.GOMAXPROCS(min(runtime.GOMAXPROCS(0), process.MostProcs))
	if shortage := process.ReserveThreads(server.Sleepers); shortage != nil {
		return errors.Join(fmt.Errorf("the daemon on %s %w", s.Host(), shortage), listener.Close())
	}
	return server.New(j, s, standing).Serve(ctx, listener)
}

// closeInherited closes the launcher's descriptors, which it would wait for. Ours are all close-on-exec.
func closeInherited(highestKept int) {
	entries, _ := os.ReadDir("/proc/self/fd") // without /proc they stay open until the trainers are gone
	for _, entry := range entries {
		fd, err := strconv.Atoi(entry.Name())
		if err != nil || fd <= highestKept {
			continue
		}
		if flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); err == nil && flags&unix.FD_CLOEXEC == 0 {
			_ = unix.Close(fd)
		}
	}
}
