package engine

import (
	"context"
	"fmt"
	"log/slog"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
)

// On the peer path a node's GPUs add among themselves. Each call takes it only if all ranks of the node wish
// to, which a rank on host memory never does. Other nodes see the same steps on either path.

// peerBytes is the smallest all-reduce that is worth the ring's hops.
const peerBytes = 256 << 10

type peerPath struct {
	wanted bool
	// link is nil until the first call that all local ranks wish for.
	link *peerLink
	// call is choosing its path or, once running is set, is on this one. Only the oldest call can be.
	call    *call
	running bool
	peerRing
}

// An announcement is logged once per node and epoch.
type announcement uint64

const (
	usualPath announcement = 1 << iota
	peerChosen
	peerRefused
	peerOutvoted
)

func (e *Engine) announce(what announcement, why string) {
	if e.window.GPUAnnounced.Load()&uint64(what) != 0 || e.window.GPUAnnounced.Or(uint64(what))&uint64(what) != 0 {
		return
	}
	level, path := slog.LevelInfo, "staged"
	switch what {
	case peerChosen:
		path = "peer"
	case peerRefused, peerOutvoted:
		level = slog.LevelWarn
	}
	e.devices.log.Log(context.Background(), level, "GPU all-reduce", "path", path, "host", e.layout.Host(e.rank), "why", why)
}

// propose states this rank's wish for an all-reduce. It returns false if the call has to wait its turn first.
func (e *Engine) propose(c *call) bool {
	p := &e.peer
	switch {
	case !p.wanted:
		e.announce(usualPath, "it is the default")
	case e.topology.Locals() == 1:
		e.announce(usualPath, "the group has one rank on this node")
	case c.Hold:
		e.announce(peerRefused, "an elastic group holds its results in host memory")
	case len(c.In) < peerBytes || c.plan.Mode != plan.Sliced:
	case p.link != nil && (p.link.port != c.port || p.link.refused()):
	case e.begun > 0:
		return false
	default:
		p.call, p.running = c, false
		e.self.GPU.Wish.Store(c.signature.Seq + 1)
	}
	return true
}

// choosePath reports whether the path has been decided. All local ranks decide alike, since none can get to its
// next wish without the others. On one node, equal signatures are the call's verdict.
func (e *Engine) choosePath() bool {
	p := &e.peer
	c, seq := p.call, p.call.signature.Seq
	for local, rank := range e.window.Ranks {
		switch {
		case rank.Started.Load() <= seq:
			return false
		case rank.Recent[seq%shm.History] != c.signature:
			p.call = nil // the steps find the mismatch, and name it
			return true
		case rank.GPU.Wish.Load() != seq+1:
			e.announce(peerOutvoted, fmt.Sprintf("in %s, %s has its tensor on the host or on another GPU than before, or has not set RINGD_GPU_PATH=peer",
				c.signature.Name(), e.layout.Who(e.topology.Ranks[e.topology.Self][local])))
			p.call = nil
			return true
		}
	}
	if p.link == nil {
		p.link = e.openLink(c.port)
	}
	switch {
	case !p.link.settled():
		return false
	case p.link.refused():
		e.announce(peerRefused, p.link.objection)
		p.call = nil
	default:
		e.announce(peerChosen, "it passed its probe")
		e.startRing()
	}
	return true
}

// advancePeer moves the call that is on the peer path, or may be.
func (e *Engine) advancePeer() bool {
	e.devices.polling = true
	if !e.peer.running {
		return e.choosePath()
	}
	return e.advanceRing()
}

// neighbour is the local rank that many places further round the node's ring.
func (e *Engine) neighbour(places int) int {
	locals := e.topology.Locals()
	return ((e.local+places)%locals + locals) % locals
}
