package mesh

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/ringd/ringd/internal/netaddr"
)

const (
	// The default range ends below Linux's ephemeral ports, which outgoing connections take.
	defaultPortLow, defaultPortHigh = 20000, 32767
	derivedPortCount                = 8
	// kernelPortTries bounds the search for a port of the kernel's choice that is free for TCP and UDP.
	kernelPortTries   = 64
	ownSeedLookupTime = 2 * time.Second
)

// sockets are a daemon's TCP listener and UDP socket, which share a port number.
type sockets struct {
	tcp  net.Listener
	udp  *net.UDPConn
	port uint16

	addrs    []netip.Addr // offered to peers, best first
	loopback netip.Addr   // if valid, the only address that is bound
	local    []netip.Addr // every address of this host
	derived  []uint16
}

func listen(config Config, seeds []seed) (*sockets, error) {
	low, high := config.PortLow, config.PortHigh
	ranged := low != 0 || high != 0
	if !ranged {
		low, high = defaultPortLow, defaultPortHigh
	}
	if low < 1 || high < low || high > 65535 {
		return nil, fmt.Errorf("--port-range %d-%d is not a range within 1-65535", low, high)
	}
	s := &sockets{derived: derivePorts(config.JobID, low, high)}
	if err := s.chooseAddrs(config.Interface, seeds); err != nil {
		return nil, err
	}

	// Port 0 leaves the choice to the kernel. A range that the user has given is searched in a random order.
	ports := slices.Concat(s.ownSeedPorts(config.Host, seeds), s.derived)
	if !ranged {
		ports = append(ports, make([]uint16, kernelPortTries)...)
	} else {
		for _, offset := range rand.Perm(high - low + 1) {
			ports = append(ports, uint16(low+offset))
		}
	}
	var err error
	for _, port := range ports {
		err = s.bind(port)
		if !errors.Is(err, syscall.EADDRINUSE) && !errors.Is(err, syscall.EACCES) {
			return s, err
		}
	}
	return nil, fmt.Errorf("no port in %d-%d is free for both TCP and UDP; widen --port-range: %w", low, high, err)
}

// derivePorts returns the ports at which every daemon of a job expects the others, first choice first.
func derivePorts(jobID string, low, high int) []uint16 {
	random := rand.NewChaCha8(sha256.Sum256([]byte("ringd ports " + jobID)))
	size := high - low + 1
	var ports []uint16
	for len(ports) < min(derivedPortCount, size) {
		if port := uint16(low + int(random.Uint64()%uint64(size))); !slices.Contains(ports, port) {
			ports = append(ports, port)
		}
	}
	return ports
}

func (s *sockets) chooseAddrs(filter string, seeds []seed) error {
	chosen, chosenErr := netaddr.Local(filter)
	all, allErr := netaddr.Local("")
	if err := cmp.Or(chosenErr, allErr); err != nil {
		return err
	}
	s.addrs, s.local = chosen, all
	routable := slices.DeleteFunc(slices.Clone(s.addrs), netip.Addr.IsLoopback)
	switch {
	case len(seeds) > 0 && !slices.ContainsFunc(seeds, func(s seed) bool { return !s.literal.IsLoopback() }):
		s.loopback = seeds[0].literal
	case len(routable) > 0:
		s.addrs = routable
		return nil
	case len(s.addrs) > 0:
		s.loopback = s.addrs[0]
	default:
		s.loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	s.addrs = []netip.Addr{s.loopback}
	return nil
}

func (s *sockets) isLocal(addr netip.Addr) bool {
	return addr.IsLoopback() || slices.Contains(s.local, addr)
}

// ownSeedPorts returns the ports of the "host:port" seeds that name this machine, or may once they resolve.
func (s *sockets) ownSeedPorts(host string, seeds []seed) []uint16 {
	ctx, cancel := context.WithTimeout(context.Background(), ownSeedLookupTime)
	defer cancel()
	var ports []uint16
	for _, seed := range seeds {
		if seed.port == 0 {
			continue
		}
		if seed.host == host {
			ports = append(ports, seed.port)
		} else if addrs, err := seed.resolve(ctx); err != nil || slices.ContainsFunc(addrs, s.isLocal) {
			ports = append(ports, seed.port) // the seeker reports a name that does not resolve
		}
	}
	return ports
}

// bind takes UDP first: that is exclusive at once, whereas two racing TCP binds can both fail.
func (s *sockets) bind(port uint16) error {
	udp, err := net.ListenUDP("udp", &net.UDPAddr{IP: s.loopback.AsSlice(), Port: int(port)})
	if err != nil {
		return err
	}
	port = udp.LocalAddr().(*net.UDPAddr).AddrPort().Port()
	var plain net.ListenConfig
	plain.SetMultipathTCP(false)
	tcp, err := plain.Listen(context.Background(), "tcp", (&net.TCPAddr{IP: s.loopback.AsSlice(), Port: int(port)}).String())
	if err != nil {
		discard(udp)
		return err
	}
	s.tcp, s.udp, s.port = tcp, udp, port
	return nil
}

func (s *sockets) offered() []string {
	var texts []string
	for _, addr := range s.addrs {
		texts = append(texts, netip.AddrPortFrom(addr, s.port).String())
	}
	return texts
}

func (s *sockets) close() {
	discard(s.tcp)
	discard(s.udp)
}
