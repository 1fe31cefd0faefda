//go:build cuda

package device_test

import (
	"errors"
	"slices"
	"testing"
	"time"
	"unsafe"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/client/cuda"
	"github.com/ringd/ringd/internal/gpu"
	"github.com/ringd/ringd/internal/gpu/testdriver"
)

// large is more float32 than a window's slots or a mailbox hold.
const large = 600_001

func TestEveryCallMatchesTheHost(t *testing.T) {
	for name, j := range map[string]job{
		"one rank":  {layout: "1"},
		"one node":  {layout: "3", logs: logged(map[string]int{"path=staged": 1, "path=peer": 0})},
		"two nodes": {layout: "2+1", logs: logged(map[string]int{"path=staged": 2})},
		"mixed":     {layout: "2+1"},
		"elastic":   {layout: "2+1", env: []string{"RINGD_MIN_RANKS=2"}},
	} {
		t.Run(name, func(t *testing.T) {
			j.run(t, func(r *rank) {
				r.onHost = name == "mixed" && r.id == 1
				if !r.onHost {
					r.useGPU()
				}
				for _, count := range []int{0, 1, 1000, 2000, large} {
					for _, call := range everyCall(r, count) {
						call.check(r)
					}
				}
				checkTypes(r, 100)
				checkTypes(r, 300_000)
			})
		})
	}
}

func TestASlowGPUIsWaitedFor(t *testing.T) {
	job{layout: "2+1", own: map[int][]string{1: {slowGPU}, 2: {slowGPU}}}.run(t, func(r *rank) {
		for _, call := range everyCall(r.useGPU(), large) {
			call.check(r)
		}
	})
}

// The stream still has to write the input, and to overwrite the output, when each call is made.
func TestCallsFollowTheCallersStream(t *testing.T) {
	for name, env := range map[string][]string{"staged": nil, "peer": {peerPath}, "elastic": {"RINGD_MIN_RANKS=1"}} {
		t.Run(name, func(t *testing.T) {
			job{layout: "2", env: env}.run(t, func(r *rank) {
				for _, call := range everyCall(r.useGPU(), 70_000) {
					call.check(r) // set-up may wait for the whole context
					in, before, want := call.prepare(r)
					source := upload(r, 2, slices.Concat(in, before))
					input, output := upload(r, 0, make([]float32, len(in))), upload(r, 1, make([]float32, len(before)))
					if call.inPlace {
						output = input
					}
					resume := r.Stall(r.stream)
					r.Copy(r.stream, gpu.Ptr(input.Ptr), gpu.Ptr(source.Ptr), 4*len(in))
					r.Copy(r.stream, gpu.Ptr(output.Ptr), gpu.Ptr(source.Ptr)+gpu.Ptr(4*len(in)), 4*len(before))
					wait := call.gpu(output, input)
					settle()
					resume()
					must(t, wait())
					r.Wait(r.stream)
					wantSame(r, call.name, download(r, output), want)
				}
			})
		})
	}
}

// A frozen GPU cannot have stored anything, so no request may end.
func TestARequestEndsOnlyWithItsCopies(t *testing.T) {
	testdriver.SkipIfReal(t)
	for name, env := range map[string][]string{"ordinary": nil, "elastic": {"RINGD_MIN_RANKS=1"}} {
		t.Run(name, func(t *testing.T) {
			job{layout: "2", env: env}.run(t, func(r *rank) {
				data := []float32{1, 2, 3}
				if r.id == 0 {
					must(t, client.Broadcast(r.ctx, r.comm, data, 0))
					must(t, client.Send(r.ctx, r.comm, data, 1, 0))
					must(t, client.Scatter(r.ctx, r.comm, data, slices.Repeat(data, 2), 0))
					must(t, r.comm.Barrier(r.ctx))
					settle()
					must(t, client.AllReduce(r.ctx, r.comm, make([]float32, 3), client.Sum))
					return
				}
				tensor := upload(r.useGPU(), 0, data)
				ends := func(request client.Request, thaw func()) {
					settle()
					settle()
					if request.Done() {
						t.Error("a request ended while the GPU was frozen")
					}
					thaw()
					must(t, request.Wait())
					wantSame(r, "output", download(r, tensor), data)
				}
				for _, start := range []func() client.Request{
					func() client.Request { return cuda.StartBroadcast(r.ctx, r.comm, tensor, 0, 0) },
					func() client.Request { return cuda.StartReceive(r.ctx, r.comm, tensor, 0, 0, nil, 0) },
					func() client.Request { return cuda.StartScatter(r.ctx, r.comm, tensor, floats{}, 0, 0) },
				} {
					upload(r, 0, make([]float32, 3))
					thaw := testdriver.Freeze(t)
					ends(start(), thaw)
				}
				// The input leaves before the freeze, and the other rank's comes after it.
				must(t, r.comm.Barrier(r.ctx))
				request := cuda.StartAllReduce(r.ctx, r.comm, tensor, tensor, client.Sum, 0)
				time.Sleep(10 * time.Millisecond)
				if thaw := testdriver.Freeze(t); !request.Done() {
					ends(request, thaw)
				}
			})
		})
	}
}

