package server

import (
	"context"
	"math/bits"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/daemon/internal/datapath"
	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

// processors returns those that the daemon and some clients may run on, together.
func processors(clients []*client) (cpus unix.CPUSet) {
	_ = unix.SchedGetaffinity(os.Getpid(), &cpus) // if it fails, the clients' still count
	for _, c := range clients {
		for i := range cpus {
			cpus[i] |= c.cpus[i]
		}
	}
	return cpus
}

var machineCores = sync.OnceValue(func() int {
	found, _ := filepath.Glob("/sys/devices/system/cpu/cpu[0-9]*") // the pattern is valid
	return len(found)
})

// share places a rank among those that may run on just the same processors. Other nodes of the machine, as in
// containers, are taken to be like this one, unless the rank is bound.
func (g *group) share(c *client, clients []*client) (place, sharers int) {
	alike := slices.DeleteFunc(slices.Clone(clients), func(other *client) bool { return other.cpus != c.cpus })
	for node, other := range g.Layout.Nodes {
		if node == g.Topology.Self {
			place = sharers + slices.Index(alike, c)
		}
		if node == g.Topology.Self || (other.Machine == g.Layout.Nodes[g.Topology.Self].Machine && c.cpus.Count() >= machineCores()) {
			sharers += len(alike)
		}
	}
	return place, sharers
}

// reserveThreads also keeps polling lanes from starving gossip, whatever binding the daemon has inherited.
func (g *group) reserveThreads(drivers []int) error {
	const control, most = 2, 64
	if !slices.Contains(drivers, wire.Daemon) {
		return nil
	}
	// A lane locks its thread, which then ends with it. So it cannot use the threads that the daemon has reserved.
	g.threads = len(drivers) - 1
	if shortage := process.RoomForTasks(g.threads + Sleepers); shortage != nil {
		return shortage
	}
	lanes := g.threads
	for other := range g.server.node.Groups() {
		lanes += resources(other).threads
	}
	if wanted := min(1<<bits.Len(uint(lanes+control)), most); wanted > runtime.GOMAXPROCS(0) {
		runtime.GOMAXPROCS(wanted)
	}
	return nil
}

func (g *group) borrowers(cpus unix.CPUSet) (borrowers []datapath.Borrower) {
	for _, seat := range g.Seats {
		borrower := datapath.Borrower{Lend: func(_ wire.LinkNews, socket *os.File) { wire.CloseFiles([]*os.File{socket}) }}
		if seat != nil {
			c := g.server.clients[seat.Ticket]
			borrower = datapath.Borrower{Pid: c.conn.Pid, RDMA: g.rdmaFor(cpus, c.cpus), Lend: func(news wire.LinkNews, socket *os.File) {
				news.Epoch = g.Layout.Epoch
				if socket == nil {
					c.push(wire.Reply{Link: &news})
				} else {
					c.push(wire.Reply{Link: &news}, socket)
				}
			}}
		}
		borrowers = append(borrowers, borrower)
	}
	return borrowers
}

func (g *group) dial(ctx context.Context, node int, link datapath.Label) (net.Conn, error) {
	label, err := wire.Marshal(streamLabel{epoch.ID{Group: g.Layout.Group, Epoch: g.Layout.Epoch}, link})
	if err != nil {
		return nil, err
	}
	return g.server.mesh.Stream(ctx, g.Layout.Nodes[node], link.Rail(), label)
}
