package client

import (
	"context"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
)

func spec[T Element](kind plan.Kind, out, in []T, op Op, root int) engine.Spec {
	return engine.Spec{Kind: kind, DType: dtypeOf[T](), Op: kernel.Op(op), Root: root, In: buffer.Host(bytesOf(in)), Out: buffer.Host(bytesOf(out))}
}

func run[T Element](ctx context.Context, c *Comm, kind plan.Kind, out, in []T, op Op, root int) error {
	// Copying what spec returns would add a tenth to the smallest call.
	var call engine.Spec
	call.Kind, call.DType, call.Op, call.Root, call.In, call.Out = kind, dtypeOf[T](), kernel.Op(op), root, buffer.Host(bytesOf(in)), buffer.Host(bytesOf(out))
	return c.run(ctx, &call)
}

// AllReduce replaces data with its reduction over all ranks. Every rank gets the same bits, on every run.
func AllReduce[T Element](ctx context.Context, c *Comm, data []T, op Op) error {
	return run(ctx, c, plan.AllReduce, data, data, op, 0)
}

// AllReduceInto leaves in as it is.
func AllReduceInto[T Element](ctx context.Context, c *Comm, out, in []T, op Op) error {
	return run(ctx, c, plan.AllReduce, out, in, op, 0)
}

// StartAllReduce is AllReduceInto in the background; out may be in. Any number may be in flight. They
// take effect in the order that they were started.
func StartAllReduce[T Element](ctx context.Context, c *Comm, out, in []T, op Op) Request {
	call := spec(plan.AllReduce, out, in, op, 0)
	return Request(c.core().Submit(ctx, &call, engine.Async))
}

// Broadcast copies the root's data to all ranks.
func Broadcast[T Element](ctx context.Context, c *Comm, data []T, root int) error {
	return run(ctx, c, plan.Broadcast, data, data, 0, root)
}

// Reduce gives the root the reduction of in. There out may be in; elsewhere it is ignored.
func Reduce[T Element](ctx context.Context, c *Comm, out, in []T, op Op, root int) error {
	return run(ctx, c, plan.Reduce, out, in, op, root)
}

// AllGather fills out with every member's in, in rank order. in may be this rank's piece of out.
func AllGather[T Element](ctx context.Context, c *Comm, out, in []T) error {
	return run(ctx, c, plan.AllGather, out, in, 0, 0)
}

// ReduceScatter reduces in, and gives each member its piece. out may be this rank's piece of in.
func ReduceScatter[T Element](ctx context.Context, c *Comm, out, in []T, op Op) error {
	return run(ctx, c, plan.ReduceScatter, out, in, op, 0)
}

// Gather fills the root's out with every member's in, in rank order. Elsewhere out is ignored.
func Gather[T Element](ctx context.Context, c *Comm, out, in []T, root int) error {
	return run(ctx, c, plan.Gather, out, in, 0, root)
}

// Scatter gives each member its piece of the root's in. Elsewhere in is ignored.
func Scatter[T Element](ctx context.Context, c *Comm, out, in []T, root int) error {
	return run(ctx, c, plan.Scatter, out, in, 0, root)
}

// AllToAll sends the n-th piece of in to member n, and fills the n-th piece of out from it.
// The counts give each piece's elements; nil means equal pieces, except in an elastic group that lacks ranks.
func AllToAll[T Element](ctx context.Context, c *Comm, out, in []T, outCounts, inCounts []int) error {
	if err := c.core().CheckEven(outCounts, inCounts); err != nil {
		return err
	}
	call := spec(plan.AllToAll, out, in, 0, 0)
	call.OutCounts, call.InCounts = outCounts, inCounts
	return c.run(ctx, &call)
}

// AnyRank makes [Receive] take a message from whoever sends first.
const AnyRank = engine.AnySource

// Send returns once the peer has called Receive with the same tag, and data may be reused.
// Messages with one tag arrive in order.
func Send[T Element](ctx context.Context, c *Comm, data []T, to int, tag int64) error {
	call := spec(plan.Send, nil, data, 0, to)
	call.Tag = tag
	return c.run(ctx, &call)
}

// StartSend is Send in the background, which lets two ranks send to each other.
func StartSend[T Element](ctx context.Context, c *Comm, data []T, to int, tag int64) Request {
	call := spec(plan.Send, nil, data, 0, to)
	call.Tag = tag
	return Request(c.core().Submit(ctx, &call, engine.Async))
}

// Receive fills data from a message of exactly its type and length, and returns the sender.
func Receive[T Element](ctx context.Context, c *Comm, data []T, from int, tag int64) (sender int, err error) {
	call := spec(plan.Receive, data, nil, 0, from)
	call.Tag = tag
	if from != AnyRank {
		return from, c.run(ctx, &call)
	}
	call.Source = new(int)
	err = c.run(ctx, &call)
	return *call.Source, err
}
