// Package netaddr chooses the addresses that this host offers to its peers.
package netaddr

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// device is a network interface that is up.
type device struct {
	name         string
	addrs        []netip.Addr
	subnets      map[netip.Addr]netip.Prefix
	loopback     bool
	noCarrier    bool
	hostOnly     bool // a bridge or tunnel that usually leads to containers, not to other hosts
	defaultRoute bool
	infiniBand   bool
	near         bool // on a NUMA node of this process
	megabits     int  // 0 where the driver does not say
}

// Local returns this host's usable addresses, best first; there may be none.
//
// The filter is a comma-separated list of exact interface names and CIDRs, each of which a leading
// "^" turns into an exclusion. Earlier entries are preferred. Loopback is returned only if an entry
// selects it. A filter that leaves nothing is an error.
func Local(filter string) ([]netip.Addr, error) {
	devices, err := readDevices()
	if err != nil {
		return nil, fmt.Errorf("cannot list this host's network interfaces: %w", err)
	}
	return choose(devices, filter)
}

func choose(devices []device, filter string) ([]netip.Addr, error) {
	include, exclude, err := parseFilter(filter)
	if err != nil {
		return nil, err
	}
	filtered := len(include)+len(exclude) > 0
	if len(include) == 0 {
		include = []rule{func(d device, _ netip.Addr) bool { return !d.loopback }}
	}
	devices = slices.Clone(devices)
	slices.SortStableFunc(devices, compareDevices)

	var chosen []netip.Addr
	for _, included := range include {
		// Many interfaces of one kind are often a fabric that carries no TCP. They must not push all others off the list.
		const mostAlike = 2
		var spare []netip.Addr
		var offered []device
		for _, d := range devices {
			addrs := slices.DeleteFunc(usable(d), func(addr netip.Addr) bool {
				excluded := slices.ContainsFunc(exclude, func(r rule) bool { return r(d, addr) })
				return !included(d, addr) || excluded || slices.Contains(chosen, addr) || slices.Contains(spare, addr)
			})
			if len(offered) >= mostAlike && compareDevices(d, offered[len(offered)-mostAlike]) == 0 {
				spare = append(spare, addrs...)
			} else if len(addrs) > 0 {
				chosen, offered = append(chosen, addrs...), append(offered, d)
			}
		}
		chosen = append(chosen, spare...)
	}
	if filtered && len(chosen) == 0 {
		return nil, fmt.Errorf("--interface %q matches no address of this host, which has %s", filter, describe(devices))
	}
	return chosen, nil
}

// Rails returns the places, among offered addresses, of those that could carry a ring at once: one for each interface
// that is as fast as the first, and on a subnet of its own. Near ones come first. It returns none unless there are several.
func Rails(offered []netip.Addr) []int {
	devices, _ := readDevices() // the addresses came from the same list
	return rails(devices, offered)
}

func rails(devices []device, offered []netip.Addr) (places []int) {
	var used []device
	near := map[int]bool{}
	var subnets []netip.Prefix
	for place, addr := range offered {
		at := slices.IndexFunc(devices, func(d device) bool { return slices.Contains(d.addrs, addr) })
		if at < 0 {
			continue
		}
		d := devices[at]
		if place > 0 && len(used) == 0 {
			break
		}
		isAlike := len(used) == 0 || (d.speed() == used[0].speed() && d.infiniBand == used[0].infiniBand && !d.hostOnly)
		// The kernel sends all packets for one subnet through one interface.
		isKnown := slices.ContainsFunc(used, func(other device) bool { return other.name == d.name }) || slices.ContainsFunc(subnets, d.subnets[addr].Overlaps)
		if isAlike && !isKnown && !d.noCarrier && d.speed() > 0 {
			places, used, subnets = append(places, place), append(used, d), append(subnets, d.subnets[addr])
			near[place] = d.near
		}
	}
	if len(places) < 2 {
		return nil
	}
	slices.SortStableFunc(places, func(a, b int) int { return trueLast(!near[a], !near[b]) })
	return places
}

func compareDevices(a, b device) int {
	return cmp.Or(
		trueLast(a.loopback, b.loopback),
		trueLast(a.noCarrier, b.noCarrier),
		trueLast(a.hostOnly && !a.defaultRoute, b.hostOnly && !b.defaultRoute),
		cmp.Compare(b.speed(), a.speed()),
		trueLast(!a.infiniBand, !b.infiniBand),
		trueLast(!a.defaultRoute, !b.defaultRoute),
	)
}

// speed takes InfiniBand that does not say for EDR, the slowest that clusters still use.
func (d device) speed() int {
	if d.infiniBand && d.megabits == 0 {
		return 100_000
	}
	return d.megabits
}

func trueLast(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return 1
	}
	return -1
}

// usable returns the addresses that a peer can dial without a zone, IPv4 first.
func usable(d device) []netip.Addr {
	addrs := slices.DeleteFunc(slices.Clone(d.addrs), func(a netip.Addr) bool {
		return !a.IsGlobalUnicast() && !a.IsLoopback()
	})
	slices.SortStableFunc(addrs, func(a, b netip.Addr) int { return trueLast(a.Is6(), b.Is6()) })
	return addrs
}

func describe(devices []device) string {
	var parts []string
	for _, d := range devices {
		if addrs := usable(d); len(addrs) > 0 {
			parts = append(parts, fmt.Sprintf("%s %v", d.name, addrs))
		}
	}
	return cmp.Or(strings.Join(parts, ", "), "none")
}

type rule func(device, netip.Addr) bool

func parseFilter(filter string) (include, exclude []rule, err error) {
	for entry := range strings.SplitSeq(filter, ",") {
		text, negated := strings.CutPrefix(strings.TrimSpace(entry), "^")
		if text == "" && !negated {
			continue
		}
		r, ok := parseRule(text)
		switch {
		case !ok:
			return nil, nil, fmt.Errorf("--interface: %q is neither an interface name nor a CIDR such as 10.1.0.0/16", entry)
		case negated:
			exclude = append(exclude, r)
		default:
			include = append(include, r)
		}
	}
	return include, exclude, nil
}

func parseRule(text string) (rule, bool) {
	if prefix, err := netip.ParsePrefix(text); err == nil {
		return func(_ device, addr netip.Addr) bool { return prefix.Contains(addr) }, true
	}
	if literal, err := netip.ParseAddr(text); err == nil {
		return func(_ device, addr netip.Addr) bool { return addr == literal }, true
	}
	return func(d device, _ netip.Addr) bool { return d.name == text }, text != "" && !strings.Contains(text, "/")
}
