package server

import (
	"fmt"
	"slices"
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
	message := fmt.Sprintf("rank %d (%s) %s before the group formed", join.Rank, s.local.Host, process.Fate(status))
	if _, known := s.earlyExits[join.Job]; !known {
		s.earlyExits[join.Job] = earlyExit{join.Rank, message}
		s.formationFor(join).fail(message)
	}
}

func (s *Server) forgetExits() {
	for pid, known := range s.exits {
		if s.now-known.at > exitGrace {
			delete(s.exits, pid)
		}
	}
}

// fate completes a sentence about a client whose connection ended without a goodbye.
func (s *Server) fate(c *client) string {
	for start := time.Now(); time.Since(start) < fateWithin; time.Sleep(2 * time.Millisecond) {
		s.mu.Lock()
		said, told := s.exits[c.conn.Pid]
		s.mu.Unlock()
		if told {
			return process.Fate(said.status)
		}
		if status, known := c.process.ExitStatus(); known {
			return process.Fate(status)
		}
	}
	return "ended without closing the group"
}

// part removes a client whose connection has ended.
func (s *Server) part(c *client, saidGoodbye bool) {
	s.logRelay.remove(c)
	fate := "closed the group"
	if !saidGoodbye && c.join != nil {
		fate = s.fate(c)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.clients, c.ticket)
	if f := c.formation; f != nil {
		f.withdraw(c)
		if !saidGoodbye && c.join.MinRanks == 0 {
			f.fail(fmt.Sprintf("rank %d (%s) %s before the group formed", c.id(), s.local.Host, fate))
		}
	}
	if g := c.group; g != nil {
		g.window.Ranks[c.local].Withdrawn.Store(1)
		g.detach(c.local)
		g.tell(func() { g.machine.Departed(c.local, fate) })
	}
	s.releaseHeap(c)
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
		unnoticed := func(c *client) bool { return c != nil && c.process.State() == process.Exited }
		if g.path != nil && (g.machine.Flooding() || slices.ContainsFunc(g.clients, unnoticed)) {
			return true
		}
	}
	return false
}
