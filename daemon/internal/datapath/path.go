// Package datapath moves one epoch's tensors between this node's window and the other nodes.
//
// Every group and epoch has sockets and threads of its own, so TCP's flow control is per group and no
// frame outlives its epoch.
package datapath

import (
	"context"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/lane"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
)

// MailStream numbers the stream that carries mail. Lanes have the numbers below it.
const MailStream = plan.MaxLanes

// longestSleep only matters if somebody scribbles on a bell.
const longestSleep = time.Second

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
	lanes   []*lane.Lane
	// links has those of each lane.
	links []*links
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
	p.relay = newRelay(p)
	for index := range config.Topology.Lanes {
		links, err := newLinks(p, index)
		if err != nil {
			p.Close(0)
			return nil, err
		}
		l := lane.New(p.Window, p.Topology, index, p.Mark, links)
		p.lanes, p.links = append(p.lanes, l), append(p.links, links)
		p.running.Go(func() { p.run(l) })
	}
	p.running.Go(p.relay.forward)
	return p, nil
}

func (p *Path) run(l *lane.Lane) {
	// The daemon inherits one task's binding, often to one core. The thread ends with the goroutine.
	runtime.LockOSThread()
	_ = unix.SchedSetaffinity(0, &p.CPUs) // the inherited binding works too
	backoff := shm.Backoff{Home: shm.NewHome(p.Topology, 0, p.CPUs.Count())}
	for p.ctx.Err() == nil {
		if l.Advance() {
			backoff.Reset()
		} else if !backoff.Pause() {
			l.Sleep(p.ctx, longestSleep)
		}
	}
}

// Accept takes over a connection that another node's path has dialled.
func (p *Path) Accept(node, stream int, conn net.Conn) {
	switch {
	case stream == MailStream:
		p.relay.accept(node, conn)
	case stream >= 0 && stream < len(p.lanes):
		p.links[stream].add(node, conn)
	default:
		_ = conn.Close()
	}
}

// Limit stops the lanes from starting the calls from seq on. It never rises.
func (p *Path) Limit(seq uint64) {
	for _, l := range p.lanes {
		l.Limit(seq)
	}
}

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
	for _, l := range p.lanes {
		l.Wake()
	}
	p.relay.close()
	p.running.Wait()
	var closing sync.WaitGroup
	for _, links := range p.links {
		links.close(&closing, linger)
	}
	closing.Wait()
}
