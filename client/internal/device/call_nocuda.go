//go:build !cuda

package device

import (
	"context"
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
	return comm.Failed(errs.Invalid(spec.Kind, "%v: this program, or its libringd.so, was built without GPU support. Rebuild it; a Go program needs -tags cuda",
		gpu.ErrUnavailable))
}
