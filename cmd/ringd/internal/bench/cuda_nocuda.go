//go:build !cuda

package bench

import (
	"fmt"

	"github.com/ringd/ringd/internal/gpu"
)

// OpenGPU fails, in this build.
func OpenGPU(string) (GPU, error) {
	return nil, fmt.Errorf("%w: this ringd was built without GPU support. Use the one from `make gpu` or from the Python package", gpu.ErrUnavailable)
}
