//go:build cuda

package testdriver

/*
#include <cuda.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

// Gives up after about a minute, so that a failed test cannot hang a real GPU's stream.
static void wait_at_gate(void *gate) {
	for (int i = 0; i < 60000 && !__atomic_load_n((int *)gate, __ATOMIC_ACQUIRE); i++) usleep(1000);
}

static void open_gate(void *gate) { __atomic_store_n((int *)gate, 1, __ATOMIC_RELEASE); }

static CUresult stall(uintptr_t stream, void *gate) { return cuLaunchHostFunc((CUstream)stream, wait_at_gate, gate); }

static CUresult begin_capture(uintptr_t stream) {
	return cuStreamBeginCapture((CUstream)stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

static CUresult end_capture(uintptr_t stream) {
	CUgraph graph;
	CUresult result = cuStreamEndCapture((CUstream)stream, &graph);
	return result == CUDA_SUCCESS && graph ? cuGraphDestroy(graph) : result;
}
*/
import "C"

import (
	"errors"
	"runtime"
	"testing"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/ringd/ringd/internal/gpu"
)

// Trainer does on one GPU what a training program would, with either driver. A CUDA error fails
// the test, and whatever it makes is released when the test ends.
type Trainer struct {
	t       testing.TB
	context cu.CUContext
}

// NewTrainer starts the primary context of a GPU. It skips the test if there are too few GPUs.
func NewTrainer(t testing.TB, ordinal int) *Trainer {
	t.Helper()
	device := deviceAt(t, ordinal)
	context, err := device.RetainPrimaryCtx()
	must(t, err)
	t.Cleanup(func() { must(t, device.ReleasePrimaryCtx()) })
	return &Trainer{t, context}
}

// NewTrainerInOwnContext is NewTrainer for a program that calls cuCtxCreate.
func NewTrainerInOwnContext(t testing.TB, ordinal int) *Trainer {
	t.Helper()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	context, err := deviceAt(t, ordinal).MakeContext(cu.SchedAuto)
	must(t, err)
	_, err = cu.PopCurrentCtx()
	must(t, err)
	t.Cleanup(func() { must(t, context.Destroy()) })
	return &Trainer{t, context}
}

func deviceAt(t testing.TB, ordinal int) cu.Device {
	t.Helper()
	all, err := gpu.Devices()
	must(t, err)
	if ordinal >= len(all) {
		t.Skipf("needs %d GPUs, has %d", ordinal+1, len(all))
	}
	device, err := cu.GetDevice(ordinal)
	must(t, err)
	return device
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("trainer: %v", err)
	}
}

func check(result C.CUresult) error {
	if result != C.CUDA_SUCCESS {
		return gpu.Code(result)
	}
	return nil
}

// Do runs work with the trainer's context current.
func (tr *Trainer) Do(work func() error) {
	tr.t.Helper()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	must(tr.t, cu.PushCurrentCtx(tr.context))
	err := work()
	_, popErr := cu.PopCurrentCtx()
	must(tr.t, errors.Join(err, popErr))
}

// atEnd leaves alone a context that the test has ruined, where every release would fail.
func (tr *Trainer) atEnd(release func() error) {
	tr.t.Cleanup(func() {
		tr.Do(func() error {
			if cu.Synchronize() != nil {
				return nil
			}
			return release()
		})
	})
}

// Alloc returns device memory with undefined contents.
func (tr *Trainer) Alloc(size int) gpu.Ptr {
	tr.t.Helper()
	var p cu.DevicePtr
	tr.Do(func() (err error) { p, err = cu.MemAlloc(int64(size)); return err })
	tr.atEnd(func() error { return cu.MemFree(p) })
	return gpu.Ptr(p)
}

