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
	code := C.ringd_load_driver(&why[0], C.size_t(len(why)))
	if code == C.NO_DRIVER {
		return NoDriver(C.GoString(&why[0]))
	}
	return StartError(int(code), Describe)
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
