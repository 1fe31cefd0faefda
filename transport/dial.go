package transport

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/ringd/ringd/internal/netaddr"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// The next address starts when the one before has failed, or has not connected for connectStagger,
	// or has connected but not answered for answerStagger. The second is longer so that a busy peer
	// is not moved to a slower network.
	connectStagger = 150 * time.Millisecond
	answerStagger  = 600 * time.Millisecond
	// railStagger stands for both after a rail, since a link that passes its rail over shares another for the whole epoch.
	railStagger = 2 * time.Second

	// Attempts are short and grow, since a fresh SYN ends an outage sooner than TCP's back-off does.
	firstConnectTimeout = 250 * time.Millisecond
	maxConnectTimeout   = time.Second
	firstAnswerTimeout  = 2 * time.Second
	maxAnswerTimeout    = proofTimeout
	firstRetryPause     = 5 * time.Millisecond
	maxRetryPause       = 200 * time.Millisecond
)

// progress is news of one address: a connection, a failure, or neither when TCP has connected.
type progress struct {
	index int
	conn  *Conn
	err   error
	final bool
}

// Dial connects to a node and hands it the greeting. It tries the node's addresses, staggered, and
// keeps trying until ctx ends or the node is known to be gone; then the error is a *DialError.
//
// A node whose Boot is zero stands for whichever other daemon of the job answers first at one of
// the addresses. Each of them is tried once.
func (e *Endpoint) Dial(ctx context.Context, to wire.Node, greeting []byte) (*Conn, error) {
	if len(greeting) > wire.MaxMessage/2 {
		return nil, errors.New("a connection's greeting exceeds the limit of 2 MiB")
	}
	for {
		conn, addr, err := e.race(ctx, to)
		if err != nil {
			return nil, err
		}
		e.book.update(conn.Peer.Boot, func(r *record) {
			switch rail := railOf(to); {
			case to.Boot == 0:
				r.seen = addr
			case addr == rail:
			case rail.IsValid() && time.Since(r.railFailed) > avoidRailsFor:
				r.proven, r.railFailed = addr, time.Now()
			default:
				r.proven = addr
			}
		})
		stop := context.AfterFunc(ctx, func() { discard(conn) })
		err = e.introduce(conn, greeting)
		if !stop() {
			err = errNoAnswer
		}
		if err == nil {
			return conn, nil
		}
		discard(conn)
		if to.Boot == 0 || !pause(ctx, firstRetryPause) {
			return nil, &DialError{addrs: []netip.AddrPort{addr}, errs: []error{err}}
		}
	}
}

func (e *Endpoint) race(ctx context.Context, to wire.Node) (*Conn, netip.AddrPort, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	addrs, known := e.book.candidates(to)
	failure := &DialError{addrs: addrs, errs: make([]error, len(addrs))}
	news := make(chan progress)
	next := time.NewTimer(0)
	defer next.Stop()

	stagger := func(index int, usual time.Duration) time.Duration {
		if index == 0 && addrs[0] == railOf(to) {
			return railStagger
		}
		return usual
	}
	started, absent := 0, 0
	for finished := 0; finished < len(addrs); {
		select {
		case <-ctx.Done():
			return nil, netip.AddrPort{}, failure
		case <-next.C:
			if started < len(addrs) {
				failure.errs[started] = errNoAnswer
				go e.pursue(ctx, to.Boot, addrs[started], started, news)
				next.Reset(stagger(started, connectStagger))
				started++
			}
		case p := <-news:
			if p.conn != nil {
				return p.conn, addrs[p.index], nil
			}
			if p.err == nil {
				if failure.errs[p.index] == errNoAnswer {
					next.Reset(stagger(p.index, answerStagger))
				}
				continue
			}
			failure.errs[p.index] = p.err
			if started > 1 || addrs[0] != railOf(to) || !os.IsTimeout(p.err) {
				next.Reset(0)
			}
			if p.final {
				finished++
			}
			if conclusive(p.err) {
				absent++
				if addrs[p.index] == known.proven || absent == len(addrs) {
					failure.Gone = true
					return nil, netip.AddrPort{}, failure
				}
			}
		}
	}
	return nil, netip.AddrPort{}, failure
}

// pursue tries one address until it has a final result or ctx ends.
func (e *Endpoint) pursue(ctx context.Context, boot uint64, addr netip.AddrPort, index int, news chan<- progress) {
	tell := func(p progress) {
		p.index = index
		select {
		case news <- p:
		case <-ctx.Done():
			if p.conn != nil {
				discard(p.conn)
			}
		}
	}
	connectTimeout, answerTimeout, retryPause := firstConnectTimeout, firstAnswerTimeout, firstRetryPause
	if boot == 0 {
		connectTimeout, answerTimeout = maxConnectTimeout, maxAnswerTimeout
	}
	for {
		began := time.Now()
		var conn *Conn
		socket, err := (&net.Dialer{Timeout: connectTimeout, ControlContext: netaddr.Control}).DialContext(ctx, "tcp", addr.String())
		if err == nil {
			tell(progress{})
			avoidPacing(socket)
			conn, err = e.callWithin(ctx, socket, boot, answerTimeout)
			answerTimeout = min(2*answerTimeout, maxAnswerTimeout)
		}
		if err != nil && ctx.Err() != nil {
			return
		}
		final := err == nil || boot == 0 || conclusive(err)
		tell(progress{conn: conn, err: err, final: final})
		if final || !pause(ctx, retryPause-time.Since(began)) {
			return
		}
		connectTimeout = min(connectTimeout*9/8, maxConnectTimeout)
		retryPause = min(2*retryPause, maxRetryPause)
	}
}

func (e *Endpoint) callWithin(ctx context.Context, socket net.Conn, boot uint64, timeout time.Duration) (*Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { discard(socket) })
	conn, err := e.call(socket, boot)
	if !stop() {
		return nil, ctx.Err()
	}
	if err != nil {
		discard(socket)
		e.noteRejection(socket.RemoteAddr(), err)
	}
	return conn, err
}

// pause reports whether ctx outlasted the duration.
func pause(ctx context.Context, duration time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(duration):
	}
	return ctx.Err() == nil
}
