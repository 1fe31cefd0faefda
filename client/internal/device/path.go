//go:build cuda

package device

import (
	"context"
	"fmt"
	"log/slog"
	"slices"

	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// On the peer path a node's GPUs add among themselves. Each call takes it only if all ranks of the node wish
// to, which a rank on host memory never does. Other nodes see the same steps on either path.
// A staged call of a one-node group takes wide chunks by the same rule.

// ringBytes is the smallest all-reduce that is worth the ring's hops.
const ringBytes = 256 << 10

// A call of up to narrowSteps keeps its narrow chunks. They all overlap, so a vote would cost more than it saves.
const narrowSteps = 4

// An announcement is logged once per node and epoch.
type announcement uint64

const (
	usualPath announcement = 1 << iota
	ringChosen
	ringRefused
	ringOutvoted
	notPinned
)

func announce(m *engine.Member, what announcement, why string) {
	if m.Window.GPUAnnounced.Load()&uint64(what) != 0 || m.Window.GPUAnnounced.Or(uint64(what))&uint64(what) != 0 {
		return
	}
	if what == notPinned {
		m.Log.Warn("GPU copies are slow, since the shared memory could not be pinned", "host", m.Layout.Host(m.Rank), "why", why)
		return
	}
	level, path := slog.LevelInfo, "staged"
	switch what {
	case ringChosen:
		path = "peer"
	case ringRefused, ringOutvoted:
		level = slog.LevelWarn
	}
	m.Log.Log(context.Background(), level, "GPU all-reduce", "path", path, "host", m.Layout.Host(m.Rank), "why", why)
}

// Route states this rank's wishes.
func (d *Call) Route(c *engine.Call, usual engine.Route, oldest bool) engine.Route {
	v := vote{Route: usual, port: d.port, forRing: d.wishesRing(c),
		forWide: c.Topology.SlotBytes > c.Topology.ChunkBytes && c.Plan.Steps > narrowSteps && !c.Out.IsHeld()}
	switch {
	case !v.forRing && !v.forWide:
		return usual
	case !oldest:
		return nil
	}
	if v.forRing {
		c.Self.GPU.Wish.Store(c.Signature.Seq + 1)
	}
	if v.forWide {
		c.Self.GPU.Wide.Store(c.Signature.Seq + 1)
	}
	return new(v)
}

func (d *Call) wishesRing(c *engine.Call) bool {
	switch link := d.pins.link; {
	case c.Kind != plan.AllReduce:
	case !c.PeerPath:
		announce(c.Member, usualPath, "it is the default")
	case c.Topology.Locals() == 1:
		announce(c.Member, usualPath, "the group has one rank on this node")
	case c.Out.IsHeld():
		announce(c.Member, ringRefused, "an elastic group holds its results in host memory")
	case c.In.Len() < ringBytes || c.Plan.Mode != plan.Sliced:
	case link != nil && (link.port != d.port || link.refused()):
	default:
		return true
	}
	return false
}

// vote is the route of a call that has a wish. Once the node has decided, it stands for the chosen one.
type vote struct {
	engine.Route
	port                      *port
	forRing, forWide, decided bool
}

func (v *vote) MayIssue(c *engine.Call) bool { return v.decided && v.Route.MayIssue(c) }

func (v *vote) Progress(c *engine.Call) (moved, done bool, fault *wire.Fault) {
	if v.decided {
		return v.Route.Progress(c)
	}
	v.decided = v.port.pins.note(v.decide(c))
	return v.decided, false, nil
}

// decide gives all local ranks the same result, since none can overwrite its wish before the others have read it.
// On one node,
// equal signatures are the call's verdict.
func (v *vote) decide(c *engine.Call) bool {
	seq := c.Signature.Seq
	for _, rank := range c.Window.Ranks {
		if rank.Started.Load() <= seq {
			return false
		} else if rank.Recent[seq%shm.History] != c.Signature {
			return true // the steps find the mismatch, and name it
		}
	}
	if v.forRing {
		if taken, decided := v.decideRing(c); taken || !decided {
			return decided
		}
	}
	if !slices.ContainsFunc(c.Window.Ranks, func(rank *shm.Rank) bool { return rank.GPU.Wide.Load() != seq+1 }) {
		c.Plan.Widen(c.Topology, &c.Signature)
	}
	return true
}

func (v *vote) decideRing(c *engine.Call) (taken, decided bool) {
	for local, rank := range c.Window.Ranks {
		if rank.GPU.Wish.Load() != c.Signature.Seq+1 {
			announce(c.Member, ringOutvoted, fmt.Sprintf("in %v, %s has its tensor on the host or on another GPU than before, or has not set RINGD_GPU_PATH=peer",
				c, c.Layout.Who(c.RankOf(local))))
			return false, true
		}
	}
	pins := v.port.pins
	if pins.link == nil {
		pins.link = openLink(c.Member, v.port)
	}
	switch {
	case !isClosed(pins.link.done):
		return false, false
	case pins.link.refused():
		announce(c.Member, ringRefused, pins.link.objection)
		return false, true
	}
	announce(c.Member, ringChosen, "it passed its probe")
	v.Route = newRing(pins.link, c)
	return true, true
}
