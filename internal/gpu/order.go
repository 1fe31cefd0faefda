//go:build cuda

package gpu

import (
	"errors"
	"fmt"
	"sync"

	"gorgonia.org/cu"
)

// Stream is a caller's CUstream or cudaStream_t. Zero is the default stream.
type Stream uintptr

// ErrBadStream is wrapped by the error of a stream that no call can follow.
var ErrBadStream = errors.New("unusable stream")

// Fence is a point in a caller's stream. The host polls it, so that no side stream is ever stuck behind the
// caller's work.
type Fence struct {
	place Place
	mu    sync.Mutex
	// event is zero once the fence has passed or been discarded.
	event cu.Event
}

// Follow notes what the caller has queued on its stream so far. Call it on the caller's own thread, which is
// what the per-thread stream means.
func (p Place) Follow(caller Stream) (*Fence, error) {
	f := &Fence{place: p}
	err := p.do("follow the caller's stream", func() error {
		stream, err := callerStream(caller)
		if err != nil {
			return err
		}
		f.event, err = cu.MakeEvent(cu.DisableTiming)
		if err != nil {
			return err
		}
		err = f.event.Record(stream)
		if err == nil {
			return nil
		}
		err = explain(err)
		if errors.Is(err, Code(cu.InvalidHandle)) {
			err = fmt.Errorf("%w: %w. Pass a stream of the tensor's own GPU", ErrBadStream, err)
		}
		_ = f.destroy() // it would only repeat the error
		return err
	})
	if err != nil {
		return nil, err
	}
	return f, nil
}

// Passed reports whether the stream has got to the fence, which then holds nothing more.
func (f *Fence) Passed() (passed bool, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.event == (cu.Event{}) {
		return true, nil
	}
	err = f.place.do("follow the caller's stream", func() (err error) {
		passed, err = eventPassed(f.event)
		if passed {
			return f.destroy()
		}
		return err
	})
	return passed && err == nil, err
}

// Discard gives up a fence that will not be polled again. It waits for nothing, and may be repeated.
func (f *Fence) Discard() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.event != (cu.Event{}) {
		_ = f.place.do("release an event", f.destroy) // fails only in a ruined context
	}
}

func (f *Fence) destroy() error {
	event := f.event
	f.event = cu.Event{}
	return cu.DestroyEvent(&event)
}
