package engine

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

// Device stands for the GPU that holds one call's buffers, and for the caller's stream. It prints as that GPU.
type Device interface {
	fmt.Stringer
	// Ready reports whether the stream has done all that was queued on it before the call.
	Ready() (bool, error)
	// Discard is called once a failed call is sure not to be repeated.
	Discard()
	// Place is equal for the calls that can share a Port.
	Place() any
	// Open pins host memory. It may block.
	Open(host []byte) (Port, error)
}

// Port queues work on a GPU's side streams, without waiting for it. Work that is queued together may run in
// any order, except that Copy and Fold keep theirs.
type Port interface {
	Load(host, device []byte)
	Store(device, host []byte)
	Copy(dst, src []byte)
	// Fold combines a, which holds fold.In, with b, which holds own.
	Fold(fold kernel.Fold, own kernel.DType, dst, a, b []byte)
	// Mark returns a ticket, never zero, for the work queued so far.
	Mark() uint64
	// Reached reports whether a ticket's work is done, or the first error of any method above.
	Reached(ticket uint64) (bool, error)

	// The rest may block.

	// Drain waits for all work, and forgets the error that it returns.
	Drain(ctx context.Context) error
	// Share readies the kernels, and makes a staging buffer that another process can Import.
	Share() (staging []byte, handle string, err error)
	Import(handle string) ([]byte, error)
	// Release undoes Import, and Free undoes Share.
	Release(imported []byte) error
	Free(staging []byte) error
	Close() error
}

// settleWithin bounds a failed call's wait for its copies. Only a hung GPU needs that long.
const settleWithin = 2 * time.Second

// devices is the driver's side of the calls on device memory.
type devices struct {
	ports Ports
	log   *slog.Logger
	// named says that the node knows this rank's GPU.
	named bool
	// polling says that the driver waits for something that rings no bell.
	polling bool
}

func (d *devices) polled() (polling bool) {
	polling, d.polling = d.polling, false
	return polling
}

// where completes a call's description with its GPU, if it has one.
func (s *Spec) where() string {
	if s.Device == nil {
		return ""
	}
	return " on " + s.Device.String()
}

// deviceReady reports whether a call may touch its buffers, and gives it its port.
func (e *Engine) deviceReady(c *call) bool {
	if !e.devices.named {
		e.devices.named = true
		e.self.GPU.Name.Set(c.Device.String())
	}
	ready, err := c.Device.Ready()
	if err == nil && c.port == nil {
		c.port, err = e.devices.ports.Get(c.Device)
	}
	return e.answered(c, ready && c.port != nil, err)
}

// admit decides whether a collective on device memory may begin, and if so on which path it hopes to run.
func (e *Engine) admit(c *call) bool {
	if !e.deviceReady(c) {
		return false
	}
	if c.Kind != plan.AllReduce {
		return true
	}
	return e.propose(c)
}

// passed polls a ticket, and clears it once it has been reached.
func (e *Engine) passed(c *call, ticket *uint64) bool {
	done, err := c.port.Reached(*ticket)
	if !e.answered(c, done, err) {
		return false
	}
	*ticket = 0
	return true
}

// answered takes the outcome of a poll. An error ends the epoch.
func (e *Engine) answered(c *call, done bool, err error) bool {
	if err != nil {
		e.end(e.layout.Blame(e.rank, wire.DeviceError, "failed in %s: %v", e.describe(c), err))
		return false
	}
	e.devices.polling = e.devices.polling || !done
	return done
}

// settle lets the copies of failed calls finish, since they cannot be taken back.
func (e *Engine) settle(failed []*call) {
	ctx, cancel := context.WithTimeout(context.Background(), settleWithin)
	defer cancel()
	e.peer.call = nil
	for _, c := range failed {
		if c.port != nil {
			_ = c.port.Drain(ctx) // the call has its error
		}
	}
}

// abandon is the end of a failed call's device, unless an elastic group may repeat the call.
func (e *Engine) abandon(s *Spec) {
	if s.Device != nil && (e.layout.MinRanks == 0 || s.Kind >= plan.Send) {
		s.Device.Discard()
	}
}

// closeWindow unmaps the window, once no GPU uses it.
func (e *Engine) closeWindow() error {
	return e.devices.ports.Close(e.peer.link.close, e.window.Close)
}
