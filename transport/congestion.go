package transport

import (
	"net"
	"strings"

	"golang.org/x/sys/unix"
)

// avoidPacing takes a socket off BBR, if that is the system's default. A collective sends in bursts, from
// which BBR learns too low a rate, and it then paces with a timer per burst. Any other default is the site's choice.
func avoidPacing(conn net.Conn) {
	if socket, ok := conn.(*net.TCPConn); ok {
		if raw, err := socket.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { replaceBBR(int(fd)) }) // it is only slower otherwise
		}
	}
}

func replaceBBR(fd int) {
	if current, err := unix.GetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION); err != nil || !strings.HasPrefix(current, "bbr") {
		return
	}
	// Users may always choose Reno, and CUBIC only where the site allows it.
	for _, algorithm := range []string{"cubic", "reno"} {
		if unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, algorithm) == nil {
			return
		}
	}
}
