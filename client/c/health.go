package main

// #include "bridge.h"
import "C"

import (
	"encoding/json"
	"unsafe"

	"github.com/ringd/ringd/client/internal/comm"
	"github.com/ringd/ringd/client/internal/watch"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

// These serve the Python package, where it looks for what raises no error.

//export goNote
func goNote(handle C.uintptr_t, text *C.char) C.ringd_status_t {
	return withComm(handle, func(c *comm.Comm) error {
		var said struct {
			wire.Note
			IsScaled  bool  `json:"is_scaled"`
			HasHarmed *bool `json:"has_harmed"`
		}
		err := json.Unmarshal([]byte(C.GoString(text)), &said)
		switch {
		case err != nil:
		case said.IsScaled:
			c.ExpectOverflows()
		case said.HasHarmed != nil:
			c.JudgeOverflow(*said.HasHarmed)
		default:
			c.Note(&said.Note)
		}
		return err
	})
}

// goStepped is in progress while a sum waits to be judged.
//
//export goStepped
func goStepped(handle C.uintptr_t) C.ringd_status_t {
	return withComm(handle, func(c *comm.Comm) error {
		if c.Stepped() {
			return errInProgress
		}
		return nil
	})
}

//export goLookAtSum
func goLookAtSum(call *C.struct_call, bytes C.size_t) C.ringd_status_t {
	return withOrder(call.comm, nil, func(order *watch.Order, _ callOptions) error {
		spec, err := readWatched(call, order.Size())
		if err == nil && kernel.SeemsNotFinite(spec.DType, unsafe.Slice((*byte)(call.in), bytes)) {
			order.NotFinite(plan.Signature{Kind: spec.Kind, DType: spec.DType, Op: spec.Op, Count: spec.Count, Root: int32(spec.Root)})
		}
		return err
	})
}
