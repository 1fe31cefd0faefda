//go:build cuda

package gpu_test

import (
	"errors"
	"runtime"
	"slices"
	"testing"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/ringd/ringd/internal/gpu"
	"github.com/ringd/ringd/internal/gpu/testdriver"
)

func TestVisibleDevicesAreNamedByUUID(t *testing.T) {
	testdriver.SkipIfReal(t)
	whole, mig := testdriver.GPULabel, testdriver.MIGLabel
	for visible, want := range map[string][]string{
		"1,3":                     {whole(1), whole(3)},
		"2,-1,0":                  {whole(2)},
		whole(3) + "," + whole(0): {whole(3), whole(0)},
		mig(2):                    {mig(2)},
	} {
		t.Run(visible, func(t *testing.T) {
			inFreshProcess(t, func() {
				all, err := gpu.Devices()
				must(t, err)
				if !slices.EqualFunc(all, want, func(got gpu.Info, label string) bool { return got.UUID.String() == label[4:] }) {
					t.Fatalf("got %v, want %v", all, want)
				}
				last := len(all) - 1
				if got := open(t, testdriver.NewTrainer(t, last)).Info(); got != all[last] || got.Ordinal != last {
					t.Errorf("a tensor on ordinal %d is said to be on %v", last, got)
				}
			}, "CUDA_VISIBLE_DEVICES="+visible)
		})
	}
}

func TestSurveyListsTheSameGPUsWithTheirPeers(t *testing.T) {
	testdriver.SkipIfReal(t)
	for noPeer, want := range map[string]int{"0": 1, "1": 0} {
		t.Run(noPeer, func(t *testing.T) {
			inFreshProcess(t, func() {
				surveyed, err := gpu.Survey()
				must(t, err)
				all, err := gpu.Devices()
				must(t, err)
				if len(all) != 2 || !slices.EqualFunc(surveyed, all, func(s gpu.Surveyed, info gpu.Info) bool { return s.Info == info && len(s.Peers) == want }) {
					t.Errorf("surveyed %+v, and listed %v", surveyed, all)
				}
			}, "CUDA_VISIBLE_DEVICES=1,3", "TESTCUDA_NO_PEER="+noPeer)
		})
	}
}

func TestNoVisibleDeviceIsAClearError(t *testing.T) {
	for name, visible := range map[string]string{"empty": "", "negative": "-1"} {
		t.Run(name, func(t *testing.T) {
			inFreshProcess(t, func() {
				_, listErr := gpu.Devices()
				_, openErr := openAt(1<<40, 8)
				for _, err := range []error{listErr, openErr} {
					wantError(t, err, "no device", "CUDA_VISIBLE_DEVICES")
					if !errors.Is(err, gpu.ErrUnavailable) {
						t.Errorf("%v is not ErrUnavailable", err)
					}
				}
			}, "CUDA_VISIBLE_DEVICES="+visible)
		})
	}
}

func TestBrokenDriverIsAClearError(t *testing.T) {
	testdriver.SkipIfReal(t)
	inFreshProcess(t, func() {
		_, err := gpu.Devices()
		wantError(t, err, "no usable GPU", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "nvidia-smi")
	}, "TESTCUDA_FAIL=cuInit:0:803")
}

func TestDriverStartsOnFirstUse(t *testing.T) {
	inFreshProcess(t, func() {
		before := testdriver.Count(t, "inits")
		_, err := gpu.Devices()
		must(t, err)
		if after := testdriver.Count(t, "inits"); before != 0 || after != 1 {
			t.Errorf("cuInit ran %d times at start-up, and %d after first use", before, after)
		}
	})
}

func activeGPUs(t *testing.T) (ordinals []int) {
	all, err := gpu.Devices()
	must(t, err)
	for _, info := range all {
		_, active, err := cu.Device(info.Ordinal).PrimaryCtxState()
		must(t, err)
		if active != 0 {
			ordinals = append(ordinals, info.Ordinal)
		}
	}
	return ordinals
}

