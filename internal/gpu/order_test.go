//go:build cuda

package gpu_test

import (
	"errors"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/gpu"
	"github.com/ringd/ringd/internal/gpu/testdriver"
)

// settle gives work that wrongly runs early the time to do so.
func settle() { time.Sleep(20 * time.Millisecond) }

func follow(t *testing.T, d *gpu.Device, stream gpu.Stream) *gpu.Fence {
	t.Helper()
	fence, err := d.Place().Follow(stream)
	must(t, err)
	t.Cleanup(fence.Discard)
	return fence
}

func passed(t *testing.T, fence *gpu.Fence) bool {
	t.Helper()
	done, err := fence.Passed()
	must(t, err)
	return done
}

func TestFenceFollowsTheCallersStream(t *testing.T) {
	trainer, d := start(t)
	for _, stream := range []gpu.Stream{0, trainer.NewStream()} {
		early := follow(t, d, stream)
		resume := trainer.Stall(stream)
		late := follow(t, d, stream)
		eventually(t, "the fence before the stall", func() bool { return passed(t, early) })
		settle()
		if passed(t, late) {
			t.Error("a fence overtook the caller's stream")
		}
		resume()
		eventually(t, "the fence behind the stall", func() bool { return passed(t, late) })
	}
}

func TestSideStreamsIgnoreTheDefaultStream(t *testing.T) {
	trainer, d := start(t)
	tensor, window := trainer.Tensor(noise(1, 64)), pinnedWindow(t, d, 64)
	trainer.Stall(0)
	must(t, d.Load(window, tensor))
	must(t, d.Drain(limited(t, 10*time.Second)))
	wantBytes(t, "load", window, noise(1, 64))
}

func TestTicketsAreReachedInOrder(t *testing.T) {
	trainer, d := start(t)
	tensor, window := trainer.Alloc(64), pinnedWindow(t, d, 64)
	must(t, d.Load(window, tensor))
	early := mark(t, d)
	await(t, d, early)
	thaw := testdriver.Freeze(t)
	must(t, d.Store(tensor, window))
	late, idle := mark(t, d), mark(t, d)
	if !reached(t, d, 0) || !reached(t, d, early) || reached(t, d, late) || reached(t, d, idle) {
		t.Error("only the tickets before the freeze should be reached")
	}
	thaw()
	await(t, d, idle)
	if !reached(t, d, late) {
		t.Error("an earlier ticket is not reached")
	}
	_, err := d.Reached(idle + 1)
	wantError(t, err, "not issued")
}

func wantBadStream(t *testing.T, d *gpu.Device, stream gpu.Stream, parts ...string) {
	t.Helper()
	_, err := d.Place().Follow(stream)
	wantError(t, err, parts...)
	if !errors.Is(err, gpu.ErrBadStream) {
		t.Errorf("%v is no ErrBadStream", err)
	}
}

func TestCapturingStreamIsRefused(t *testing.T) {
	trainer, d := start(t)
	stream := trainer.NewStream()
	trainer.Capture(stream, func() { wantBadStream(t, d, stream, "CUDA graph") })
	follow(t, d, stream)
}

func TestStreamOfAnotherGPUIsRefused(t *testing.T) {
	_, d := start(t)
	wantBadStream(t, d, testdriver.NewTrainer(t, 1).NewStream(), "GPU 0", "the tensor's own GPU")
}
