//go:build cuda

package device

import (
	"context"
	"errors"
	"fmt"
	"time"
	"unsafe"

	"github.com/ringd/ringd/client/internal/comm"
	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/internal/gpu"
)

// Submit is comm.Submit for buffers in device memory. It must be called on the caller's own thread. A call with
// no bytes touches neither the GPU nor the stream.
func Submit(ctx context.Context, c *comm.Comm, spec *engine.Spec, stream uintptr, patience time.Duration) comm.Request {
	place, err := locate(spec)
	if err != nil {
		return refuse(spec, err)
	}
	if place == (gpu.Place{}) {
		return c.Submit(ctx, spec, patience)
	}
	// Any other failure is the GPU's, and goes to the whole group as a fault.
	d := &device{place: place}
	if d.fence, d.err = place.Follow(gpu.Stream(stream)); errors.Is(d.err, gpu.ErrBadStream) {
		return refuse(spec, d.err)
	}
	spec.Device = d
	request := c.Submit(ctx, spec, patience)
	if ended, _ := request.Wait(0); ended {
		d.Discard() // the call may have been refused before anyone took charge of it
	}
	return request
}

func refuse(spec *engine.Spec, err error) comm.Request {
	return comm.Failed(fmt.Errorf("%v: %w: %w", spec.Kind, engine.ErrInvalid, err))
}

func locate(spec *engine.Spec) (place gpu.Place, err error) {
	for buffer := range spec.Buffers {
		found, err := gpu.Locate(pointer(buffer), len(buffer))
		switch {
		case err != nil:
			return place, err
		case int(pointer(buffer))%spec.DType.Size() != 0:
			return place, fmt.Errorf("address %#x is not aligned for %v", pointer(buffer), spec.DType)
		case place != gpu.Place{} && place != found:
			return place, fmt.Errorf("the input is on %s and the output on %s. Put both in one context of one GPU", place.Info(), found.Info())
		}
		place = found
	}
	return place, nil
}

func pointer(memory []byte) gpu.Ptr { return gpu.Ptr(unsafe.Pointer(unsafe.SliceData(memory))) }

// device is an engine.Device. It has no fence if err is set.
type device struct {
	place gpu.Place
	fence *gpu.Fence
	err   error
}

func (d *device) String() string { return d.place.Info().String() }

func (d *device) Place() any { return d.place }

func (d *device) Ready() (bool, error) {
	if d.err != nil {
		return false, d.err
	}
	return d.fence.Passed()
}

func (d *device) Discard() {
	if d.err == nil {
		d.fence.Discard()
	}
}

func (d *device) Open(host []byte) (engine.Port, error) {
	streams, err := d.place.Open()
	if err != nil {
		return nil, err
	}
	if err := streams.Pin(host); err != nil {
		_ = streams.Close(context.Background()) // nothing is queued, and the first error says it all
		return nil, err
	}
	return &port{gpu: streams}, nil
}
