//go:build cuda

package gpu

import (
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/cu"
)

const (
	// The driver packs small allocations into blocks of this size, and IPC shares whole blocks.
	// Buffers are rounded up to it, so that none of the trainer's memory is shared with them.
	blockSize     = 2 << 20
	maxBufferSize = 1 << 40
)

var errNotOurBuffer = errors.New("the address did not come from Alloc")

// Handle lets another process on this node map a staging buffer. It holds no pointer and has a
// fixed size, so it can travel through shared memory or encoding/binary.
type Handle struct {
	GPU UUID
	IPC [64]byte
}

// Alloc returns a staging buffer on the GPU, with undefined contents. It lasts until Free or Close.
func (d *Device) Alloc(size int) (p Ptr, err error) {
	err = d.do(fmt.Sprintf("allocate a staging buffer of %d bytes", size), func() error {
		if size <= 0 || size > maxBufferSize {
			return fmt.Errorf("the size must be from 1 to %d", maxBufferSize)
		}
		buffer, err := cu.MemAlloc(int64((size + blockSize - 1) / blockSize * blockSize))
		if err == nil {
			p = Ptr(buffer)
			d.buffers[p] = true
		}
		return err
	})
	return p, err
}

// Free releases a staging buffer. All work on it must have finished, and its importers released it.
func (d *Device) Free(p Ptr) error {
	return d.do("free a staging buffer", func() error {
		if !d.buffers[p] {
			return errNotOurBuffer
		}
		delete(d.buffers, p)
		return cu.MemFree(cu.DevicePtr(p))
	})
}

// Export shares a buffer from Alloc. The trainer's own memory is often of a kind that cannot be shared.
func (d *Device) Export(p Ptr) (h Handle, err error) {
	h.GPU = d.info.UUID
	err = d.do("share a staging buffer", func() (err error) {
		if !d.buffers[p] {
			return errNotOurBuffer
		}
		h.IPC, err = exportMemory(p)
		return err
	})
	return h, err
}

// Import maps a buffer that another process exported, once, until Release or Close. Any error means
// that the peer path is closed; d stays usable. Success still calls for a known-answer probe,
// because some PCIe and IOMMU set-ups deliver wrong data with no error.
func (d *Device) Import(h Handle) (p Ptr, err error) {
	err = d.do("map the memory of GPU "+h.GPU.String(), func() (err error) {
		if err := d.checkPeer(h.GPU); err != nil {
			return err
		}
		p, err = importMemory(h.IPC)
		if err == nil {
			d.imports[p] = true
		}
		return err
	})
	return p, err
}

// Release undoes an Import. All work on the buffer must have finished.
func (d *Device) Release(p Ptr) error {
	return d.do("unmap a peer's memory", func() error {
		if !d.imports[p] {
			return errors.New("the address did not come from Import")
		}
		delete(d.imports, p)
		return releaseImport(p)
	})
}

func (d *Device) checkPeer(id UUID) error {
	if id == d.info.UUID {
		return nil
	}
	all, err := Devices()
	if err != nil {
		return err
	}
	ordinal := slices.IndexFunc(all, func(gpu Info) bool { return gpu.UUID == id })
	if ordinal < 0 {
		return fmt.Errorf("%w: it is hidden from this process, as by CUDA_VISIBLE_DEVICES or --gpus-per-task", ErrNoPeerAccess)
	}
	linked, err := d.device.CanAccessPeer(cu.Device(all[ordinal].device))
	if err == nil && linked == 0 {
		return fmt.Errorf("%w: the driver has no direct path to it", ErrNoPeerAccess)
	}
	return err
}
