package engine

import (
	"context"
	"fmt"

	"github.com/ringd/ringd/client/internal/buffer"
)

// Device is the GPU that holds one call's buffers, together with the caller's stream. It prints as that GPU.
type Device interface {
	fmt.Stringer
	buffer.Device
	// Ready reports whether the call may touch its buffers, and the device the member's window.
	Ready(*Member) (bool, error)
	// Route returns the usual route or one of its own, or nil if the call must wait until it is the oldest.
	Route(c *Call, usual Route, oldest bool) Route
	// Settle lets the copies of a failed call finish, since they cannot be taken back.
	Settle(context.Context)
	// Discard is called once a failed call is sure not to be repeated.
	Discard()
	// StoreHeld copies the start of an elastic group's held memory to the device, and waits until it is there.
	StoreHeld(ctx context.Context, out buffer.Buffer, held []byte, pins *Pins) error
}

// Pins is what devices keep for a mapping of shared memory that they copy to and from.
type Pins interface {
	// Polled reports whether anything was found unfinished since the last time. A device rings no bell.
	Polled() bool
	// Close calls unmap, at once or as soon as no device uses the memory.
	Close(unmap func() error) error
}

// Unmap calls unmap for memory that devices may have pinned.
func Unmap(pins Pins, unmap func() error) error {
	if pins == nil {
		return unmap()
	}
	return pins.Close(unmap)
}
