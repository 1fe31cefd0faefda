package main

// #include "bridge.h"
import "C"

import (
	"context"
	"errors"
	"unsafe"

	"github.com/ringd/ringd/client/internal/comm"
	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/internal/kernel"
	"github.com/ringd/ringd/internal/plan"
)

// maxBufferBytes is the size of a process's address space.
const maxBufferBytes = 1 << 47

// These tables keep the ABI's numbers apart from those inside ringd.
var (
	kinds = [...]plan.Kind{C.CALL_ALL_REDUCE: plan.AllReduce, C.CALL_BARRIER: plan.Barrier, C.CALL_BROADCAST: plan.Broadcast,
		C.CALL_REDUCE: plan.Reduce, C.CALL_ALL_GATHER: plan.AllGather, C.CALL_REDUCE_SCATTER: plan.ReduceScatter,
		C.CALL_ALL_TO_ALL: plan.AllToAll, C.CALL_ALL_TO_ALL_V: plan.AllToAll, C.CALL_GATHER: plan.Gather,
		C.CALL_SCATTER: plan.Scatter, C.CALL_SEND: plan.Send, C.CALL_RECV: plan.Receive}
	dtypes = [...]kernel.DType{C.RINGD_FLOAT32: kernel.Float32, C.RINGD_FLOAT64: kernel.Float64, C.RINGD_FLOAT16: kernel.Float16,
		C.RINGD_BFLOAT16: kernel.BFloat16, C.RINGD_INT8: kernel.Int8, C.RINGD_UINT8: kernel.Uint8, C.RINGD_INT16: kernel.Int16,
		C.RINGD_INT32: kernel.Int32, C.RINGD_INT64: kernel.Int64}
	ops = [...]kernel.Op{C.RINGD_SUM: kernel.Sum, C.RINGD_PROD: kernel.Prod, C.RINGD_MIN: kernel.Min, C.RINGD_MAX: kernel.Max,
		C.RINGD_AVG: kernel.Avg, C.RINGD_AND: kernel.And, C.RINGD_OR: kernel.Or, C.RINGD_XOR: kernel.Xor}
)

//export goCall
func goCall(call *C.struct_call) C.ringd_status_t {
	return callOn(call.comm, call.options, func(g *group, m manner) error {
		c := g.comm.Load()
		spec, err := readCall(c, call)
		if err != nil {
			return err
		}
		var deliver func()
		if sender := call.sender; sender != nil {
			source := spec.Root
			if source == engine.AnySource {
				spec.Source = &source
			}
			deliver = func() { *sender = C.int(source) }
		}
		return m.follow(func(ctx context.Context) pending {
			if m.onDevice {
				return submitOnDevice(ctx, c, spec, m.stream, m.patience)
			}
			return c.Submit(ctx, spec, m.patience)
		}, deliver)
	})
}

func readCall(c *comm.Comm, call *C.struct_call) (*engine.Spec, error) {
	spec := &engine.Spec{Kind: kinds[call.kind], Root: int(call.root), Tag: int64(call.tag)}
	if spec.Kind == plan.Barrier {
		return spec, nil
	}
	if call.dtype < 1 || int(call.dtype) >= len(dtypes) {
		return nil, engine.Invalid(spec.Kind, "%d is no ringd_dtype_t", call.dtype)
	}
	if spec.DType = dtypes[call.dtype]; spec.Kind.Reduces() {
		if call.op < 1 || int(call.op) >= len(ops) {
			return nil, engine.Invalid(spec.Kind, "%d is no ringd_op_t", call.op)
		}
		spec.Op = ops[call.op]
	}
	members := len(c.Members())
	inCount, outCount := call.count, call.count
	inPieces, outPieces := pieces(spec.Kind, members, spec.Root == c.Rank())
	var inErr, outErr error
	if call.kind == C.CALL_ALL_TO_ALL_V {
		inPieces, outPieces = 1, 1
		spec.InCounts, inCount, inErr = readCounts(call.in_counts, members)
		spec.OutCounts, outCount, outErr = readCounts(call.out_counts, members)
		if inErr != nil || outErr != nil {
			return nil, errors.Join(inErr, outErr)
		}
	}
	if spec.In, inErr = buffer(spec, "input", call.in, inCount, inPieces); inErr != nil {
		return nil, inErr
	}
	spec.Out, outErr = buffer(spec, "output", call.out, outCount, outPieces)
	return spec, outErr
}

// pieces says how many times a call's count its input and its output hold.
func pieces(kind plan.Kind, members int, isRoot bool) (in, out int) {
	switch {
	case kind == plan.AllToAll:
		return members, members
	case kind == plan.AllGather, kind == plan.Gather && isRoot:
		return 1, members
	case kind == plan.ReduceScatter, kind == plan.Scatter && isRoot:
		return members, 1
	case kind == plan.Send, kind == plan.Gather, kind == plan.Reduce && !isRoot:
		return 1, 0
	case kind == plan.Receive, kind == plan.Scatter:
		return 0, 1
	}
	return 1, 1
}

func readCounts(given *C.size_t, members int) (counts []int, total C.size_t, err error) {
	if given == nil {
		return nil, 0, missing("all-to-all", "a list of counts")
	}
	counts = make([]int, members)
	for i, count := range unsafe.Slice(given, members) {
		if count > maxBufferBytes-total {
			return nil, 0, engine.Invalid(plan.AllToAll, "the count for rank %d is %d, more than memory holds", i, count)
		}
		counts[i], total = int(count), total+count
	}
	return counts, total, nil
}

func buffer(spec *engine.Spec, side string, start unsafe.Pointer, count C.size_t, pieces int) ([]byte, error) {
	element := spec.DType.Size()
	switch {
	case count == 0 || pieces == 0:
		return nil, nil
	case start == nil:
		return nil, engine.Invalid(spec.Kind, "the %s is NULL", side)
	case uintptr(start)%uintptr(element) != 0:
		return nil, engine.Invalid(spec.Kind, "the %s is not aligned for %v", side, spec.DType)
	case count > C.size_t(maxBufferBytes/element/pieces):
		return nil, engine.Invalid(spec.Kind, "the count is %d, more than memory holds", count)
	}
	return unsafe.Slice((*byte)(start), int(count)*element*pieces), nil
}
