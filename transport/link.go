package transport

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/link"
)

// Link is a non-blocking socket that Go's poller does not watch, for a caller that polls it itself.
// One Send and one Receive may run at a time; Close must overlap with neither.
type Link struct {
	socket link.Socket
	tunnel *tunnel // nil without TLS
}

// NewLink takes over a connection, even if it fails. Nothing may be reading or writing it.
func NewLink(conn net.Conn) (*Link, error) {
	if authenticated, ok := conn.(*Conn); ok {
		conn = authenticated.Conn
	}
	if secure, ok := conn.(*tls.Conn); ok {
		tunnel, fd, err := newTunnel(secure)
		if err != nil {
			discard(secure.NetConn())
			return nil, fmt.Errorf("cannot make an encrypted link: %w", err)
		}
		return &Link{socket: link.Socket{Fd: fd}, tunnel: tunnel}, nil
	}
	defer discard(conn)
	fd, err := duplicate(conn)
	if err != nil {
		return nil, fmt.Errorf("cannot make a link: %w", err)
	}
	return &Link{socket: link.Socket{Fd: fd}}, nil
}

// duplicate relies on package net, which has set O_NONBLOCK and TCP_NODELAY on the socket.
func duplicate(conn net.Conn) (fd int, err error) {
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return 0, fmt.Errorf("a %T is not a socket", conn)
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return 0, err
	}
	controlErr := raw.Control(func(original uintptr) { fd, err = unix.FcntlInt(original, unix.F_DUPFD_CLOEXEC, 0) })
	return fd, errors.Join(controlErr, err)
}

// Fd returns the descriptor to poll.
func (l *Link) Fd() int { return l.socket.Fd }

// Send writes what fits of the first 64 buffers, with one system call. It returns 0, nil if nothing does.
func (l *Link) Send(bufs [][]byte) (int, error) {
	n, err := l.socket.Send(bufs)
	return n, l.cause(err)
}

// Receive reads what has arrived into the first 64 buffers, with one system call. It returns 0, nil
// if nothing has, and io.EOF at the end of the stream.
func (l *Link) Receive(bufs [][]byte) (int, error) {
	n, err := l.socket.Receive(bufs)
	return n, l.cause(err)
}

// cause prefers the network's error to its echo on a tunnel's socket pair.
func (l *Link) cause(err error) error {
	if err != nil && l.tunnel != nil {
		if failure := l.tunnel.failure.Load(); failure != nil {
			return *failure
		}
	}
	return err
}

// Close delivers what was sent, and blocks until the peer closes too or linger has passed. It reads
// and drops what still arrives, since closing over unread data would reset the connection.
func (l *Link) Close(linger time.Duration) {
	if l.socket.Fd < 0 {
		return
	}
	deadline := time.Now().Add(linger)
	if unix.Shutdown(l.socket.Fd, unix.SHUT_WR) == nil {
		l.drain(deadline)
	}
	l.release(deadline)
}

// Release closes the descriptor, and leaves what has arrived to whoever holds a duplicate. It returns an error that
// encryption has hidden from that holder.
func (l *Link) Release() (err error) {
	if l.tunnel != nil && l.tunnel.failure.Load() != nil {
		err = *l.tunnel.failure.Load()
	}
	l.release(time.Now())
	return err
}

func (l *Link) release(deadline time.Time) {
	if l.tunnel != nil {
		l.tunnel.close(deadline)
	}
	_ = unix.Close(l.socket.Fd) // Linux frees the descriptor whatever it returns
	l.socket.Fd = -1
}

func (l *Link) drain(deadline time.Time) {
	scratch := [][]byte{make([]byte, 64<<10)}
	for {
		n, err := l.Receive(scratch)
		left := time.Until(deadline)
		if err != nil || left <= 0 {
			return
		}
		if n == 0 {
			_, err := unix.Poll([]unix.PollFd{{Fd: int32(l.socket.Fd), Events: unix.POLLIN}}, int(left.Milliseconds())+1)
			if err != nil && err != unix.EINTR {
				return
			}
		}
	}
}
