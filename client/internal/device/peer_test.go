//go:build cuda

package device_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/client/cuda"
	"github.com/ringd/ringd/internal/gpu/testdriver"
)

// blocks is enough float32 for each half of the shrunken staging buffer to be reused, and ends in a tiny chunk.
const blocks = 5<<18 + 3

func TestPeerPathMatchesTheHost(t *testing.T) {
	for name, test := range map[string]struct {
		job
		rings int
	}{
		"two ranks":   {job{layout: "2"}, 1},
		"four ranks":  {job{layout: "4"}, 1},
		"two nodes":   {job{layout: "3+2"}, 2},
		"rounds once": {job{layout: "2+1", env: []string{"RINGD_ROUND_ONCE=true"}}, 1},
	} {
		t.Run(name, func(t *testing.T) {
			test.env, test.logs = append(test.env, peerPath), logged(map[string]int{"path=peer": test.rings})
			test.run(t, func(r *rank) {
				r.useGPU()
				for _, count := range []int{1 << 16, 10, 1 << 18, blocks} {
					allReduce[float32](r, count, client.Sum, true).check(r)
				}
				allReduce[client.BFloat16](r, blocks, client.Avg, false).check(r)
				checkTypes(r, 300_000)
			})
		})
	}
}

func TestPeerPathWaitsForASlowGPU(t *testing.T) {
	for _, layout := range []string{"4", "3+1"} {
		t.Run(layout, func(t *testing.T) {
			job{layout: layout, env: []string{peerPath}, own: map[int][]string{1: {slowGPU}}, logs: logged(map[string]int{"path=peer": 1})}.run(t, func(r *rank) {
				allReduce[float32](r.useGPU(), blocks, client.Sum, true).check(r)
				allReduce[float32](r, blocks, client.Avg, false).check(r)
				allReduce[float32](r, 1<<16, client.Sum, true).check(r)
			})
		})
	}
}

func TestPeerPathKeepsOneNodesDataOffTheHost(t *testing.T) {
	testdriver.SkipIfReal(t)
	job{layout: "3", env: []string{peerPath}}.run(t, func(r *rank) {
		allReduce[float32](r.useGPU(), large, client.Sum, true).check(r)
		testdriver.Fail(t, "cuMemcpyDtoHAsync", 0, outOfMemory)
		testdriver.Fail(t, "cuMemcpyHtoDAsync", 0, outOfMemory)
		allReduce[float32](r, large, client.Sum, true).check(r)
	})
}

// Of a tensor of four chunks, each GPU may copy only two.
func TestPeerPathSendsOnlySlicesToTheHost(t *testing.T) {
	testdriver.SkipIfReal(t)
	job{layout: "2+2", env: []string{peerPath}}.run(t, func(r *rank) {
		allReduce[float32](r.useGPU(), large, client.Sum, true).check(r)
		testdriver.Fail(t, "cuMemcpyDtoHAsync", 2, outOfMemory)
		testdriver.Fail(t, "cuMemcpyHtoDAsync", 2, outOfMemory)
		allReduce[float32](r, 1<<18, client.Sum, true).check(r)
	})
}

func TestHalfTypesAreRoundedOnce(t *testing.T) {
	for _, path := range []string{"staged", "peer"} {
		t.Run(path, func(t *testing.T) {
			job{layout: "5", env: []string{"RINGD_GPU_PATH=" + path}}.run(t, func(r *rank) {
				own := client.NewBFloat16(1)
				if r.id == 0 {
					own = client.NewBFloat16(256)
				}
				tensor := upload(r.useGPU(), 0, slices.Repeat([]client.BFloat16{own}, large))
				must(t, cuda.StartAllReduce(r.ctx, r.comm, tensor, tensor, client.Sum, 0).Wait())
				wantSame(r, "sum", download(r, tensor), slices.Repeat([]client.BFloat16{client.NewBFloat16(260)}, large))
			})
		})
	}
}

func TestPeerPathFallsBack(t *testing.T) {
	testdriver.SkipIfReal(t)
	ownGPU := map[int][]string{}
	for rank := range 3 {
		ownGPU[rank] = []string{fmt.Sprint("CUDA_VISIBLE_DEVICES=", rank)}
	}
	for why, own := range map[string]map[int][]string{
		"is hidden from this process":     ownGPU,
		"no direct path":                  {2: {"TESTCUDA_NO_PEER=1"}},
		"read wrong data":                 {1: {"TESTCUDA_BROKEN_PEER=1"}},
		"cannot load the reduce kernels":  {0: {"TESTCUDA_FAIL=cuModuleLoadData:0:222"}},
		"cannot allocate a staging":       {2: {"TESTCUDA_FAIL=cuMemAlloc:3:2"}},
		"cannot start a reduce kernel":    {1: {"TESTCUDA_FAIL=cuLaunchKernel:0:2"}},
		"has not set RINGD_GPU_PATH=peer": {1: {"RINGD_GPU_PATH=staged"}},
	} {
		t.Run(strings.ReplaceAll(why, "=", " "), func(t *testing.T) {
			job{layout: "3", env: []string{peerPath}, own: own, logs: logged(map[string]int{why: 1, "path=peer": 0})}.run(t, func(r *rank) {
				r.useGPU()
				for range 2 {
					allReduce[float32](r, 100_000, client.Sum, true).check(r)
				}
				if got := testdriver.Count(t, "allocations"); got != len(r.buffers) {
					t.Errorf("%d staging buffers are left", got-len(r.buffers))
				}
			})
		})
	}
}

func TestEachCallChoosesItsPath(t *testing.T) {
	for _, layout := range []string{"3", "2+2"} {
		t.Run(layout, func(t *testing.T) {
			logs := logged(map[string]int{"path=peer host=node0": 1, "path=staged": 1, "rank 1 (node0) has its tensor on the host": 1})
			job{layout: layout, env: []string{peerPath}, logs: logs}.run(t, func(r *rank) {
				r.useGPU()
				for call := range 6 {
					r.onHost = r.id == 1 && call%2 == 0
					allReduce[float32](r, large, client.Sum, true).check(r)
				}
			})
		})
	}
}
