package client

import (
	"context"

	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
)

// Format is what a sum is rounded to while it crosses the network.
type Format uint8

const (
	// BF16 takes half the bytes of float32.
	BF16 = Format(kernel.ToBFloat16)
	// Int8 takes 27% of them, with a scale for each 64 elements.
	Int8 = Format(kernel.ToInt8)
)

// Compression asks for a Sum or Avg of float32, Float16 or BFloat16 to be rounded between nodes. All ranks must give the same
// Format, and then get the same bits. The zero Compression rounds nothing.
type Compression struct {
	Format Format
	// Buffer is a number of its own for each buffer that comes again. Int8 then adds its rounding errors to its next sum.
	// Zero keeps no errors, and numbers that are 65536 apart displace each other.
	Buffer uint32
}

func (how Compression) of(call engine.Spec) *engine.Spec {
	call.Rounding, call.Buffer = kernel.Rounding(how.Format), plan.BufferID(how.Buffer)
	return &call
}

// AllReduceCompressed is [AllReduceInto] with compression; out may be in.
func AllReduceCompressed[T Element](ctx context.Context, c *Comm, out, in []T, op Op, how Compression) error {
	return c.run(ctx, how.of(spec(plan.AllReduce, out, in, op, 0)))
}

// StartAllReduceCompressed is [StartAllReduce] with compression.
func StartAllReduceCompressed[T Element](ctx context.Context, c *Comm, out, in []T, op Op, how Compression) Request {
	return Request(c.core().Submit(ctx, how.of(spec(plan.AllReduce, out, in, op, 0)), engine.Async))
}

// ReduceScatterCompressed is [ReduceScatter] with compression.
func ReduceScatterCompressed[T Element](ctx context.Context, c *Comm, out, in []T, op Op, how Compression) error {
	return c.run(ctx, how.of(spec(plan.ReduceScatter, out, in, op, 0)))
}
