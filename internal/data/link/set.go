package link

import (
	"cmp"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/rdma"
	"github.com/ringd/ringd/internal/wire"
	"github.com/ringd/ringd/ring"
)

// maxAsking bounds the connections that a set waits for, so that an all-to-all dials a few partners at a time.
const maxAsking = 16

// Keeper is the daemon's side of a Set. No method waits for an answer.
type Keeper interface {
	// Ask asks for a link's connection with a number.
	Ask(id wire.LinkID, number int)
	// Broken says that a call cannot go on over a link.
	Broken(id wire.LinkID, seq uint64, err error)
	// Routed says what a link of a set that may use RDMA has settled on.
	Routed(wire.LinkRoute)
}

// Set is the links of one owner in one epoch. It belongs to one goroutine at a time, except for Give and Interrupt.
type Set struct {
	// HasCore says that the owner has a core to itself at present.
	HasCore bool

	keeper Keeper
	saved  *atomic.Uint64
	byID   map[wire.LinkID]*Link
	links  []*Link
	// Mail lists the links to other ranks. It only grows.
	Mail   []*Link
	asking int
	polled []unix.PollFd
	// adapter is nil on a node without RDMA.
	adapter *rdma.Adapter

	hasNews atomic.Bool
	// mu guards the rest.
	mu   sync.Mutex
	news []delivery
	// event is an eventfd while Wait sleeps, and zero otherwise.
	event               int
	interrupted, closed bool
}

type delivery struct {
	wire.LinkNews
	fd int
	// err goes with LinkFailed.
	err error
}

// NewSet takes the counter of the bytes that packing saves.
func NewSet(keeper Keeper, saved *atomic.Uint64) *Set {
	return &Set{keeper: keeper, saved: saved, byID: map[wire.LinkID]*Link{}}
}

// Link returns a link, which asks for a connection when it first needs one.
func (s *Set) Link(id wire.LinkID) *Link {
	l := s.byID[id]
	if l == nil {
		l = &Link{ID: id, set: s}
		s.byID[id], s.links = l, append(s.links, l)
		if s.adapter == nil {
			l.carrier = l.overTCP()
		}
		if wire.IsMail(id.Lane) {
			s.Mail = append(s.Mail, l)
		}
	}
	return l
}

// Broken tells the keeper of a link's error.
func (s *Set) Broken(id wire.LinkID, seq uint64, err error) {
	if !errors.Is(err, ErrLeft) && !errors.Is(err, rdma.ErrEnded) {
		s.keeper.Broken(id, seq, err)
	}
}

// Network returns the links of one lane.
func (s *Set) Network(lane int) ring.Network { return network{s, lane} }

type network struct {
	set  *Set
	lane int
}

func (n network) Link(node int) ring.Link {
	return n.set.Link(wire.LinkID{Lane: n.lane, Peer: node}).Carrier()
}

func (n network) Broken(node int, seq uint64, err error) {
	n.set.Broken(wire.LinkID{Lane: n.lane, Peer: node}, seq, err)
}

// Give takes the keeper's news, with the socket of a connection that has opened, which it closes.
// The owner must then Tend.
func (s *Set) Give(news wire.LinkNews, socket *os.File) {
	s.mu.Lock()
	defer s.mu.Unlock()
	// The kernel drops a descriptor for which the receiver has no room.
	fd, err := -1, error(unix.EMFILE)
	if socket != nil {
		// Go's poller watches a File, which would wake a thread for each packet.
		fd, err = unix.FcntlInt(socket.Fd(), unix.F_DUPFD_CLOEXEC, 0)
		_ = socket.Close()
	}
	if news.State == wire.LinkOpen && err != nil {
		news.State = wire.LinkFailed
	} else if news.State == wire.LinkFailed {
		err = errors.New(news.Failure)
	}
	if !s.closed {
		s.news = append(s.news, delivery{news, fd, err})
		s.hasNews.Store(true)
		untended.Add(1)
	} else if err == nil {
		_ = unix.Close(fd)
	}
}

// Tend takes in what Give has left.
func (s *Set) Tend() {
	if !s.hasNews.Load() {
		return
	}
	s.mu.Lock()
	news := s.news
	s.news = nil
	s.hasNews.Store(false)
	s.mu.Unlock()
	for _, d := range news {
		l := s.Link(d.ID)
		wasAsking := l.isAsking() && l.err == nil
		switch d.State {
		case wire.LinkOpen:
			l.adopt(d.Number, d.fd)
			if d.Number == 0 {
				l.impassable = d.Impassable
			}
		case wire.LinkEnded:
			l.empty(d.Number)
			if l.rdma != nil {
				l.rdma.hearGoodbye()
			}
		case wire.LinkLeft:
			l.err = cmp.Or(l.err, ErrLeft)
		default:
			l.err = cmp.Or(l.err, d.err, errors.New("the daemon has said nothing that makes sense"))
		}
		if wasAsking && (!l.isAsking() || l.err != nil) {
			s.asking--
		}
	}
	untended.Add(-int64(len(news)))
}

