package engine

import (
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
)

// tracer records a span per call for the daemon. The engine's lock guards it.
//
// It keeps finished calls from the engine's spares. So Submit always comes to newCall, which an
// engine that is not traced seldom reaches, and needs no test of its own.
type tracer struct {
	spans *shm.Spans
	spare []*call
}

// newTracer returns nil unless the daemon has asked for spans.
func newTracer(window *shm.Window, local int) *tracer {
	if window.Traced.Load() == 0 {
		return nil
	}
	return &tracer{spans: window.Spans(local)}
}

func (e *Engine) newCall() (c *call) {
	t := e.tracer
	if t == nil {
		return new(call)
	}
	if last := len(t.spare) - 1; last >= 0 {
		c, t.spare = t.spare[last], t.spare[:last]
	} else {
		c = new(call)
	}
	c.submitted = shm.NodeClock()
	return c
}

// recycle takes a call that has succeeded, before its Spec is cleared.
func (e *Engine) recycle(c *call) {
	if t := e.tracer; t == nil {
		e.spare = append(e.spare, c)
	} else {
		t.record(c, 0)
		t.spare = append(t.spare, c)
	}
}

func (e *Engine) traceFailed(calls []*call) {
	if e.tracer != nil {
		for _, c := range calls {
			e.tracer.record(c, 1)
		}
	}
}

func (t *tracer) record(c *call, failed uint64) {
	span := shm.Span{Call: c.signature, Start: c.submitted, End: shm.NodeClock(), Failed: failed,
		Bytes: uint64(max(totalBytes(c.In, c.InPieces), totalBytes(c.Out, c.OutPieces)))}
	if c.Kind >= plan.Send {
		span.Call = plan.Signature{Kind: c.Kind, DType: c.DType, Seq: uint64(c.Tag), Root: int32(c.Root)}
	}
	t.spans.Put(&span)
}