func TestOnlyTheTrainersContextIsUsed(t *testing.T) {
	for _, kind := range []string{"primary", "own"} {
		for _, memory := range []string{"plain", "pooled"} {
			t.Run(kind+"-"+memory, func(t *testing.T) {
				inFreshProcess(t, func() { checkContextUse(t, kind == "primary", memory == "pooled") }, "TESTCUDA_EXCLUSIVE="+t.TempDir())
			})
		}
	}
}

func checkContextUse(t *testing.T, primary, pooled bool) {
	all, err := gpu.Devices()
	must(t, err)
	if active := activeGPUs(t); active != nil {
		t.Fatalf("listing the GPUs started %v", active)
	}
	last := len(all) - 1
	newTrainer, wantActive := testdriver.NewTrainerInOwnContext, []int(nil)
	if primary {
		newTrainer, wantActive = testdriver.NewTrainer, []int{last}
	}
	trainer := newTrainer(t, last)
	tensor := trainer.Alloc(64)
	if pooled {
		tensor = trainer.AllocPooled(64)
	}
	trainer.Write(tensor, noise(1, 64))

	var d *gpu.Device
	if pooled && !primary { // only the calling thread can tell which context is meant
		trainer.Do(func() (err error) { d, err = openAt(tensor, 64); return err })
	} else {
		d, err = openAt(tensor, 64)
		must(t, err)
	}
	window := pinnedWindow(t, d, 64)
	must(t, d.Load(window, tensor))
	drain(t, d)
	wantBytes(t, "load", window, noise(1, 64))
	if place, err := gpu.Locate(trainer.Alloc(8), 8); err != nil || place != d.Place() {
		t.Errorf("another tensor of the trainer is at %v (%v), not %v", place, err, d.Place())
	}
	if active := activeGPUs(t); !slices.Equal(active, wantActive) {
		t.Errorf("primary contexts are active on %v, want %v", active, wantActive)
	}
	if !testdriver.Real() && testdriver.Count(t, "contexts") != 1 {
		t.Errorf("%d contexts were created", testdriver.Count(t, "contexts"))
	}
	must(t, d.Close(limited(t, patience)))
}

func TestLocateRefusesWhatIsNotATensor(t *testing.T) {
	trainer, d := start(t)
	tensor := trainer.Alloc(4096)
	address := func(host []byte) gpu.Ptr { return gpu.Ptr(unsafe.Pointer(&host[0])) }
	for _, bad := range []struct {
		p    gpu.Ptr
		size int
		want string
	}{
		{0, 8, "not GPU memory"},
		{address(sharedWindow(t, 4096)), 8, "not GPU memory"},
		{address(pinnedWindow(t, d, 4096)), 8, "not GPU memory"},
		{tensor, 0, "not a range"},
		{tensor, -1, "not a range"},
		{^gpu.Ptr(0), 8, "not a range"},
		{tensor, 1 << 50, "past the end"},
	} {
		_, err := gpu.Locate(bad.p, bad.size)
		wantError(t, err, bad.want)
	}
	_, err := gpu.Locate(tensor+4095, 1)
	must(t, err)
}

func TestThreadKeepsItsContext(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	trainer, other := testdriver.NewTrainer(t, 0), testdriver.NewTrainerInOwnContext(t, 0)
	tensor := trainer.AllocPooled(64)
	work := func() error {
		before, err := cu.CurrentContext()
		must(t, err)
		d, err := openAt(tensor, 64)
		must(t, err)
		must(t, d.Load(pinnedWindow(t, d, 64), tensor))
		wantError(t, d.Pin(nil), "starts on a page")
		must(t, d.Close(limited(t, patience)))
		after, err := cu.CurrentContext()
		if after != before {
			t.Errorf("the current context went from %v to %v", before, after)
		}
		return err
	}
	must(t, work())
	other.Do(work)
}
