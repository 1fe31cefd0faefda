package engine

import (
	"context"
	"fmt"
	"time"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/mail"
	"github.com/ringd/ringd/client/internal/queue"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
)

// Call is a Spec that an engine has accepted. Calls that succeed are reused.
type Call struct {
	Spec
	*Member
	Signature plan.Signature
	Plan      plan.Plan
	// Issued and Released count steps.
	Issued, Released int

	route Route
	// loan locates In if that is a shared buffer.
	loan     shm.Loan
	transfer mail.Transfer
	// isFlat says that an exchange has needed no mail.
	isFlat bool
	// place is a send's or receive's among the engine's messages, while isPending.
	place     queue.Place[*Call]
	isPending bool

	ctx context.Context
	// waited is for how long the checks of deadlines have seen the call make no progress.
	waited  time.Duration
	checked bool
	// submitted is set only in a job that is traced.
	submitted time.Duration
	// uses counts the calls that have succeeded in this struct. A failed call is never reused.
	uses uint64
	err  error
}

// String names the call in a fault.
func (c *Call) String() string {
	switch {
	case c.Kind < plan.Send:
		return c.Signature.Name()
	case c.Kind == plan.Send:
		return fmt.Sprintf("a send to %s with tag %d", c.Layout.Who(c.Root), c.Tag)
	case c.transfer.Partner == AnySource:
		return fmt.Sprintf("a receive from any rank with tag %d", c.Tag)
	}
	return fmt.Sprintf("a receive from %s with tag %d", c.Layout.Who(c.transfer.Partner), c.Tag)
}

// reset forgets what the pipeline and the mail have noted, which points into the caller's memory.
func (c *Call) reset() {
	clear(c.transfer.In)
	clear(c.transfer.Out)
	c.route, c.Issued, c.Released, c.waited, c.checked, c.isFlat = nil, 0, 0, 0, false, false
	c.transfer.Data, c.transfer.Ready = buffer.Buffer{}, nil
	if c.transfer.Patient {
		c.transfer.Awaited.Store(false)
	}
}

// message prepares the transfer of a send or receive.
func (c *Call) message() *mail.Transfer {
	t := &c.transfer
	t.Kind, t.DType, t.Name, t.Partner, t.Tag, t.Data = c.Kind, c.DType, c, c.Root, c.Tag, c.In
	t.Fit, t.Patient, t.Watched = c.Fit, c.Patient, c.Watched
	if c.Kind == plan.Receive {
		t.Data = c.Out
	}
	if c.Device != nil {
		t.Ready = func() (bool, error) { return c.Device.Ready(c.Member) }
	}
	return t
}

// trace gives the daemon a span for the call, in a job that is traced.
func (c *Call) trace(failed uint64) {
	if c.spans == nil {
		return
	}
	span := shm.Span{Call: c.Signature, Start: c.submitted, End: shm.NodeClock(), Failed: failed,
		Bytes: uint64(max(c.In.Len()+buffer.Total(c.InPieces), c.Out.Len()+buffer.Total(c.OutPieces)))}
	if c.Watched {
		span.Bytes = max(span.Bytes, c.Count*uint64(c.DType.Size()))
	}
	if c.MadeAt != 0 {
		span.Start, span.End = c.MadeAt, c.MadeAt
	}
	if c.Kind >= plan.Send {
		span.Call = plan.Signature{Kind: c.Kind, DType: c.DType, Seq: uint64(c.Tag), Root: int32(c.transfer.Partner)}
	}
	c.spans.Put(&span)
}
