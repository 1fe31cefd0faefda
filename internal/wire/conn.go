package wire

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// maxFiles is the most descriptors that one message carries.
const maxFiles = 2

// Conn is one end of the daemon's Unix socket. The other end is known to have the same uid.
type Conn struct {
	// Pid is the other end's process, or zero if it is in another pid namespace.
	Pid int

	socket *net.UnixConn
	files  []*os.File
	// wantsPid is set from AskForPid until the next bytes have arrived.
	wantsPid bool
	// sending keeps frames whole.
	sending sync.Mutex
}

// NewConn takes over a socket, and closes it if another user is at the other end.
func NewConn(socket *net.UnixConn) (*Conn, error) {
	var peer *unix.Ucred
	err := WithFd(socket, func(fd int) (err error) {
		peer, err = unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		return err
	})
	if err == nil && int(peer.Uid) != os.Geteuid() {
		err = fmt.Errorf("the other end of the socket belongs to uid %d, not to uid %d", peer.Uid, os.Geteuid())
	}
	if err != nil {
		_ = socket.Close()
		return nil, err
	}
	return &Conn{Pid: int(peer.Pid), socket: socket}, nil
}

// WithFd lends the descriptor of a connection, which must be an open socket.
func WithFd(conn net.Conn, use func(fd int) error) error {
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return fmt.Errorf("a %T is not a socket", conn)
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) { err = use(int(fd)) })
	return cmp.Or(controlErr, err)
}

// AskForPid makes Pid that of the process which sends the next message. The end that dialled needs this: at first
// it knows only who bound the socket, and that is the task which started the daemon.
func (c *Conn) AskForPid() error {
	c.wantsPid = true
	return WithFd(c.socket, func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PASSCRED, 1) })
}

// Send writes a message with some descriptors. A zero limit waits until the connection closes.
func (c *Conn) Send(message any, limit time.Duration, files ...*os.File) error {
	frame, err := Frame(message)
	if err != nil {
		return err
	}
	var rights []byte
	if len(files) > 0 {
		fds := make([]int, len(files))
		for i, file := range files {
			fds[i] = int(file.Fd())
		}
		rights = unix.UnixRights(fds...)
	}
	c.sending.Lock()
	defer c.sending.Unlock()
	// Only sendmsg with MSG_NOSIGNAL is safe in a host program that has reset SIGPIPE.
	raw, err := c.socket.SyscallConn()
	if err := errors.Join(err, c.socket.SetWriteDeadline(deadline(limit))); err != nil {
		return err
	}
	waitErr := raw.Write(func(fd uintptr) bool {
		for len(frame) > 0 && err == nil {
			sent, sendErr := unix.SendmsgN(int(fd), frame, rights, nil, unix.MSG_NOSIGNAL)
			switch {
			case sendErr == nil:
				frame, rights = frame[sent:], nil
			case errors.Is(sendErr, unix.EAGAIN):
				return false
			case !errors.Is(sendErr, unix.EINTR):
				err = sendErr
			}
		}
		return true
	})
	return errors.Join(waitErr, err)
}

func deadline(limit time.Duration) time.Time {
	if limit == 0 {
		return time.Time{}
	}
	return time.Now().Add(limit)
}

// Receive reads a message, and returns the descriptors that came with it. Only one goroutine may call it.
func (c *Conn) Receive(message any, limit time.Duration) ([]*os.File, error) {
	err := c.socket.SetReadDeadline(deadline(limit))
	if err == nil {
		err = ReadFrame(rightsReader{c}, message)
	}
	files := c.files
	c.files = nil
	if err != nil {
		CloseFiles(files)
		return nil, err
	}
	return files, nil
}

type rightsReader struct{ *Conn }

func (r rightsReader) Read(data []byte) (int, error) {
	control := make([]byte, unix.CmsgSpace(unix.SizeofUcred)+unix.CmsgSpace(4*maxFiles))
	n, controlBytes, _, _, err := r.socket.ReadMsgUnix(data, control)
	if err != nil {
		return 0, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:controlBytes])
	for i := range messages {
		if sender, err := unix.ParseUnixCredentials(&messages[i]); err == nil && r.wantsPid {
			r.Pid, r.wantsPid = int(sender.Pid), false
		}
		fds, _ := unix.ParseUnixRights(&messages[i]) // other kinds carry nothing to close
		for _, fd := range fds {
			r.files = append(r.files, os.NewFile(uintptr(fd), "ringd shared memory"))
		}
	}
	switch {
	case len(r.files) > maxFiles:
		return 0, errors.New("too many descriptors in one message")
	case n == 0 && err == nil:
		return 0, io.EOF
	}
	return n, err
}

// Close ends the connection even if a forked child still holds it.
func (c *Conn) Close() {
	_, _ = c.socket.CloseWrite(), c.socket.Close()
}

// CloseFiles closes descriptors of shared memory, which have nothing to flush.
func CloseFiles(files []*os.File) {
	for _, file := range files {
		_ = file.Close()
	}
}

// StopReading makes Receive fail once it has returned what has arrived already.
func (c *Conn) StopReading() { _ = c.socket.CloseRead() }

// Duplicate returns a file of its own for a descriptor.
func Duplicate(fd int) (*os.File, error) {
	fd, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), "ringd"), nil
}
