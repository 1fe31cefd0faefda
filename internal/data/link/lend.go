package link

import (
	"slices"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/process"
)

// A link lends by passing references to the caller's pages through a pipe into its socket.

const (
	pipeBytes = 1 << 20
	// Through a pipe of less than leastPipeBytes, the further system calls cost more than a copy.
	leastPipeBytes = 64 << 10
	// copyFor is how long links copy once the user's pipes have used up fs.pipe-user-pages-soft, which leaves new ones 8 KiB.
	copyFor = time.Second
)

// pipes holds empty pipes, so that a link has one only while it is in the middle of lending.
var pipes = make(chan [2]int, 2)

// cannotLend is set once the system has refused, as a sandbox may.
var cannotLend atomic.Bool

// noPipeUntil holds a time of shm.Now.
var noPipeUntil atomic.Int64

type lender struct {
	pipe [2]int
	// piped counts the bytes in the pipe, which are the next of the stream. Without any, the link has no pipe.
	piped int
	// lentUpTo is where in the stream the newest lent byte stands.
	lentUpTo uint64
	// sending holds connections whose peer has stopped sending, while they may still read what was lent.
	sending []*connection
	vector  [1][]byte
}

// Lend implements ring.Lender.
func (l *Link) Lend(header, data []byte) (int, error) {
	// Nothing that was lent to a tunnel could be recalled.
	if l.writer == nil || (l.piped == 0 && (l.encrypted || !l.takePipe())) {
		return l.Send([][]byte{header, data})
	}
	sent := 0
	if len(header) > 0 {
		var err error
		l.vector[0] = header
		sent, err = l.wrote(l.writer.send(l.vector[:], unix.MSG_MORE))
		if sent < len(header) {
			l.releasePipe()
			return sent, err
		}
	}
	if l.piped < len(data) {
		rest := unix.Iovec{Base: &data[l.piped]}
		rest.SetLen(len(data) - l.piped)
		n, _, errno := unix.RawSyscall6(unix.SYS_VMSPLICE, uintptr(l.pipe[1]), uintptr(unsafe.Pointer(&rest)), 1, unix.SPLICE_F_NONBLOCK, 0, 0)
		if errno == 0 {
			l.piped += int(n)
		} else if l.piped == 0 {
			cannotLend.Store(true)
			l.releasePipe()
			n, err := l.Send([][]byte{data})
			return sent + n, err
		}
	}
	n, err := l.wrote(splice(l.pipe[0], l.writer.Fd, min(l.piped, len(data))))
	l.piped, l.lentUpTo = l.piped-n, l.sent
	if l.piped == 0 {
		l.releasePipe()
	}
	return sent + n, err
}

// splice has no MSG_NOSIGNAL, and the host program may have made SIGPIPE fatal.
func splice(from, to, bytes int) (int, error) {
	var n uintptr
	var errno unix.Errno
	process.WithoutSIGPIPE(func() bool {
		n, _, errno = unix.RawSyscall6(unix.SYS_SPLICE, uintptr(from), 0, uintptr(to), 0, uintptr(bytes), unix.SPLICE_F_NONBLOCK)
		return errno != 0 || int(n) < bytes // it may have sent a part before it met the end
	})
	return outcome("send", int(n), errno)
}

func (l *lender) takePipe() bool {
	if cannotLend.Load() {
		return false
	}
	select {
	case l.pipe = <-pipes:
		return true
	default:
		return int64(shm.Now()) >= noPipeUntil.Load() && l.makePipe()
	}
}

func (l *lender) makePipe() bool {
	var pipe [2]int
	if unix.Pipe2(pipe[:], unix.O_CLOEXEC|unix.O_NONBLOCK) != nil {
		return false
	}
	_, _ = unix.FcntlInt(uintptr(pipe[0]), unix.F_SETPIPE_SZ, pipeBytes) // the size that it has may do
	if size, _ := unix.FcntlInt(uintptr(pipe[0]), unix.F_GETPIPE_SZ, 0); size < leastPipeBytes {
		_, _ = unix.Close(pipe[0]), unix.Close(pipe[1])
		noPipeUntil.Store(int64(shm.Now() + copyFor))
		return false
	}
	l.pipe = pipe
	return true
}

// releasePipe also drops what a pipe still holds.
func (l *lender) releasePipe() {
	pipe, empty := l.pipe, l.piped == 0
	if pipe == [2]int{} {
		return
	}
	l.pipe, l.piped = [2]int{}, 0
	if empty {
		select {
		case pipes <- pipe:
			return
		default:
		}
	}
	_, _ = unix.Close(pipe[0]), unix.Close(pipe[1])
}

// holdsLoans reports whether this node's kernel may still read memory that was lent.
func (l *Link) holdsLoans() bool {
	queued := l.piped
	for _, c := range slices.Concat(l.sending, l.unread) {
		queued += Queued(c.Fd, unix.SIOCOUTQ)
	}
	return l.piped > 0 || l.lentUpTo+uint64(queued) > l.sent && l.lentUpTo > 0
}

// HoldsLoans reports whether any link may still read memory that was lent.
func (s *Set) HoldsLoans() bool { return slices.ContainsFunc(s.links, (*Link).holdsLoans) }

// Recall resets the connections that do, which makes the kernel forget what they had yet to send.
func (s *Set) Recall() {
	for _, l := range s.links {
		if l.holdsLoans() {
			for _, c := range slices.Concat(l.sending, l.unread) {
				var nowhere unix.RawSockaddrAny // its family is AF_UNSPEC
				_, _, _ = unix.Syscall(unix.SYS_CONNECT, uintptr(c.Fd), uintptr(unsafe.Pointer(&nowhere)), unix.SizeofSockaddrAny)
			}
			l.close()
		}
	}
}
