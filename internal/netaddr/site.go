package netaddr

import (
	"net/netip"
	"slices"
)

// unrouted are the ranges beside the private ones that the Internet does not carry, and that clouds and overlay
// networks give their hosts.
var unrouted = []netip.Prefix{
	netip.MustParsePrefix("100.64.0.0/10"), netip.MustParsePrefix("198.18.0.0/15"), netip.MustParsePrefix("240.0.0.0/4"),
}

// MayLeaveSite reports whether packets to an address may cross the Internet: it is public, and on none of this host's
// subnets, so a router lies between.
func MayLeaveSite(to netip.Addr, subnets []netip.Prefix) bool {
	to = to.Unmap()
	holds := func(subnet netip.Prefix) bool { return subnet.Contains(to) }
	return to.IsGlobalUnicast() && !to.IsPrivate() && !slices.ContainsFunc(unrouted, holds) && !slices.ContainsFunc(subnets, holds)
}
