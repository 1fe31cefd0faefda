//go:build cuda && realgpu

package gpu_test

import (
	"fmt"
	"testing"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/gpu"
	"github.com/ringd/ringd/internal/gpu/kernels"
)

// Only make gpu-check builds this, since the stand-in driver would need gibibytes of host memory.
func TestCountBeyond32Bits(t *testing.T) {
	const size = 1<<32 + 21
	trainer, d := start(t)
	must(t, d.LoadKernels())
	tensor := trainer.Alloc(size)
	trainer.Fill(0, tensor, size, 3)
	trainer.Wait(0)
	must(t, d.Fold(kernels.Step{A: kernel.Uint8, B: kernel.Uint8, Out: kernel.Uint8, Op: kernel.Sum}, tensor, tensor, tensor, size))
	drain(t, d)
	for _, offset := range []gpu.Ptr{0, 1<<31 - 32, size - 64} {
		wantBytes(t, fmt.Sprint("at ", offset), trainer.Read(tensor+offset, 64), filled(6, 64))
	}
}
