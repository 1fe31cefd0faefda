package main

// #include "bridge.h"
import "C"

import (
	"unsafe"

	"github.com/ringd/ringd/client/internal/comm"
	"github.com/ringd/ringd/client/internal/errs"
)

type sharedBuffer struct {
	owner  *comm.Comm
	memory []byte
}

// sharedBuffers is keyed by address.
var sharedBuffers = newTable[sharedBuffer]("shared buffer")

//export goAlloc
func goAlloc(handle C.uintptr_t, bytes C.size_t, out *C.uintptr_t) C.ringd_status_t {
	return withComm(handle, func(c *comm.Comm) error {
		if out == nil {
			return missing("alloc", "the place for the address")
		}
		*out = 0
		if bytes > maxBufferBytes {
			return errs.Invalid("alloc", "cannot allocate %d bytes", bytes)
		}
		memory, err := c.Alloc(int(bytes))
		if len(memory) > 0 {
			address := uintptr(unsafe.Pointer(&memory[0]))
			sharedBuffers.put(address, sharedBuffer{c, memory})
			*out = C.uintptr_t(address)
		}
		return err
	})
}

//export goFree
func goFree(address C.uintptr_t) C.ringd_status_t {
	return guard(func() error {
		if address == 0 {
			return nil
		}
		buffer, err := sharedBuffers.remove(uintptr(address))
		if err != nil {
			return err
		}
		return buffer.owner.Free(buffer.memory)
	})
}
