// Package tracing writes one timeline for a whole launch, in the Trace Event Format that Perfetto opens.
//
// Ranks put spans in shared memory, where they outlive a kill. Each node collects them, and sends
// them to the timeline on the first node, together with how far its clock is from that node's.
package tracing

import (
	"time"
	"unsafe"

	"github.com/ringd/ringd/internal/data/shm"
)

// Batch is what a node sends. One with nothing in it only asks for the time.
type Batch struct {
	Launch string `msgpack:"launch"`
	// Offset turns the sender's times into the receiver's.
	Offset time.Duration `msgpack:"offset"`
	Runs   []Run         `msgpack:"runs"`
	Marks  []Mark        `msgpack:"marks"`
	// Last says that the sender's ranks are gone.
	Last bool `msgpack:"last"`
}

func (b *Batch) isEmpty() bool { return len(b.Runs)+len(b.Marks) == 0 && !b.Last }

// Run is consecutive spans of one rank in one epoch.
type Run struct {
	Rank  int    `msgpack:"rank"`
	Group string `msgpack:"group"`
	Epoch int    `msgpack:"epoch"`
	// Spans holds shm.Span values as they lie in memory.
	Spans []byte `msgpack:"spans"`
}

// Mark is something that happened at one moment.
type Mark struct {
	// Rank is wholeNode for a fault.
	Rank int           `msgpack:"rank"`
	At   time.Duration `msgpack:"at"`
	Name string        `msgpack:"name"`
	Text string        `msgpack:"text"`
}

const (
	wholeNode = -1
	spanBytes = int(unsafe.Sizeof(shm.Span{}))
)

func pack(spans []shm.Span) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(spans))), len(spans)*spanBytes)
}

// unpack copies, since bytes from the network have no alignment.
func unpack(packed []byte) []shm.Span {
	spans := make([]shm.Span, len(packed)/spanBytes)
	copy(pack(spans), packed)
	return spans
}

// clockGap estimates how far another node's clock is ahead, as NTP does: the quickest exchange says it best.
type clockGap struct {
	offset time.Duration
	// doubt bounded the error at the time of measuring.
	doubt, measured time.Duration
}

// drift is how many times longer than their disagreement two clocks have run, at worst.
const drift = 10_000

func (g *clockGap) observe(asked, theirs, answered time.Duration) {
	if doubt := (answered - asked) / 2; g.measured == 0 || doubt <= g.doubt+(answered-g.measured)/drift {
		g.offset, g.doubt, g.measured = theirs-asked-doubt, doubt, answered
	}
}
