package datapath

import (
	"crypto/tls"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/wire"
	"github.com/ringd/ringd/transport"
)

const (
	// gaugeFor outlasts the pause between two surveys of ringd top.
	gaugeFor = 5 * time.Second
	// sampleEvery is a mean. A fixed period could fall in step with the job's.
	sampleEvery = 15 * time.Millisecond
)

// gauge samples the sockets' queues from outside, so the lanes do nothing for it. Data that waits on a link's
// sender while its receiver has nothing to read is held up by the link. A late rank leaves both queues empty,
// or both full.
type gauge struct {
	mu      sync.Mutex
	until   time.Time
	running bool
	byPeer  map[int]samples
}

type samples struct{ taken, backlogged, unread uint64 }

// Gauge has the links sampled for the next few seconds. It must not overlap with Close.
func (p *Path) Gauge() {
	g := &p.gauge
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.byPeer == nil {
		g.byPeer = map[int]samples{}
	}
	if g.until = time.Now().Add(gaugeFor); !g.running {
		g.running = true
		p.running.Go(func() {
			for p.sample() {
				time.Sleep(sampleEvery/2 + rand.N(sampleEvery))
			}
		})
	}
}

// sample reports whether more samples are wanted.
func (p *Path) sample() bool {
	found := map[int]samples{}
	p.visitSockets(func(peer, fd int, info *unix.TCPInfo) {
		// Up to two segments may only be waiting for a delayed acknowledgement.
		holds := func(queue uint) bool {
			bytes, err := unix.IoctlGetUint32(fd, queue)
			return err == nil && bytes > 2*info.Snd_mss
		}
		now := found[peer]
		if holds(unix.SIOCOUTQ) {
			now.backlogged = 1
		}
		if holds(unix.SIOCINQ) {
			now.unread = 1
		}
		found[peer] = now
	})
	g := &p.gauge
	g.mu.Lock()
	defer g.mu.Unlock()
	for peer, now := range found {
		sum := g.byPeer[peer]
		g.byPeer[peer] = samples{sum.taken + 1, sum.backlogged + now.backlogged, sum.unread + now.unread}
	}
	g.running = p.ctx.Err() == nil && time.Now().Before(g.until)
	return g.running
}

// Links reports the traffic so far, by peer. It must not overlap with Close.
func (p *Path) Links() []wire.LinkReport {
	sockets := map[int]wire.LinkReport{}
	p.visitSockets(func(peer, fd int, info *unix.TCPInfo) {
		link := sockets[peer]
		link.Retransmitted += uint64(info.Total_retrans)
		if trip := time.Duration(min(info.Min_rtt, info.Rtt)) * time.Microsecond; link.Address == "" || trip < link.RoundTrip {
			link.Address, link.RoundTrip = peerAddress(fd), trip
		}
		sockets[peer] = link
	})
	p.gauge.mu.Lock()
	defer p.gauge.mu.Unlock()
	p.mu.Lock()
	defer p.mu.Unlock()
	var links []wire.LinkReport
	for peer, counts := range p.traffic {
		link, sampled := sockets[peer], p.gauge.byPeer[peer]
		link.Peer, link.Sent, link.Received = peer, counts.sent.Load(), counts.received.Load()
		link.Samples, link.Backlogged, link.Unread = sampled.taken, sampled.backlogged, sampled.unread
		links = append(links, link)
	}
	slices.SortFunc(links, func(a, b wire.LinkReport) int { return a.Peer - b.Peer })
	return links
}

// visitSockets shows each open TCP socket of the lanes and the relay.
func (p *Path) visitSockets(visit func(peer, fd int, info *unix.TCPInfo)) {
	type socket struct {
		peer int
		conn net.Conn
		link *transport.Link
	}
	var sockets []socket
	for _, lane := range p.lanes {
		lane.links.mu.Lock()
		for peer, link := range lane.links.byNode {
			sockets = append(sockets, socket{peer, link.conn, link.socket})
		}
		lane.links.mu.Unlock()
	}
	p.relay.mu.Lock()
	for peer, link := range p.relay.outgoing {
		sockets = append(sockets, socket{peer: peer, conn: link.conn})
	}
	for peer, conn := range p.relay.incoming {
		sockets = append(sockets, socket{peer: peer, conn: conn})
	}
	p.relay.mu.Unlock()
	for _, s := range sockets {
		look := func(fd uintptr) {
			if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
				visit(s.peer, int(fd), info)
			}
		}
		if !withDescriptor(s.conn, look) && s.link != nil {
			look(uintptr(s.link.Fd()))
		}
	}
}

// withDescriptor reports whether the connection is open.
func withDescriptor(conn net.Conn, use func(fd uintptr)) bool {
	switch conn := conn.(type) {
	case *transport.Conn:
		return withDescriptor(conn.Conn, use)
	case *tls.Conn:
		return withDescriptor(conn.NetConn(), use)
	case syscall.Conn:
		raw, err := conn.SyscallConn()
		return err == nil && raw.Control(use) == nil
	}
	return false
}

func peerAddress(fd int) string {
	switch address, _ := unix.Getpeername(fd); address := address.(type) { // a socket that was reset has none
	case *unix.SockaddrInet4:
		return net.IP(address.Addr[:]).String()
	case *unix.SockaddrInet6:
		return net.IP(address.Addr[:]).String()
	}
	return ""
}
