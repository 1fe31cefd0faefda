package datapath

import (
	"cmp"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/link"
	"github.com/ringd/ringd/internal/wire"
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

type samples struct {
	taken, queued, unacknowledged, unread uint64
	// windowClosed is for how long the peer has had no room, in microseconds.
	windowClosed uint64
}

// Gauge has the links sampled for the next few seconds. It must not overlap with Close.
func (p *Path) Gauge() {
	g := &p.gauge
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.byPeer == nil {
		g.byPeer = map[int]samples{}
	}
	g.until = time.Now().Add(gaugeFor)
	if !g.running {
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
	p.visitSockets(func(c *connection, fd int, info *unix.TCPInfo) {
		peer := c.node
		// Up to two segments may only be waiting for a delayed acknowledgement.
		holds := func(bytes int) uint64 {
			if bytes > 2*int(info.Snd_mss) {
				return 1
			}
			return 0
		}
		now := found[peer]
		// A card is given only what the peer has room for.
		now.queued |= holds(link.Queued(fd, unix.SIOCOUTQNSD) + link.DeviceQueued(fd) + int(p.links[c.key].route.unconfirmed()))
		now.unacknowledged |= holds(undelivered(fd))
		now.unread |= holds(link.Queued(fd, unix.SIOCINQ))
		now.windowClosed += info.Rwnd_limited
		found[peer] = now
	})
	g := &p.gauge
	g.mu.Lock()
	defer g.mu.Unlock()
	for peer, now := range found {
		sum := g.byPeer[peer]
		if now.windowClosed != sum.windowClosed {
			now.queued = 0
		}
		g.byPeer[peer] = samples{sum.taken + 1, sum.queued + now.queued, sum.unacknowledged + now.unacknowledged, sum.unread + now.unread, now.windowClosed}
	}
	g.running = p.ctx.Err() == nil && time.Now().Before(g.until)
	return g.running
}

func undelivered(fd int) int { return link.Queued(fd, unix.SIOCOUTQ) }

// Links reports the traffic so far, by peer. It must not overlap with Close.
func (p *Path) Links() []wire.LinkReport {
	links := map[int]*wire.LinkReport{}
	to := func(peer int) *wire.LinkReport {
		if links[peer] == nil {
			links[peer] = &wire.LinkReport{Peer: peer, Quiet: math.MaxInt64}
		}
		return links[peer]
	}
	p.visitSockets(func(c *connection, fd int, info *unix.TCPInfo) {
		link := to(c.node)
		link.Retransmitted += uint64(info.Total_retrans)
		link.Undelivered += uint64(undelivered(fd))
		link.Quiet = min(link.Quiet, time.Duration(info.Last_data_recv)*time.Millisecond)
		if trip := time.Duration(min(cmp.Or(info.Min_rtt, info.Rtt), info.Rtt)) * time.Microsecond; link.Address == "" || trip < link.RoundTrip {
			link.Address, link.RoundTrip = c.address, trip
		}
	})
	p.gauge.mu.Lock()
	defer p.gauge.mu.Unlock()
	p.Pool.mu.Lock()
	defer p.Pool.mu.Unlock()
	totals := map[int]traffic{}
	for peer, ended := range p.ended {
		totals[peer], to(peer).Quiet = ended.traffic, min(to(peer).Quiet, time.Since(ended.heard))
	}
	for c := range p.connections {
		totals[c.node] = totals[c.node].plus(c.traffic())
	}
	for peer, total := range totals {
		link, sampled := to(peer), p.gauge.byPeer[peer]
		link.Sent, link.Received = total.sent, total.received
		link.Samples, link.Queued, link.Unacknowledged, link.Unread = sampled.taken, sampled.queued, sampled.unacknowledged, sampled.unread
	}
	for d := range p.dials {
		to(d.node).Opening = true
	}
	p.addRoutes(links)
	var reports []wire.LinkReport
	for _, peer := range slices.Sorted(maps.Keys(links)) {
		reports = append(reports, *links[peer])
	}
	return reports
}

// visitSockets shows each open TCP socket.
func (p *Path) visitSockets(visit func(c *connection, fd int, info *unix.TCPInfo)) {
	p.Pool.mu.Lock()
	defer p.Pool.mu.Unlock()
	for c := range p.connections {
		info := c.info()
		c.link.WithTCP(func(fd int) { visit(c, fd, &info) })
	}
}
