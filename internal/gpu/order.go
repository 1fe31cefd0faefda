//go:build cuda

package gpu

import (
	"errors"
	"fmt"

	"gorgonia.org/cu"
)

// Stream is a caller's CUstream or cudaStream_t. Zero is the default stream.
type Stream uintptr

// Fence is a point in a caller's stream. Each goes once to After or to Discard. Zero is never one.
type Fence uint64

var errSpentFence = errors.New("the fence is spent, or belongs to another device")

// Submit notes what the caller has queued on its stream so far. It delays nothing: earlier calls
// go on until After. Call it on the caller's own thread, which is what the per-thread stream means.
func (d *Device) Submit(caller Stream) (fence Fence, err error) {
	err = d.do("follow the caller's stream", func() error {
		stream, err := callerStream(caller)
		if err != nil {
			return err
		}
		event, err := d.record(stream)
		if errors.Is(explain(err), Code(cu.InvalidHandle)) {
			return fmt.Errorf("%w. Pass a stream of the tensor's own GPU", explain(err))
		} else if err != nil {
			return err
		}
		d.lastFence++
		fence = d.lastFence
		d.fences[fence] = event
		return nil
	})
	return fence, err
}

// After puts all later work, and all later tickets, behind the fence.
func (d *Device) After(fence Fence) error {
	return d.do("follow the caller's stream", func() error {
		event, ok := d.spend(fence)
		if !ok {
			return errSpentFence
		}
		return d.waitEverywhere(event)
	})
}

// Discard gives up the fence of a call that will never start. It ignores a spent one.
func (d *Device) Discard(fence Fence) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.spend(fence)
}

// spend may recycle the event at once: a wait keeps the recording that it was queued with.
func (d *Device) spend(fence Fence) (cu.Event, bool) {
	event, ok := d.fences[fence]
	if ok {
		delete(d.fences, fence)
		d.recycle(event)
	}
	return event, ok
}

// Join puts all later work behind all earlier work, such as a Load behind the Fold that it
// reads, with no round trip through the host.
func (d *Device) Join() error {
	return d.do("order its streams", func() error { return d.forEachTail(d.waitEverywhere) })
}

// Before puts whatever the caller queues next on its stream behind all work queued on d so far.
// It is needless once a ticket for that work has been reached.
func (d *Device) Before(caller Stream) error {
	return d.do("order the caller's stream", func() error {
		stream, err := callerStream(caller)
		if err != nil {
			return err
		}
		return d.forEachTail(func(tail cu.Event) error { return stream.Wait(tail, 0) })
	})
}

// forEachTail lends use an event at the present end of each side stream.
func (d *Device) forEachTail(use func(tail cu.Event) error) error {
	for _, stream := range d.streams {
		event, err := d.record(stream)
		if err != nil {
			return err
		}
		err = use(event)
		d.recycle(event)
		if err != nil {
			return err
		}
	}
	return nil
}

func (d *Device) waitEverywhere(event cu.Event) error {
	for i := range d.streams {
		if err := d.queueOn(i).Wait(event, 0); err != nil {
			return err
		}
	}
	return nil
}