func TestABusyStreamHoldsUpNoOtherCall(t *testing.T) {
	job{layout: "2"}.run(t, func(r *rank) {
		allReduce[float32](r.useGPU(), 1, client.Sum, true).check(r)
		first, second := upload(r, 0, []int32{int32(10 * r.id)}), upload(r, 1, []int32{int32(20 * r.id)})
		if r.id == 0 {
			third := []int32{0}
			_, err := client.Receive(r.ctx, r.comm, third, 1, 2)
			must(t, errors.Join(err, r.comm.Barrier(r.ctx)))
			must(t, cuda.StartReceive(r.ctx, r.comm, first, 1, 1, nil, 0).Wait())
			must(t, cuda.StartReceive(r.ctx, r.comm, second, 1, 1, nil, 0).Wait())
			wantSame(r, "messages", slices.Concat(download(r, first), download(r, second), third), []int32{10, 30, 20})
			return
		}
		idle, resume := cuda.Stream(r.NewStream()), r.Stall(r.stream)
		held := cuda.StartSend(r.ctx, r.comm, first, 0, 1, cuda.Stream(r.stream))
		behind := client.StartSend(r.ctx, r.comm, []int32{30}, 0, 1)
		must(t, cuda.StartSend(r.ctx, r.comm, second, 0, 2, idle).Wait())
		must(t, r.comm.Barrier(r.ctx))
		resume()
		must(t, errors.Join(held.Wait(), behind.Wait()))
	})
}

func TestAPendingCallBreaksNoCapture(t *testing.T) {
	job{layout: "2"}.run(t, func(r *rank) {
		allReduce[float32](r.useGPU(), 1, client.Sum, true).check(r)
		tensor, capturing := upload(r, 0, []float32{1}), r.NewStream()
		resume := r.Stall(r.stream)
		request := cuda.StartAllReduce(r.ctx, r.comm, tensor, tensor, client.Sum, cuda.Stream(r.stream))
		r.Capture(capturing, settle)
		resume()
		must(t, request.Wait())
		wantSame(r, "sum", download(r, tensor), []float32{2})
	})
}

func TestGPUsOnOneNodeCopyWideChunks(t *testing.T) {
	testdriver.SkipIfReal(t)
	job{layout: "3"}.run(t, func(r *rank) {
		tensor := upload(r.useGPU(), 0, values[float32](r, large))
		before := testdriver.Count(t, "copies")
		must(t, cuda.StartAllReduce(r.ctx, r.comm, tensor, tensor, client.Sum, 0).Wait())
		if copies := testdriver.Count(t, "copies") - before; copies != 2*(4*large>>20+1) {
			t.Errorf("%d copies", copies)
		}
		// One rank on the host keeps all to narrow ones, and the bits are the same.
		r.onHost = r.id == 1
		allReduce[float32](r, large, client.Sum, true).check(r)
	})
}

func TestManyCallsInFlight(t *testing.T) {
	for name, env := range map[string][]string{"staged": nil, "peer": {peerPath}} {
		for _, layout := range []string{"3", "2+2"} {
			t.Run(name+" on "+layout, func(t *testing.T) {
				job{layout: layout, env: env}.run(t, func(r *rank) {
					want := values[int32](r, large)
					tensor := upload(r.useGPU(), 0, want)
					// Later calls add up the results of earlier ones.
					span := func(i int) (start, count int) { return i * i * 997 % 300_000, []int{3, 70_000, 900, 5000, 80_000}[i%5] }
					for i := range 40 {
						start, count := span(i)
						must(t, client.AllReduce(r.ctx, r.comm, want[start:][:count], client.Sum))
					}
					var requests []client.Request
					for i := range 40 {
						start, count := span(i)
						part := cuda.Slice[int32]{Ptr: tensor.Ptr + uintptr(4*start), Len: count}
						requests = append(requests, cuda.StartAllReduce(r.ctx, r.comm, part, part, client.Sum, 0))
					}
					for _, request := range requests {
						must(t, request.Wait())
					}
					wantSame(r, "tensor", download(r, tensor), want)
				})
			})
		}
	}
}

