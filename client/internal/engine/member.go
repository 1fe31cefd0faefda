package engine

import (
	"log/slog"

	"github.com/ringd/ringd/client/internal/heap"
	"github.com/ringd/ringd/client/internal/mail"
	"github.com/ringd/ringd/internal/data/link"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// Member is a rank's place in one epoch.
type Member struct {
	Layout   *wire.Layout
	Topology *plan.Topology
	Window   *shm.Window
	// Self is the part of the window that this rank writes.
	Self        *shm.Rank
	Rank, Local int
	OneNode     bool
	// Pins is nil until a device has used the window.
	Pins Pins
	// PeerPath asks for all-reduces between the node's GPUs. Log hears which path they take.
	PeerPath bool
	Log      *slog.Logger
	// View returns the daemon's latest news, to any goroutine.
	View func() *wire.View

	// direct says that this rank is alone on its node, and runs all its lanes.
	direct   bool
	links    *link.Set
	post     *mail.Post
	borrower heap.Borrower
	// sources has room for an operand from each local rank.
	sources [][]byte
	// spans is nil unless the job is traced.
	spans *shm.Spans
}

// Neighbour is the local rank that many places further round the node.
func (m *Member) Neighbour(places int) int {
	locals := len(m.sources)
	return ((m.Local+places)%locals + locals) % locals
}

// RankOf gives a local rank's rank in the group.
func (m *Member) RankOf(local int) int { return m.Topology.Ranks[m.Topology.Self][local] }

func (m *Member) cell(local int, step uint64) *shm.Cell {
	return &m.Window.Ranks[local].Cells[step%shm.Cells]
}

func (m *Member) ownCell(step uint64) *shm.Cell { return &m.Self.Cells[step%shm.Cells] }

// cellData is where a local rank puts a small step's chunk. Two ranks that are alone swap cells after each use, as they do slots.
func (m *Member) cellData(local int, step uint64, bytes int) []byte {
	if bytes > shm.TinyBytes && m.OneNode && m.paired() {
		local ^= int(step / shm.Cells % 2)
	}
	return m.cell(local, step).Data(bytes)
}

// These do not read the rank's own flags, whose cache lines the ranks that poll them have taken.

func (m *Member) othersStarted(seq uint64) bool {
	for local, rank := range m.Window.Ranks {
		if local != m.Local && rank.Started.Load() <= seq {
			return false
		}
	}
	return true
}

// othersReleased counts the steps, up to a limit, that every other local rank is done with.
func (m *Member) othersReleased(steps uint64) uint64 {
	for local, rank := range m.Window.Ranks {
		if local != m.Local {
			steps = min(steps, rank.Released.Load())
		}
	}
	return steps
}
