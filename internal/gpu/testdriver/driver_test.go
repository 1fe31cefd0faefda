//go:build cuda

package testdriver

import (
	"errors"
	"os"
	"runtime/debug"
	"testing"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/ringd/ringd/internal/gpu"
)

// Other tests mean something only as long as this driver is strict.

func TestMain(m *testing.M) { os.Exit(Main(m)) }

func TestHostCannotTouchDeviceMemory(t *testing.T) {
	SkipIfReal(t)
	tensor := NewTrainer(t, 0).Alloc(64)
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if fault, ok := recover().(interface{ Addr() uintptr }); !ok || fault.Addr() != uintptr(tensor) {
			t.Errorf("reading device memory gave the fault %v", fault)
		}
	}()
	t.Log(**(**byte)(unsafe.Pointer(&tensor)))
}

func TestUnsynchronisedReadIsStale(t *testing.T) {
	trainer := NewTrainer(t, 0)
	SkipIfReal(t)
	tensor, stream := trainer.Tensor([]byte{1}), trainer.NewStream()
	resume := trainer.Stall(stream)
	trainer.Fill(stream, tensor, 1, 2)
	early := trainer.Read(tensor, 1)[0]
	resume()
	trainer.Wait(stream)
	if late := trainer.Read(tensor, 1)[0]; early != 1 || late != 2 {
		t.Errorf("read %d before the stream ran and %d after", early, late)
	}
}

func TestExclusiveModeAllowsOneContext(t *testing.T) {
	SkipIfReal(t)
	t.Setenv("TESTCUDA_EXCLUSIVE", t.TempDir())
	NewTrainer(t, 1)
	const deviceUnavailable = "UnknownErrorCode:46"
	if _, err := cu.Device(1).MakeContext(cu.SchedAuto); err == nil || err.Error() != deviceUnavailable {
		t.Errorf("a second context gave %v", err)
	}
}

func TestWaitsAreCounted(t *testing.T) {
	trainer := NewTrainer(t, 0)
	tensor, pageable := trainer.Alloc(8), make([]byte, 8)
	syncs, blocking := Count(t, "syncs"), Count(t, "blocking")
	trainer.Do(cu.Synchronize)
	trainer.Do(func() error {
		return cu.MemcpyDtoHAsync(unsafe.Pointer(&pageable[0]), cu.DevicePtr(tensor), 8, cu.NoStream)
	})
	syncs, blocking = Count(t, "syncs")-syncs, Count(t, "blocking")-blocking
	if syncs != 1 || blocking != 1 {
		t.Errorf("counted %d device-wide and %d other waits, want 1 and 1", syncs, blocking)
	}
}

func TestFailedWorkRuinsTheContext(t *testing.T) {
	const uncorrectable = 214
	trainer := NewTrainer(t, 0)
	tensor := trainer.Alloc(8)
	Fail(t, "work", 0, uncorrectable)
	trainer.Fill(0, tensor, 8, 1)
	trainer.Do(func() error {
		if err := cu.Synchronize(); err != cu.EccUncorrectable {
			t.Errorf("the wait gave %v", err)
		}
		return nil
	})
	place, err := gpu.Locate(tensor, 8)
	if err == nil {
		_, err = place.Open()
	}
	if !errors.Is(err, gpu.Code(uncorrectable)) {
		t.Errorf("a later call gave %v", err)
	}
}
