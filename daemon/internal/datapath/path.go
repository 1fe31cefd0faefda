// Package datapath moves one epoch's tensors between this node's window and the other nodes.
//
// Every group and epoch has sockets and threads of its own, so TCP's flow control is per group and no
// frame outlives its epoch.
package datapath

import (
	"context"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
)

// MailStream numbers the stream that carries mail. Lanes have the numbers below it.
const MailStream = plan.MaxLanes

// Config connects a path to the rest of the daemon. The functions are called from the path's goroutines.
type Config struct {
	Topology *plan.Topology
	Window   *shm.Window
	// Mark stands for the group and the epoch in frames.
	Mark uint64
	// CPUs is where the lanes' threads may run.
	CPUs unix.CPUSet
	Dial func(ctx context.Context, node, stream int) (net.Conn, error)
	// Broken says that a call cannot go on, because of a peer or, if node is this one, of the window.
	Broken func(node int, seq uint64, err error)
}

// Path is the daemon's side of one epoch's data path.
type Path struct {
	Config
	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
	// limit is the first call that the lanes leave alone.
	limit atomic.Uint64
	lanes []*lane
	relay *relay
	gauge gauge

	mu      sync.Mutex
	traffic map[int]*traffic
}

type traffic struct{ sent, received atomic.Uint64 }

// Start runs a path until Close. The window must stay mapped until then.
func Start(config Config) (*Path, error) {
	p := &Path{Config: config, traffic: map[int]*traffic{}}
	p.ctx, p.stop = context.WithCancel(context.Background())
	p.limit.Store(math.MaxUint64)
	p.relay = newRelay(p)
	for index := range config.Topology.Lanes {
		lane, err := newLane(p, index)
		if err != nil {
			p.Close(0)
			return nil, err
		}
		p.lanes = append(p.lanes, lane)
		p.running.Go(lane.run)
	}
	p.running.Go(p.relay.forward)
	return p, nil
}

// Accept takes over a connection that another node's path has dialled.
func (p *Path) Accept(node, stream int, conn net.Conn) {
	switch {
	case stream == MailStream:
		p.relay.accept(node, conn)
	case stream >= 0 && stream < len(p.lanes):
		p.lanes[stream].links.add(node, conn)
	default:
		_ = conn.Close()
	}
}

// Limit stops the lanes from starting the calls from seq on. It never rises.
func (p *Path) Limit(seq uint64) { p.limit.Store(min(seq, p.limit.Load())) }

func (p *Path) trafficWith(node int) *traffic {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.traffic[node] == nil {
		p.traffic[node] = new(traffic)
	}
	return p.traffic[node]
}

// Close returns once nothing touches the window, and what was sent has arrived or linger has passed.
func (p *Path) Close(linger time.Duration) {
	p.stop()
	for _, lane := range p.lanes {
		lane.wake()
	}
	p.relay.close()
	p.running.Wait()
	var closing sync.WaitGroup
	for _, lane := range p.lanes {
		lane.links.close(&closing, linger)
	}
	closing.Wait()
}
