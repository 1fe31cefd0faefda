//go:build cuda

package gpu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"gorgonia.org/cu"
)

var errClosed = errors.New("the device is closed")

// The side streams.
const (
	loads = iota
	stores
	folds
	streamCount
)

// Device is a set of side streams in one of the trainer's contexts, and what they work on. Any
// goroutine may call its methods, which leave the thread's current context as they found it.
type Device struct {
	info   Info
	place  Place
	device cu.Device

	mu           sync.Mutex
	closed       bool
	holdsPrimary bool
	streams      [streamCount]cu.Stream
	unmarked     [streamCount]bool // the stream has work that no ticket covers
	marks        []mark            // not known to be reached, oldest first
	issued       Ticket
	events       []cu.Event // all that we made
	spareEvents  []cu.Event
	pins         [][]byte
	buffers      map[Ptr]bool
	imports      map[Ptr]bool
	launcher     launcher
}

// OpenPrimary starts a GPU's primary context, for a program that is its own trainer.
func OpenPrimary(ordinal int) (*Device, error) {
	all, err := Devices()
	if err != nil {
		return nil, err
	}
	if ordinal < 0 || ordinal >= len(all) {
		return nil, fmt.Errorf("%w: there is no GPU %d among the %d that this process sees", ErrUnavailable, ordinal, len(all))
	}
	place, device := Place{Ordinal: ordinal}, cu.Device(all[ordinal].device)
	place.context, err = device.RetainPrimaryCtx()
	if err != nil {
		return nil, failure(all[ordinal], "start a context", err)
	}
	d, err := place.Open()
	return d, errors.Join(err, failure(all[ordinal], "release a context", device.ReleasePrimaryCtx()))
}

// Open makes side streams in the context.
func (p Place) Open() (*Device, error) {
	d := &Device{info: p.Info(), place: p, device: cu.Device(p.Info().device), buffers: map[Ptr]bool{}, imports: map[Ptr]bool{}}
	if err := d.holdContext(); err != nil {
		return nil, failure(d.info, "use the trainer's context", err)
	}
	if err := d.do("create streams", d.createStreams); err != nil {
		return nil, errors.Join(err, d.destroy())
	}
	return d, nil
}

func (d *Device) createStreams() error {
	// Other ranks wait for our kernels, so they go ahead of the trainer's.
	_, urgent, err := cu.StreamPriorityRange()
	if err != nil {
		return err
	}
	for i := range d.streams {
		// Non-blocking, or they would wait for everything on the default stream, and it for them.
		stream, err := cu.MakeStreamWithPriority(urgent, cu.NonBlocking)
		if err != nil {
			return err
		}
		d.streams[i] = stream
	}
	return nil
}

// Close drains d and releases all that it holds; closing again does nothing. If ctx ends while
// work is still queued, d stays open and its pinned ranges must stay mapped.
func (d *Device) Close(ctx context.Context) error {
	err := d.Drain(ctx)
	if errors.Is(err, errClosed) {
		return nil
	}
	if ctx.Err() != nil && errors.Is(err, context.Cause(ctx)) {
		return err
	}
	return cmp.Or(err, d.destroy()) // after a fault, each release only repeats it
}

func (d *Device) destroy() error {
	err := d.do("release its resources", func() error {
		d.closed = true
		var first error
		keep := func(err error) { first = cmp.Or(first, err) }
		for p := range d.imports {
			keep(releaseImport(p))
		}
		for p := range d.buffers {
			keep(cu.MemFree(cu.DevicePtr(p)))
		}
		for _, host := range d.pins {
			keep(unpin(host))
		}
		keep(d.launcher.unload())
		for i := range d.events {
			keep(cu.DestroyEvent(&d.events[i]))
		}
		for i := range d.streams {
			if d.streams[i] != (cu.Stream{}) {
				keep(d.streams[i].Destroy())
			}
		}
		return first
	})

	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = true
	if d.holdsPrimary {
		d.holdsPrimary = false
		err = errors.Join(err, failure(d.info, "release the trainer's context", d.device.ReleasePrimaryCtx()))
	}
	return err
}
