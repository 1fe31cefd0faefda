package transport

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

const (
	maxAddrs      = 64
	maxRemembered = 1 << 16
	// avoidRailsFor spares dials a wait, since like interfaces are often a fabric that carries no TCP.
	avoidRailsFor = time.Minute
)

// addressBook decides which of a peer's addresses are worth dialling, and remembers which worked.
type addressBook struct {
	self         wire.Node
	local        map[netip.Addr]bool
	subnets      []netip.Prefix
	loopbackOnly bool
	anyNetwork   bool

	mu      sync.Mutex
	records map[uint64]record // by boot id
}

type record struct {
	// proven is the offered address at which the peer last answered.
	proven netip.AddrPort
	// seen is where it answered as a seed or called from. That may be a slow network, or one that
	// --interface excludes, so it is dialled last, and not at all beside others if the user has chosen.
	seen netip.AddrPort
	// railFailed is when a dial last had to pass over the address that it was to try first.
	railFailed time.Time
}

func newAddressBook(self wire.Node, anyNetwork bool) (*addressBook, error) {
	addrs, err := net.InterfaceAddrs()
	if err != nil {
		return nil, fmt.Errorf("cannot list this host's addresses: %w", err)
	}
	book := &addressBook{self: self, anyNetwork: anyNetwork, local: map[netip.Addr]bool{}, records: map[uint64]record{}}
	for _, addr := range addrs {
		if prefix, err := netip.ParsePrefix(addr.String()); err == nil {
			book.local[prefix.Addr().Unmap()], book.subnets = true, append(book.subnets, prefix)
		}
	}
	book.loopbackOnly = !slices.ContainsFunc(parseAddrs(self.Addrs), func(a netip.AddrPort) bool { return !a.Addr().IsLoopback() })
	return book, nil
}

func parseAddrs(texts []string) []netip.AddrPort {
	var addrs []netip.AddrPort
	for _, text := range texts[:min(len(texts), maxAddrs)] {
		if addr, err := netip.ParseAddrPort(text); err == nil && !addr.Addr().IsUnspecified() && addr.Addr().Zone() == "" {
			addrs = append(addrs, unmap(addr))
		}
	}
	return addrs
}

func unmap(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port())
}

// candidates returns the addresses to dial, best first, and what is remembered of the node.
func (b *addressBook) candidates(node wire.Node) ([]netip.AddrPort, record) {
	addrs := parseAddrs(node.Addrs)
	if node.Boot == 0 {
		return addrs, record{}
	}
	// A peer with an address that is not ours is on another host. There, an address that is ours too
	// (loopback, docker0) would only lead back here.
	isLocal := func(a netip.AddrPort) bool { return a.Addr().IsLoopback() || b.local[a.Addr()] }
	if slices.ContainsFunc(addrs, func(a netip.AddrPort) bool { return !isLocal(a) }) {
		addrs = slices.DeleteFunc(addrs, isLocal)
	} else if node.Host != b.self.Host && !b.loopbackOnly {
		addrs = slices.DeleteFunc(addrs, func(a netip.AddrPort) bool { return a.Addr().IsLoopback() })
	}

	b.mu.Lock()
	known := b.records[node.Boot]
	b.mu.Unlock()
	if known.proven.IsValid() {
		addrs = slices.DeleteFunc(addrs, func(a netip.AddrPort) bool { return a == known.proven })
		addrs = slices.Insert(addrs, 0, known.proven)
	} else if known.seen.IsValid() && (len(addrs) == 0 || b.anyNetwork) && !slices.Contains(addrs, known.seen) {
		addrs = append(addrs, known.seen)
	}
	if at := slices.Index(addrs, railOf(node)); at > 0 && time.Since(known.railFailed) > avoidRailsFor {
		addrs = slices.Insert(slices.Delete(addrs, at, at+1), 0, railOf(node))
	}
	return addrs, known
}

// railOf returns the address that a node is to be dialled at first, if any.
func railOf(node wire.Node) (addr netip.AddrPort) {
	if node.First > 0 && node.First <= len(node.Addrs) {
		addr, _ = netip.ParseAddrPort(node.Addrs[node.First-1]) // a bad one is no candidate
	}
	return unmap(addr)
}

func (b *addressBook) update(boot uint64, change func(*record)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.records) >= maxRemembered {
		clear(b.records)
	}
	known := b.records[boot]
	change(&known)
	b.records[boot] = known
}

func (b *addressBook) sawCaller(peer wire.Node, remote net.Addr) {
	source, isTCP := remote.(*net.TCPAddr)
	if offered := parseAddrs(peer.Addrs); isTCP && len(offered) > 0 {
		seen := netip.AddrPortFrom(source.AddrPort().Addr().Unmap(), offered[0].Port())
		b.update(peer.Boot, func(r *record) { r.seen = seen })
	}
}

// Route returns the address at which a datagram is most likely to reach the node, if there is any.
func (e *Endpoint) Route(node wire.Node) (netip.AddrPort, bool) {
	addrs, known := e.book.candidates(node)
	switch {
	case !known.proven.IsValid() && known.seen.IsValid():
		return known.seen, true
	case len(addrs) > 0:
		return addrs[0], true
	}
	return netip.AddrPort{}, false
}
