//go:build cuda

package gpu

// The driver calls that cu lacks, or makes only with an allocation.

/*
#include <cuda.h>
#include <stdint.h>

typedef struct { CUresult result; int ordinal; uintptr_t context; } pointer_facts;

static pointer_facts find_pointer(CUdeviceptr p) {
	CUcontext context = NULL;
	unsigned int type = 0, managed = 0;
	int ordinal = -1;
	CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
		CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
	void *answers[] = {&context, &type, &managed, &ordinal};
	CUresult result = cuPointerGetAttributes(4, asked, answers, p);
	return (pointer_facts){result, type == CU_MEMORYTYPE_DEVICE || managed ? ordinal : -1, (uintptr_t)context};
}

static CUresult pop_context(void) {
	CUcontext popped;
	return cuCtxPopCurrent(&popped);
}

// Without a driver that knows captures there is none to break.
static CUstreamCaptureMode exchange_capture_mode(CUstreamCaptureMode mode) {
	cuThreadExchangeStreamCaptureMode(&mode);
	return mode;
}

static CUresult query_event(uintptr_t event) { return cuEventQuery((CUevent)event); }

static CUresult check_not_capturing(uintptr_t stream) {
	CUstreamCaptureStatus status;
	CUresult result = cuStreamIsCapturing((CUstream)stream, &status);
	// The default stream has no state of its own while a stream that it waits for is capturing.
	if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || (result == CUDA_SUCCESS && status != CU_STREAM_CAPTURE_STATUS_NONE)) {
		return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
	}
	return result;
}

// These two names are macros, which cgo cannot always call.
static CUresult register_host(void *p, size_t size) {
	return cuMemHostRegister(p, size, CU_MEMHOSTREGISTER_PORTABLE);
}

static CUresult open_ipc(CUdeviceptr *p, CUipcMemHandle handle) {
	return cuIpcOpenMemHandle(p, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
}
*/
import "C"

import (
	"fmt"
	"reflect"
	"unsafe"

	"gorgonia.org/cu"
)

func check(result C.CUresult) error {
	if result == C.CUDA_SUCCESS {
		return nil
	}
	return Code(result)
}

// explain turns cu's unexported error type, which knows only the older codes, into a Code.
func explain(err error) error {
	if value := reflect.ValueOf(err); err != nil && value.Type() == reflect.TypeOf(cu.Success) {
		return Code(value.Int())
	}
	return err
}

// failure names the GPU in err, unless err is nil.
func failure(gpu Info, action string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: cannot %s: %w", gpu, action, explain(err))
}

// handle lists cu's types that wrap one driver handle and give no access to it.
type handle interface {
	cu.CUContext | cu.Stream | cu.Event
}

// This stops compiling if one of them grows.
var _ [3 * unsafe.Sizeof(uintptr(0))]byte = [unsafe.Sizeof(cu.CUContext{}) + unsafe.Sizeof(cu.Stream{}) + unsafe.Sizeof(cu.Event{})]byte{}

func wrap[H handle](raw uintptr) H { return *(*H)(unsafe.Pointer(&raw)) }

func unwrap[H handle](h H) uintptr { return *(*uintptr)(unsafe.Pointer(&h)) }

// pointerPlace gives a negative ordinal for anything but device or managed memory.
func pointerPlace(p Ptr) (Place, error) {
	facts := C.find_pointer(C.CUdeviceptr(p))
	return Place{int(facts.ordinal), wrap[cu.CUContext](uintptr(facts.context))}, check(facts.result)
}

func popContext() error { return check(C.pop_context()) }

// spareCaptures keeps this thread's calls from breaking a graph that any thread is capturing, until restoreCaptures.
func spareCaptures() C.CUstreamCaptureMode {
	return C.exchange_capture_mode(C.CU_STREAM_CAPTURE_MODE_RELAXED)
}

func restoreCaptures(mode C.CUstreamCaptureMode) { C.exchange_capture_mode(mode) }

func eventPassed(event cu.Event) (bool, error) {
	result := C.query_event(C.uintptr_t(unwrap(event)))
	if result == C.CUDA_ERROR_NOT_READY {
		return false, nil
	}
	return result == C.CUDA_SUCCESS, check(result)
}

// callerStream refuses a stream that is recording a graph: an event of ours would draw the side streams in.
func callerStream(raw Stream) (cu.Stream, error) {
	result := C.check_not_capturing(C.uintptr_t(raw))
	if result == C.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED {
		return cu.Stream{}, fmt.Errorf("%w: it is capturing a CUDA graph, which a collective cannot be part of. Call it outside the capture", ErrBadStream)
	}
	return wrap[cu.Stream](uintptr(raw)), check(result)
}

func registerHost(host []byte) error {
	return check(C.register_host(unsafe.Pointer(&host[0]), C.size_t(len(host))))
}

func unregisterHost(host []byte) error { return check(C.cuMemHostUnregister(unsafe.Pointer(&host[0]))) }

type ipcHandle = [C.CU_IPC_HANDLE_SIZE]byte

func exportMemory(p Ptr) (ipcHandle, error) {
	var raw ipcHandle
	err := check(C.cuIpcGetMemHandle((*C.CUipcMemHandle)(unsafe.Pointer(&raw)), C.CUdeviceptr(p)))
	return raw, err
}

func importMemory(raw ipcHandle) (Ptr, error) {
	var p C.CUdeviceptr
	err := check(C.open_ipc(&p, *(*C.CUipcMemHandle)(unsafe.Pointer(&raw))))
	return Ptr(p), err
}

func releaseImport(p Ptr) error { return check(C.cuIpcCloseMemHandle(C.CUdeviceptr(p))) }
