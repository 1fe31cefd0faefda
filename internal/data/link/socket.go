package link

import (
	"io"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const maxBuffers = 64

// Socket is a descriptor that Go's poller does not watch. One Send and one Receive may run at a time.
type Socket struct {
	Fd      int
	out, in message
}

// message is kept in the Socket so that a system call allocates nothing.
type message struct {
	header unix.Msghdr
	iovecs [maxBuffers]unix.Iovec
}

// Send writes what fits of the first 64 buffers, with one system call. It returns 0, nil if nothing does.
func (s *Socket) Send(buffers [][]byte) (int, error) { return s.send(buffers, 0) }

func (s *Socket) send(buffers [][]byte, flags uintptr) (int, error) {
	n, errno := s.out.transfer(s.Fd, unix.SYS_SENDTO, unix.SYS_SENDMSG, unix.MSG_NOSIGNAL|flags, buffers)
	return outcome("send", n, errno)
}

// Receive reads what has arrived into the first 64 buffers, with one system call. It returns 0, nil
// if nothing has, and io.EOF at the end of the stream.
func (s *Socket) Receive(buffers [][]byte) (int, error) {
	n, errno := s.in.transfer(s.Fd, unix.SYS_RECVFROM, unix.SYS_RECVMSG, 0, buffers)
	if n == 0 && errno == 0 {
		return 0, io.EOF
	}
	return outcome("receive", n, errno)
}

func outcome(call string, n int, errno syscall.Errno) (int, error) {
	switch errno {
	case 0:
		return n, nil
	case unix.EAGAIN, unix.EINTR:
		return 0, nil
	}
	return 0, os.NewSyscallError(call, errno)
}

// transfer reports empty buffers as EAGAIN, because a read of zero bytes would look like the end.
func (m *message) transfer(fd int, plainCall, vectorCall, flags uintptr, buffers [][]byte) (int, syscall.Errno) {
	count := 0
	for _, buffer := range buffers[:min(len(buffers), maxBuffers)] {
		if len(buffer) > 0 {
			m.iovecs[count].Base = &buffer[0]
			m.iovecs[count].SetLen(len(buffer))
			count++
		}
	}
	// Any other holder of the socket could clear O_NONBLOCK.
	flags |= unix.MSG_DONTWAIT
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

// Queued counts the bytes in one of a socket's queues, such as unix.SIOCOUTQ.
func Queued(fd int, queue uint) int {
	bytes, _ := unix.IoctlGetUint32(fd, queue) // a socket that was reset holds nothing
	return int(bytes)
}
