package transport

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/wire"
)

const pumpBuffer = 128 << 10

// tunnel pumps between a TLS connection and a socket pair, whose other end a Link polls.
type tunnel struct {
	secure  *tls.Conn
	plain   *net.UnixConn
	flushed chan struct{} // closed when nothing more will be encrypted
	failure atomic.Pointer[error]
}

func newTunnel(secure *tls.Conn) (*tunnel, int, error) {
	if err := secure.SetDeadline(time.Time{}); err != nil {
		return nil, 0, err
	}
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, 0, os.NewSyscallError("socketpair", err)
	}
	file := os.NewFile(uintptr(fds[1]), "tunnel")
	plain, err := net.FileConn(file)
	_ = file.Close() // FileConn holds a duplicate
	if err != nil {
		return nil, 0, errors.Join(err, unix.Close(fds[0]))
	}
	t := &tunnel{secure: secure, plain: plain.(*net.UnixConn), flushed: make(chan struct{})}
	go t.encrypt()
	go t.decrypt()
	return t, fds[0], nil
}

func (t *tunnel) encrypt() {
	defer close(t.flushed)
	if err := pump(t.secure, t.plain); err != nil {
		t.note(err)
		t.note(t.plain.CloseRead()) // makes a write fail
		return
	}
	// A FIN ends the stream. TLS's own alert has a fixed deadline, which a slow reader could outlast
	// and so be left with half a record.
	t.note(wire.WithFd(t.secure.NetConn(), func(fd int) error { return unix.Shutdown(fd, unix.SHUT_WR) }))
}

func (t *tunnel) decrypt() {
	t.note(pump(t.plain, t.secure))
	t.note(t.plain.CloseWrite())
}

// pump hides ReadFrom and WriteTo, which would ignore the buffer.
func pump(to io.Writer, from io.Reader) error {
	_, err := io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, make([]byte, pumpBuffer))
	return err
}

func (t *tunnel) note(err error) {
	if err != nil {
		t.failure.CompareAndSwap(nil, &err)
	}
}

func (t *tunnel) close(deadline time.Time) {
	select {
	case <-t.flushed:
	case <-time.After(time.Until(deadline)):
	}
	discard(t.secure.NetConn())
	discard(t.plain)
}
