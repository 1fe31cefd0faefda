package server

import (
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/rdma"
	"github.com/ringd/ringd/internal/wire"
)

// fabric is what the daemon knows of this node's RDMA ports.
type fabric struct {
	// choice reads files, and so waits until there is a device.
	choice    func() rdma.Choice
	inventory *rdma.Inventory
	taken     time.Time
	// mu guards said, which holds the reasons for TCP that have been logged.
	mu   sync.Mutex
	said map[string]bool
}

// offersRDMA is true also where it cannot work but must, so that the other nodes hear why.
func (s *Server) offersRDMA() bool {
	return s.settings.Transport == "rdma" || (rdma.System.HasDevice() && !s.fabric.choice().Off)
}

// ports looks again for each epoch, except that subgroups which are made together share one look.
func (s *Server) ports() *rdma.Inventory {
	if f := &s.fabric; f.inventory == nil || time.Since(f.taken) > min(time.Second, s.settings.DeadAfter/4) {
		f.inventory, f.taken = rdma.System.Inventory(f.choice()), time.Now()
	}
	return s.fabric.inventory
}

// rails counts the ports or interfaces that could carry a ring at once.
func (s *Server) rails() int {
	self := facts{s}.Self()
	if self.RDMA && s.ports().Rails() > 0 {
		return s.ports().Rails()
	}
	return max(len(self.Rails), 1)
}

// rdmaFor returns what an owner of a group's links may use, which is nil on a node that keeps to TCP.
func (g *group) rdmaFor(group, owner unix.CPUSet) *wire.RDMA {
	s := g.server
	if !g.Layout.Nodes[g.Topology.Self].RDMA || g.Topology.Nodes() == 1 {
		return nil
	}
	ports, choice := s.ports(), s.fabric.choice()
	return &wire.RDMA{Ports: ports.Ports(group, owner), Lack: ports.Lack(), Required: s.settings.Transport == "rdma",
		TrafficClass: choice.TrafficClass, ServiceLevel: choice.ServiceLevel, DeadAfter: s.settings.DeadAfter}
}

// fellBack gives each reason one line, however many links and peers it holds for. It needs no lock.
func (g *group) fellBack(node int, why string) {
	const mostLines = 8
	f, peer := &g.server.fabric, g.Layout.Nodes[node].Host
	f.mu.Lock()
	defer f.mu.Unlock()
	if kind := strings.ReplaceAll(why, peer, ""); !f.said[kind] && len(f.said) < mostLines {
		f.said[kind] = true
		g.server.log.Warn("using TCP, not RDMA: " + why)
	}
}
