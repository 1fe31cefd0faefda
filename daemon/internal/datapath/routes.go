package datapath

import (
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/ringd/ringd/internal/data/rdma"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// route is the way that a link leaves this node.
type route struct {
	// device is a network interface, or the name of port.
	device string
	// port and counters are set for a link that has taken RDMA.
	port     wire.Port
	counters *shm.LinkCounters
	// received is what a report has last found, and heard when it had first.
	received uint64
	heard    time.Time
	// down says that the port has been reported.
	down bool
}

// interfaces names the one that has each address.
var interfaces = sync.OnceValue(func() map[netip.Addr]string {
	names := map[netip.Addr]string{}
	all, _ := net.Interfaces() // a link is then shown without a device
	for _, nic := range all {
		addrs, _ := nic.Addrs()
		for _, addr := range addrs {
			if prefix, err := netip.ParsePrefix(addr.String()); err == nil {
				names[prefix.Addr().Unmap()] = nic.Name
			}
		}
	}
	return names
})

func interfaceOf(conn net.Conn) string {
	local, _ := netip.ParseAddrPort(conn.LocalAddr().String()) // no interface has the zero address
	return interfaces()[local.Addr().Unmap()]
}

// Routed hears what a rank's link has settled on.
func (p *Path) Routed(owner int, settled wire.LinkRoute) {
	p.routed(owner, settled, p.Borrowers[owner].RDMA, &p.Window.Ranks[owner].Links)
}

func (p *Path) routed(owner int, settled wire.LinkRoute, given *wire.RDMA, counters *[shm.MaxLinks]shm.LinkCounters) {
	node := p.NodeOf(settled.ID)
	if node < 0 || given == nil || p.ctx.Err() != nil {
		return
	}
	p.Pool.remember(p.Layout.Nodes[node].Boot, settled.Impassable)
	switch {
	case settled.WhyTCP != "":
		p.FellBack(node, wire.Printable(settled.WhyTCP))
	case uint(settled.Port) < uint(len(given.Ports)) && uint(settled.Counters) < shm.MaxLinks:
		p.Pool.mu.Lock()
		defer p.Pool.mu.Unlock()
		port := given.Ports[settled.Port]
		p.state(key{owner, settled.ID}).route = route{device: port.String(), port: port, counters: &counters[settled.Counters]}
	}
}

// remember spares further links to a peer the wait for pairs of ports that do not work.
func (p *Pool) remember(boot uint64, found wire.Impassable) {
	const mostPairs, longestName = 32, 256
	p.mu.Lock()
	defer p.mu.Unlock()
	for pair, why := range found {
		if p.impassable[boot] == nil {
			p.impassable[boot] = wire.Impassable{}
		}
		if len(p.impassable[boot]) < mostPairs && len(pair) <= longestName {
			p.impassable[boot][pair] = wire.Printable(why)
		}
	}
}

// DownPort returns the RDMA port of an owner's link if that is down, and otherwise "".
func (p *Path) DownPort(owner int, id wire.LinkID) string {
	p.Pool.mu.Lock()
	defer p.Pool.mu.Unlock()
	if state := p.links[key{owner, id}]; state != nil && state.route.counters != nil && !rdma.System.IsActive(state.route.port) {
		return state.route.device
	}
	return ""
}

// addRoutes completes the report on a peer. The caller holds the pool's lock.
func (p *Path) addRoutes(links map[int]*wire.LinkReport) {
	for k, state := range p.links {
		r, link := &state.route, links[p.NodeOf(k.id)]
		if link == nil || state.opened == 0 {
			continue
		}
		transport := "tcp"
		if r.counters != nil {
			transport = "rdma"
			received := r.counters.Received.Load()
			if received != r.received || r.heard.IsZero() {
				r.received, r.heard = received, time.Now()
			}
			link.Sent, link.Received = link.Sent+r.counters.Sent.Load(), link.Received+received
			link.Undelivered, link.Quiet = link.Undelivered+r.unconfirmed(), min(link.Quiet, time.Since(r.heard))
		}
		if link.Transport == "" {
			link.Transport = transport
		} else if !strings.Contains(link.Transport, transport) {
			link.Transport = "rdma+tcp"
		}
		if at, found := slices.BinarySearch(link.Devices, r.device); !found && r.device != "" {
			link.Devices = slices.Insert(link.Devices, at, r.device)
		}
	}
}

func (r *route) unconfirmed() uint64 {
	if r.counters == nil {
		return 0
	}
	confirmed := r.counters.Confirmed.Load()
	return max(r.counters.Sent.Load(), confirmed) - confirmed
}

// portState is what the pool has last seen of a port, in the daemon's running time.
type portState struct{ looked, active time.Duration }

// downFor returns how long a port has been down. Each look costs a command to the card, so they are rare.
func (p *Pool) downFor(port wire.Port, now, every time.Duration) time.Duration {
	state, known := p.ports[port.String()]
	if !known || now-state.looked >= every {
		// A port that no link has used for a while was active when the present one was proved.
		if !known || now-state.looked > 2*every+time.Second || rdma.System.IsActive(port) {
			state.active = now
		}
		state.looked = now
		p.ports[port.String()] = state
	}
	return state.looked - state.active
}
