//go:build cgo && !cuda

package main

import (
	"context"
	"time"

	"github.com/ringd/ringd/client/internal/comm"
	"github.com/ringd/ringd/client/internal/engine"
)

// submitOnDevice starts a call whose buffers are CUDA memory, ordered on a stream.
func submitOnDevice(_ context.Context, _ *comm.Comm, spec *engine.Spec, _ uintptr, _ time.Duration) pending {
	return comm.Failed(engine.Invalid(spec.Kind, "this libringd.so was built without GPU support; copy the data to host memory, or rebuild it"))
}
