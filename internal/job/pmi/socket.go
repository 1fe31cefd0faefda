package pmi

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	maxLine = 4096
	// pollMillis is how long a wait takes to notice that its context has ended.
	pollMillis = 50
)

// socket is our own descriptor of the launcher's socket. An MPI library may share the socket, so its
// flags stay as they are (which rules out the net package) and no byte past a reply is read.
type socket int

// inherit duplicates PMI_FD, because MPI_Finalize closes that number and anything may then reuse it.
func inherit(number string) (socket, error) {
	inherited, err := strconv.ParseUint(number, 10, 31)
	if err != nil {
		return 0, fmt.Errorf("PMI_FD=%.40q is not a number", number)
	}
	if _, err := unix.GetsockoptInt(int(inherited), unix.SOL_SOCKET, unix.SO_TYPE); err != nil {
		return 0, fmt.Errorf("PMI_FD=%d is not an open socket (%w): MPI_Finalize or a parent process closed it; "+
			"put ringd run before the command", inherited, err)
	}
	return duplicate(uintptr(inherited))
}

func duplicate(fd uintptr) (socket, error) {
	own, err := unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0)
	return socket(own), err
}

func dial(ctx context.Context, address string) (s socket, err error) {
	if isConnectedTo(address) {
		// Hydra answers only a rank's newest connection, so MPI would hang.
		return 0, errors.New("MPI_Init has taken this rank's PMI_PORT: put ringd run before the command, or drop -pmi-port")
	}
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return 0, fmt.Errorf("PMI_PORT=%.80q: %w", address, err)
	}
	raw, err := conn.(*net.TCPConn).SyscallConn()
	if err == nil {
		controlErr := raw.Control(func(fd uintptr) { s, err = duplicate(fd) })
		err = errors.Join(err, controlErr)
	}
	return s, errors.Join(err, conn.Close())
}

// isConnectedTo reports whether this process has a socket whose peer has the address's port.
func isConnectedTo(address string) bool {
	entries, err := os.ReadDir("/proc/self/fd")
	return err == nil && slices.ContainsFunc(entries, func(entry os.DirEntry) bool {
		fd, err := strconv.Atoi(entry.Name())
		if err != nil {
			return false
		}
		peer, _ := unix.Getpeername(fd) // nil for all but connected sockets
		switch peer := peer.(type) {
		case *unix.SockaddrInet4:
			return strings.HasSuffix(address, fmt.Sprint(":", peer.Port))
		case *unix.SockaddrInet6:
			return strings.HasSuffix(address, fmt.Sprint(":", peer.Port))
		}
		return false
	})
}

func (s socket) await(ctx context.Context, event int16) error {
	for ctx.Err() == nil {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(s), Events: event}}, pollMillis)
		if err != unix.EINTR && (err != nil || ready > 0) {
			return err
		}
	}
	return context.Cause(ctx)
}

func (s socket) writeLine(ctx context.Context, line string) error {
	for rest := []byte(line + "\n"); len(rest) > 0; {
		if err := s.await(ctx, unix.POLLOUT); err != nil {
			return err
		}
		// SIGPIPE would kill a C or Python host.
		n, err := unix.SendmsgN(int(s), rest, nil, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
		if err != nil && err != unix.EAGAIN && err != unix.EINTR {
			return err
		}
		rest = rest[n:]
	}
	return nil
}

func (s socket) readLine(ctx context.Context) (string, error) {
	var line bytes.Buffer
	for line.Len() < maxLine {
		var next [1]byte
		n, _, err := unix.Recvfrom(int(s), next[:], unix.MSG_DONTWAIT)
		switch {
		case err == unix.EAGAIN || err == unix.EINTR:
			if err := s.await(ctx, unix.POLLIN); err != nil {
				return "", err
			}
		case err != nil:
			return "", err
		case n == 0:
			return "", io.EOF
		case next[0] == '\n':
			return line.String(), nil
		default:
			line.WriteByte(next[0])
		}
	}
	return "", fmt.Errorf("a reply of more than %d bytes", maxLine)
}

// ServerPID returns the process that made the socket pair behind PMI_FD, or 0 if that is unknown.
// It sends nothing, so it leaves nothing to finalize.
func ServerPID(lookup func(string) (string, bool)) int {
	number, _ := lookup("PMI_FD")
	fd, err := strconv.Atoi(number)
	if err != nil {
		return 0
	}
	peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return 0
	}
	return int(peer.Pid)
}
