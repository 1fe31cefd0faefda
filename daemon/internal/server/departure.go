package server

import (
	"syscall"
	"time"

	"github.com/ringd/ringd/daemon/internal/launch"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// fateWithin is how long the daemon waits to learn how a process ended: its socket closes first.
	fateWithin = 200 * time.Millisecond
	maxExits   = 4096
)

// exit is what a wrapper has said about a process.
type exit struct {
	status syscall.WaitStatus
	at     time.Duration
}

func (s *Server) noteExit(from *connection, said *wire.Exit) {
	status := syscall.WaitStatus(said.Status)
	if len(s.exits) < maxExits {
		s.exits[said.Pid] = exit{status, s.now}
	}
	var seat *launch.Seat
	if c := from.seats[0]; c != nil {
		seat = &c.Seat
	}
	s.node.Exited(seat, launch.Exit{Exit: said, Code: process.ShellCode(status), Fate: process.Fate(status)})
}

func (s *Server) forgetExits() {
	for pid, known := range s.exits {
		if s.now-known.at > exitGrace {
			delete(s.exits, pid)
		}
	}
}

// goodbye is the fate of a rank that has said so.
const goodbye = "closed the group"

// fate completes a sentence about a rank whose connection ended without a goodbye. It is called without the lock.
func (s *Server) fate(c *connection) string {
	fate, killed := "ended without closing the group", true
	for start := time.Now(); time.Since(start) < fateWithin; time.Sleep(2 * time.Millisecond) {
		s.mu.Lock()
		said, known := s.exits[c.conn.Pid]
		s.mu.Unlock()
		if !known {
			said.status, known = c.process.ExitStatus()
		}
		if known {
			fate, killed = process.Fate(said.status), said.status.Signal() == syscall.SIGKILL
			break
		}
	}
	if why := c.kills.Since(); killed && why != "" {
		fate += ", as " + why + ","
	}
	return fate
}

// hangUp removes a connection that has ended, with the seats that it had not left. It is called without the lock.
func (s *Server) hangUp(c *connection) {
	s.logRelay.remove(c)
	fate, seated := goodbye, false
	if s.locked(func() { seated = len(c.seats) > 0 }); seated && !c.isWrapper {
		fate = s.fate(c)
	}
	s.locked(func() {
		for _, seat := range c.seats {
			s.part(seat, fate)
		}
		delete(s.connections, c)
		s.releaseHeap(c)
	})
}

// part takes a client out of its group.
func (s *Server) part(c *client, fate string) {
	delete(s.clients, c.Ticket)
	delete(c.seats, c.number)
	if len(c.seats) == 0 {
		s.logRelay.remove(c.connection)
	}
	c.markWithdrawn()
	s.node.Leave(&c.Seat, launch.Departure{Fate: fate, Closed: fate == goodbye, Succeeded: fate == process.Fate(0)})
	s.drain()
}

// markWithdrawn tells the other ranks of the group that they can no longer trust this one's buffers.
func (c *client) markWithdrawn() {
	if c.Group != nil {
		resources(c.Group).window.Ranks[c.Local].Withdrawn.Store(1)
	}
}

// owe is background for work that other nodes depend on.
func (s *Server) owe(work func()) {
	s.debts++
	s.background(func() {
		work()
		s.locked(func() { s.debts-- })
	})
}

// settle waits a moment for the mail, the news and the trace that departed ranks have left behind to get out.
func (s *Server) settle(name string) {
	start := shm.Now()
	s.waitUntil(func() bool {
		waited := shm.Now() - start
		return waited > exitGrace || (s.traceSettled(name, waited) && !s.inDebt())
	})
}

func (s *Server) inDebt() bool {
	if s.debts > 0 {
		return true
	}
	for g := range s.node.Groups() {
		if resources(g).path != nil && g.Machine.Flooding() {
			return true
		}
	}
	for c := range s.connections {
		if !c.isWrapper && len(c.seats) > 0 && s.mesh != nil && c.process.State() == process.Exited {
			return true // nobody has been told of its end yet
		}
	}
	return false
}
