package datapath

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/wire"
	"github.com/ringd/ringd/transport"
)

// The states of a TCP socket, as in linux/tcp_states.h.
const finWait2, timeWait, closed, closeWait = 5, 6, 7, 8

// connection is the daemon's duplicate of a socket that it has lent. The daemon alone shuts it down.
type connection struct {
	key
	path         *Path
	node, number int
	link         *transport.Link
	// address is the peer's, without its port.
	address string
	// before is what the handshake has sent and received.
	before   traffic
	shut     bool
	opened   time.Time
	isSparse bool
	seen     progress
}

type traffic struct{ sent, received uint64 }

// history is what has passed over a peer's connections that are closed, and when data last came in.
type history struct {
	traffic
	heard time.Time
}

func (t traffic) plus(more traffic) traffic {
	return traffic{t.sent + more.sent, t.received + more.received}
}

// info is zero where the system does not say.
func (c *connection) info() (info unix.TCPInfo) {
	c.link.WithTCP(func(fd int) {
		if found, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			info = *found
		}
	})
	return info
}

func (c *connection) traffic() traffic {
	info := c.info()
	return traffic{max(info.Bytes_sent-info.Bytes_retrans, c.before.sent) - c.before.sent, max(info.Bytes_received, c.before.received) - c.before.received}
}

func (c *connection) shutDown() {
	if !c.shut {
		c.shut = true
		_ = unix.Shutdown(c.link.Fd, unix.SHUT_WR) // one that was reset has stopped already
	}
}

// delivered reports whether the peer has confirmed the end of what was sent.
func (c *connection) delivered() bool { return isDelivered(c.info().State) }

// isDelivered takes zero from a system that does not say. Only gVisor shows timeWait, where Linux shows closed.
func isDelivered(state uint8) bool {
	return state == finWait2 || state == timeWait || state == closed || state == 0
}

// isSparse tells gVisor's TCP_INFO, which has a state and a round trip, and zeros for the rest. Its poll may also miss the
// end of the peer's stream.
func isSparse(info unix.TCPInfo) bool { return info.State != 0 && info.Snd_mss == 0 }

// Pool is the connections of all of a daemon's paths. It ends the idlest when a process has too many.
type Pool struct {
	// Unsent counts the descriptors that wait in the daemon for their borrowers to read on.
	Unsent atomic.Int64

	mu          sync.Mutex
	connections map[*connection]bool
	// most is how many the daemon keeps open. It falls once, when the first of them has a tunnel.
	most       int
	hasTunnels bool
	// untrimmed counts the connections that have opened since the last trim.
	untrimmed int
	// impassable is by the peer's boot id. It lasts until a whole job's group starts an epoch, which so proves all ports anew.
	impassable map[uint64]wire.Impassable
	// peers holds the daemons that are being dialled, by boot id.
	peers map[uint64]*peerDials
	ports map[string]portState
}

func NewPool() *Pool {
	return &Pool{connections: map[*connection]bool{}, most: descriptorLimit(0) / 4, ports: map[string]portState{}, peers: map[uint64]*peerDials{},
		impassable: map[uint64]wire.Impassable{}}
}

func (p *Pool) add(c *connection) {
	p.connections[c] = true
	if c.link.HasTunnel() && !p.hasTunnels {
		p.most, p.hasTunnels = p.most/3, true // a tunnel takes two more descriptors
	}
}

// descriptorLimit is a process's soft limit. Pid 0 is this one, which also stands in for one that cannot be asked.
func descriptorLimit(pid int) int {
	const unlimited = 1 << 20
	limit := unix.Rlimit{Cur: unlimited}
	if unix.Prlimit(pid, unix.RLIMIT_NOFILE, nil, &limit) != nil && pid != 0 {
		return descriptorLimit(0)
	}
	return int(min(limit.Cur, unlimited))
}

// Sweep follows each peer that has stopped sending, and closes the connections that have ended.
func (p *Pool) Sweep() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sweep()
}

func (p *Pool) sweep() {
	all := slices.Collect(maps.Keys(p.connections))
	polled := make([]unix.PollFd, len(all))
	for i, c := range all {
		polled[i] = unix.PollFd{Fd: int32(c.link.Fd), Events: unix.POLLRDHUP}
	}
	if len(all) > 0 {
		_, _ = unix.Poll(polled, 0) // the next sweep tries again
	}
	for i, c := range all {
		if polled[i].Revents == 0 && (!c.isSparse || c.info().State != closeWait) {
			continue
		}
		c.shutDown()
		if c.delivered() && c.path.ctx.Err() == nil {
			p.close(c)
		}
	}
}

func (p *Pool) close(c *connection) {
	path := c.path
	ended := path.ended[c.node]
	ended.traffic = ended.plus(c.traffic())
	if heard := time.Now().Add(-time.Duration(c.info().Last_data_recv) * time.Millisecond); heard.After(ended.heard) {
		ended.heard = heard
	}
	path.ended[c.node] = ended
	state := path.links[c.key]
	state.connections = slices.DeleteFunc(state.connections, func(other *connection) bool { return other == c })
	delete(p.connections, c)
	unconfirmed := 0
	c.link.WithTCP(func(fd int) { unconfirmed = undelivered(fd) })
	err := c.link.Release()
	path.tell(c.owner, wire.LinkNews{ID: c.id, Number: c.number, State: wire.LinkEnded}, nil)
	if err != nil || unconfirmed > 1 { // the end of the stream counts as a byte
		path.tell(c.owner, wire.LinkNews{ID: c.id, State: wire.LinkFailed, Failure: cmp.Or(err, error(unix.ECONNRESET)).Error()}, nil)
	}
}

// fewConnections is what any process can afford.
const fewConnections = 8

// trim keeps the daemon, and each borrower, within a quarter of its descriptors.
func (p *Pool) trim() {
	// It looks at all connections, so it lets their number grow by a small share in between.
	const share = 32
	p.untrimmed++
	if len(p.connections) <= fewConnections || p.untrimmed*share < len(p.connections) {
		return
	}
	p.untrimmed = 0
	byPid := map[int][]*connection{}
	var open []*connection
	for c := range p.connections {
		if c.shut {
			continue
		}
		open = append(open, c)
		if c.owner != wire.Daemon {
			pid := c.path.Borrowers[c.owner].Pid
			byPid[pid] = append(byPid[pid], c)
		}
	}
	for pid, borrowed := range byPid {
		endIdlest(borrowed, descriptorLimit(pid)/4)
	}
	endIdlest(open, p.most)
	if len(p.connections) > len(open) || len(open) > p.most/2 {
		p.sweep()
	}
}

// endIdlest ends a quarter more than it must, so that it need not look at all of them for each new one.
func endIdlest(open []*connection, most int) {
	most = max(most, fewConnections)
	if len(open) <= most {
		return
	}
	idle := map[*connection]uint32{}
	for _, c := range open {
		info := c.info()
		idle[c] = min(info.Last_data_sent, info.Last_data_recv)
	}
	// Where the system does not say, the newest stay, since they may have yet to be used.
	slices.SortFunc(open, func(a, b *connection) int { return cmp.Or(cmp.Compare(idle[a], idle[b]), b.opened.Compare(a.opened)) })
	for _, c := range open[most*3/4:] {
		c.shutDown()
	}
}
