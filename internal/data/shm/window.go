package shm

import (
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/plan"
)

const (
	// lineBytes keeps flags apart. Processors fetch cache lines in pairs.
	lineBytes = 128
	// pageBytes is the largest page that Linux uses by default on any supported machine.
	pageBytes = 64 << 10

	// TinyBytes of data share a cache line with their stamp.
	TinyBytes = 16
	// Cells is how many steps may be in flight. Step s uses cell s % Cells.
	Cells = 32
	// History is how many recent signatures a rank keeps. It exceeds the calls that may be in flight.
	History = 2 * Cells
	// MaxLinks bounds the links of one process that take RDMA.
	MaxLinks = 256
)

// Counter is a flag on a cache line of its own.
type Counter struct {
	atomic.Uint64
	_ [lineBytes - 8]byte
}

// Cell is what a rank posts for one step.
type Cell struct {
	// Stamp is the step's number plus one, and is written last.
	Stamp     atomic.Uint64
	Signature plan.Signature
	Chunk     uint32
	// Posted counts in an all-to-all on one node. It is one more than the bytes in the cell, or 0 if they need the mail.
	Posted uint32
	// Buffer counts in a rounded step, where the lane takes that of the node's first rank.
	Buffer plan.BufferID
	Slot   uint16
	Place  Place
	tiny   [TinyBytes]byte
	data   [plan.SmallBytes + lineBytes - 64]byte
}

// Place says where a rank has put a chunk that is too large for its cell.
type Place uint16

const (
	// InSlot means in the rank's slot.
	InSlot Place = iota
	// Lent means still in the rank's shared buffer, which Loan locates.
	Lent
	// OnBoard means that the node's only other rank finds its slice where the sum is to go.
	OnBoard
	// InHold is OnBoard for an elastic call, whose sum goes to the memory that holds it.
	InHold
)

// Loan locates a chunk in the heap.
type Loan struct{ BufferOffset, BufferBytes, Start int64 }

// Loan is meaningful for a chunk that is Lent.
func (c *Cell) Loan() *Loan { return (*Loan)(unsafe.Pointer(&c.data)) }

// Data holds a small step's chunk.
func (c *Cell) Data(bytes int) []byte {
	if bytes <= len(c.tiny) {
		return c.tiny[:bytes]
	}
	return c.data[:bytes]
}

// Rank is the part of a window that one rank writes.
type Rank struct {
	// Reduced and Released count the steps whose slice this rank has summed, and whose result it has taken.
	Reduced, Released Counter
	// Withdrawn is set before a failed call returns: from then on lent buffers may hold anything.
	Withdrawn Counter
	Progress
	Cells [Cells]Cell
	// Scratch holds small results on their way to a device.
	Scratch [Cells][plan.SmallBytes]byte
	GPU     GPU
	Links   [MaxLinks]LinkCounters
}

// LinkCounters shows the daemon the bytes of a link whose sockets do not carry them.
type LinkCounters struct{ Sent, Confirmed, Received atomic.Uint64 }

// Progress is how the daemon follows a rank.
type Progress struct {
	Started, Finished atomic.Uint64
	// Held counts the elastic calls whose result this rank has stored aside.
	Held atomic.Uint64
	// Waited sums the nanoseconds spent waiting for others.
	Waited atomic.Uint64
	// Packets counts the mail that this rank has moved. The other three describe the send or receive that its program
	// waits for, or else the oldest.
	Packets, MailKind    atomic.Uint64
	MailPartner, MailTag atomic.Int64
	// Naps counts the sleeps of the rank's driver, and Awaits says what held the program up before the last.
	Naps, Awaits atomic.Uint64
	// InBackend is the kind of call that a watched backend has held up for a while, if any.
	InBackend atomic.Uint64
	// Made counts the watched collectives that the program has made. Started lags, since they are compared later.
	Made atomic.Uint64
	// IsBusy says that the watched backend had a call unfinished when it was last asked. Steps counts those of the optimizer.
	IsBusy atomic.Bool
	Steps  atomic.Uint64
	_      [lineBytes - 112]byte
	Recent [History]plan.Signature
}

// Result is the node's side of one step.
type Result struct {
	// Done is the step's number plus one, once its lane has finished with it.
	Done Counter
	// data has room for a small chunk widened to float32.
	data [2 * plan.SmallBytes]byte
}

// Lane is one lane's list of steps. Its bell is for the daemon. The node's first rank appends step numbers, plus one.
type Lane struct {
	Bell  Bell
	Steps [Cells]atomic.Uint64
	// Moves counts the turns in which the lane has moved bytes, so that a slow step starts no survey.
	Moves Counter
}

