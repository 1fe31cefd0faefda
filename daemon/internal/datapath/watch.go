package datapath

import (
	"time"

	"golang.org/x/sys/unix"
)

// tcpRTOMaxMs is TCP_RTO_MAX_MS, from Linux 6.15.
const tcpRTOMaxMs = 44

// progress is what the watch has last seen of a connection.
type progress struct {
	acknowledged uint64
	// at is when the connection last had nothing unanswered, in the daemon's running time. It is zero before the first look.
	at time.Duration
	// windowSeen shows that the kernel reports the peer's window.
	windowSeen bool
}

// Stuck is a link that has made no progress.
type Stuck struct {
	Node int
	// Opening says that it has no connection yet.
	Opening bool
	// Port is set if the reason is that this RDMA port of its is down.
	Port string
}

// probeOften has the kernel ask an idle or full peer whether it is there, and try again soon after an outage. It gives
// up by itself only long after the watch has.
func (c *connection) probeOften(limit time.Duration) {
	const mostProbes, longestBackOff = 127, 120
	seconds := int(min(max(limit/10/time.Second, 1), longestBackOff))
	c.link.WithTCP(func(fd int) {
		for option, value := range map[int]int{unix.TCP_KEEPIDLE: seconds, unix.TCP_KEEPINTVL: seconds, unix.TCP_KEEPCNT: mostProbes, tcpRTOMaxMs: 1000 * (seconds + 1)} {
			_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, option, value) // without one, a verdict only comes later
		}
	})
}

// Watch returns the links whose packets have gone unanswered for a limit. The kernel answers for a receiver that is
// slow, full or stopped, so none of these counts. now is the daemon's running time.
func (p *Path) Watch(now, limit time.Duration) (stuck []Stuck) {
	// nodesPerLimit gives a connection longer to open while a large job starts.
	const nodesPerLimit, mostLimits = 64, 8
	p.Pool.mu.Lock()
	defer p.Pool.mu.Unlock()
	for d := range p.dials {
		// An all-to-all, or many groups, may open thousands one after the other.
		if d.since == 0 || p.dialled || (!d.hasTurn.Load() && d.opened != d.peer.opened) {
			d.since, d.opened = now, d.peer.opened
		}
		if now-d.since >= limit*time.Duration(min((p.Topology.Nodes()-1)/nodesPerLimit+1, mostLimits)) {
			stuck, d.since = append(stuck, Stuck{Node: d.node, Opening: true}), now
		}
	}
	p.dialled = false
	for c := range p.connections {
		if c.seen.at == 0 {
			c.probeOften(limit)
		}
		if c.seen.look(c.info(), now) >= limit {
			stuck, c.seen.at = append(stuck, Stuck{Node: c.node}), now
		}
	}
	// This comes before the writes over the port give up, since they cannot tell which end is at fault.
	for k, state := range p.links {
		if r := &state.route; r.counters != nil && !r.down && p.Pool.downFor(r.port, now, limit/16) >= limit*5/8 {
			stuck, r.down = append(stuck, Stuck{Node: p.NodeOf(k.id), Port: r.device}), true
		}
	}
	return stuck
}

// look returns for how long the peer has been asked in vain.
func (p *progress) look(info unix.TCPInfo, now time.Duration) time.Duration {
	full := p.windowSeen && info.Snd_wnd == 0
	asking := info.Probes > 0 || (info.Unacked > 0 && !full)
	if !asking || info.Bytes_acked != p.acknowledged || p.at == 0 {
		p.at = now
	}
	p.acknowledged, p.windowSeen = info.Bytes_acked, p.windowSeen || info.Snd_wnd > 0
	// One lost probe proves nothing, and neither does a kernel that does not count bytes.
	if info.Retransmits == 0 && info.Probes < 2 {
		return 0
	}
	return now - p.at
}
