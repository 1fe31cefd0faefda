package datapath

import (
	"encoding/binary"
	"fmt"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/ring"
	"github.com/ringd/ringd/transport"
)

// link counts what passes, or stands for a connection that could not be made.
type link struct {
	socket  *transport.Link
	err     error
	traffic *traffic
	// conn is what socket was made of. It stays open only under TLS.
	conn net.Conn
}

func (l *link) Send(buffers [][]byte) (int, error) {
	if l.err != nil {
		return 0, l.err
	}
	n, err := l.socket.Send(buffers)
	l.traffic.sent.Add(uint64(n))
	return n, err
}

func (l *link) Receive(buffers [][]byte) (int, error) {
	if l.err != nil {
		return 0, l.err
	}
	n, err := l.socket.Receive(buffers)
	l.traffic.received.Add(uint64(n))
	return n, err
}

// links connects one lane to its peers on demand. Both ends need a link at the same step, and the lower node dials.
type links struct {
	path   *Path
	stream int
	// polled belongs to the lane's goroutine.
	polled []unix.PollFd

	mu sync.Mutex
	// event is an eventfd that interrupts Wait.
	event   int
	byNode  map[int]*link
	dialled map[int]bool
	closed  bool
}

func newLinks(path *Path, stream int) (*links, error) {
	event, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("create an eventfd: %w", err)
	}
	return &links{path: path, stream: stream, event: event, byNode: map[int]*link{}, dialled: map[int]bool{}}, nil
}

// Link implements ring.Network.
func (l *links) Link(node int) ring.Link {
	l.mu.Lock()
	defer l.mu.Unlock()
	if found := l.byNode[node]; found != nil {
		return found
	}
	if l.path.Topology.Self < node && !l.dialled[node] {
		l.dialled[node] = true
		l.path.running.Go(func() {
			if conn, err := l.path.Dial(l.path.ctx, node, l.stream); err != nil {
				l.install(node, &link{err: err})
			} else {
				l.add(node, conn)
			}
		})
	}
	return nil
}

// Broken implements ring.Network.
func (l *links) Broken(node int, seq uint64, err error) {
	if l.path.ctx.Err() == nil {
		l.path.Broken(node, seq, err)
	}
}

func (l *links) add(node int, conn net.Conn) {
	socket, err := transport.NewLink(conn)
	l.install(node, &link{socket: socket, err: err, conn: conn, traffic: l.path.trafficWith(node)})
}

func (l *links) install(node int, made *link) {
	l.mu.Lock()
	unwanted := l.closed || l.byNode[node] != nil
	if !unwanted {
		l.byNode[node] = made
	}
	l.mu.Unlock()
	if unwanted && made.socket != nil {
		made.socket.Close(0)
	}
	l.Interrupt()
}

func (l *links) Interrupt() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.closed {
		_, _ = unix.Write(l.event, binary.NativeEndian.AppendUint64(nil, 1)) // a full counter interrupts too
	}
}

func (l *links) Wait(pump *ring.Pump, limit time.Duration) {
	l.mu.Lock()
	l.polled = append(l.polled[:0], unix.PollFd{Fd: int32(l.event), Events: unix.POLLIN})
	pump.Blocked(func(node int, sending, receiving bool) {
		poll := unix.PollFd{Fd: int32(l.byNode[node].socket.Fd())}
		if sending {
			poll.Events |= unix.POLLOUT
		}
		if receiving {
			poll.Events |= unix.POLLIN
		}
		l.polled = append(l.polled, poll)
	})
	l.mu.Unlock()
	// Every error means "look again".
	if _, err := unix.Poll(l.polled, int(limit.Milliseconds())); err == nil && l.polled[0].Revents != 0 {
		var counter [8]byte
		_, _ = unix.Read(l.event, counter[:])
	}
}

func (l *links) close(closing *sync.WaitGroup, linger time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	_ = unix.Close(l.event)
	for _, link := range l.byNode {
		if link.socket != nil {
			closing.Go(func() { link.socket.Close(linger) })
		}
	}
}
