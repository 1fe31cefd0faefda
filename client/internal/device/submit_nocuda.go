//go:build !cuda

package device

import (
	"context"
	"fmt"
	"time"

	"github.com/ringd/ringd/client/internal/comm"
	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/internal/gpu"
)

// Submit refuses every call, in this build.
func Submit(_ context.Context, _ *comm.Comm, spec *engine.Spec, _ uintptr, _ time.Duration) comm.Request {
	_, err := gpu.Devices()
	return comm.Failed(fmt.Errorf("%v: %w: %w", spec.Kind, engine.ErrInvalid, err))
}
