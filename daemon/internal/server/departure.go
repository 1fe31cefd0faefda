package server

import (
	"syscall"
	"time"

	"github.com/ringd/ringd/daemon/internal/launch"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

// fateWithin is how long the daemon waits to learn how a process ended: its socket closes first.
const fateWithin = 200 * time.Millisecond

// awaitLastRequests keeps a wrapper's word of a failure from overtaking the fault that its rank has raised on another socket.
// The rank would be blamed for what it has only suffered. It is called without the lock.
func (s *Server) awaitLastRequests() {
	var dead []*connection
	s.locked(func() {
		for c := range s.connections {
			if !c.isWrapper && c.process.State() == process.Exited {
				c.conn.StopReading()
				dead = append(dead, c)
			}
		}
	})
	expired := time.After(fateWithin)
	for _, c := range dead {
		select {
		case <-c.drained:
		case <-expired:
			return
		}
	}
}

func (s *Server) noteExit(from *connection, said *wire.Exit) {
	status := syscall.WaitStatus(said.Status)
	for c := range s.connections {
		if c.conn.Pid == said.Pid {
			c.exit.Store(&status)
		}
	}
	var seat *launch.Seat
	if c := from.seats[0]; c != nil {
		seat = &c.Seat
	}
	s.node.Exited(seat, launch.Exit{Exit: said, Code: process.ShellCode(status), Fate: process.Fate(status)})
}

// goodbye is the departure of a rank that has said so.
var goodbye = launch.Departure{Fate: "closed the group", Closed: true}

// fate finds out how a rank has ended whose connection closed without a goodbye. It is called without the lock.
func (s *Server) fate(c *connection) launch.Departure {
	how, killed := launch.Departure{Fate: "ended without closing the group"}, true
	for start := time.Now(); time.Since(start) < fateWithin; time.Sleep(2 * time.Millisecond) {
		status, known := c.process.ExitStatus()
		if said := c.exit.Load(); said != nil {
			status, known = *said, true
		}
		if known {
			how = launch.Departure{Fate: process.Fate(status), Succeeded: status == 0}
			killed = status.Signal() == syscall.SIGKILL
			break
		}
	}
	if why := c.kills.Since(); killed && why != "" {
		how.Fate += ", as " + why + ","
	}
	return how
}

// hangUp removes a connection that has ended, with the seats that it had not left. It is called without the lock.
func (s *Server) hangUp(c *connection) {
	s.logRelay.remove(c)
	how, seated := goodbye, false
	s.locked(func() { seated = len(c.seats) > 0 })
	if seated && !c.isWrapper {
		how = s.fate(c)
	}
	s.locked(func() {
		for _, seat := range c.seats {
			s.part(seat, how)
		}
		delete(s.connections, c)
		s.releaseHeap(c)
	})
}

// part takes a client out of its group.
func (s *Server) part(c *client, how launch.Departure) {
	delete(c.seats, c.number)
	if len(c.seats) == 0 {
		s.logRelay.putLast(c.connection)
	}
	c.markWithdrawn()
	s.node.Leave(&c.Seat, how)
	delete(s.clients, c.Ticket)
	s.drain()
	if len(s.clients) == 0 {
		s.node.Emptied()
		s.drain()
	}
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
	const pollEvery = 3 * time.Millisecond
	for start := time.Now(); time.Since(start) < exitGrace; time.Sleep(pollEvery) {
		if s.traces.Settled(name, time.Since(start)) && !s.inDebt() {
			return
		}
	}
}

// inDebt must be called without the lock.
func (s *Server) inDebt() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.debts > 0 || s.node.IsClosing() {
		return true
	}
	for g := range s.node.Groups() {
		if g.Machine.Flooding() {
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
