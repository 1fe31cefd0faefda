package main

// #include "bridge.h"
import "C"

import (
	"context"
	"errors"
	"math/bits"
	"time"
	"unsafe"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/comm"
	"github.com/ringd/ringd/client/internal/device"
	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
)

// maxBufferBytes is the size of a process's address space.
const maxBufferBytes = 1 << 47

// A caller with at least this much patience is taken to stay in its call, so that its stack shows where it made it.
const staysFor = 10 * time.Millisecond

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
	roundings = [...]kernel.Rounding{C.RINGD_COMPRESS_BF16: kernel.ToBFloat16, C.RINGD_COMPRESS_INT8: kernel.ToInt8}
)

//export goCall
func goCall(call *C.struct_call) C.ringd_status_t {
	return callOn(call.comm, call.options, func(g *group, m callOptions) error {
		c := g.comm.Load()
		var gpu *device.Call
		if m.onDevice {
			gpu = new(device.Call)
		}
		var spec engine.Spec
		if err := readCall(&spec, c, call, m.listed, gpu); err != nil {
			return err
		}
		if spec.Kind.Reduces() {
			spec.Rounding, spec.Buffer = roundings[m.compress], plan.BufferID(m.buffer)
		}
		if order := g.order.Load(); order != nil && spec.Kind < plan.Send {
			order.BeforeOwnCall()
		}
		if gpu == nil && m.timeout == 0 && c.TryShort(&spec, m.patience) {
			return nil
		}
		if rules := g.torch.Load(); rules != nil {
			rules.apply(&spec, &m)
		}
		if m.site != nil {
			spec.Site = new(C.GoString(m.site))
		} else if m.patience < staysFor {
			spec.Site = engine.Unnoted
		}
		var deliver func()
		if sender := call.sender; sender != nil {
			source := spec.Root
			if source == engine.AnySource {
				spec.Source = &source
			}
			deliver = func() { *sender = C.int(source) }
		}
		return follow(m, func(ctx context.Context) comm.Request {
			if m.onDevice {
				return gpu.Submit(ctx, c, &spec, m.stream, m.patience)
			}
			return c.Submit(ctx, &spec, m.patience)
		}, deliver)
	})
}

func readCall(spec *engine.Spec, c *comm.Comm, call *C.struct_call, listed bool, gpu *device.Call) error {
	spec.Kind, spec.Root, spec.Tag = kinds[call.kind], int(call.root), int64(call.tag)
	if spec.Kind == plan.Barrier {
		return nil
	}
	if call.dtype < 1 || int(call.dtype) >= len(dtypes) {
		return errs.Invalid(spec.Kind, "%d is no ringd_dtype_t", call.dtype)
	}
	spec.DType = dtypes[call.dtype]
	if spec.Kind.Reduces() {
		if call.op < 1 || int(call.op) >= len(ops) {
			return errs.Invalid(spec.Kind, "%d is no ringd_op_t", call.op)
		}
		spec.Op = ops[call.op]
	}
	members := len(c.Members())
	in, out := side{name: "input", start: call.in, count: call.count, gpu: gpu}, side{name: "output", start: call.out, count: call.count, gpu: gpu}
	in.shape, out.shape = shapes(spec.Kind, spec.Root == c.Rank())
	var inErr, outErr error
	if call.kind == C.CALL_ALL_TO_ALL_V {
		in.counts, in.count, inErr = readCounts(call.in_counts, members)
		out.counts, out.count, outErr = readCounts(call.out_counts, members)
		if inErr != nil || outErr != nil {
			return errors.Join(inErr, outErr)
		}
		if !listed {
			spec.InCounts, spec.OutCounts, in.shape, out.shape = in.counts, out.counts, single, single
		}
	}
	spec.In, spec.InPieces, inErr = in.read(spec, members, listed)
	if inErr != nil {
		return inErr
	}
	spec.Out, spec.OutPieces, outErr = out.read(spec, members, listed)
	return outErr
}

// shape says how many times a call's count a buffer holds: never, once, or once for each member.
type shape int

const (
	unused shape = iota
	single
	whole
)

func shapes(kind plan.Kind, isRoot bool) (in, out shape) {
	switch {
	case kind == plan.AllToAll:
		return whole, whole
	case kind == plan.AllGather, kind == plan.Gather && isRoot:
		return single, whole
	case kind == plan.ReduceScatter, kind == plan.Scatter && isRoot:
		return whole, single
	case kind == plan.Send, kind == plan.Gather, kind == plan.Reduce && !isRoot:
		return single, unused
	case kind == plan.Receive, kind == plan.Scatter:
		return unused, single
	}
	return single, single
}

// side is a call's input or output as the caller gave it.
type side struct {
	name  string
	start unsafe.Pointer
	shape shape
	count C.size_t
	// counts, if set, has each piece's.
	counts []int
	// gpu is nil for host memory.
	gpu *device.Call
}

// read returns the memory: as one buffer, or as a list of pieces.
func (s *side) read(spec *engine.Spec, members int, listed bool) (joined buffer.Buffer, pieces []buffer.Buffer, err error) {
	if !listed || s.shape != whole {
		joined, err = s.buffer(spec, s.start, s.count, [...]int{unused: 0, single: 1, whole: members}[s.shape])
		return joined, nil, err
	}
	if s.start == nil {
		return joined, nil, errs.Invalid(spec.Kind, "the %s's list is NULL", s.name)
	}
	pieces = make([]buffer.Buffer, members)
	for i, start := range unsafe.Slice((*unsafe.Pointer)(s.start), members) {
		count := s.count
		if s.counts != nil {
			count = C.size_t(s.counts[i])
		}
		pieces[i], err = s.buffer(spec, start, count, 1)
		if err != nil {
			return joined, nil, err
		}
	}
	return joined, pieces, nil
}

func readCounts(given *C.size_t, members int) (counts []int, total C.size_t, err error) {
	if given == nil {
		return nil, 0, missing("all-to-all", "a list of counts")
	}
	counts = make([]int, members)
	for i, count := range unsafe.Slice(given, members) {
		if count > maxBufferBytes-total {
			return nil, 0, errs.Invalid(plan.AllToAll, "the count for rank %d is %d, more than memory holds", i, count)
		}
		counts[i], total = int(count), total+count
	}
	return counts, total, nil
}

func (s *side) buffer(spec *engine.Spec, start unsafe.Pointer, count C.size_t, pieces int) (none buffer.Buffer, err error) {
	element := spec.DType.Size()
	switch {
	case count == 0 || pieces == 0:
		return none, nil
	case start == nil:
		return none, errs.Invalid(spec.Kind, "the %s is NULL", s.name)
	case uintptr(start)&uintptr(element-1) != 0:
		return none, errs.Invalid(spec.Kind, "the %s is not aligned for %v", s.name, spec.DType)
	case count > maxBufferBytes || int(count)*pieces > maxBufferBytes>>bits.TrailingZeros(uint(element)):
		return none, errs.Invalid(spec.Kind, "the count is %d, more than memory holds", count)
	case s.gpu != nil:
		return buffer.On(s.gpu, uintptr(start), int(count)*element*pieces), nil
	}
	return buffer.Host(unsafe.Slice((*byte)(start), int(count)*element*pieces)), nil
}
