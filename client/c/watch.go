package main

// #include "bridge.h"
import "C"

import (
	"context"
	"errors"
	"sync"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/client/internal/mail"
	"github.com/ringd/ringd/client/internal/watch"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

// These serve the Python package, where it watches another backend.

var delayGlooAborts = sync.OnceFunc(func() { C.delay_gloo_aborts() })

//export goWatch
func goWatch(handle C.uintptr_t, backend *C.char) C.ringd_status_t {
	return callOn(handle, nil, func(g *group, _ callOptions) error {
		name := C.GoString(backend)
		if name == "gloo" {
			delayGlooAborts()
		}
		g.order.Store(watch.Open(g.comm.Load(), name))
		return nil
	})
}

func withOrder(handle C.uintptr_t, options *C.ringd_options_t, body func(*watch.Order, callOptions) error) C.ringd_status_t {
	return callOn(handle, options, func(g *group, m callOptions) error {
		if order := g.order.Load(); order != nil {
			return body(order, m)
		}
		return errs.Invalid("watch", "this group watches no backend")
	})
}

//export goCompare
func goCompare(call *C.struct_call) C.ringd_status_t {
	return withOrder(call.comm, call.options, func(order *watch.Order, m callOptions) error {
		spec, err := readWatched(call, order.Size())
		if err != nil {
			return err
		}
		if call.options == nil {
			return order.Note(&spec)
		}
		spec.Timeout, m.timeout = m.timeout, 0
		return follow(m, func(ctx context.Context) pending { return order.Compare(ctx, &spec, m.patience) }, nil)
	})
}

func readWatched(call *C.struct_call, size int) (spec engine.Spec, err error) {
	if int(call.kind) >= len(kinds) || uint(call.dtype) >= uint(len(dtypes)) || uint(call.op) >= uint(len(ops)) || call.count > plan.MaxCount {
		return spec, errs.Invalid("compare", "this call cannot be watched")
	}
	spec = engine.Spec{Kind: kinds[call.kind], DType: dtypes[call.dtype], Op: ops[call.op], Root: int(call.root), Tag: int64(call.tag),
		Fit: mail.Fit(call.fit), Watched: true, Site: engine.Unnoted}
	if call.site != nil {
		spec.Site = new(C.GoString(call.site))
	}
	pieces := func(given *C.size_t) (absent []buffer.Buffer) {
		counts, _, problem := readCounts(given, size)
		err = errors.Join(err, problem)
		for _, count := range counts {
			absent = append(absent, buffer.Absent(count*spec.DType.Size()))
		}
		return absent
	}
	switch spec.Kind {
	case plan.Send:
		spec.In = buffer.Absent(int(call.count) * spec.DType.Size())
	case plan.Receive:
		spec.Out = buffer.Absent(int(call.count) * spec.DType.Size())
	case plan.AllToAll:
		spec.InPieces, spec.OutPieces = pieces(call.in_counts), pieces(call.out_counts)
	default:
		spec.Count = uint64(call.count)
	}
	return spec, err
}

//export goFollow
func goFollow(handle C.uintptr_t, backend C.int, uncompared *C.int) C.ringd_status_t {
	return withOrder(handle, nil, func(order *watch.Order, _ callOptions) error {
		switch {
		case backend&C.BACKEND_REFUSED != 0:
			order.Retract(backend&C.BACKEND_IN_COLLECTIVE != 0)
		case backend&C.BACKEND_LAUNCHED != 0:
			order.Launched()
		case backend&C.BACKEND_CAPTURED != 0:
			order.LoseCount()
		default:
			left, err := order.Follow(watch.Report{Awaits: wire.Awaits(backend & (C.BACKEND_IN_COLLECTIVE | C.BACKEND_IN_MESSAGE)),
				Failed: backend&C.BACKEND_FAILED != 0, TimedOut: backend&C.BACKEND_TIMED_OUT != 0, Urgent: backend&C.BACKEND_URGENT != 0})
			*uncompared = C.int(left)
			return err
		}
		return nil
	})
}

//export goExitIfMismatched
func goExitIfMismatched() {
	if watch.MustFail() {
		C.exit_with_failure()
	}
}

//export goCheckWatch
func goCheckWatch() C.ringd_status_t { return guard(watch.LaunchedMismatch) }
