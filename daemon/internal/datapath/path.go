// Package datapath opens, lends, watches and ends the connections of one epoch, and runs the lanes that no rank runs.
//
// Every group and epoch has connections of its own, so TCP's flow control is per group and no frame outlives its epoch.
package datapath

import (
	"context"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// Config connects a path to the rest of the daemon. The functions are called from the path's goroutines.
type Config struct {
	Layout   *wire.Layout
	Topology *plan.Topology
	Window   *shm.Window
	Pool     *Pool
	// Drivers has the local rank that runs each lane, or wire.Daemon. Borrowers has an entry for each local rank.
	Drivers   []int
	Borrowers []Borrower
	// CPUs is where the daemon's lanes may run.
	CPUs unix.CPUSet
	Dial func(ctx context.Context, node int, label Label) (net.Conn, error)
	// Broken hears from the daemon's lanes, and of a limit that the daemon has met.
	Broken func(wire.LinkFault)
	// RDMA is for the daemon's lanes, and nil on a node that keeps to TCP. FellBack hears of any link that has taken TCP instead.
	RDMA     *wire.RDMA
	FellBack func(node int, why string)
}

// Borrower is a process that links are lent to.
type Borrower struct {
	Pid int
	// RDMA is what the process has been given.
	RDMA *wire.RDMA
	// Lend takes over the socket, which is nil unless the news is of an open connection. It does not block.
	Lend func(wire.LinkNews, *os.File)
}

// Path is the daemon's side of one epoch's data path. The pool's lock guards it.
type Path struct {
	Config
	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
	// lanes has the daemon's own, by index.
	lanes map[int]*ownLane
	links map[key]*linkState
	dials map[*dialling]bool
	// departed and expelled hold local ranks. sealed is set once the node must send nothing more.
	departed, expelled map[int]bool
	// dialled is set when any connection has opened, until the next Watch.
	dialled bool
	sealed  bool
	// ended is by peer.
	ended map[int]history
	gauge gauge
}

// Start runs a path until Close. The window must stay mapped until then.
func Start(config Config) *Path {
	p := &Path{Config: config, lanes: map[int]*ownLane{}, links: map[key]*linkState{}, dials: map[*dialling]bool{},
		departed: map[int]bool{}, expelled: map[int]bool{}, ended: map[int]history{}}
	p.ctx, p.stop = context.WithCancel(context.Background())
	if p.Layout.Name == "" {
		p.Pool.mu.Lock()
		clear(p.Pool.impassable)
		p.Pool.mu.Unlock()
	}
	for index, driver := range p.Drivers {
		if driver == wire.Daemon {
			p.lanes[index] = p.startLane(index)
		}
	}
	return p
}

// Limit stops the daemon's lanes from starting the calls from seq on. It never rises.
func (p *Path) Limit(seq uint64) {
	for _, l := range p.lanes {
		l.Limit(seq)
	}
}

// Seal keeps the node from sending anything more, even if a rank that was given up for dead wakes.
func (p *Path) Seal() {
	p.Limit(0)
	if p.RDMA != nil {
		p.Window.Sealed.Store(1)
	}
	p.Pool.mu.Lock()
	defer p.Pool.mu.Unlock()
	p.sealed = true
	for c := range p.connections {
		c.shutDown()
	}
}

// Expel hears of a rank that is out of the epoch, and may not know yet. Close must not read from its links, or the
// rank might take later bytes for those that are gone. It must not be called after Close.
func (p *Path) Expel(local int) { p.expelled[local] = true }

// Flush ends the links of a rank that has left, and waits until its mail has arrived, or the context ends.
func (p *Path) Flush(ctx context.Context, local int) {
	for !p.flushed(local) && ctx.Err() == nil {
		time.Sleep(time.Millisecond)
	}
}

func (p *Path) flushed(local int) bool {
	p.Pool.mu.Lock()
	defer p.Pool.mu.Unlock()
	p.departed[local] = true
	flushed := true
	for c := range p.connections {
		if c.owner == local && wire.IsMail(c.id.Lane) {
			c.shutDown()
			flushed = flushed && c.delivered()
		}
	}
	return flushed
}

// Close returns once nothing touches the window, and what was sent has arrived or linger has passed.
func (p *Path) Close(linger time.Duration) {
	p.Pool.mu.Lock()
	p.stop()
	p.Pool.mu.Unlock()
	for _, l := range p.lanes {
		l.wake()
	}
	p.running.Wait()
	var closing sync.WaitGroup
	p.Pool.mu.Lock()
	for c := range p.connections {
		delete(p.Pool.connections, c)
		closing.Go(func() {
			if p.expelled[c.owner] {
				c.shutDown()
				_ = c.link.Release() // the rank has its fault already
			} else {
				c.link.Close(linger)
			}
		})
	}
	clear(p.links)
	p.Pool.mu.Unlock()
	closing.Wait()
}

func (p *Path) connections(yield func(*connection) bool) {
	for _, state := range p.links {
		for _, c := range state.connections {
			if !yield(c) {
				return
			}
		}
	}
}
