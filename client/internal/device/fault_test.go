//go:build cuda

package device_test

import (
	"context"
	"fmt"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/client/cuda"
	"github.com/ringd/ringd/internal/gpu/testdriver"
)

const outOfMemory = 2

// setUps are the ways in which an all-reduce can run.
var setUps = map[string]job{
	"staged":         {layout: "2+1"},
	"peer":           {layout: "3", env: []string{peerPath}},
	"peer and nodes": {layout: "2+1", env: []string{peerPath}},
}

func (r *rank) recover() {
	r.Helper()
	var err error
	r.comm, err = r.comm.Recover(r.ctx)
	must(r.T, err)
}

// gpuOf is collective.
func (r *rank) gpuOf(root int) string {
	id := r.gpu.UUID
	must(r.T, client.Broadcast(r.ctx, r.comm, id[:], root))
	return id.String()
}

func (r *rank) die() {
	must(r.T, syscall.Kill(os.Getpid(), syscall.SIGKILL))
	select {}
}

func TestMismatchWritesNoBuffer(t *testing.T) {
	for name, j := range setUps {
		t.Run(name, func(t *testing.T) {
			j.run(t, func(r *rank) {
				allReduce[float32](r.useGPU(), large, client.Sum, true).check(r)
				data := values[float32](r, large+r.id/2)
				tensor := upload(r, 0, data)
				wantFault(r, cuda.StartAllReduce(r.ctx, r.comm, tensor, tensor, client.Sum, 0).Wait(), client.Mismatch, "rank 2")
				wantSame(r, "tensor", download(r, tensor), data)
				r.recover()
				allReduce[float32](r, large, client.Sum, true).check(r)
			})
		})
	}
}

// A rank may have finished a call in which another one fails, so each call is followed by a barrier.
func TestDriverErrorsNameTheRankAndTheGPU(t *testing.T) {
	testdriver.SkipIfReal(t)
	const sum, exchange, message = 0, 8, 9 // in everyCall
	job{layout: "2+1", env: []string{peerPath}}.run(t, func(r *rank) {
		before, culprit := resources(r.useGPU().T), r.gpuOf(1)
		for _, test := range []struct {
			function   string
			skip, call int
		}{
			{"cuEventCreate", 0, sum}, {"cuStreamCreateWithPriority", 1, sum}, {"cuEventQuery", 0, message},
			{"cuLaunchKernel", 2, sum}, {"cuMemcpyDtoDAsync", 3, sum}, {"cuMemcpyDtoHAsync", 2, sum}, {"cuMemcpyHtoDAsync", 2, sum},
			{"cuMemcpyDtoHAsync", 1, exchange}, {"cuMemcpyHtoDAsync", 1, exchange}, {"cuEventRecord", 3, message},
		} {
			if r.id == 1 {
				testdriver.Fail(t, test.function, test.skip, outOfMemory)
			}
			call := everyCall(r, large)[test.call]
			err := call.gpu(floats{Ptr: uintptr(r.buffers[1]), Len: call.out}, floats{Ptr: uintptr(r.buffers[0]), Len: call.in})()
			if err == nil && r.id != 1 {
				err = r.comm.Barrier(r.ctx)
			}
			blamed := wantFault(r, err, client.DeviceError, "rank 1 (node0)", culprit, "CUDA_ERROR_OUT_OF_MEMORY")
			if !slices.Equal(blamed, []int{1}) {
				t.Errorf("%v: ranks %v are blamed", test, blamed)
			}
			r.recover()
		}
		allReduce[float32](r, large, client.Sum, true).check(r)
		must(t, r.comm.Close())
		wantResources(t, before)
	})
}

func TestARuinedContextFailsTheGroup(t *testing.T) {
	testdriver.SkipIfReal(t)
	const illegalAddress = 700
	for name, j := range setUps {
		t.Run(name, func(t *testing.T) {
			j.run(t, func(r *rank) {
				allReduce[float32](r.useGPU(), large, client.Sum, true).check(r)
				tensor, culprit := upload(r, 0, values[float32](r, blocks)), r.gpuOf(1)
				if r.id == 1 {
					testdriver.Fail(t, "work", 3, illegalAddress)
				}
				err := cuda.StartAllReduce(r.ctx, r.comm, tensor, tensor, client.Sum, 0).Wait()
				wantFault(r, err, client.DeviceError, "rank 1 (node0)", culprit, "CUDA_ERROR_ILLEGAL_ADDRESS")
				r.recover()
				must(t, client.AllReduce(r.ctx, r.comm, make([]float32, large), client.Sum))
			})
		})
	}
}

