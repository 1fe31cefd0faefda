// Package link is the sockets that a rank or a lane has borrowed from the daemon's data path.
//
// A Link is one stream of bytes each way, which one connection after another carries. The daemons may end a
// connection at any moment, to save descriptors, by shutting its sending side down. Whatever it has accepted still
// arrives. Whoever then has more to say asks for the next, on which each end first says how many bytes it has sent.
// Where both nodes have RDMA, that stream only serves to set a queue pair up, which then is the link's Carrier.
package link

import (
	"cmp"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/rdma"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// ErrLeft is the error of a link whose partner has left the group. The daemon knows that already.
var ErrLeft = errors.New("the rank at the other end has left")

// Link belongs to the owner of its Set. No method blocks.
type Link struct {
	ID  wire.LinkID
	set *Set
	// unread holds the connections that have not been read to their end, oldest first. reading is the number of the next to read.
	unread  []*connection
	reading int
	// writer is the newest connection, unless that takes no more. known counts the connections so far.
	writer       *connection
	known, asked int
	// redialAt is when a link that only waits for data may next ask for a connection.
	redialAt, redialPause time.Duration
	// encrypted is set once a connection has been the near end of a TLS tunnel.
	encrypted bool
	// stash holds what was left in connections that have ended.
	stash          []byte
	sent, received uint64
	err            error
	// events has POLLIN or POLLOUT if a call has found no data or no room since the last Rearm.
	// quiet says that a Poll found nothing to read.
	events int16
	quiet  bool
	lender
	// carrier packs for the link itself, or is rdma, or nil during the negotiation.
	carrier     Carrier
	rdma        *rdmaLink
	negotiation *rdma.Negotiation
	impassable  wire.Impassable
}

type connection struct {
	Socket
	number int
	// opening is the sender's count, of which got bytes have arrived. The first connection has none.
	opening [8]byte
	got     int
}

func (l *Link) adopt(number, fd int) {
	domain, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DOMAIN) // what is no socket fails in its first use
	c := &connection{Socket: Socket{Fd: fd}, number: number}
	l.encrypted = l.encrypted || domain == unix.AF_UNIX
	index, _ := slices.BinarySearchFunc(l.unread, number, func(c *connection, number int) int { return c.number - number })
	l.unread, l.quiet = slices.Insert(l.unread, index, c), false
	if number == 0 {
		c.got = len(c.opening)
	}
	if number < l.known {
		return
	}
	l.writer, l.known = c, number+1
	if number > 0 {
		// A new socket has room for this, unless it has ended already.
		if n, _ := c.Send([][]byte{binary.LittleEndian.AppendUint64(nil, l.sent)}); n != len(c.opening) {
			l.writer = nil
		}
	}
}

// IsEncrypted and Impassable implement rdma.TCP.
func (l *Link) IsEncrypted() bool { return l.encrypted }

func (l *Link) Impassable() wire.Impassable { return l.impassable }

// ask asks for the next connection, once.
func (l *Link) ask() {
	if l.isAsking() || l.err != nil || (wire.IsMail(l.ID.Lane) && l.set.asking >= maxAsking) {
		return
	}
	l.asked = l.known + 1
	l.set.asking++
	l.set.keeper.Ask(l.ID, l.known)
}

func (l *Link) isAsking() bool { return l.asked > l.known }

// Send implements ring.Link.
func (l *Link) Send(buffers [][]byte) (int, error) {
	if l.writer == nil {
		l.ask()
		return 0, l.err
	}
	return l.wrote(l.writer.Send(buffers))
}

func (l *Link) wrote(n int, err error) (int, error) {
	l.sent += uint64(n)
	switch {
	case err == nil && n == 0:
		l.events |= unix.POLLOUT
	case err == nil:
	case errors.Is(err, unix.EPIPE):
		l.writer = nil
		l.ask()
	default:
		l.writer, l.err = nil, cmp.Or(l.err, err)
	}
	if l.writer == nil && n == 0 {
		return 0, l.err
	}
	return n, nil
}

