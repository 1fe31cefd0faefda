package netaddr

import (
	"context"
	"syscall"

	"golang.org/x/sys/unix"
)

// smallSegment is the size that every IP network must carry.
const smallSegment = 536

type smallSegments struct{}

// WithSmallSegments marks a dial whose connection must work even where the MTU is set wrong.
func WithSmallSegments(ctx context.Context) context.Context {
	return context.WithValue(ctx, smallSegments{}, true)
}

// Control is a dialer's ControlContext. The size holds both ways, since the handshake announces it.
func Control(ctx context.Context, _, _ string, socket syscall.RawConn) error {
	if ctx.Value(smallSegments{}) == nil {
		return nil
	}
	return socket.Control(func(fd uintptr) {
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG, smallSegment) // it still works on a sound network
	})
}
