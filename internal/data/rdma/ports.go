package rdma

import (
	"cmp"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/netaddr"
	"github.com/ringd/ringd/internal/wire"
)

// maxPorts bounds those of one node that are used, and maxGIDs is the most that an address vector can index.
const maxPorts, maxGIDs = 32, 256

// Sysfs is the folder /sys/class/infiniband.
type Sysfs struct{ fs.FS }

// System is this node's.
var System = Sysfs{os.DirFS("/sys/class/infiniband")}

// Inventory is what a node has at one moment.
type Inventory struct {
	// ports are usable, and cpus has the list of processors near each.
	ports []wire.Port
	cpus  map[string]string
	// Unusable says what is wrong with each other port.
	Unusable []string
}

// read returns "" for a file that is missing, or that the kernel refuses, as it does an empty GID's attributes.
func (s Sysfs) read(parts ...string) string {
	content, _ := fs.ReadFile(s, path.Join(parts...))
	return strings.TrimSpace(string(content))
}

// devices lists the channel adapters. EFA and iWARP cards are of other types, and have no queue pairs that ringd can connect.
func (s Sysfs) devices() (names []string) {
	entries, _ := fs.ReadDir(s, ".") // a kernel without RDMA has no such folder
	for _, entry := range entries {
		if s.read(entry.Name(), "node_type") == "1: CA" {
			names = append(names, entry.Name())
		}
	}
	return names
}

// HasDevice reports whether RDMA is worth a word.
func (s Sysfs) HasDevice() bool { return len(s.devices()) > 0 }

func folderOf(port wire.Port) string {
	return path.Join(port.Device, "ports", strconv.Itoa(port.Number))
}

// IsActive reports whether a port is up.
func (s Sysfs) IsActive(port wire.Port) bool { return s.read(folderOf(port), "state") == "4: ACTIVE" }

// Inventory looks at every port.
func (s Sysfs) Inventory(choice Choice) *Inventory {
	found := &Inventory{cpus: map[string]string{}}
	for _, device := range s.devices() {
		found.cpus[device] = s.read(device, "device/local_cpulist")
		numbers, _ := fs.ReadDir(s, path.Join(device, "ports")) // the device may just have gone
		for _, entry := range numbers {
			port := wire.Port{Device: device}
			port.Number, _ = strconv.Atoi(entry.Name())
			if why := s.describe(&port, choice); why != "" {
				found.Unusable = append(found.Unusable, port.String()+" "+why)
			} else if len(found.ports) < maxPorts {
				found.ports = append(found.ports, port)
			}
		}
	}
	return found
}

// describe fills a port in, or says why it cannot be used.
func (s Sysfs) describe(port *wire.Port, choice Choice) (unusable string) {
	if setting := choice.leftOutBy(*port); setting != "" {
		return "is left out by " + setting
	}
	if !s.IsActive(*port) {
		return "is down"
	}
	folder := folderOf(*port)
	port.InfiniBand = s.read(folder, "link_layer") == "InfiniBand"
	var rate float64
	_, _ = fmt.Sscan(s.read(folder, "rate"), &rate) // a port that does not say comes last
	port.Gigabits = int(rate)
	port.Adaptive = *cmp.Or(choice.adaptive, new(count(port.InfiniBand))) != 0
	switch {
	case choice.GIDIndex >= 0:
		port.GIDIndex = choice.GIDIndex
	case port.InfiniBand:
	case choice.roceGIDIndex != nil:
		port.GIDIndex = *choice.roceGIDIndex
	default:
		port.GIDIndex = s.bestGID(folder)
	}
	// RoCE has no partitions. The top bit of a key only says whether the port is a full member.
	if port.InfiniBand && choice.PKeyIndex > 0 {
		port.PKeyIndex = choice.PKeyIndex
		if key, _ := strconv.ParseUint(s.read(folder, "pkeys", strconv.Itoa(port.PKeyIndex)), 0, 16); key&0x7fff == 0 {
			return fmt.Sprint("has no P_Key with index ", port.PKeyIndex)
		}
	}
	gid := s.gid(folder, port.GIDIndex)
	if !gid.IsValid() {
		return fmt.Sprint("has no GID with index ", port.GIDIndex)
	}
	port.GID, port.Subnet = gid.As16(), netip.PrefixFrom(gid, 64).Masked().String()
	if !port.InfiniBand {
		port.Subnet = subnetOf(s.read(folder, "gid_attrs/ndevs", strconv.Itoa(port.GIDIndex)), gid.Unmap())
	}
	return ""
}

// gid is not valid for an empty entry, whose second half is zero.
func (s Sysfs) gid(folder string, index int) netip.Addr {
	gid, err := netip.ParseAddr(s.read(folder, "gids", strconv.Itoa(index)))
	if bytes := gid.As16(); err != nil || [8]byte(bytes[8:]) == [8]byte{} {
		return netip.Addr{}
	}
	return gid
}

// bestGID prefers RoCE v2, which can be routed, and an IPv4 address. In a container the table has gaps.
func (s Sysfs) bestGID(folder string) (best int) {
	const ideal = 8
	for index, most := 0, 0; index < maxGIDs && most < ideal; index++ {
		gid := s.gid(folder, index)
		if !gid.IsValid() {
			continue
		}
		routed := gid.Unmap().IsGlobalUnicast()
		score := 1 + 4*count(routed) + 2*count(s.read(folder, "gid_attrs/types", strconv.Itoa(index)) == "RoCE v2") + count(routed && gid.Is4In6())
		if score > most {
			best, most = index, score
		}
	}
	return best
}

// subnetOf is the address alone where its interface cannot be seen.
func subnetOf(name string, addr netip.Addr) string {
	if nic, err := net.InterfaceByName(name); err == nil {
		addrs, _ := nic.Addrs()
		for _, other := range addrs {
			if prefix, err := netip.ParsePrefix(other.String()); err == nil && prefix.Addr() == addr {
				return prefix.Masked().String()
			}
		}
	}
	return addr.String()
}

// Lack follows the name of a host that has no usable port.
func (i *Inventory) Lack() string {
	const mostNamed = 8
	if len(i.Unusable) == 0 {
		return "has no RDMA device"
	}
	return "has no usable RDMA port: " + strings.Join(i.Unusable[:min(len(i.Unusable), mostNamed)], ", ")
}

// Ports lists first those that are near any of a group's processors, and marks those near one owner's.
func (i *Inventory) Ports(group, owner unix.CPUSet) []wire.Port {
	ports := slices.Clone(i.ports)
	slices.SortStableFunc(ports, func(a, b wire.Port) int { return cmp.Compare(count(i.isNear(b, group)), count(i.isNear(a, group))) })
	for index := range ports {
		ports[index].Near = i.isNear(ports[index], owner)
	}
	return ports
}

func (i *Inventory) isNear(port wire.Port, cpus unix.CPUSet) bool {
	return netaddr.IsNear(i.cpus[port.Device], cpus)
}

// Rails counts the ports that are as fast as the fastest.
func (i *Inventory) Rails() (rails int) {
	fastest := 0
	for _, port := range i.ports {
		if port.Gigabits > fastest {
			fastest, rails = port.Gigabits, 0
		}
		rails += count(port.Gigabits == fastest)
	}
	return rails
}
