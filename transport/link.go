package transport

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const maxBufs = 64

// Link is a non-blocking socket that Go's poller does not watch, for a caller that polls it itself.
// One Send and one Receive may run at a time; Close must overlap with neither.
type Link struct {
	fd      int
	tunnel  *tunnel // nil without TLS
	out, in message
}

// message is kept in the Link so that a system call allocates nothing.
type message struct {
	header unix.Msghdr
	iovecs [maxBufs]unix.Iovec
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
		return &Link{fd: fd, tunnel: tunnel}, nil
	}
	defer discard(conn)
	fd, err := duplicate(conn)
	if err != nil {
		return nil, fmt.Errorf("cannot make a link: %w", err)
	}
	return &Link{fd: fd}, nil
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
func (l *Link) Fd() int { return l.fd }

// Send writes what fits of the first 64 buffers, with one system call. It returns 0, nil if nothing does.
func (l *Link) Send(bufs [][]byte) (int, error) {
	n, errno := l.out.transfer(l.fd, unix.SYS_SENDTO, unix.SYS_SENDMSG, unix.MSG_NOSIGNAL, bufs)
	switch errno {
	case 0:
		return n, nil
	case unix.EAGAIN, unix.EINTR:
		return 0, nil
	}
	return 0, l.cause(os.NewSyscallError("send", errno))
}

// Receive reads what has arrived into the first 64 buffers, with one system call. It returns 0, nil
// if nothing has, and io.EOF at the end of the stream.
func (l *Link) Receive(bufs [][]byte) (int, error) {
	n, errno := l.in.transfer(l.fd, unix.SYS_RECVFROM, unix.SYS_RECVMSG, 0, bufs)
	switch {
	case errno == unix.EAGAIN, errno == unix.EINTR:
		return 0, nil
	case errno != 0:
		return 0, l.cause(os.NewSyscallError("receive", errno))
	case n == 0:
		return 0, l.cause(io.EOF)
	}
	return n, nil
}

// transfer reports empty buffers as EAGAIN, because a read of zero bytes would look like the end.
func (m *message) transfer(fd int, plainCall, vectorCall, flags uintptr, bufs [][]byte) (int, syscall.Errno) {
	count := 0
	for _, buf := range bufs[:min(len(bufs), maxBufs)] {
		if len(buf) > 0 {
			m.iovecs[count].Base = &buf[0]
			m.iovecs[count].SetLen(len(buf))
			count++
		}
	}
	var n uintptr
	var errno syscall.Errno
	switch count {
	case 0:
		return 0, unix.EAGAIN
	case 1: // spares the kernel copying a header and a vector
		n, _, errno = syscall.RawSyscall6(plainCall, uintptr(fd), uintptr(unsafe.Pointer(m.iovecs[0].Base)), uintptr(m.iovecs[0].Len), flags, 0, 0)
	default:
		m.header.Iov = &m.iovecs[0]
		m.header.SetIovlen(count)
		n, _, errno = syscall.RawSyscall(vectorCall, uintptr(fd), uintptr(unsafe.Pointer(&m.header)), flags)
	}
	clear(m.iovecs[:count]) // the buffers may be unmapped next
	return int(n), errno
}

// cause prefers the network's error to its echo on a tunnel's socket pair.
func (l *Link) cause(err error) error {
	if l.tunnel != nil {
		if failure := l.tunnel.failure.Load(); failure != nil {
			return *failure
		}
	}
	return err
}

// Close delivers what was sent, and blocks until the peer closes too or linger has passed. It reads
// and drops what still arrives, since closing over unread data would reset the connection.
func (l *Link) Close(linger time.Duration) {
	if l.fd < 0 {
		return
	}
	deadline := time.Now().Add(linger)
	if unix.Shutdown(l.fd, unix.SHUT_WR) == nil {
		l.drain(deadline)
	}
	if l.tunnel != nil {
		l.tunnel.close(deadline)
	}
	_ = unix.Close(l.fd) // Linux frees the descriptor whatever it returns
	l.fd = -1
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
			_, err := unix.Poll([]unix.PollFd{{Fd: int32(l.fd), Events: unix.POLLIN}}, int(left.Milliseconds())+1)
			if err != nil && err != unix.EINTR {
				return
			}
		}
	}
}
