package mesh

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/ringd/ringd/internal/wire"
)

// seed is a place to look for the job's other daemons.
type seed struct {
	text    string
	host    string
	literal netip.Addr // valid if host is an address
	port    uint16     // 0 for the derived ports
}

func parseSeeds(texts []string) ([]seed, error) {
	var seeds []seed
	for _, text := range texts {
		s, ok := parseSeed(text)
		if !ok {
			return nil, fmt.Errorf("cannot join %q: want HOST or HOST:PORT, with a port in 1-65535", text)
		}
		seeds = append(seeds, s)
	}
	return seeds, nil
}

func parseSeed(text string) (seed, bool) {
	s := seed{text: text, host: strings.TrimSuffix(strings.TrimPrefix(text, "["), "]")}
	if host, portText, err := net.SplitHostPort(text); err == nil {
		port, err := strconv.ParseUint(portText, 10, 16)
		if err != nil || port == 0 {
			return s, false
		}
		s.host, s.port = host, uint16(port)
	}
	if literal, err := netip.ParseAddr(s.host); err == nil && literal.Zone() == "" {
		s.literal = literal.Unmap()
		return s, true
	}
	return s, s.host != "" && !strings.ContainsAny(s.host, ":[]/ ") && wire.Printable(s.host) == s.host
}

func (s seed) resolve(ctx context.Context) ([]netip.Addr, error) {
	if s.literal.IsValid() {
		return []netip.Addr{s.literal}, nil
	}
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", s.host)
	for i, addr := range addrs {
		addrs[i] = addr.Unmap()
	}
	return addrs, err
}
