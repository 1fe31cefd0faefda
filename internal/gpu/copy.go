//go:build cuda

package gpu

import (
	"fmt"
	"unsafe"

	"gorgonia.org/cu"
)

// Load queues a copy of len(dst) bytes from the GPU into dst. It blocks unless dst is pinned.
func (d *Device) Load(dst []byte, src Ptr) error {
	if len(dst) == 0 {
		return nil
	}
	return d.do("copy to the host", func() error {
		return cu.MemcpyDtoHAsync(unsafe.Pointer(&dst[0]), cu.DevicePtr(src), int64(len(dst)), d.queueOn(loads))
	})
}

// Store is the reverse of Load. src must not change until a later ticket is reached.
func (d *Device) Store(dst Ptr, src []byte) error {
	if len(src) == 0 {
		return nil
	}
	return d.do("copy from the host", func() error {
		return cu.MemcpyHtoDAsync(cu.DevicePtr(dst), unsafe.Pointer(&src[0]), int64(len(src)), d.queueOn(stores))
	})
}

// Copy queues a copy of size bytes between ranges of device memory that do not overlap, in order
// with the folds. Either may be an imported buffer.
func (d *Device) Copy(dst, src Ptr, size int) error {
	if size == 0 || dst == src {
		return nil
	}
	return d.do("copy device memory", func() error {
		if size < 0 {
			return fmt.Errorf("the size is %d", size)
		}
		if overlap(dst, size, src, size) {
			return errOverlap
		}
		return cu.MemcpyDtoDAsync(cu.DevicePtr(dst), cu.DevicePtr(src), int64(size), d.queueOn(folds))
	})
}

func overlap(p Ptr, pSize int, q Ptr, qSize int) bool { return p < q+Ptr(qSize) && q < p+Ptr(pSize) }
