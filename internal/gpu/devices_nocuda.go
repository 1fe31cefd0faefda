//go:build !cuda

package gpu

import "fmt"

// Devices lists the GPUs that this process can see, which in this build is none.
func Devices() ([]Info, error) {
	return nil, fmt.Errorf("%w: this program, or its libringd.so, was built without GPU support. Rebuild it; a Go program needs -tags cuda", ErrUnavailable)
}
