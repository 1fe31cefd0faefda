package link

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/packing"
)

// packed is the Carrier of a link that stays on TCP.
type packed struct {
	*packing.Writer
	*packing.Reader
	tcp *Link
}

func (l *Link) overTCP() Carrier {
	return &packed{packing.NewWriter(l, l.set.saved), packing.NewReader(l), l}
}

func (p *packed) Drained() bool { return p.tcp.Drained() && !p.Holds() }

// HasCore implements packing.Sink.
func (l *Link) HasCore() bool { return l.set.HasCore }

// Limit implements packing.Sink. Data waits for the link if it has not left this node although the peer has room for it.
// An encrypted link reports no limit, since the length of packed data tells of its content.
func (l *Link) Limit() float64 {
	const leastBacklog = 32 << 10
	if l.writer == nil || l.encrypted {
		return 0
	}
	info := socketOption[unix.TCPInfo](l.writer.Fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	room := max(int(info.Snd_wnd)-int(info.Unacked)*int(info.Snd_mss), 0)
	if min(int(info.Notsent_bytes), room)+DeviceQueued(l.writer.Fd) < leastBacklog {
		return 0
	}
	return float64(info.Delivery_rate)
}

// DeviceQueued is what TCP has sent and the network device has not.
func DeviceQueued(fd int) int {
	return int(socketOption[[unix.SK_MEMINFO_WMEM_ALLOC + 1]uint32](fd, unix.SOL_SOCKET, unix.SO_MEMINFO)[unix.SK_MEMINFO_WMEM_ALLOC])
}

// socketOption is zero if the kernel lacks it. Unlike those of package unix, it allocates nothing.
func socketOption[T any](fd, level, name int) (value T) {
	size := uint32(unsafe.Sizeof(value))
	_, _, _ = unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), uintptr(name), uintptr(unsafe.Pointer(&value)), uintptr(unsafe.Pointer(&size)), 0)
	return value
}
