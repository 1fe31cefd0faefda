package main

// #include "bridge.h"
import "C"

import (
	"context"

	"github.com/ringd/ringd/client/internal/comm"
	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/internal/wire"
)

// These serve the Python package, where it watches another backend.

//export goCompare
func goCompare(call *C.struct_call, behind C.int) C.ringd_status_t {
	return callOn(call.comm, call.options, func(g *group, m callOptions) error {
		c := g.comm.Load()
		if int(call.kind) >= len(kinds) || uint(call.dtype) >= uint(len(dtypes)) || uint(call.op) >= uint(len(ops)) || c.Elastic() {
			return errs.Invalid("compare", "this call or group cannot be watched")
		}
		spec := engine.Spec{Kind: kinds[call.kind], DType: dtypes[call.dtype], Op: ops[call.op], Root: int(call.root), Tag: int64(call.tag),
			Watched: true, Count: uint64(call.count)}
		if behind != 0 {
			spec.Site = engine.Unnoted
			return c.Submit(context.Background(), &spec, engine.Async).Refusal()
		}
		if c.TryQuick(&spec, m.patience) {
			return nil
		}
		return m.follow(func(ctx context.Context) pending { return c.Submit(ctx, &spec, m.patience) }, nil)
	})
}

//export goFollow
func goFollow(handle C.uintptr_t, awaits C.int, waitedMs C.int64_t, broken C.int, uncompared *C.int) C.ringd_status_t {
	return withComm(handle, func(c *comm.Comm) error {
		running := c.Engine()
		if uncompared != nil {
			*uncompared = C.int(running.Uncompared())
		}
		return running.Follow(engine.Holdup{Awaits: wire.Awaits(awaits), Waited: milliseconds(waitedMs), Broken: broken != 0})
	})
}
