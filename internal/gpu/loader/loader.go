//go:build cuda

package loader

/*
#cgo LDFLAGS: -L${SRCDIR} -ldl
#include "shim.h"
*/
import "C"

// Bind makes each driver function jump into a library that dlopen has opened. It must come before any of them is called.
func Bind(driver uintptr) { C.ringd_load_slots(C.uintptr_t(driver)) }
