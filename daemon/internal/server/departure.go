package server

import (
	"fmt"
	"syscall"
	"time"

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

// earlyExit is a rank that failed before it joined, so that its group cannot form.
type earlyExit struct {
	rank    int
	message string
}

func (s *Server) noteExit(said *wire.Exit) {
	status, join := syscall.WaitStatus(said.Status), &said.Join
	if len(s.exits) < maxExits {
		s.exits[said.Pid] = exit{status, s.now}
	}
	if said.Final && join.MinRanks > 0 && join.Job == s.job.ID && s.finished == "" {
		s.finished = fmt.Sprintf("rank %d (%s) %s", join.Rank, s.local.Host, process.Fate(status))
	}
	if status == 0 || join.MinRanks > 0 || s.past.formed(join.Job) || len(s.earlyExits) >= maxExits || s.check(join) != "" {
		return
	}
	if _, known := s.earlyExits[join.Job]; !known {
		s.formationFor(join).failForGood(join.Rank, fmt.Sprintf("rank %d (%s) %s before the group formed", join.Rank, s.local.Host, process.Fate(status)))
	}
}

// failForGood also turns away the ranks of an ordinary job that come later, unless a rank that was to blame starts again.
func (f *formation) failForGood(rank int, message string) {
	if f.join.Subgroup == nil && f.join.MinRanks == 0 && len(f.earlyExits) < maxExits {
		f.earlyExits[f.name.job] = earlyExit{rank, message}
	}
	f.fail(message)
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
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, seat := range c.seats {
		s.part(seat, fate)
	}
	delete(s.connections, c)
	s.releaseHeap(c)
}

// part takes a client out of its group.
func (s *Server) part(c *client, fate string) {
	delete(s.clients, c.ticket)
	if delete(c.seats, c.seat); len(c.seats) == 0 {
		s.logRelay.remove(c.connection)
	}
	if f := c.formation; f != nil {
		f.withdraw(c)
		if fate != goodbye && c.join.MinRanks == 0 {
			f.fail(fmt.Sprintf("rank %d (%s) %s before the group formed", c.id(), s.local.Host, fate))
		}
	}
	if g := c.group; g != nil {
		g.window.Ranks[c.local].Withdrawn.Store(1)
		g.detach(c.local)
		g.tell(func() { g.machine.Departed(c.local, fate, fate == goodbye) })
	}
	if t := s.restarter.taskOf(c.connection); t != nil {
		s.restarter.remove(t)
		s.restarter.tell(func() {})
	}
	s.poke()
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
func (s *Server) settle(launch string) {
	start := shm.Now()
	s.waitUntil(func() bool {
		waited := shm.Now() - start
		return waited > exitGrace || (s.traceSettled(launch, waited) && !s.inDebt())
	})
}

func (s *Server) inDebt() bool {
	if s.debts > 0 {
		return true
	}
	for _, g := range s.groups {
		if g.path != nil && g.machine.Flooding() {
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