func resources(t *testing.T) (counts [6]int) {
	for i, name := range []string{"retains", "streams", "events", "allocations", "pinned", "modules"} {
		counts[i] = testdriver.Count(t, name)
	}
	return counts
}

// wantResources allows for a Close that leaves its work to the background.
func wantResources(t *testing.T, want [6]int) {
	t.Helper()
	for deadline := time.Now().Add(10 * time.Second); resources(t) != want; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("the driver holds %v, and held %v before", resources(t), want)
		}
	}
}

func TestCallsNeverBlockOnTheGPUAndLeakNothing(t *testing.T) {
	testdriver.SkipIfReal(t)
	for name, env := range map[string][]string{"staged": nil, "peer": {peerPath}, "elastic": {"RINGD_MIN_RANKS=1"}} {
		t.Run(name, func(t *testing.T) {
			job{layout: "2", env: env}.run(t, func(r *rank) {
				before := resources(r.useGPU().T)
				allReduce[float32](r, large, client.Sum, true).check(r)
				waits := func() int { return testdriver.Count(t, "syncs") + testdriver.Count(t, "blocking") }
				started := waits()
				for _, call := range everyCall(r, 70_000) {
					must(t, call.gpu(floats{Ptr: uintptr(r.buffers[1]), Len: call.out}, floats{Ptr: uintptr(r.buffers[0]), Len: call.in})())
				}
				if got := waits() - started; got != 0 {
					t.Errorf("the calls blocked in the driver %d times", got)
				}
				must(t, r.comm.Close())
				wantResources(t, before)
			})
		})
	}
}

func TestSubgroupsRunBesideTheirParent(t *testing.T) {
	job{layout: "2+1", env: []string{peerPath}}.run(t, func(r *rank) {
		r.useGPU()
		for _, ranks := range [][]int{{1, 0}, {2, 1}} {
			if slices.Contains(ranks, r.id) {
				member := *r
				var err error
				member.comm, err = r.comm.Subgroup(r.ctx, ranks)
				must(t, err)
				for _, call := range everyCall(&member, 70_000) {
					call.check(&member)
				}
				must(t, member.comm.Close())
			}
			allReduce[float32](r, 70_000, client.Sum, true).check(r)
		}
	})
}

func TestBadArgumentsAreRefused(t *testing.T) {
	job{layout: "1"}.run(t, func(r *rank) {
		tensor, host := upload(r.useGPU(), 0, []float32{1, 2}), make([]float32, 2)
		refused := func(out floats, stream gpu.Stream, part string) {
			t.Helper()
			err := cuda.StartAllReduce(r.ctx, r.comm, out, tensor, client.Sum, cuda.Stream(stream)).Wait()
			wantText(r, err, part)
			if !errors.Is(err, client.ErrInvalid) {
				t.Errorf("%v is no ErrInvalid", err)
			}
		}
		refused(floats{Ptr: uintptr(unsafe.Pointer(&host[0])), Len: 2}, 0, "not GPU memory")
		refused(floats{Len: 2}, 0, "there cannot be 2 elements")
		refused(floats{Ptr: tensor.Ptr, Len: -1}, 0, "there cannot be -1 elements")
		refused(floats{Ptr: tensor.Ptr, Len: 1 << 40}, 0, "past the end")
		refused(floats{Ptr: tensor.Ptr + 65, Len: 2}, 0, "not aligned")
		refused(floats{Ptr: tensor.Ptr + 4, Len: 2}, 0, "overlap")
		r.Capture(r.stream, func() { refused(tensor, r.stream, "CUDA graph") })
		blocking := r.NewBlockingStream()
		r.Capture(blocking, func() { refused(tensor, 0, "CUDA graph") })
		if !testdriver.Real() {
			other := testdriver.NewTrainer(t, 1)
			refused(floats{Ptr: uintptr(other.Alloc(8)), Len: 2}, 0, "the output on GPU 1")
			refused(tensor, other.NewStream(), "the tensor's own GPU")
			wantResources(t, [6]int{0: resources(t)[0], 1: resources(t)[1], 3: resources(t)[3]}) // so no event
		}
		allReduce[float32](r, 2, client.Sum, true).check(r)
	})
}
