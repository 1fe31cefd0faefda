package mail

import (
	"fmt"
	"sync/atomic"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/queue"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

// Transfer is the mail of one call. Its owner sets the exported fields, and leaves it alone until it is Done.
type Transfer struct {
	// Kind, DType and Name are the call's. Name is the call itself, which the post only prints.
	Kind  plan.Kind
	DType kernel.DType
	Name  fmt.Stringer
	// Watched says that another backend carries the data, so that only its lengths travel.
	Watched bool

	// Partner, Tag and Data belong to a send or receive. A receive from AnySource learns its Partner.
	Partner int
	Tag     int64
	Data    buffer.Buffer
	Fit     Fit
	// Patient says that a partner which has closed the group is no fault, until any goroutine sets Awaited.
	Patient bool
	Awaited atomic.Bool
	// Ready, if set, is polled until the transfer may touch Data.
	Ready func() (bool, error)

	// In and Out hold each rank's part of an exchange. Signature and Pairwise are those of its call and plan.
	In, Out   []buffer.Buffer
	Signature *plan.Signature
	Pairwise  bool
	// Mismatch is set if an exchange has met another call. Its owner raises it once the earlier calls have finished.
	Mismatch *wire.Fault

	// id names a send, and the receive that matches it, or is an exchange's sequence number.
	id    uint64
	state state
	// unsent counts parcels, and missing counts bytes. loans counts the receipts and confirmations that are still to come.
	unsent, missing, loans int
	// manner is a receive's. isUnanswered says that a send to another node lacks its answer, and then it has a place byTag.
	manner       manner
	isUnanswered bool
	// order numbers the sends and receives as they start. inLine is a place at the gate, then among the receives, and then by name.
	order                uint64
	byAge, inLine, byTag queue.Place[*Transfer]
}

type state uint8

const (
	// gated waits for Ready, for an older transfer that it must not overtake, or for an exchange's verdict.
	gated state = iota
	// unmatched is also an exchange whose counts disagree.
	unmatched
	matched
)

// Done reports whether all has been sent and received.
func (t *Transfer) Done() bool {
	return t.state == matched && t.unsent == 0 && t.missing == 0 && t.loans == 0
}