// Receive implements ring.Link. It returns an error only once all that came before it has been read.
func (l *Link) Receive(buffers [][]byte) (int, error) {
	if n := l.take(buffers); n > 0 {
		l.redialPause, l.redialAt = 0, 0
		return n, nil
	}
	l.events |= unix.POLLIN
	if len(l.unread) == 0 && !wire.IsMail(l.ID.Lane) {
		l.askToReceive()
	}
	return 0, l.err
}

// askToReceive finds out whether a connection has ended for a worse reason than to save descriptors, since a lane's data
// must come. A sender asks by itself. So this gets ever rarer, or more waiting links than a daemon keeps open would push
// each other out without end.
func (l *Link) askToReceive() {
	const shortestPause, longestPause = 500 * time.Millisecond, 16 * time.Second
	if l.isAsking() {
		return
	}
	if now := shm.Now(); now >= l.redialAt {
		l.redialAt, l.redialPause = now+l.redialPause, min(max(2*l.redialPause, shortestPause), longestPause)
		l.ask()
	}
}

func (l *Link) take(buffers [][]byte) (n int) {
	for _, buffer := range buffers {
		if len(l.stash) == 0 {
			break
		}
		copied := copy(buffer, l.stash)
		l.stash, n = l.stash[copied:], n+copied
	}
	if n == 0 && !l.quiet {
		l.stash, n = nil, l.read(buffers)
	}
	return n
}

func (l *Link) read(buffers [][]byte) (n int) {
	for l.readable() {
		c := l.unread[0]
		var err error
		if c.got == len(c.opening) {
			n, err = c.Receive(buffers)
			l.received += uint64(n)
		} else if got, openingErr := l.readOpening(c); got {
			continue
		} else {
			err = openingErr
		}
		if err == nil {
			return n
		}
		if !errors.Is(err, io.EOF) {
			l.err = cmp.Or(l.err, err)
			l.close()
			return 0
		}
		l.drop()
	}
	return 0
}

func (l *Link) readable() bool { return len(l.unread) > 0 && l.unread[0].number == l.reading }

// readOpening makes sure that no byte was lost with the connection before.
func (l *Link) readOpening(c *connection) (bool, error) {
	n, err := c.Receive([][]byte{c.opening[c.got:]})
	c.got += n
	if c.got == len(c.opening) && binary.LittleEndian.Uint64(c.opening[:]) != l.received {
		return false, errors.New("a connection was closed before all its data had arrived")
	}
	return n > 0, err
}

// drop is done with reading the oldest connection.
func (l *Link) drop() {
	if l.writer == l.unread[0] {
		l.writer = nil
	}
	l.sending, l.unread, l.reading = append(l.sending, l.unread[0]), slices.Delete(l.unread, 0, 1), l.reading+1
	l.closeSent(false)
}

// closeSent closes the connections that have been read to their end, once they hold nothing that was lent, or all of them.
func (l *Link) closeSent(all bool) {
	l.sending = slices.DeleteFunc(l.sending, func(c *connection) bool {
		if !all && l.lentUpTo > 0 && Queued(c.Fd, unix.SIOCOUTQ) > 0 {
			return false
		}
		_ = unix.Close(c.Fd) // Linux frees the descriptor whatever it returns
		return true
	})
}

// empty reads the connections up to one that has ended, so that their descriptors can be closed.
func (l *Link) empty(number int) {
	l.closeSent(false)
	for l.reading <= number && l.readable() {
		l.stash = slices.Grow(l.stash, max(Queued(l.unread[0].Fd, unix.SIOCINQ), 1))
		n := l.read([][]byte{l.stash[len(l.stash):cap(l.stash)]})
		l.stash = l.stash[:len(l.stash)+n]
		if n == 0 {
			return
		}
	}
}

// Drained reports whether all that has been sent so far has been received, on connections that have all ended.
func (l *Link) Drained() bool { return len(l.unread) == 0 && len(l.stash) == 0 }

func (l *Link) close() {
	for len(l.unread) > 0 {
		l.drop()
	}
	l.closeSent(true)
	l.releasePipe()
}
