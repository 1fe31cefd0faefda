package server

import (
	"errors"
	"fmt"
	"time"

	"github.com/ringd/ringd/daemon/internal/datapath"
	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/daemon/internal/launch"
	"github.com/ringd/ringd/internal/netaddr"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

// facts is the launch.Daemon of a server. It is asked under the lock.
type facts struct{ s *Server }

func (f facts) Self() wire.Node {
	if f.s.mesh == nil {
		return f.s.local
	}
	return f.s.mesh.Self()
}

func (f facts) Network() launch.Network {
	if f.s.mesh == nil {
		return nil
	}
	return f.s.mesh
}

func (f facts) OpenPort(nodes int) error {
	if err := f.s.openMesh(nodes); err != nil {
		return errors.New(f.s.cannot("open its port", err))
	}
	return nil
}

func (f facts) Lanes(seats []*launch.Seat, isSubgroup bool) int {
	cpus := processors(f.s.clientsOf(seats))
	return datapath.Lanes(len(seats), cpus.Count(), min(f.s.rails(), settings.MaxStreams), f.s.settings.Streams, isSubgroup)
}

func (f facts) Hint(localSize int, waited time.Duration) string {
	if len(f.s.connections) > 2 {
		return ""
	}
	// Abstract sockets belong to a network namespace, and the usual private one has only loopback.
	if addrs, _ := netaddr.Local(""); len(addrs) > 0 && waited < f.s.settings.DeadAfter {
		return ""
	}
	return fmt.Sprintf("only one of this node's %d ranks has reached its daemon; if they run in containers, these must share a network namespace", localSize)
}

func (f facts) Progress(g *launch.Group, local int) epoch.Progress {
	return resources(g).progress(local)
}

func (f facts) HasSummed(g *launch.Group, local int) bool { return resources(g).hasSummed(local) }

func (f facts) Report(g *launch.Group, gauged bool) wire.NodeReport {
	return resources(g).report(gauged)
}
