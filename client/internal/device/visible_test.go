//go:build cuda

package device_test

import (
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/client/cuda"
	"github.com/ringd/ringd/internal/gpu"
	"github.com/ringd/ringd/internal/gpu/gpubind"
	"github.com/ringd/ringd/internal/gpu/testdriver"
)

func TestVisibleDevices(t *testing.T) {
	testdriver.SkipIfReal(t)
	gpu1, gpu3, mig2 := testdriver.GPULabel(1), testdriver.GPULabel(3), testdriver.MIGLabel(2)
	for name, test := range map[string]struct {
		visible, want [2]string
		path          string
	}{
		"ordinals":        {[2]string{"1,3", "1,3"}, [2]string{gpu1, gpu3}, "peer"},
		"other orders":    {[2]string{"1,3", gpu1 + "," + gpu3}, [2]string{gpu1, gpu3}, "peer"},
		"one GPU a task":  {[2]string{"1", "3"}, [2]string{gpu1, gpu3}, "staged"},
		"a MIG instance":  {[2]string{gpu1, mig2}, [2]string{gpu1, mig2}, "staged"},
		"an empty list":   {[2]string{"1", ""}, [2]string{gpu1, ""}, "staged"},
		"a negative list": {[2]string{"-1", "3"}, [2]string{"", gpu3}, "staged"},
	} {
		t.Run(name, func(t *testing.T) {
			own := map[int][]string{0: {"CUDA_VISIBLE_DEVICES=" + test.visible[0]}, 1: {"CUDA_VISIBLE_DEVICES=" + test.visible[1]}}
			logs := logged(map[string]int{"path=": 1, "path=" + test.path: 1})
			job{layout: "2", env: []string{peerPath}, own: own, logs: logs}.run(t, func(r *rank) {
				picked, err := gpubind.Pick(r.id, os.LookupEnv, -1, "")
				must(t, err)
				r.onHost = picked.Ordinal < 0
				if r.onHost {
					tensor := floats{Ptr: 1 << 20, Len: 1}
					err := cuda.StartAllReduce(r.ctx, r.comm, tensor, tensor, client.Sum, 0).Wait()
					wantText(r, err, "CUDA_VISIBLE_DEVICES")
					if !errors.Is(err, gpu.ErrUnavailable) || test.want[r.id] != "" {
						t.Errorf("got no GPU and %v, want %q", err, test.want[r.id])
					}
				} else if got := r.useOrdinal(picked.Ordinal).gpu.UUID.String(); got != test.want[r.id][len("GPU-"):] {
					t.Errorf("got GPU %s, want %s", got, test.want[r.id])
				}
				allReduce[float32](r, 100_000, client.Sum, true).check(r)
			})
		})
	}
}

func TestExclusiveProcessMode(t *testing.T) {
	testdriver.SkipIfReal(t)
	env := []string{peerPath, fmt.Sprint("TESTCUDA_EXCLUSIVE=", t.TempDir())}
	job{layout: "2+2", env: env, logs: logged(map[string]int{"path=peer": 2})}.run(t, func(r *rank) {
		must(t, r.comm.Barrier(r.ctx))
		must(t, client.AllReduce(r.ctx, r.comm, make([]float32, large), client.Sum))
		must(t, cuda.StartAllReduce(r.ctx, r.comm, floats{}, floats{}, client.Sum, 0).Wait())
		if inits := testdriver.Count(t, "inits"); inits != 0 {
			t.Errorf("calls on no GPU memory started the driver %d times", inits)
		}
		allReduce[float32](r.useGPU(), large, client.Sum, true).check(r)
		if contexts := testdriver.Count(t, "contexts"); contexts != 1 {
			t.Errorf("%d contexts were created, want only the trainer's", contexts)
		}
	})
}

func TestOneRankUsesSeveralGPUsAndKindsOfMemory(t *testing.T) {
	testdriver.SkipIfReal(t)
	job{layout: "2", env: []string{peerPath}}.run(t, func(r *rank) {
		for _, ordinal := range []int{r.id, 2 * r.id, r.id} {
			allReduce[float32](r.useOrdinal(ordinal), 100_000, client.Sum, true).check(r)
		}
		r.buffers[0] = r.AllocPooled(bufferBytes)
		allReduce[float32](r, 100_000, client.Sum, false).check(r)
	})
}
