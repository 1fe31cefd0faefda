// Package attach connects a trainer or its wrapper to the daemon on its node, and starts one if there is none.
package attach

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

// SendWithin bounds a write to a daemon that has stopped reading.
const SendWithin = time.Second

// ErrAbsent means that no daemon is there, or that it was just leaving.
var ErrAbsent = errors.New("no daemon is listening")

// Ask opens a connection with a request, and returns the first reply. The daemon's refusal is an error.
func Ask(ctx context.Context, socket string, request wire.Request) (*wire.Conn, *wire.Reply, error) {
	var dialer net.Dialer
	raw, err := dialer.DialContext(ctx, "unix", socket)
	if errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.EAGAIN) {
		return nil, nil, ErrAbsent
	} else if err != nil {
		return nil, nil, err
	}
	conn, err := wire.NewConn(raw.(*net.UnixConn))
	if err != nil {
		return nil, nil, fmt.Errorf("%s is not this job's daemon: %w", socket, err)
	}
	stop := context.AfterFunc(ctx, conn.Close)
	request.Version = wire.Version
	var reply wire.Reply
	var files []*os.File
	err = errors.Join(conn.AskForPid(), conn.Send(request, SendWithin))
	if err == nil {
		files, err = conn.Receive(&reply, 0)
		wire.CloseFiles(files)
	}
	switch {
	case !stop():
		err = fmt.Errorf("this node's daemon (pid %d) did not answer: %w", conn.Pid, context.Cause(ctx))
	case err != nil:
		err = fmt.Errorf("%w: %w", ErrAbsent, err)
	case reply.Refusal != "":
		err = errors.New(wire.Printable(reply.Refusal))
	case reply.Version != wire.Version:
		err = errors.New(wire.OtherVersion(reply.Version, wire.Version))
	default:
		return conn, &reply, nil
	}
	conn.Close()
	return nil, nil, err
}

// Own opens a connection to the daemon of this very launch. Whoever binds its socket first starts it.
func Own(ctx context.Context, j job.Job, s settings.Settings, request wire.Request) (*wire.Conn, error) {
	const retryAfter, mostStarts = 5 * time.Millisecond, 5
	ctx, cancel := context.WithTimeout(ctx, s.StartTimeout)
	defer cancel()
	socket := job.SocketName(j.ID, s.NodeName)
	var exited <-chan error
	for starts := 0; ; {
		conn, _, err := Ask(ctx, socket, request)
		if !errors.Is(err, ErrAbsent) {
			return conn, err
		}
		if exited != nil {
			// A daemon also exits without an error, if other tasks came and went before this one connected. Then start another.
			select {
			case failure := <-exited:
				if failure != nil || starts >= mostStarts {
					return nil, fmt.Errorf("this node's daemon ended as it started: %w", errors.Join(failure, err))
				}
			case <-time.After(SendWithin):
			}
		}
		exited, err = spawn(socket, Spawned{Job: j, Settings: s}, request.Join != nil)
		if err == nil {
			starts++
		} else if !errors.Is(err, syscall.EADDRINUSE) {
			return nil, fmt.Errorf("start this node's daemon: %w", err)
		} else {
			time.Sleep(retryAfter)
		}
	}
}

// JoinRequest asks for a rank's place in the group of its whole job.
func JoinRequest(j job.Job, s settings.Settings) wire.Join {
	hosts := j.Hosts
	if hosts == nil && !j.OneNode {
		hosts = j.AllocationHosts
	}
	return wire.Join{Job: job.Launch(j.ID, j.Generation), Rank: j.Rank, Size: j.Size, LocalSize: j.LocalSize, OneNode: j.OneNode,
		Hosts: j.Hosts, Needs: hosts, MinRanks: s.MinRanks, HangAfter: s.HangAfter, Trace: tracePath(j, s), Report: s.Report, Hint: j.Hint(),
		Timeout: s.StartWithin(job.CountNodes(j.Hosts, j.Size, j.LocalSize))}
}

// ShareSecret answers the daemon's WantSecret, and returns the secret if it could get one.
func ShareSecret(conn *wire.Conn, j job.Job, s settings.Settings) []byte {
	if !j.SharesSecret {
		return nil // the wrapper of this rank answers
	}
	secret, err := job.ShareSecret(context.Background(), j, s)
	if err == nil {
		err = conn.Send(wire.Request{Secret: secret}, SendWithin)
	}
	if err != nil {
		s.Logger(process.Stderr).Warn("the nodes' secrets seem to differ, and rank 0's cannot be had through the launcher: give every node the same RINGD_SECRET", "rank", j.Rank, "error", err)
	}
	return secret
}

// tracePath is absolute, because the daemon may work in another folder. A restart keeps the trace that shows its cause.
func tracePath(j job.Job, s settings.Settings) string {
	path := s.Trace
	if absolute, err := filepath.Abs(path); err == nil && path != "" {
		path = absolute
	}
	if path != "" && j.Generation > 1 {
		path += fmt.Sprint(".restart", j.Generation-1)
	}
	return path
}

// AwaitSettled keeps a task alive after its goodbye, until the daemon answers or hangs up, or for a few seconds.
// Slurm kills a node's daemon as soon as the last task there has ended.
func AwaitSettled(settled, hungUp <-chan struct{}) {
	select {
	case <-settled:
	case <-hungUp:
	case <-time.After(3 * time.Second):
	}
}

// StandingSocket is where daemons in a Slurm step of their own would listen. It is empty outside Slurm, and for an
// elastic launch, whose restarted ranks could not tell which daemons it had formed on. It is also empty under --spares,
// where ranks must use the daemons of their wrappers.
func StandingSocket(j job.Job, s settings.Settings) string {
	if j.Allocation == "" || j.Allocation == j.ID || s.MinRanks > 0 || j.Generation > 0 {
		return ""
	}
	return job.SocketName(j.Allocation, s.NodeName)
}
