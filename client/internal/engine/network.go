package engine

import (
	"github.com/ringd/ringd/internal/data/lane"
	"github.com/ringd/ringd/internal/data/link"
	"github.com/ringd/ringd/internal/data/rdma"
	"github.com/ringd/ringd/internal/data/rdma/verbs"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
	"github.com/ringd/ringd/ring"
)

// network is the lanes that this rank runs over its links.
type network struct {
	lanes []*lane.Lane
	// drivers has the local rank that runs each lane, or wire.Daemon.
	drivers []int
}

func (e *Engine) openNetwork(links *link.Set, given *wire.Epoch) {
	e.links = links
	if e.OneNode {
		return
	}
	if given.RDMA != nil {
		links.UseRDMA(rdma.Config{RDMA: *given.RDMA, Layout: e.Layout, Node: e.Topology.Self, Local: e.Local, Window: e.Window.Boards(),
			Sealed: &e.Window.Sealed.Uint64, Counters: &e.Self.Links, Open: verbs.Open})
	}
	e.drivers = given.Drivers
	for index, driver := range e.drivers {
		if driver == e.Local {
			l := lane.New(e.Window, e.Topology, index, e.Layout.Mark(), links.Network(index))
			l.Memory = e.memoryOf
			e.lanes = append(e.lanes, l)
		}
	}
	e.direct = e.Topology.Locals() == 1 && len(e.lanes) == len(e.drivers)
}

func (p *pipeline) memoryOf(number uint64) ring.Memory {
	if s := p.step(number); s.route == (direct{}) {
		return s
	}
	return nil
}

func (n *network) advanceLanes() (moved bool) {
	for _, l := range n.lanes {
		moved = l.Advance() || moved
	}
	return moved
}

// driverOf says where whoever runs a step's lane sleeps.
func (e *Engine) driverOf(s *Step) (*shm.Bell, shm.Sleepers) {
	index := e.Topology.Lane(&s.Plan, s.chunk)
	if driver := e.drivers[index]; driver >= 0 {
		return &e.Window.RankBell, shm.Sleeper(driver)
	}
	return &e.Window.Lanes[index].Bell, shm.Everyone
}
