package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// Inboxes hold a few round trips of a 400 Gbit/s port, and are powers of two. A lane copies only small steps.
const (
	laneInboxBytes, mailInboxBytes = 1 << 20, 256 << 10
	outboxBytes                    = 256 << 10
	// mostPinned bounds what all groups of a process lock, as shm.MaxLinks does their queue pairs.
	mostPinned = 512 << 20
)

// Config describes an owner of links: a rank, or one of the daemon's lanes.
type Config struct {
	wire.RDMA
	Layout *wire.Layout
	// Node is this one. Local is the owner's place among its ranks.
	Node, Local int
	// Window is the memory that lanes send from.
	Window []byte
	// Sealed stops all sending once it is not zero.
	Sealed   *atomic.Uint64
	Counters *[shm.MaxLinks]shm.LinkCounters
	Open     func(device string) (Device, error)
	// Quota is the process's if it is nil.
	Quota *Quota
}

// Adapter holds one owner's devices and streams, for one epoch. It belongs to one goroutine at a time.
type Adapter struct {
	Config
	devices map[string]*device
	// streams includes those that are being proved. proved counts the others.
	streams []*openStream
	proved  int
	closed  bool
	// windows counts the devices that have registered it.
	windows       int
	releaseWindow func()
}

type device struct {
	Device
	name string
	// window is nil until a lane needs it.
	window *Region
	users  int
}

// openStream is a stream with all that it holds.
type openStream struct {
	Stream
	device *device
	where  inboxAddress
	isUsed bool
	undo   []func()
}

func NewAdapter(config Config) *Adapter {
	return &Adapter{Config: config, devices: map[string]*device{}}
}

// InUse reports whether any link has taken RDMA.
func (a *Adapter) InUse() bool { return a.proved > 0 }

// Quota counts what the adapters of one process hold.
type Quota struct {
	mu              sync.Mutex
	streams, pinned int
}

var process Quota

// reserve takes a share of that, and returns how to give it back.
func (a *Adapter) reserve(streams, bytes int) (release func(), err error) {
	q := cmp.Or(a.Quota, &process)
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.streams+streams > shm.MaxLinks || q.pinned+bytes > mostPinned {
		return nil, Lack(fmt.Sprintf("has a process with as many RDMA links as one may have (%d, in %d MiB)", shm.MaxLinks, mostPinned>>20))
	}
	q.streams, q.pinned = q.streams+streams, q.pinned+bytes
	return func() { _, _ = a.reserve(-streams, -bytes) }, nil // giving back cannot fail
}

// Lack is an error that another port would not mend. Its text follows a host's name.
type Lack string

func (l Lack) Error() string { return string(l) }

