package wire

import (
	"fmt"
	"strings"
	"time"
)

// Port is an active RDMA port.
type Port struct {
	Device     string `msgpack:"device"`
	Number     int    `msgpack:"number"`
	InfiniBand bool   `msgpack:"infiniband"`
	Gigabits   int    `msgpack:"gigabits"`
	// GID is the entry of the port's table that has GIDIndex. Subnet is the same for ports that need no router between them.
	GID       [16]byte `msgpack:"gid"`
	GIDIndex  int      `msgpack:"gid_index"`
	Subnet    string   `msgpack:"subnet"`
	PKeyIndex int      `msgpack:"pkey_index"`
	// Adaptive says that the switches may route a plain write's packets each its own way.
	Adaptive bool `msgpack:"adaptive"`
	// Near says that the port is on the NUMA node of whoever is to use it.
	Near bool `msgpack:"near"`
}

func (p Port) String() string { return fmt.Sprintf("%s:%d", p.Device, p.Number) }

// RDMA is what an owner of links may use in one epoch.
type RDMA struct {
	// Ports has first those that are near the group's ranks. If it is empty, Lack says why, to follow the host's name.
	Ports []Port `msgpack:"ports"`
	Lack  string `msgpack:"lack"`
	// Required makes a link fail that would take TCP.
	Required     bool          `msgpack:"required"`
	TrafficClass int           `msgpack:"traffic_class"`
	ServiceLevel int           `msgpack:"service_level"`
	DeadAfter    time.Duration `msgpack:"dead_after"`
}

// LinkRoute says what the two ends of a link have settled on, where either could have used RDMA.
type LinkRoute struct {
	ID LinkID `msgpack:"id"`
	// Port is the place of this end's in RDMA.Ports, and Counters that of the link's among its owner's.
	Port     int `msgpack:"port"`
	Counters int `msgpack:"counters"`
	// WhyTCP is empty for a link that has taken RDMA.
	WhyTCP string `msgpack:"why_tcp"`
	// Impassable has the pairs of ports that the link has tried in vain.
	Impassable Impassable `msgpack:"impassable"`
}

// Impassable says why RDMA does not pass between some pairs of ports, by their names, with this node's first.
type Impassable map[string]string

// Via says what carries a link, as in "rdma mlx5_0:1,mlx5_1:1".
func Via(transport string, devices []string) string {
	return strings.TrimSpace(transport + " " + strings.Join(devices, ","))
}