func TestADeadPeerIsNamedWithItsGPU(t *testing.T) {
	for name, j := range setUps {
		t.Run(name, func(t *testing.T) {
			j.killed = []int{1}
			j.run(t, func(r *rank) {
				allReduce[float32](r.useGPU(), large, client.Sum, true).check(r)
				tensor, culprit := upload(r, 0, make([]float32, blocks)), r.gpuOf(1)
				if r.id == 1 {
					time.AfterFunc(20*time.Millisecond, r.die)
				}
				var err error
				for err == nil {
					err = cuda.StartAllReduce(r.ctx, r.comm, tensor, tensor, client.Sum, 0).Wait()
				}
				wantFault(r, err, client.RankLost, "rank 1 (node0)", culprit)
				r.recover()
				allReduce[float32](r, large, client.Sum, true).check(r)
			})
		})
	}
}

func TestAnElasticGroupRepeatsTheCall(t *testing.T) {
	job{layout: "2+1", env: []string{"RINGD_MIN_RANKS=2"}, killed: []int{1}}.run(t, func(r *rank) {
		allReduce[float32](r.useGPU(), large, client.Sum, true).check(r)
		tensor := upload(r, 0, slices.Repeat([]float32{float32(r.id + 1)}, large))
		if r.id == 1 {
			settle()
			r.die()
		}
		request := cuda.StartAllReduce(r.ctx, r.comm, tensor, tensor, client.Avg, 0)
		must(t, request.Wait())
		wantSame(r, fmt.Sprint("the mean of ", request.Contributors()), download(r, tensor), slices.Repeat([]float32{2}, large))
		allReduce[float32](r, blocks, client.Sum, false).check(r)
	})
}

func TestAFailedCallWaitsForItsCopies(t *testing.T) {
	testdriver.SkipIfReal(t)
	job{layout: "2"}.run(t, func(r *rank) {
		if r.id == 0 {
			must(t, client.Broadcast(r.ctx, r.comm, []float32{1}, 0))
			wantFault(r, r.comm.Barrier(r.ctx), client.Canceled, "rank 1")
			return
		}
		tensor := upload(r.useGPU(), 0, []float32{0})
		ctx, cancel := context.WithCancel(r.ctx)
		thaw := testdriver.Freeze(t)
		request := cuda.StartBroadcast(ctx, r.comm, tensor, 0, 0)
		time.Sleep(200 * time.Millisecond)
		cancel()
		time.Sleep(100 * time.Millisecond)
		if request.Done() {
			t.Error("the call ended with a copy to its buffer in flight")
		}
		thaw()
		wantFault(r, request.Wait(), client.Canceled, r.gpu.UUID.String())
	})
}

func TestAHungGPUTimesOutAndCloses(t *testing.T) {
	testdriver.SkipIfReal(t)
	job{layout: "2", env: []string{peerPath}}.run(t, func(r *rank) {
		before := resources(r.useGPU().T)
		allReduce[float32](r, large, client.Sum, true).check(r)
		tensor, culprit, ctx, thaw := upload(r, 0, make([]float32, large)), r.gpuOf(1), r.ctx, func() {}
		if r.id == 1 {
			var cancel func()
			ctx, cancel = context.WithTimeout(ctx, 100*time.Millisecond)
			defer cancel()
			thaw = testdriver.Freeze(t)
		}
		wantFault(r, cuda.StartAllReduce(ctx, r.comm, tensor, tensor, client.Sum, 0).Wait(), client.Timeout, "rank 1", culprit)
		must(t, r.comm.Close())
		thaw()
		wantResources(t, before)
	})
}

func TestADriverThatBlocksKeepsNoCallFromItsDeadline(t *testing.T) {
	testdriver.SkipIfReal(t)
	job{layout: "2"}.run(t, func(r *rank) {
		allReduce[float32](r.useGPU(), large, client.Sum, true).check(r)
		tensor := upload(r, 0, make([]float32, large))
		if r.id == 0 {
			wantFault(r, r.comm.Barrier(r.ctx), client.Canceled, "rank 1")
			return
		}
		ctx, cancel := context.WithCancel(r.ctx)
		resume := r.Stall(r.stream)
		request := cuda.StartAllReduce(ctx, r.comm, tensor, tensor, client.Sum, cuda.Stream(r.stream))
		release := testdriver.Block(t)
		settle()
		cancel()
		wantFault(r, request.Wait(), client.Canceled, "rank 1")
		release()
		resume()
	})
}

func TestMemoryThatCannotBePinnedIsCopiedAllTheSame(t *testing.T) {
	testdriver.SkipIfReal(t)
	job{layout: "2+1", logs: logged(map[string]int{"could not be pinned": 2})}.run(t, func(r *rank) {
		testdriver.Fail(r.useGPU().T, "cuMemHostRegister", 0, outOfMemory)
		for _, call := range everyCall(r, large) {
			call.check(r)
		}
	})
}
