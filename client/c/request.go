package main

// #include "bridge.h"
import "C"

import (
	"context"
	"sync"
	"time"
	"unsafe"

	"github.com/ringd/ringd/client/internal/comm"
	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/client/internal/errs"
)

// pending is a call that has started.
type pending interface {
	Wait(limit time.Duration) (ended bool, err error)
	Contributors() []int
}

// request is a pending call as the host holds it.
type request struct {
	pending
	cancel context.CancelCauseFunc
	// deliver, if set, writes a successful call's results. It runs in the host's own wait, never behind its back.
	deliver   func()
	delivered sync.Once
}

var requests = newTable[*request]("request")

func (r *request) wait(limit time.Duration) error {
	ended, err := r.Wait(limit)
	if !ended {
		return errInProgress
	}
	if err == nil && r.deliver != nil {
		r.delivered.Do(r.deliver)
	}
	return err
}

// callOptions is how a call is to run: a checked ringd_options_t.
type callOptions struct {
	// request is nil in a blocking call.
	request           *C.uintptr_t
	patience, timeout time.Duration
	onDevice, listed  bool
	stream            uintptr
	site              *C.char
	compress          C.ringd_compress_t
	buffer            uint32
}

func readOptions(given *C.ringd_options_t) (callOptions, error) {
	if given == nil {
		return callOptions{patience: engine.Forever}, nil
	}
	options, err := readSized("ringd_options_t", given)
	if err != nil {
		return callOptions{}, err
	}
	m := callOptions{request: (*C.uintptr_t)(unsafe.Pointer(options.request)), patience: engine.Forever, timeout: milliseconds(options.timeout_ms),
		onDevice: options.memory == C.RINGD_MEMORY_CUDA, stream: uintptr(options.stream), listed: options.listed != 0, site: options.site,
		compress: options.compress, buffer: uint32(options.buffer_id)}
	if m.request != nil {
		*m.request, m.patience = 0, duration(options.patience_us, time.Microsecond)
		m.patience += min(milliseconds(options.patience_ms), engine.Forever-m.patience)
	}
	if !m.onDevice && options.memory != C.RINGD_MEMORY_HOST {
		return m, errs.Invalid("ringd_options_t", "%d is no kind of memory", options.memory)
	}
	if int(m.compress) >= len(roundings) {
		return m, errs.Invalid("ringd_options_t", "%d is no ringd_compress_t", int32(m.compress))
	}
	return m, nil
}

// withOptions reads the options first, so that a call that is refused has cleared the caller's request.
func withOptions(given *C.ringd_options_t, body func(callOptions) error) C.ringd_status_t {
	return guard(func() error {
		m, err := readOptions(given)
		if err != nil {
			return err
		}
		return body(m)
	})
}

func milliseconds(count C.int64_t) time.Duration { return duration(count, time.Millisecond) }

func duration(count C.int64_t, unit time.Duration) time.Duration {
	if count < 0 || time.Duration(count) > engine.Forever/unit {
		return engine.Forever
	}
	return time.Duration(count) * unit
}

func (m callOptions) context() (context.Context, context.CancelCauseFunc) {
	switch {
	case m.timeout != 0 && m.timeout != engine.Forever:
		ctx, cancel := context.WithTimeout(context.Background(), m.timeout)
		return ctx, func(error) { cancel() }
	case m.request != nil:
		return context.WithCancelCause(context.Background())
	}
	return context.Background(), func(error) {}
}

// follow starts a call, and returns its result or, when patience ends, hands out its request.
func follow[P pending](m callOptions, start func(context.Context) P, deliver func()) error {
	ctx, cancel := m.context()
	var began time.Time
	if m.patience != engine.Async && m.patience != engine.Forever {
		began = time.Now()
	}
	call := start(ctx)
	ended, err := call.Wait(0)
	switch {
	case ended || m.patience == engine.Async:
	case m.patience == engine.Forever:
		ended, err = call.Wait(engine.Forever)
	default:
		ended, err = call.Wait(max(m.patience-time.Since(began), 0))
	}
	// A caller with no patience always gets its request, since only that knows the contributors.
	if !ended || (m.patience == engine.Async && err == nil) {
		*m.request = C.uintptr_t(requests.add(&request{pending: call, cancel: cancel, deliver: deliver}))
		return errInProgress
	}
	cancel(nil)
	if err == nil && deliver != nil {
		deliver()
	}
	return err
}

// runTask is follow for a function that blocks.
func (m callOptions) runTask(body func(context.Context) error, deliver func()) error {
	return follow(m, func(ctx context.Context) comm.Request {
		return comm.Go(func() error { return catching(func() error { return body(ctx) }) })
	}, deliver)
}

func withRequest(handle C.uintptr_t, body func(*request) error) C.ringd_status_t {
	return guard(func() error {
		r, err := requests.get(uintptr(handle))
		if err != nil {
			return err
		}
		return body(r)
	})
}

//export goWait
func goWait(handle C.uintptr_t, limit C.int64_t) C.ringd_status_t {
	return withRequest(handle, func(r *request) error { return r.wait(milliseconds(limit)) })
}

//export goCancel
func goCancel(handle C.uintptr_t) C.ringd_status_t {
	return withRequest(handle, func(r *request) error {
		r.cancel(nil)
		return nil
	})
}

//export goRequestContributors
func goRequestContributors(handle C.uintptr_t, ranks *C.int, capacity C.size_t, count *C.size_t) C.ringd_status_t {
	return withRequest(handle, func(r *request) error {
		return rankList{ranks, capacity, count}.give("contributors", r.Contributors())
	})
}

//export goFreeRequest
func goFreeRequest(handle C.uintptr_t) C.ringd_status_t {
	return guard(func() error {
		if handle == 0 {
			return nil
		}
		r, err := requests.remove(uintptr(handle))
		if err != nil {
			return err
		}
		r.cancel(nil)
		_ = r.wait(engine.Forever) // a caller who wants the result waits for it first
		return nil
	})
}
