//go:build !cuda

package device

import (
	"context"
	"fmt"
	"time"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/comm"
	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/internal/gpu"
)

// Call refuses to start, in this build.
type Call struct{ buffer.Device }

// Submit says that the build has no GPU support.
func (*Call) Submit(_ context.Context, _ *comm.Comm, spec *engine.Spec, _ uintptr, _ time.Duration) comm.Request {
	_, err := gpu.Devices()
	return comm.Failed(fmt.Errorf("%v: %w: %w", spec.Kind, errs.ErrInvalid, err))
}
