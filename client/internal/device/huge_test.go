//go:build cuda && realgpu

package device_test

import (
	"testing"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/client/cuda"
	"github.com/ringd/ringd/internal/gpu"
)

// Only make gpu-check builds this, since the stand-in driver would need gibibytes of host memory.
func TestCountBeyond32Bits(t *testing.T) {
	for _, path := range []string{"staged", "peer"} {
		t.Run(path, func(t *testing.T) {
			job{layout: "2", env: []string{"RINGD_GPU_PATH=" + path}}.run(t, func(r *rank) {
				const size = 1<<32 + 8
				p := r.useGPU().Alloc(size)
				r.Fill(0, p, size-1, 1)
				r.Fill(0, p+size-1, 1, 7)
				tensor := cuda.Slice[uint8]{Ptr: uintptr(p), Len: size}
				must(t, cuda.StartAllReduce(r.ctx, r.comm, tensor, tensor, client.Sum, 0).Wait())
				wantSame(r, "the start", r.Read(p, 2), []byte{2, 2})
				wantSame(r, "the end", r.Read(p+gpu.Ptr(size-2), 2), []byte{2, 14})
			})
		})
	}
}
