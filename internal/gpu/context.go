//go:build cuda

package gpu

import (
	"cmp"
	"errors"
	"runtime"

	"gorgonia.org/cu"
)

// retainPrimary holds the device's primary context if the trainer has started it, and otherwise
// returns the zero context: retaining an inactive one would create it.
func retainPrimary(device cu.Device) (cu.CUContext, error) {
	_, active, err := device.PrimaryCtxState()
	if err != nil || active == 0 {
		return cu.CUContext{}, err
	}
	return device.RetainPrimaryCtx()
}

// contextForPooledMemory serves memory from cudaMallocAsync or cuMemMap, which belongs to a device
// and to no context. It takes the primary context, as the CUDA runtime does, or else the thread's.
func contextForPooledMemory(device cu.Device) (cu.CUContext, error) {
	primary, err := retainPrimary(device)
	if err != nil {
		return primary, err
	}
	if primary != (cu.CUContext{}) {
		return primary, device.ReleasePrimaryCtx()
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if current, err := cu.CurrentDevice(); err == nil && current == device {
		return cu.CurrentContext()
	}
	return cu.CUContext{}, errors.New("the memory belongs to no context. Make the trainer's context current on the calling thread")
}

// holdContext keeps a primary context alive while we have streams in it. Any other kind has
// no reference count, and its owner must not destroy it before Close.
func (d *Device) holdContext() error {
	primary, err := retainPrimary(d.device)
	if err != nil || primary == (cu.CUContext{}) {
		return err
	}
	if primary != d.place.context {
		return d.device.ReleasePrimaryCtx()
	}
	d.holdsPrimary = true
	return nil
}

// do runs work under the lock, in the Device's context.
func (d *Device) do(action string, work func() error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return failure(d.info, action, errClosed)
	}
	return d.place.do(action, work)
}

// do runs work with the context current on this thread, and then puts back whatever was current before.
func (p Place) do(action string, work func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cu.PushCurrentCtx(p.context); err != nil {
		return failure(p.Info(), action, err)
	}
	defer restoreCaptures(spareCaptures())
	err := work()
	return failure(p.Info(), action, cmp.Or(err, popContext()))
}
