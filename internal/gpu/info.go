package gpu

import (
	"errors"
	"fmt"
)

// ErrUnavailable is wrapped by the error of a process that cannot use any GPU: it has no
// driver, sees no device, or was built without GPU support.
var ErrUnavailable = errors.New("no usable GPU")

// ErrNoPeerAccess is wrapped by the error of a GPU that cannot map another one's memory.
var ErrNoPeerAccess = errors.New("no peer access")

// Ptr is an address in device memory.
type Ptr uintptr

// UUID names a GPU or MIG instance in every process, whatever CUDA_VISIBLE_DEVICES says.
type UUID [16]byte

// String gives what nvidia-smi -L prints after "GPU-" or "MIG-".
func (u UUID) String() string {
	return fmt.Sprintf("%x-%x-%x-%x-%x", u[:4], u[4:6], u[6:8], u[8:10], u[10:])
}

// Info describes a GPU that this process can see.
type Info struct {
	Ordinal int // meaningful in this process only
	UUID    UUID
	Name    string
	device  int32 // its CUdevice
}

func (i Info) String() string { return fmt.Sprintf("GPU %d (%s, %s)", i.Ordinal, i.Name, i.UUID) }
