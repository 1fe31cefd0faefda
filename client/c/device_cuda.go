//go:build cgo && cuda

package main

import (
	"context"
	"time"

	"github.com/ringd/ringd/client/internal/comm"
	"github.com/ringd/ringd/client/internal/device"
	"github.com/ringd/ringd/client/internal/engine"
)

// submitOnDevice starts a call whose buffers are CUDA memory, ordered on a stream.
func submitOnDevice(ctx context.Context, c *comm.Comm, spec *engine.Spec, stream uintptr, patience time.Duration) pending {
	return device.Submit(ctx, c, spec, stream, patience)
}
