//go:build cuda

package loader

/*
#cgo LDFLAGS: -L${SRCDIR} -ldl
#include "shim.h"
*/
import "C"

import (
	"fmt"
	"sync"
)

// Load opens and initialises the driver, once per process. It creates no context.
func Load() error { return loadOnce() }

var loadOnce = sync.OnceValue(func() error {
	var why [512]C.char
	switch code := C.ringd_load_driver(&why[0], C.size_t(len(why))); code {
	case C.CUDA_SUCCESS:
		return nil
	case C.NO_DRIVER:
		return fmt.Errorf("cannot load the NVIDIA driver (%s). Run on a GPU node, and give a container access to its GPUs", C.GoString(&why[0]))
	case C.CUDA_ERROR_STUB_LIBRARY:
		return fmt.Errorf("libcuda.so.1 is the toolkit's stub, not a driver. Take its stubs folder out of LD_LIBRARY_PATH")
	case C.CUDA_ERROR_NO_DEVICE:
		return fmt.Errorf("the NVIDIA driver shows this process no device. Check CUDA_VISIBLE_DEVICES, and that the job asked for GPUs")
	default:
		return fmt.Errorf("the NVIDIA driver did not start: %s. Check CUDA_VISIBLE_DEVICES and nvidia-smi", Describe(int(code)))
	}
})

// Describe returns the driver's name and explanation of a CUresult.
func Describe(code int) string {
	var name, text *C.char
	if C.cuGetErrorName(C.CUresult(code), &name) != C.CUDA_SUCCESS ||
		C.cuGetErrorString(C.CUresult(code), &text) != C.CUDA_SUCCESS {
		return fmt.Sprintf("CUDA error %d", code)
	}
	return fmt.Sprintf("%s (%s)", C.GoString(name), C.GoString(text))
}
