package server

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/daemon/internal/launch"
	"github.com/ringd/ringd/internal/netaddr"
	"github.com/ringd/ringd/internal/wire"
)

// facts is the launch.Daemon of a server. It is asked under the lock.
type facts struct{ s *Server }

func (f facts) Self() wire.Node            { return f.s.self() }
func (f facts) IsSelf(node wire.Node) bool { return f.s.isSelf(node) }
func (f facts) HasPort() bool              { return f.s.mesh != nil }

func (f facts) OpenPort(nodes int) error {
	if err := f.s.openMesh(nodes); err != nil {
		return errors.New(f.s.cannot("open its port", err))
	}
	return nil
}

func (f facts) Divided() bool {
	f.s.secretsDiffer = f.s.secretsDiffer || (f.HasPort() && f.s.mesh.MetWrongSecret())
	return f.s.secretsDiffer
}

// Obstructed leaves out a wrong secret that the launcher is about to mend.
func (f facts) Obstructed() bool {
	return f.HasPort() && f.s.mesh.Obstructed() && (!f.s.job.SharesSecret || !f.Divided())
}

func (f facts) Trouble() string {
	if !f.HasPort() {
		return ""
	}
	return f.s.mesh.Trouble()
}

// AddressOf prefers one that is known to work from here, since torch tries no other.
func (f facts) AddressOf(node wire.Node) string {
	if !f.HasPort() || len(node.Addrs) == 0 {
		return "127.0.0.1"
	}
	address, _ := netip.ParseAddrPort(cmp.Or(f.s.mesh.Reached(node), node.Addrs[0])) // both are literal
	return address.Addr().String()
}

func (f facts) Lanes(seats []*launch.Seat, isSubgroup bool) int {
	return f.s.lanes(f.s.clientsOf(seats), isSubgroup)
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
