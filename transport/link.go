package transport

import (
	"crypto/tls"
	"fmt"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/wire"
)

// Link is a non-blocking socket that Go's poller does not watch, for callers that poll it themselves. Under TLS it is one
// end of a socket pair. It is not safe for concurrent use.
type Link struct {
	Fd     int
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
		return &Link{fd, tunnel}, nil
	}
	defer discard(conn)
	l := new(Link)
	// Package net has set O_NONBLOCK and TCP_NODELAY on the socket.
	err := wire.WithFd(conn, func(fd int) (err error) {
		l.Fd, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("cannot make a link: %w", err)
	}
	return l, nil
}

// HasTunnel reports whether the link is under TLS.
func (l *Link) HasTunnel() bool { return l.tunnel != nil }

// WithTCP lends the socket that faces the network.
func (l *Link) WithTCP(use func(fd int)) {
	if l.tunnel == nil {
		use(l.Fd)
		return
	}
	_ = wire.WithFd(l.tunnel.secure.NetConn(), func(fd int) error { // it is open until the link is released
		use(fd)
		return nil
	})
}

// Close delivers what was sent, and blocks until the peer closes too or linger has passed. It reads
// and drops what still arrives, since closing over unread data would reset the connection.
func (l *Link) Close(linger time.Duration) {
	const shortestPause, longestPause = 50 * time.Microsecond, 10 * time.Millisecond
	deadline, scratch, pause := time.Now().Add(linger), make([]byte, 64<<10), shortestPause
	for isOpen := unix.Shutdown(l.Fd, unix.SHUT_WR) == nil; isOpen; {
		n, _, err := unix.Recvfrom(l.Fd, scratch, unix.MSG_DONTWAIT)
		left := time.Until(deadline)
		if err == unix.EAGAIN && left > 0 {
			time.Sleep(pause) // thousands may close at once, and a poll would take a thread for each
			pause = min(2*pause, longestPause)
		} else {
			pause = shortestPause
		}
		isOpen = left > 0 && (n > 0 || err == unix.EAGAIN || err == unix.EINTR)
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
	_ = unix.Close(l.Fd) // Linux frees the descriptor whatever it returns
	l.Fd = -1
}
