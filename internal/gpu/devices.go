//go:build cuda

package gpu

import (
	"fmt"
	"sync"

	"gorgonia.org/cu"

	"github.com/ringd/ringd/internal/gpu/loader"
)

// Devices lists the GPUs that this process can see, by ordinal. The caller must not change the list. It creates no
// context, but it does start the driver, which fixes CUDA_VISIBLE_DEVICES and takes CUDA away from forked
// children: a trainer should not get here before it passes a GPU tensor.
func Devices() ([]Info, error) { return listOnce() }

var listOnce = sync.OnceValues(func() (all []Info, err error) {
	l, err := openLibrary()
	if err == nil {
		loader.Bind(l.handle)
		all, err = l.list()
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	return all, nil
})

// Place is the GPU and context that a tensor lives in. Places are comparable.
type Place struct {
	Ordinal int
	context cu.CUContext
}

// Info describes the GPU of a place that Locate returned.
func (p Place) Info() Info {
	all, _ := Devices() // Locate has had the error
	return all[p.Ordinal]
}

// Locate finds the size bytes at p, or says why they are not device memory. It creates no
// context. An empty tensor has no place, and its pointer is often null.
func Locate(p Ptr, size int) (Place, error) {
	all, err := Devices()
	if err != nil {
		return Place{}, err
	}
	if size <= 0 || p+Ptr(size) < p {
		return Place{}, fmt.Errorf("%d bytes at %#x are not a range of GPU memory", size, p)
	}
	place, err := pointerPlace(p)
	if err != nil {
		return Place{}, fmt.Errorf("cannot find the GPU of address %#x: %w", p, explain(err))
	}
	if place.Ordinal < 0 || place.Ordinal >= len(all) {
		return Place{}, fmt.Errorf("address %#x is not GPU memory. Pass host memory to the CPU calls", p)
	}
	// One tensor may span several mappings (PyTorch's expandable segments), so only its ends are checked.
	gpu := all[place.Ordinal]
	if end, err := pointerPlace(p + Ptr(size) - 1); err != nil {
		return Place{}, failure(gpu, "find the end of a tensor", err)
	} else if end != place {
		return Place{}, failure(gpu, "use a tensor", fmt.Errorf("%d bytes at %#x run past the end of their allocation", size, p))
	}
	if place.context == (cu.CUContext{}) {
		place.context, err = contextForPooledMemory(cu.Device(gpu.device))
	}
	return place, failure(gpu, "find the trainer's context", err)
}