// open makes a stream that is not connected yet.
func (a *Adapter) open(port wire.Port, isLane bool) (_ *openStream, err error) {
	s := &openStream{Stream: Stream{counters: new(shm.LinkCounters), sealed: a.Sealed, isAdaptive: port.Adaptive}}
	defer func() {
		if err != nil {
			a.close(s)
		}
	}()
	inboxBytes := mailInboxBytes
	if isLane {
		inboxBytes = laneInboxBytes
	}
	release, err := a.reserve(1, inboxBytes+outboxBytes)
	if err != nil {
		return nil, err
	}
	s.undo = append(s.undo, release)
	s.device, err = a.use(port.Device, isLane)
	if err != nil {
		return nil, err
	}
	if isLane {
		s.window = Piece{a.Window, s.device.window.LocalKey}
	}
	// The card is given whole pages, so the slack lies on one of its own.
	memory, err := unix.Mmap(-1, 0, outboxBytes+inboxBytes+slackBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	s.undo = append(s.undo, func() { _ = unix.Munmap(memory) }) // fails only for memory that is not mapped
	_ = unix.Madvise(memory, unix.MADV_DONTFORK)                // spares a fork the copy of pinned pages
	s.outbox.Data, s.inbox = memory[:outboxBytes], memory[outboxBytes:][:inboxBytes]
	outbox, err := s.register(s.outbox.Data, false)
	if err != nil {
		return nil, err
	}
	inbox, err := s.register(s.inbox, true)
	if err != nil {
		return nil, err
	}
	s.outbox.Key, s.where = outbox.LocalKey, inboxAddress{addressOf(s.inbox), inboxBytes, inbox.RemoteKey}
	s.qp, err = s.device.NewQueuePair(port)
	if err != nil {
		return nil, err
	}
	s.undo, a.streams = append(s.undo, s.qp.Close), append(a.streams, s)
	return s, s.qp.Receive(Depth)
}

func (s *openStream) register(memory []byte, peerWrites bool) (Region, error) {
	region, err := s.device.Register(memory, peerWrites)
	if err == nil {
		s.undo = append(s.undo, region.Close)
	}
	return region, err
}

// use opens a device, or counts one more user of it. A device that it returns with an error is counted too.
func (a *Adapter) use(name string, withWindow bool) (*device, error) {
	d := a.devices[name]
	if d == nil {
		opened, err := a.Open(name)
		if err != nil {
			return nil, err
		}
		d = &device{Device: opened, name: name}
		a.devices[name] = d
	}
	d.users++
	if !withWindow || d.window != nil {
		return d, nil
	}
	// Its pages count once, however many cards have them.
	if a.windows == 0 {
		var err error
		a.releaseWindow, err = a.reserve(0, len(a.Window))
		if err != nil {
			return d, err
		}
	}
	a.windows++
	release := func() {
		a.windows--
		if a.windows == 0 {
			a.releaseWindow()
		}
	}
	region, err := d.Register(a.Window, false)
	if err != nil {
		release()
		return d, err
	}
	d.window = &Region{LocalKey: region.LocalKey, Close: func() { region.Close(); release() }}
	return d, nil
}

func (a *Adapter) connect(s *openStream, node int, ports pair, peer offer) error {
	if bytes := peer.Inbox.Bytes; bytes != laneInboxBytes && bytes != mailInboxBytes {
		return errors.New("the other end has offered what no ringd does")
	}
	s.peer, s.room, s.receives = peer.Inbox, peer.Inbox.Bytes, Depth
	s.route = fmt.Sprintf("%s's %v to %s's %v", a.Layout.Nodes[a.Node].Host, ports.ours, a.Layout.Nodes[node].Host, ports.theirs)
	return s.qp.Connect(Path{Address: peer.Address, Port: ports.theirs, TrafficClass: a.TrafficClass, ServiceLevel: a.ServiceLevel, Patience: a.DeadAfter})
}

// close destroys the queue pair before its memory.
func (a *Adapter) close(s *openStream) {
	for _, undo := range slices.Backward(s.undo) {
		undo()
	}
	s.inbox, s.outbox, s.consumed, s.undo, s.err = nil, Piece{}, s.arrived, nil, cmp.Or(s.err, ErrEnded)
	a.streams = slices.DeleteFunc(a.streams, func(other *openStream) bool { return other == s })
	d := s.device
	s.device = nil
	if d == nil {
		return
	}
	d.users--
	if d.users == 0 {
		if d.window != nil {
			d.window.Close()
		}
		d.Close()
		delete(a.devices, d.name)
	}
}

// Close leaves nothing that a peer could write to.
func (a *Adapter) Close() {
	a.closed = true
	for len(a.streams) > 0 {
		a.close(a.streams[0])
	}
}

// Arm forgets what the streams have lacked. Call it before the last try that precedes a sleep.
func (a *Adapter) Arm() {
	for _, s := range a.streams {
		s.lacking = false
		s.qp.Arm()
	}
}

// Awaited appends the descriptors that will show what a stream has lacked since Arm. It also fails the streams that
// have gone unanswered for too long.
func (a *Adapter) Awaited(polled []unix.PollFd) []unix.PollFd {
	now := shm.Now()
	for _, s := range a.streams {
		if !s.lacking {
			continue
		}
		if s.isUsed {
			s.tick(now, a.DeadAfter)
		} else {
			s.tick(now, a.DeadAfter/probeShare)
		}
		if wanted := (unix.PollFd{Fd: int32(s.device.Fd()), Events: unix.POLLIN}); !slices.Contains(polled, wanted) {
			polled = append(polled, wanted)
		}
	}
	return polled
}

// LongestSleep is how soon Awaited must be called again.
func (a *Adapter) LongestSleep() time.Duration {
	if slices.ContainsFunc(a.streams, func(s *openStream) bool { return s.InFlight() }) {
		return longestGap / 2
	}
	return math.MaxInt64
}

// Woke takes what poll has found.
func (a *Adapter) Woke(polled []unix.PollFd) {
	for _, d := range a.devices {
		if slices.ContainsFunc(polled, func(p unix.PollFd) bool { return int(p.Fd) == d.Fd() && p.Revents != 0 }) {
			d.Drain()
		}
	}
}
