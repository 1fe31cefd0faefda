//go:build cuda

package gpu_test

import (
	"testing"
	"time"

	"github.com/ringd/ringd/internal/gpu"
	"github.com/ringd/ringd/internal/gpu/testdriver"
)

// settle gives work that wrongly runs early the time to do so.
func settle() { time.Sleep(20 * time.Millisecond) }

func submit(t *testing.T, d *gpu.Device, stream gpu.Stream) gpu.Fence {
	t.Helper()
	fence, err := d.Submit(stream)
	must(t, err)
	return fence
}

func TestWorkFollowsTheCallersStream(t *testing.T) {
	const size = 4096
	for _, name := range []string{"default", "side"} {
		t.Run(name, func(t *testing.T) {
			trainer, d := start(t)
			input, output, copied := trainer.Tensor(filled(1, size)), trainer.Alloc(size), trainer.Alloc(size)
			loaded, stored := pinnedWindow(t, d, size), pinnedWindow(t, d, size)
			copy(stored, filled(3, size))
			var stream gpu.Stream
			if name == "side" {
				stream = trainer.NewStream()
			}
			resume := trainer.Stall(stream)
			trainer.Fill(stream, input, size, 2)
			trainer.Fill(stream, output, size, 9)

			must(t, d.After(submit(t, d, stream)))
			fenced := mark(t, d)
			must(t, d.Load(loaded, input))
			must(t, d.Store(output, stored))
			must(t, d.Copy(copied, input, size))
			settle()
			if reached(t, d, fenced) {
				t.Error("a ticket overtook the caller's stream")
			}
			resume()
			drain(t, d)
			trainer.Wait(stream)
			wantBytes(t, "load", loaded, filled(2, size))
			wantBytes(t, "store", trainer.Read(output, size), filled(3, size))
			wantBytes(t, "copy", trainer.Read(copied, size), filled(2, size))
		})
	}
}

func TestOnlyWorkBeforeSubmitIsAwaited(t *testing.T) {
	trainer, d := start(t)
	tensor, window := trainer.Tensor(noise(1, 64)), pinnedWindow(t, d, 64)
	first := submit(t, d, 0)
	trainer.Stall(0)
	second := submit(t, d, 0)

	must(t, d.After(first))
	must(t, d.Load(window, tensor))
	must(t, d.Drain(limited(t, 10*time.Second)))
	wantBytes(t, "load", window, noise(1, 64))

	d.Discard(second)
	wantError(t, d.After(first), "spent")
	wantError(t, d.After(second), "spent")
}

func TestTicketsAreReachedInOrder(t *testing.T) {
	trainer, d := start(t)
	tensor, window := trainer.Alloc(64), pinnedWindow(t, d, 64)
	must(t, d.Load(window, tensor))
	early := mark(t, d)
	resume := trainer.Stall(0)
	must(t, d.After(submit(t, d, 0)))
	late, idle := mark(t, d), mark(t, d)
	await(t, d, early)
	if !reached(t, d, 0) || !reached(t, d, early) || reached(t, d, late) || reached(t, d, idle) {
		t.Error("only the tickets before the stall should be reached")
	}
	resume()
	await(t, d, idle)
	if !reached(t, d, late) {
		t.Error("an earlier ticket is not reached")
	}
	_, err := d.Reached(idle + 1)
	wantError(t, err, "not issued")
}

// The store is last in a long queue, so whatever fails to wait for it sees the old bytes.
func TestJoinAndBeforeOrderStreams(t *testing.T) {
	const size = 1 << 20
	trainer, d := start(t)
	tensor, seen := trainer.Tensor(filled(0, size)), trainer.Alloc(size)
	stream, stale, fresh, loaded := trainer.NewStream(), pinnedWindow(t, d, size), pinnedWindow(t, d, size), pinnedWindow(t, d, size)
	copy(fresh, noise(1, size))
	for range 50 {
		must(t, d.Store(tensor, stale))
	}
	must(t, d.Store(tensor, fresh))

	must(t, d.Before(stream))
	trainer.Copy(stream, seen, tensor, size)
	must(t, d.Join())
	must(t, d.Load(loaded, tensor))
	drain(t, d)
	trainer.Wait(stream)
	wantBytes(t, "the caller's copy", trainer.Read(seen, size), fresh)
	wantBytes(t, "the load", loaded, fresh)
}

func TestCapturingStreamIsRefused(t *testing.T) {
	trainer, d := start(t)
	stream := trainer.NewStream()
	trainer.Capture(stream, func() {
		_, err := d.Submit(stream)
		wantError(t, err, "CUDA graph")
		wantError(t, d.Before(stream), "CUDA graph")
	})
	d.Discard(submit(t, d, stream))
}

func TestStreamOfAnotherGPUIsRefused(t *testing.T) {
	_, d := start(t)
	_, err := d.Submit(testdriver.NewTrainer(t, 1).NewStream())
	wantError(t, err, "GPU 0", "the tensor's own GPU")
}
