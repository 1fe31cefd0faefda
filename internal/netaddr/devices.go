package netaddr

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

var hostOnlyPrefixes = []string{"docker", "br-", "virbr", "lxcbr", "lxdbr", "podman", "cni", "flannel", "cali", "veth", "tun", "tap", "usb", "idrac"}

func readDevices() ([]device, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	routed := defaultRoutes(readHint("/proc/net/route"), readHint("/proc/net/ipv6_route"))
	var cpus unix.CPUSet
	_ = unix.SchedGetaffinity(0, &cpus) // without them, no card is near
	var devices []device
	for _, nic := range interfaces {
		if nic.Flags&net.FlagUp == 0 {
			continue
		}
		addrs, err := nic.Addrs()
		if err != nil {
			return nil, err
		}
		d := device{
			name:         nic.Name,
			subnets:      map[netip.Addr]netip.Prefix{},
			loopback:     nic.Flags&net.FlagLoopback != 0,
			noCarrier:    nic.Flags&net.FlagRunning == 0,
			hostOnly:     slices.ContainsFunc(hostOnlyPrefixes, func(p string) bool { return strings.HasPrefix(nic.Name, p) }),
			near:         IsNear(readHint(filepath.Join("/sys/class/net", nic.Name, "device/local_cpulist")), cpus),
			defaultRoute: routed[nic.Name],
			infiniBand:   readHint(filepath.Join("/sys/class/net", nic.Name, "type")) == strconv.Itoa(unix.ARPHRD_INFINIBAND),
		}
		if speed, err := strconv.Atoi(readHint(filepath.Join("/sys/class/net", nic.Name, "speed"))); err == nil {
			d.megabits = max(speed, 0)
		}
		for _, addr := range addrs {
			if prefix, err := netip.ParsePrefix(addr.String()); err == nil {
				d.addrs, d.subnets[prefix.Addr().Unmap()] = append(d.addrs, prefix.Addr().Unmap()), prefix
			}
		}
		devices = append(devices, d)
	}
	return devices, nil
}

// IsNear reports whether a card's local_cpulist has any of some processors.
func IsNear(list string, cpus unix.CPUSet) bool {
	for span := range strings.SplitSeq(list, ",") {
		first, last := -1, -1
		_, _ = fmt.Sscanf(span, "%d-%d", &first, &last) // a span may be one number, and a virtual device has none
		for cpu := first; cpu >= 0 && cpu <= max(first, last); cpu++ {
			if cpus.IsSet(cpu) {
				return true
			}
		}
	}
	return false
}

// readHint returns "" for a file that cannot be read: hints only affect the order of addresses.
func readHint(path string) string {
	content, err := os.ReadFile(path)
	if err != nil {
		return ""
	}
	return strings.TrimSpace(string(content))
}

// defaultRoutes names the interfaces with a zero-length prefix in the kernel's two routing tables.
func defaultRoutes(table4, table6 string) map[string]bool {
	routed := map[string]bool{}
	for line := range strings.Lines(table4) {
		if fields := strings.Fields(line); len(fields) > 7 && fields[7] == "00000000" {
			routed[fields[0]] = true
		}
	}
	for line := range strings.Lines(table6) {
		if fields := strings.Fields(line); len(fields) > 9 && fields[1] == "00" {
			routed[fields[9]] = true
		}
	}
	return routed
}