// AllocPooled is Alloc through cudaMallocAsync's pool, whose memory belongs to no context.
func (tr *Trainer) AllocPooled(size int) gpu.Ptr {
	tr.t.Helper()
	var p C.CUdeviceptr
	tr.Do(func() error {
		return errors.Join(check(C.cuMemAllocAsync(&p, C.size_t(size), nil)), cu.NoStream.Synchronize())
	})
	tr.atEnd(func() error { return cu.MemFree(cu.DevicePtr(p)) })
	return gpu.Ptr(p)
}

// Tensor returns device memory that holds data.
func (tr *Trainer) Tensor(data []byte) gpu.Ptr {
	tr.t.Helper()
	p := tr.Alloc(len(data))
	tr.Write(p, data)
	return p
}

// Write copies data to the GPU on the default stream, and waits for it.
func (tr *Trainer) Write(p gpu.Ptr, data []byte) {
	tr.t.Helper()
	tr.Do(func() error {
		// From pageable memory, the copy returns before the data has arrived.
		return errors.Join(cu.MemcpyHtoD(cu.DevicePtr(p), unsafe.Pointer(&data[0]), int64(len(data))), cu.NoStream.Synchronize())
	})
}

// Read copies from the GPU on the default stream, which waits for no stream from NewStream or package gpu.
func (tr *Trainer) Read(p gpu.Ptr, size int) []byte {
	tr.t.Helper()
	data := make([]byte, size)
	tr.Do(func() error { return cu.MemcpyDtoH(unsafe.Pointer(&data[0]), cu.DevicePtr(p), int64(size)) })
	return data
}

func streamOf(raw gpu.Stream) cu.Stream { return *(*cu.Stream)(unsafe.Pointer(&raw)) }

// NewStream returns a non-blocking stream, like PyTorch's.
func (tr *Trainer) NewStream() gpu.Stream { return tr.newStream(cu.NonBlocking) }

// NewBlockingStream returns one that the default stream waits for.
func (tr *Trainer) NewBlockingStream() gpu.Stream { return tr.newStream(cu.DefaultStream) }

func (tr *Trainer) newStream(flags cu.StreamFlags) gpu.Stream {
	tr.t.Helper()
	var stream cu.Stream
	tr.Do(func() (err error) { stream, err = cu.MakeStream(flags); return err })
	tr.atEnd(stream.Destroy)
	return *(*gpu.Stream)(unsafe.Pointer(&stream))
}

// Fill queues the setting of size bytes to value.
func (tr *Trainer) Fill(stream gpu.Stream, p gpu.Ptr, size int, value byte) {
	tr.t.Helper()
	tr.Do(func() error { return cu.MemsetD8Async(cu.DevicePtr(p), value, int64(size), streamOf(stream)) })
}

// Copy queues a copy within the GPU.
func (tr *Trainer) Copy(stream gpu.Stream, dst, src gpu.Ptr, size int) {
	tr.t.Helper()
	tr.Do(func() error {
		return cu.MemcpyDtoDAsync(cu.DevicePtr(dst), cu.DevicePtr(src), int64(size), streamOf(stream))
	})
}

// Wait returns when the stream has run dry.
func (tr *Trainer) Wait(stream gpu.Stream) {
	tr.t.Helper()
	tr.Do(streamOf(stream).Synchronize)
}

// Stall holds up the stream, like a long kernel, until resume or the end of the test.
func (tr *Trainer) Stall(stream gpu.Stream) (resume func()) {
	tr.t.Helper()
	gate := C.calloc(1, C.sizeof_int) // never freed: the stream reads it at a time of its own
	tr.Do(func() error { return check(C.stall(C.uintptr_t(stream), gate)) })
	resume = func() { C.open_gate(gate) }
	tr.t.Cleanup(resume)
	return resume
}

// Capture runs during while the stream is recording a CUDA graph, in the global mode that PyTorch uses.
func (tr *Trainer) Capture(stream gpu.Stream, during func()) {
	tr.t.Helper()
	tr.Do(func() error {
		if err := check(C.begin_capture(C.uintptr_t(stream))); err != nil {
			return err
		}
		during()
		return check(C.end_capture(C.uintptr_t(stream)))
	})
}
