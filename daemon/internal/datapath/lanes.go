package datapath

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/lane"
	"github.com/ringd/ringd/internal/data/link"
	"github.com/ringd/ringd/internal/data/rdma"
	"github.com/ringd/ringd/internal/data/rdma/verbs"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// longestSleep only matters if somebody scribbles on a bell.
const longestSleep = time.Second

// ownLane is a lane that the daemon runs. It gets a thread when it first has a step.
type ownLane struct {
	*lane.Lane
	path  *Path
	bell  *shm.Bell
	links *link.Set
	// counters is nil without RDMA.
	counters *[shm.MaxLinks]shm.LinkCounters
}

func (p *Path) startLane(index int) *ownLane {
	l := &ownLane{path: p, bell: &p.Window.Lanes[index].Bell}
	l.links = link.NewSet(l, &p.Window.Packed.Uint64)
	l.links.HasCore = true // or the daemon would run no lane
	if p.RDMA != nil {
		l.counters = new([shm.MaxLinks]shm.LinkCounters)
		l.links.UseRDMA(rdma.Config{RDMA: *p.RDMA, Layout: p.Layout, Node: p.Topology.Self, Window: p.Window.Boards(),
			Sealed: &p.Window.Sealed.Uint64, Counters: l.counters, Open: verbs.Open})
	}
	l.Lane = lane.New(p.Window, p.Topology, index, p.Layout.Mark(), l.links.Network(index))
	p.running.Go(l.run)
	return l
}

func (l *ownLane) run() {
	defer l.links.Close()
	// The daemon inherits one task's binding, often to one core. The thread ends with the goroutine.
	runtime.LockOSThread()
	_ = unix.SchedSetaffinity(0, &l.path.CPUs) // the inherited binding works too
	var backoff shm.Backoff
	for l.path.ctx.Err() == nil {
		if l.advance() {
			backoff.Reset()
		} else if !backoff.Pause() {
			l.sleep()
		}
	}
}

func (l *ownLane) advance() bool {
	l.links.Tend()
	return l.Advance()
}

// sleep waits for the network alone while steps are running, since no step depends on a later one.
func (l *ownLane) sleep() {
	if l.counters != nil && l.Spent() {
		l.links.EndRDMA()
	}
	rings := l.bell.Arm(shm.Everyone)
	l.links.Rearm()
	switch {
	case l.advance() || l.path.ctx.Err() != nil:
	case l.links.Blocked():
		l.links.Wait(longestSleep)
	default:
		l.bell.Sleep(shm.Everyone, rings, longestSleep)
	}
}

func (l *ownLane) wake() {
	l.bell.Ring(shm.Everyone)
	l.links.Interrupt()
}

// Ask, Routed and Broken implement link.Keeper.
func (l *ownLane) Ask(id wire.LinkID, number int) {
	l.path.Ask(wire.Daemon, wire.LinkRequest{ID: id, Number: number})
}

func (l *ownLane) Routed(route wire.LinkRoute) {
	l.path.routed(wire.Daemon, route, l.path.RDMA, l.counters)
}

func (l *ownLane) Broken(id wire.LinkID, seq uint64, err error) {
	if l.path.ctx.Err() == nil {
		l.path.Broken(lane.Fault(id, seq, err))
	}
}