// Common is the part of a window that belongs to no rank.
type Common struct {
	RankBell Bell
	Lanes    [plan.MaxLanes]Lane
	Results  [Cells]Result
	// GPUAnnounced has a bit for each thing about the GPU path that some rank has logged.
	GPUAnnounced Counter
	// Traced asks the ranks for spans. The daemon sets it before they get the window.
	Traced Counter
	// Sealed tells the ranks to send nothing more over RDMA, since the daemon cannot shut their queue pairs down.
	Sealed Counter
	// Packed and Rounded count the bytes that the node has not had to send. All who send add to them.
	Packed, Rounded Counter
}

// Window is one group's shared memory on one node, for one epoch. Its size does not depend on any tensor.
type Window struct {
	*Common
	Ranks []*Rank
	// Slots is how many chunks that are too large for a cell may be in flight.
	Slots int

	memory []byte
	layout layout
}

// layout puts each rank's parts on pages of their own, so that they land on the NUMA node of the
// rank, which touches them first.
type layout struct {
	locals, slots                                     int
	chunkBytes, rankBytes, mailboxBytes               int
	ranks, slotData, cursors, mailboxes, spans, total int
}

func roundUp(size, unit int) int { return (size + unit - 1) / unit * unit }

func layOut(t *plan.Topology) layout {
	const slotBudget = 16 << 20
	l := layout{locals: t.Locals(), chunkBytes: roundUp(t.SlotBytes, pageBytes)}
	l.slots = min(max(4, 2*t.Lanes), slotBudget/l.chunkBytes)
	l.rankBytes = roundUp(int(unsafe.Sizeof(Rank{})), pageBytes)
	l.mailboxBytes = mailboxBytes(t)
	l.ranks = roundUp(int(unsafe.Sizeof(Common{})), pageBytes)
	l.slotData = l.ranks + l.locals*l.rankBytes
	l.cursors = l.slotData + (l.locals+1)*l.slots*l.chunkBytes
	l.mailboxes = l.cursors + roundUp(2*l.locals*l.locals*int(unsafe.Sizeof(cursors{})), pageBytes)
	l.spans = roundUp(l.mailboxes+2*l.locals*(l.locals+1)*l.mailboxBytes, pageBytes)
	l.total = l.spans + l.locals*spansBytes
	return l
}

// WindowBytes is the size of a window, and the offset at which an elastic group's held result follows.
func WindowBytes(t *plan.Topology) int64 { return int64(layOut(t).total) }

// OpenWindow maps a window. The file may be closed afterwards.
func OpenWindow(file *os.File, t *plan.Topology) (*Window, error) {
	l := layOut(t)
	memory, err := Map(file, 0, l.total, unix.PROT_READ|unix.PROT_WRITE)
	if err != nil {
		return nil, err
	}
	w := &Window{Common: (*Common)(unsafe.Pointer(&memory[0])), Slots: l.slots, memory: memory, layout: l}
	// A forked loader worker has no use for the window, and must not keep it alive.
	_ = unix.Madvise(memory, unix.MADV_DONTFORK)
	for local := range l.locals {
		w.Ranks = append(w.Ranks, (*Rank)(unsafe.Pointer(&memory[l.ranks+local*l.rankBytes])))
	}
	return w, nil
}

// Close unmaps the window. Nothing may touch it afterwards.
func (w *Window) Close() error { return unix.Munmap(w.memory) }

// Slot holds a chunk that a local rank posts.
func (w *Window) Slot(local, slot, bytes int) []byte {
	start := w.layout.slotData + (local*w.Slots+slot)*w.layout.chunkBytes
	return w.memory[start : start+bytes : start+w.layout.chunkBytes]
}

// Board holds the node's sum for a step, and then the group's.
func (w *Window) Board(step uint64, small bool, slot, bytes int) []byte {
	if small {
		return w.Results[step%Cells].data[:bytes]
	}
	return w.Slot(w.layout.locals, slot, bytes)
}

// Boards is the memory of all boards but the small ones, for a network card to pin.
func (w *Window) Boards() []byte {
	return w.memory[w.layout.cursors-w.Slots*w.layout.chunkBytes : w.layout.cursors]
}

// Memory is all of the window that tensors pass through, for a device to pin.
func (w *Window) Memory() []byte { return w.memory[:w.layout.spans] }

// Nobody leaves no rank out of AllPosted or AllReduced. A rank leaves itself out, since the ranks that poll its
// flags have taken their cache lines.
const Nobody = -1

// AllPosted reports whether every local rank but one has posted a step.
func (w *Window) AllPosted(step uint64, except int) bool {
	for local, rank := range w.Ranks {
		if local != except && rank.Cells[step%Cells].Stamp.Load() != step+1 {
			return false
		}
	}
	return true
}

// AllReduced reports whether every local rank but one has summed its slice of a step.
func (w *Window) AllReduced(step uint64, except int) bool {
	for local, rank := range w.Ranks {
		if local != except && rank.Reduced.Load() <= step {
			return false
		}
	}
	return true
}
