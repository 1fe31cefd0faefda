// Package cuda runs the collectives of package client on CUDA memory.
//
//	gradients := cuda.Slice[float32]{Ptr: uintptr(devicePtr), Len: count}
//	err := cuda.StartAllReduce(ctx, comm, gradients, gradients, client.Sum, stream).Wait()
//
// Each function starts a call of package client, matches it on other ranks, and returns at once.
// The call begins when the stream has done the work queued on it so far. Once the request has ended, any stream
// sees the result; until then, the buffers must be left alone.
//
// Build with -tags cuda, which needs cgo and a CUDA 12 header. Without the tag every call gets [client.ErrInvalid].
package cuda

import (
	"context"
	"slices"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/comm"
	"github.com/ringd/ringd/client/internal/device"
	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
)

// Slice is Len elements of device memory at Ptr, a CUdeviceptr. Both buffers of a call must be on one GPU.
type Slice[T client.Element] struct {
	Ptr uintptr
	Len int
}

// Stream is a CUstream or cudaStream_t of the buffers' GPU. Zero is the default stream.
type Stream uintptr

// StartAllReduce fills out, which may be in, with the reduction of all ranks' in.
func StartAllReduce[T client.Element](ctx context.Context, c *client.Comm, out, in Slice[T], op client.Op, stream Stream) client.Request {
	return start(ctx, c, engine.Spec{Kind: plan.AllReduce, Op: kernel.Op(op)}, out, in, stream)
}

// StartBroadcast copies the root's data to all ranks.
func StartBroadcast[T client.Element](ctx context.Context, c *client.Comm, data Slice[T], root int, stream Stream) client.Request {
	return start(ctx, c, engine.Spec{Kind: plan.Broadcast, Root: root}, data, data, stream)
}

// StartReduce gives the root the reduction of in. There out may be in; elsewhere it is ignored.
func StartReduce[T client.Element](ctx context.Context, c *client.Comm, out, in Slice[T], op client.Op, root int, stream Stream) client.Request {
	return start(ctx, c, engine.Spec{Kind: plan.Reduce, Op: kernel.Op(op), Root: root}, onRoot(c, root, out), in, stream)
}

// StartAllGather fills out with every member's in, in rank order. in may be this rank's piece of out.
func StartAllGather[T client.Element](ctx context.Context, c *client.Comm, out, in Slice[T], stream Stream) client.Request {
	return start(ctx, c, engine.Spec{Kind: plan.AllGather}, out, in, stream)
}

// StartReduceScatter reduces in, and gives each member its piece. out may be this rank's piece of in.
func StartReduceScatter[T client.Element](ctx context.Context, c *client.Comm, out, in Slice[T], op client.Op, stream Stream) client.Request {
	return start(ctx, c, engine.Spec{Kind: plan.ReduceScatter, Op: kernel.Op(op)}, out, in, stream)
}

// StartGather fills the root's out with every member's in, in rank order. Elsewhere out is ignored.
func StartGather[T client.Element](ctx context.Context, c *client.Comm, out, in Slice[T], root int, stream Stream) client.Request {
	return start(ctx, c, engine.Spec{Kind: plan.Gather, Root: root}, onRoot(c, root, out), in, stream)
}

// StartScatter gives each member its piece of the root's in. Elsewhere in is ignored.
func StartScatter[T client.Element](ctx context.Context, c *client.Comm, out, in Slice[T], root int, stream Stream) client.Request {
	return start(ctx, c, engine.Spec{Kind: plan.Scatter, Root: root}, out, onRoot(c, root, in), stream)
}

// StartAllToAll sends the n-th piece of in to member n, and fills the n-th piece of out from it. The counts give each
// piece's elements; nil means equal pieces.
func StartAllToAll[T client.Element](ctx context.Context, c *client.Comm, out, in Slice[T], outCounts, inCounts []int, stream Stream) client.Request {
	if err := (*comm.Comm)(c).CheckEven(outCounts, inCounts); err != nil {
		return client.Request(comm.Failed(err))
	}
	return start(ctx, c, engine.Spec{Kind: plan.AllToAll, OutCounts: slices.Clone(outCounts), InCounts: slices.Clone(inCounts)}, out, in, stream)
}

// StartSend ends once the peer has called Receive with the same tag, and data may be reused.
func StartSend[T client.Element](ctx context.Context, c *client.Comm, data Slice[T], to int, tag int64, stream Stream) client.Request {
	return start(ctx, c, engine.Spec{Kind: plan.Send, Root: to, Tag: tag}, Slice[T]{}, data, stream)
}

// StartReceive fills data from a message of exactly its type and length. from may be [client.AnyRank]. Unless sender
// is nil, it says where the message came from once the request has succeeded.
func StartReceive[T client.Element](ctx context.Context, c *client.Comm, data Slice[T], from int, tag int64, sender *int, stream Stream) client.Request {
	return start(ctx, c, engine.Spec{Kind: plan.Receive, Root: from, Tag: tag, Source: sender}, data, Slice[T]{}, stream)
}

func onRoot[T client.Element](c *client.Comm, root int, given Slice[T]) Slice[T] {
	if c.Rank() != root {
		return Slice[T]{}
	}
	return given
}

func start[T client.Element](ctx context.Context, c *client.Comm, spec engine.Spec, out, in Slice[T], stream Stream) client.Request {
	const addressSpace = 1 << 57
	spec.DType = kernel.DTypeOf[T, client.Float16, client.BFloat16]()
	for _, given := range [...]Slice[T]{in, out} {
		if given.Len < 0 || given.Len > plan.MaxCount || (given.Len > 0 && (given.Ptr == 0 || given.Ptr >= addressSpace)) {
			return client.Request(comm.Failed(errs.Invalid(spec.Kind, "there cannot be %d elements at address %#x", given.Len, given.Ptr)))
		}
	}
	call := new(device.Call)
	spec.In, spec.Out = buffer.On(call, in.Ptr, in.Len*spec.DType.Size()), buffer.On(call, out.Ptr, out.Len*spec.DType.Size())
	return client.Request(call.Submit(ctx, (*comm.Comm)(c), &spec, uintptr(stream), engine.Async))
}
