//go:build cuda

package gpu_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/gpu"
	"github.com/ringd/ringd/internal/gpu/kernels"
	"github.com/ringd/ringd/internal/gpu/testdriver"
)

const outOfMemory = 2

var sumFloat32 = kernels.Step{A: kernel.Float32, B: kernel.Float32, Out: kernel.Float32, Op: kernel.Sum}

func resources(t *testing.T) (counts [6]int) {
	for i, name := range []string{"retains", "streams", "events", "allocations", "pinned", "modules"} {
		counts[i] = testdriver.Count(t, name)
	}
	return counts
}

// useEverything stops at the first error, and closes the Device either way.
func useEverything(t *testing.T, tensor gpu.Ptr) (err error) {
	d, err := openAt(tensor, 64)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, d.Close(limited(t, patience))) }()
	host := sharedWindow(t, 64)
	var staging gpu.Ptr
	var fence *gpu.Fence
	for _, step := range []func() error{
		d.LoadKernels,
		func() error { return d.Pin(host) },
		func() (err error) { staging, err = d.Alloc(64); return err },
		func() (err error) { _, err = d.Export(staging); return err },
		func() (err error) { fence, err = d.Place().Follow(0); return err },
		func() error { fence.Discard(); return nil },
		func() error { return d.Store(staging, host) },
		func() error { return d.Drain(limited(t, patience)) },
		func() error { return d.Fold(sumFloat32, staging, staging, tensor, 16) },
		func() error { return d.Copy(tensor, staging, 64) },
		func() error { return d.Load(host, tensor) },
		func() error { return d.Drain(limited(t, patience)) },
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func TestEachDriverErrorNamesTheGPUAndLeaksNothing(t *testing.T) {
	testdriver.SkipIfReal(t)
	tensor := testdriver.NewTrainer(t, 2).Alloc(64)
	before := resources(t)
	for _, call := range []struct {
		function string
		skip     int
	}{
		{"cuDevicePrimaryCtxRetain", 0}, {"cuCtxPushCurrent", 0}, {"cuStreamCreateWithPriority", 2},
		{"cuModuleLoadData", 0}, {"cuModuleGetFunction", 3}, {"cuMemHostRegister", 0}, {"cuMemAlloc", 0},
		{"cuIpcGetMemHandle", 0}, {"cuStreamIsCapturing", 0}, {"cuEventCreate", 0}, {"cuEventCreate", 1},
		{"cuEventRecord", 0}, {"cuEventRecord", 2},
		{"cuMemcpyHtoDAsync", 0}, {"cuLaunchKernel", 0}, {"cuMemcpyDtoDAsync", 0}, {"cuMemcpyDtoHAsync", 0},
		{"cuEventQuery", 0},
	} {
		testdriver.Fail(t, call.function, call.skip, outOfMemory)
		err := useEverything(t, tensor)
		wantError(t, err, "GPU 2 (Test GPU, "+testdriver.GPULabel(2)[4:]+"): cannot ", "CUDA_ERROR_OUT_OF_MEMORY")
		if !errors.Is(err, gpu.Code(outOfMemory)) {
			t.Errorf("%v: the code is lost in %v", call, err)
		}
		if after := resources(t); after != before {
			t.Fatalf("%v: resources went from %v to %v", call, before, after)
		}
	}
	must(t, useEverything(t, tensor))
	if after := resources(t); after != before {
		t.Errorf("resources went from %v to %v", before, after)
	}
}

func TestFaultInAKernelEndsEveryWait(t *testing.T) {
	inFreshProcess(t, func() {
		tensor := testdriver.NewTrainer(t, 0).Alloc(64)
		d, err := openAt(tensor, 64)
		must(t, err)
		must(t, d.LoadKernels())
		const unmapped = 1 << 12
		must(t, d.Fold(sumFloat32, tensor, tensor, unmapped, 16))
		wantError(t, d.Drain(limited(t, patience)), d.Info().UUID.String(), "CUDA_ERROR_ILLEGAL_ADDRESS")
		wantError(t, d.Close(limited(t, patience)), "CUDA_ERROR_ILLEGAL_ADDRESS")
		must(t, d.Close(limited(t, patience)))
	})
}

func TestCloseGivesUpOnAHungGPU(t *testing.T) {
	trainer, d := start(t)
	tensor, window := trainer.Tensor(noise(1, 64)), pinnedWindow(t, d, 64)
	thaw := testdriver.Freeze(t)
	must(t, d.Load(window, tensor))
	if err := d.Close(limited(t, 10*time.Millisecond)); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("got %v", err)
	}
	if testdriver.Count(t, "pinned") != 1 {
		t.Error("the window was unpinned under a queued copy")
	}
	thaw()
	must(t, d.Close(limited(t, patience)))
	wantBytes(t, "load", window, noise(1, 64))
	wantError(t, d.Load(window, tensor), "closed")
}

func TestBadArgumentsLeaveTheContextAlive(t *testing.T) {
	trainer, d := start(t)
	p := trainer.Alloc(4096)
	wantError(t, d.Fold(sumFloat32, p, p, p, 1), "not loaded")
	must(t, d.LoadKernels())
	widen := kernels.Step{A: kernel.Float16, Out: kernel.Float32, Op: kernel.Sum}
	wantError(t, d.Fold(sumFloat32, p, p+1026, p, 4), "cannot hold a float32")
	wantError(t, d.Fold(sumFloat32, p, p, 0, 4), "cannot hold a float32")
	wantError(t, d.Fold(sumFloat32, p, p+4, p, 4), "overlaps")
	wantError(t, d.Fold(widen, p, p, 0, 4), "overlaps")
	wantError(t, d.Fold(widen, p, p+64, p+128, 4), "has no type")
	wantError(t, d.Fold(sumFloat32, p, p, p, -1), "count")
	wantError(t, d.Fold(kernels.Step{}, p, p, p, 1), "unknown element type")
	wantError(t, d.Copy(p, p+4, 8), "overlaps")
	wantError(t, d.Copy(p, p+64, -1), "size")
	wantError(t, d.Free(p), "Alloc")
	wantError(t, d.Release(p), "Import")
	_, err := d.Export(p)
	wantError(t, err, "Alloc")
	_, err = d.Alloc(0)
	wantError(t, err, "size")
	_, err = d.Alloc(1 << 40)
	wantError(t, err, "OUT_OF_MEMORY")
	must(t, d.Fold(sumFloat32, 0, 0, 0, 0))
	drain(t, d)
}
