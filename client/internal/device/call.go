//go:build cuda

package device

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/comm"
	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/internal/gpu"
)

// Call is the engine.Device of one call. Its buffers are made with buffer.On, before Submit.
type Call struct {
	place gpu.Place
	// fence is nil if err is set.
	fence *gpu.Fence
	err   error
	// asking is set while a goroutine asks the driver about the fence. passed or broken is its answer.
	asking, passed atomic.Bool
	broken         atomic.Pointer[error]
	// port is set once the call is ready.
	*port
}

// Submit is comm.Submit for buffers in device memory. It must be called on the caller's own thread. A call with
// no bytes touches neither the GPU nor the stream.
func (d *Call) Submit(ctx context.Context, c *comm.Comm, spec *engine.Spec, stream uintptr, patience time.Duration) comm.Request {
	if err := d.locate(spec); err != nil {
		return refuse(spec, err)
	}
	if d.place == (gpu.Place{}) {
		spec.In, spec.Out = buffer.Buffer{}, buffer.Buffer{}
		return c.Submit(ctx, spec, patience)
	}
	// Any other failure is the GPU's, and goes to the whole group as a fault.
	d.fence, d.err = d.place.Follow(gpu.Stream(stream))
	if errors.Is(d.err, gpu.ErrBadStream) {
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
	return comm.Failed(fmt.Errorf("%v: %w: %w", spec.Kind, errs.ErrInvalid, err))
}

func (d *Call) locate(spec *engine.Spec) error {
	for b := range spec.Buffers {
		found, err := gpu.Locate(pointer(b), b.Len())
		switch {
		case err != nil:
			return err
		case int(b.Address())%spec.DType.Size() != 0:
			return fmt.Errorf("address %#x is not aligned for %v", b.Address(), spec.DType)
		case d.place != gpu.Place{} && d.place != found:
			return fmt.Errorf("the input is on %s and the output on %s. Put both in one context of one GPU", d.place.Info(), found.Info())
		}
		d.place = found
	}
	return nil
}

func pointer(b buffer.Buffer) gpu.Ptr { return gpu.Ptr(b.Address()) }

func (d *Call) String() string { return d.place.Info().String() }

// Ready waits for the caller's stream, and for the window to be pinned.
func (d *Call) Ready(m *engine.Member) (bool, error) {
	window := pinsOf(&m.Pins, m.Window.Memory())
	if m.Self.GPU.Name.String() == "" {
		m.Self.GPU.Name.Set(d.String())
	}
	d.port = nil
	if d.err != nil {
		return false, d.err
	}
	passed, err := d.hasPassed()
	if err == nil {
		d.port, err = window.open(d.place).poll()
	}
	if d.port != nil && d.unpinned != nil {
		announce(m, notPinned, d.unpinned.Error())
	}
	return window.note(passed && d.port != nil), err
}

// hasPassed asks the driver on another goroutine, since any call of the driver can block.
func (d *Call) hasPassed() (bool, error) {
	if err := d.broken.Load(); err != nil {
		return false, *err
	}
	if !d.passed.Load() && !d.asking.Swap(true) {
		go func() {
			defer d.asking.Store(false)
			if passed, err := d.fence.Passed(); err != nil {
				d.broken.Store(&err)
			} else {
				d.passed.Store(passed)
			}
		}()
	}
	return d.passed.Load(), nil
}

func (d *Call) Settle(ctx context.Context) {
	if d.port != nil {
		_ = d.settle(ctx) // the call has its error
	}
}

func (d *Call) Discard() {
	if d.err == nil && !d.passed.Load() {
		go d.fence.Discard()
	}
}

func (d *Call) StoreHeld(ctx context.Context, out buffer.Buffer, held []byte, pins *engine.Pins) error {
	opened := pinsOf(pins, held).open(d.place)
	select {
	case <-opened.done:
	case <-ctx.Done():
		return fmt.Errorf("%v: cannot pin host memory: %w", d, context.Cause(ctx))
	}
	if opened.err != nil {
		return opened.err
	}
	opened.port.Store(out.Address(), held[:out.Len()])
	return opened.port.settle(ctx)
}
