//go:build cuda

package gpu_test

import (
	"fmt"
	"testing"

	"github.com/ringd/ringd/internal/gpu"
	"github.com/ringd/ringd/internal/gpu/testdriver"
)

func invert(data []byte) []byte {
	for i := range data {
		data[i] = ^data[i]
	}
	return data
}

// invertThroughWindow is a staged collective in miniature: chunks go round a few slots, and the
// host works on one while others are in flight.
func invertThroughWindow(t *testing.T, d *gpu.Device, window []byte, slots int, tensor gpu.Ptr, size int) {
	chunkSize := len(window) / slots
	chunks := (size + chunkSize - 1) / chunkSize
	slotOf := func(chunk int) []byte { return window[chunk%slots*chunkSize:][:min(chunkSize, size-chunk*chunkSize)] }
	tickets := make([]gpu.Ticket, slots)
	loaded, stored := 0, 0
	eventually(t, "the last chunk", func() bool {
		if loaded < min(chunks, stored+slots) && reached(t, d, tickets[loaded%slots]) {
			must(t, d.Load(slotOf(loaded), tensor+gpu.Ptr(loaded*chunkSize)))
			tickets[loaded%slots] = mark(t, d)
			loaded++
		}
		if stored < loaded && reached(t, d, tickets[stored%slots]) {
			must(t, d.Store(tensor+gpu.Ptr(stored*chunkSize), invert(slotOf(stored))))
			tickets[stored%slots] = mark(t, d)
			stored++
		}
		return stored == chunks
	})
	await(t, d, mark(t, d))
}

func TestChunksFlowWithoutBlocking(t *testing.T) {
	const size = 4<<20 + 13
	trainer, d := start(t)
	tensor, window := trainer.Tensor(noise(1, size)), pinnedWindow(t, d, 256<<10)
	waits := func() int {
		if testdriver.Real() {
			return 0
		}
		return testdriver.Count(t, "syncs") + testdriver.Count(t, "blocking")
	}
	before := waits()
	invertThroughWindow(t, d, window, 4, tensor, size)
	if extra := waits() - before; extra != 0 {
		t.Errorf("the driver blocked %d times", extra)
	}
	wantBytes(t, "tensor", trainer.Read(tensor, size), invert(noise(1, size)))
	if !testdriver.Real() && testdriver.Count(t, "events") > 8 {
		t.Errorf("4 slots took %d events", testdriver.Count(t, "events"))
	}
}

func TestGoroutinesShareADevice(t *testing.T) {
	const size = 200_000
	trainer, d := start(t)
	for seed := range byte(4) {
		tensor, window := trainer.Tensor(noise(seed, size)), pinnedWindow(t, d, 16<<10)
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			invertThroughWindow(t, d, window, 2, tensor, size)
			wantBytes(t, "tensor", trainer.Read(tensor, size), invert(noise(seed, size)))
		})
	}
}

func TestChunkAllocatesNothing(t *testing.T) {
	trainer, d := start(t)
	tensor, window := trainer.Alloc(8192), pinnedWindow(t, d, 8192)
	allocations := testing.AllocsPerRun(50, func() {
		must(t, d.Load(window[:4096], tensor))
		must(t, d.Store(tensor+4096, window[4096:]))
		for ticket := mark(t, d); !reached(t, d, ticket); {
		}
	})
	if allocations != 0 {
		t.Errorf("%v allocations per chunk", allocations)
	}
}

func TestOnlyWholeMappingsArePinned(t *testing.T) {
	_, d := start(t)
	window := sharedWindow(t, 8192)
	wantError(t, d.Pin(window[1:]), "GPU 0", "starts on a page")
	wantError(t, d.Pin(nil), "starts on a page")
	must(t, d.Pin(window[:4096]))
	wantError(t, d.Pin(window), "ALREADY_REGISTERED")
}

func TestCopiesTakeMemoryThatIsNotPinned(t *testing.T) {
	trainer, d := start(t)
	tensor, loaded := trainer.Alloc(8192), make([]byte, 8192)
	must(t, d.Store(tensor, noise(1, 8192)))
	drain(t, d)
	must(t, d.Load(loaded, tensor))
	drain(t, d)
	wantBytes(t, "load", loaded, noise(1, 8192))
	must(t, d.Load(nil, 0))
	must(t, d.Store(0, nil))
}

func TestPinOutlivesAnotherDevicesPin(t *testing.T) {
	trainer, first := start(t)
	second := open(t, trainer)
	tensor, window := trainer.Tensor(noise(1, 4096)), pinnedWindow(t, first, 4096)
	must(t, second.Pin(window))
	must(t, first.Close(limited(t, patience)))
	if !testdriver.Real() && testdriver.Count(t, "pinned") != 1 {
		t.Error("the range was unpinned under its other user")
	}
	must(t, second.Load(window, tensor))
	drain(t, second)
	wantBytes(t, "window", window, noise(1, 4096))
}