// untended counts the news that all sets have been given and have not taken in.
var untended atomic.Int64

// AwaitTending holds a giver back for a moment while the owners lag, since they close the connections that have ended.
func AwaitTending() {
	const most, tries = 16, 5
	for try := 0; try < tries && untended.Load() > most; try++ {
		time.Sleep(time.Millisecond)
	}
}

// PollMail saves a system call for each link that has no mail, where there are several.
func (s *Set) PollMail() {
	if len(s.Mail) < 3 {
		return
	}
	s.polled = s.polled[:0]
	for _, l := range s.Mail {
		if l.readable() && l.rdma == nil {
			s.polled = append(s.polled, unix.PollFd{Fd: int32(l.unread[0].Fd), Events: unix.POLLIN})
		}
	}
	if len(s.polled) == 0 {
		return
	}
	_, errno := s.poll()
	found := s.polled
	for _, l := range s.Mail {
		if l.readable() && l.rdma == nil {
			l.quiet, found = errno == 0 && found[0].Revents == 0, found[1:]
		}
	}
}

// poll does not wait.
func (s *Set) poll() (ready uintptr, errno unix.Errno) {
	ready, _, errno = unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(unsafe.SliceData(s.polled))), uintptr(len(s.polled)),
		uintptr(unsafe.Pointer(new(unix.Timespec))), 0, 0, 0)
	return ready, errno
}

// AwaitsConnection reports whether the keeper has yet to answer a request.
func (s *Set) AwaitsConnection() bool { return s.asking > 0 }

// Rearm forgets what the links have lacked, and any Interrupt. Call it before the last try that precedes a Wait.
func (s *Set) Rearm() {
	s.listen(0)
	for _, l := range s.links {
		l.events = 0
	}
	if s.adapter != nil {
		s.adapter.Arm()
	}
}

// Blocked reports whether a link has lacked data or room since Rearm.
func (s *Set) Blocked() bool {
	s.polled = s.polled[:0]
	for _, l := range s.links {
		if l.events&unix.POLLIN != 0 && l.readable() {
			s.polled = append(s.polled, unix.PollFd{Fd: int32(l.unread[0].Fd), Events: unix.POLLIN})
		}
		if l.events&unix.POLLOUT != 0 && l.writer != nil {
			s.polled = append(s.polled, unix.PollFd{Fd: int32(l.writer.Fd), Events: unix.POLLOUT})
		}
		if l.rdma != nil && l.rdma.InFlight() && l.rdma.hearGoodbye() {
			s.Interrupt()
		}
	}
	if s.adapter != nil {
		s.polled = s.adapter.Awaited(s.polled)
	}
	return len(s.polled) > 0
}

// Ready reports whether Wait would return at once. It stands in for Wait, where the owner polls.
func (s *Set) Ready() bool {
	if s.listen(0) {
		return true
	}
	if len(s.polled) == 0 {
		return false
	}
	ready, _ := s.poll() // every error means "look again"
	if s.adapter != nil {
		s.adapter.Woke(s.polled)
	}
	return ready != 0
}

// events holds spare eventfds, so that a set has one only while it sleeps.
var events = make(chan int, 4)

// Wait sleeps until a link that Blocked has found is ready, the time has passed, or Interrupt has been called.
func (s *Set) Wait(limit time.Duration) {
	if s.adapter != nil {
		limit = min(limit, s.adapter.LongestSleep())
		defer func() { s.adapter.Woke(s.polled) }()
	}
	var event int
	select {
	case event = <-events:
	default:
		var err error
		event, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
		if err != nil {
			_, _ = unix.Poll(s.polled, 1) // nothing can interrupt this, so it is short
			return
		}
	}
	if !s.listen(event) {
		s.polled = append(s.polled, unix.PollFd{Fd: int32(event), Events: unix.POLLIN})
		_, _ = unix.Ppoll(s.polled, new(unix.NsecToTimespec(int64(limit))), nil) // every error means "look again"
	}
	if s.listen(0) {
		_, _ = unix.Read(event, make([]byte, 8))
	}
	select {
	case events <- event:
	default:
		_ = unix.Close(event)
	}
}

// listen has Interrupt write to an eventfd, or to none. It reports whether Interrupt has been called since the last time.
func (s *Set) listen(event int) (interrupted bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	interrupted, s.interrupted, s.event = s.interrupted, false, event
	return interrupted
}

// Interrupt ends the present Wait, or else the next.
func (s *Set) Interrupt() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.event != 0 && !s.interrupted {
		_, _ = unix.Write(s.event, []byte{1, 0, 0, 0, 0, 0, 0, 0})
	}
	s.interrupted = true
}

// Close closes the owner's descriptors. The connections last until the keeper ends them.
func (s *Set) Close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	s.Tend()
	s.EndRDMA()
	for _, l := range s.links {
		l.close()
	}
}
