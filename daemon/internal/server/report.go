package server

import (
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// These read what a group's window and links show.

func (g *group) report(gauged bool) wire.NodeReport {
	report := wire.NodeReport{Node: g.Topology.Self, Clock: shm.Now()}
	if g.path != nil {
		report.Links, report.Packed, report.Rounded = g.path.Links(), g.window.Packed.Load(), g.window.Rounded.Load()
		inUse := func(l wire.LinkReport) bool { return l.Undelivered > 0 || l.Quiet < time.Second }
		if gauged && (g.Layout.Name == "" || slices.ContainsFunc(report.Links, inUse)) {
			g.path.Gauge()
		}
	}
	for _, c := range g.server.clientsOf(g.Seats) {
		report.Ranks = append(report.Ranks, g.reportOn(c))
	}
	return report
}

func (g *group) progress(local int) epoch.Progress {
	shared := g.window.Ranks[local]
	p := epoch.Progress{
		Started: shared.Started.Load(), Finished: shared.Finished.Load(), Held: shared.Held.Load(), Made: shared.Made.Load(),
		Naps: shared.Naps.Load(), GPU: shared.GPU.Name.String(), InBackend: shared.InBackend.Load() != 0,
	}
	if seat := g.Seats[local]; seat != nil {
		p.Stopped = g.server.clients[seat.Ticket].stopped.Load()
	}
	awaitsMail := shared.MailKind.Load() != 0 && wire.Awaits(shared.Awaits.Load())&wire.AwaitsMail != 0
	p.InCall, p.Steps = shared.IsBusy.Load() || (p.Made == 0 && (p.Started > p.Finished || awaitsMail)), shared.Steps.Load()
	p.InMail = p.InBackend || shared.MailKind.Load() != 0
	p.Moves = p.Started + p.Finished + shared.Reduced.Load() + shared.Released.Load() + shared.Packets.Load()
	for lane := range g.Layout.Lanes {
		p.Carried += g.window.Lanes[lane].Moves.Load()
	}
	return p
}

// hasSummed may read a signature while the rank overwrites it, which at worst takes one call for another.
func (g *group) hasSummed(local int) bool {
	shared := g.window.Ranks[local]
	finished, sums := shared.Finished.Load(), 0
	for seq := finished - min(finished, shm.History/2); seq < finished; seq++ {
		if call := shared.Recent[seq%shm.History]; call.Kind.Reduces() && call.DType.IsFloat() {
			sums++
		}
	}
	return sums > 1
}

func (g *group) reportOn(c *client) wire.RankReport {
	shared := g.window.Ranks[c.Local]
	report := wire.RankReport{Pid: c.conn.Pid, Waited: time.Duration(shared.Waited.Load()), Awaits: wire.Awaits(shared.Awaits.Load())}
	g.Machine.Complete(c.Local, &report)
	// Calls that are compared behind their launch hold the program up in the backend.
	inBackend := wire.Awaits(shared.InBackend.Load()) & (wire.AwaitsCollective | wire.AwaitsMail)
	report.Awaits, report.InBackend = report.Awaits|inBackend, inBackend != 0
	report.Uncounted = shared.Made.Load() == wire.Uncounted
	if c.mpi != nil {
		report.MPI = c.mpi
		return report
	}
	// A running rank may overwrite its history as it is read, and half a signature would look like a mismatch.
	report.Finished = shared.Finished.Load()
	started := shared.Started.Load()
	last, pending := shared.Recent[(report.Finished-1)%shm.History], shared.Recent[report.Finished%shm.History]
	shm.LoadFence()
	if shared.Started.Load()-report.Finished >= shm.History-1 {
		report.Finished = shared.Finished.Load()
		return report
	}
	if report.Finished > 0 {
		report.Last = &last
	}
	if started > report.Finished {
		report.Pending = &pending
	}
	if kind := shared.MailKind.Load(); kind != 0 {
		report.Mail, report.MailTag = &plan.Signature{Kind: plan.Kind(kind), Root: int32(shared.MailPartner.Load())}, shared.MailTag.Load()
	}
	return report
}
