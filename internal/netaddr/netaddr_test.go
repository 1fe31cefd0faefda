package netaddr

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"
)

func addrs(texts ...string) (parsed []netip.Addr) {
	for _, text := range texts {
		parsed = append(parsed, netip.MustParseAddr(text))
	}
	return parsed
}

var host = []device{
	{name: "lo", loopback: true, addrs: addrs("127.0.0.1", "::1")},
	{name: "docker0", hostOnly: true, megabits: 10000, addrs: addrs("172.17.0.1")},
	{name: "bond0.20", megabits: 1000, addrs: addrs("10.20.0.5")},
	{name: "bond0", megabits: 1000, defaultRoute: true, addrs: addrs("fe80::1", "fd00::5", "10.0.0.5")},
	{name: "ib0", megabits: 100000, addrs: addrs("10.9.0.5", "169.254.0.5")},
}

func TestChoose(t *testing.T) {
	for filter, want := range map[string]string{
		"":                     "[10.9.0.5 10.0.0.5 fd00::5 10.20.0.5 172.17.0.1]",
		"bond0":                "[10.0.0.5 fd00::5]",
		"bond0.20, ib0":        "[10.20.0.5 10.9.0.5]",
		"^ib0,^172.16.0.0/12":  "[10.0.0.5 fd00::5 10.20.0.5]",
		"10.0.0.0/8,^bond0.20": "[10.9.0.5 10.0.0.5]",
		"::/0,^lo":             "[fd00::5]",
		"10.20.0.5":            "[10.20.0.5]",
		"lo":                   "[127.0.0.1 ::1]",
	} {
		if got, err := choose(host, filter); err != nil || fmt.Sprint(got) != want {
			t.Errorf("%q: got %v, %v; want %s", filter, got, err, want)
		}
	}
	if got, err := choose(host[:1], ""); len(got) != 0 || err != nil {
		t.Errorf("a host with loopback alone: got %v, %v", got, err)
	}
}

func TestFabricsComeFirstButLeaveRoomForTheRest(t *testing.T) {
	devices := []device{{name: "eth0", megabits: 1000, defaultRoute: true, addrs: addrs("10.0.0.1")}, {name: "ib0", infiniBand: true, addrs: addrs("10.0.0.2")}}
	for i := range 4 {
		devices = append(devices, device{name: fmt.Sprint("rail", i), megabits: 400_000, addrs: addrs(fmt.Sprint("10.4.0.", i))})
	}
	if got, err := choose(devices, ""); err != nil || fmt.Sprint(got) != "[10.4.0.0 10.4.0.1 10.0.0.2 10.0.0.1 10.4.0.2 10.4.0.3]" {
		t.Errorf("%v, %v", got, err)
	}
	if got, err := choose(devices, "^rail0,^rail1"); err != nil || fmt.Sprint(got) != "[10.4.0.2 10.4.0.3 10.0.0.2 10.0.0.1]" {
		t.Errorf("%v, %v", got, err)
	}
}

func TestBadFilter(t *testing.T) {
	for filter, want := range map[string]string{"bond": "ib0 [10.9.0.5]", "10.0.0.0/40": "neither", "^": "neither"} {
		if _, err := choose(host, filter); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", filter, err, want)
		}
	}
}

func TestLocalLoopback(t *testing.T) {
	if got, err := Local("lo"); err != nil || !got[0].IsLoopback() {
		t.Errorf("got %v, %v", got, err)
	}
	if got, err := Local(""); err != nil || slices.ContainsFunc(got, netip.Addr.IsLoopback) {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestDefaultRoutes(t *testing.T) {
	got := defaultRoutes("eth0 00000000 0100000A 0003 0 0 0 00000000 0\nib0 0000090A 00000000 0001 0 0 0 0000FFFF 0",
		"0 00 0 00 0 0 0 0 0 eth1\nfd 40 0 00 0 0 0 0 0 eth2")
	if !maps.Equal(got, map[string]bool{"eth0": true, "eth1": true}) {
		t.Errorf("got %v", got)
	}
}

func TestRailsAreLikeInterfacesInSubnetsOfTheirOwn(t *testing.T) {
	nic := func(name string, megabits int, prefixes ...string) device {
		d := device{name: name, megabits: megabits, subnets: map[netip.Addr]netip.Prefix{}}
		for _, text := range prefixes {
			prefix := netip.MustParsePrefix(text)
			d.addrs, d.subnets[prefix.Addr()] = append(d.addrs, prefix.Addr()), prefix
		}
		return d
	}
	first := nic("a", 25000, "10.1.0.1/24", "10.9.0.1/24")
	near := nic("b", 25000, "10.2.0.1/24")
	near.near = true
	for name, test := range map[string]struct {
		devices []device
		want    []int
	}{
		"alike":         {[]device{first, nic("b", 25000, "10.2.0.1/24"), nic("c", 1000, "10.3.0.1/24")}, []int{0, 2}},
		"one is near":   {[]device{first, near}, []int{2, 0}},
		"one subnet":    {[]device{first, nic("b", 25000, "10.1.0.2/24")}, nil},
		"unknown speed": {[]device{nic("a", 0, "10.1.0.1/24"), nic("b", 0, "10.2.0.1/24")}, nil},
	} {
		offered, err := choose(test.devices, "")
		if got := rails(test.devices, offered); err != nil || !slices.Equal(got, test.want) {
			t.Errorf("%s: %v of %v: %v", name, got, offered, err)
		}
	}
}
