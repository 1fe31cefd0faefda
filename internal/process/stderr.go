package process

import (
	"io"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Stderr is standard error for a guest in another program. Where nobody reads it, os.Stderr would end that program.
var Stderr io.Writer = stderr{}

type stderr struct{}

func (stderr) Write(text []byte) (written int, err error) {
	for written < len(text) && (err == nil || err == unix.EINTR) { //nolint:errorlint // an Errno, straight from the call
		WithoutSIGPIPE(func() bool {
			var n int
			n, err = unix.Write(unix.Stderr, text[written:])
			written += max(n, 0)
			return written < len(text)
		})
	}
	return written, err
}

// WithoutSIGPIPE runs a write that has no MSG_NOSIGNAL, and that reports whether it fell short.
func WithoutSIGPIPE(write func() (short bool)) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	blocked, before := uint64(1)<<(unix.SIGPIPE-1), uint64(0)
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGPROCMASK, unix.SIG_BLOCK, uintptr(unsafe.Pointer(&blocked)), uintptr(unsafe.Pointer(&before)), 8, 0, 0)
	if write() {
		_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGTIMEDWAIT, uintptr(unsafe.Pointer(&blocked)), 0, uintptr(unsafe.Pointer(new(unix.Timespec))), 8, 0, 0)
	}
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGPROCMASK, unix.SIG_SETMASK, uintptr(unsafe.Pointer(&before)), 0, 8, 0, 0)
}
