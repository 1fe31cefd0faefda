//go:build cuda

package device_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/client/cuda"
)

// twin is one call on host memory, and the same call on a GPU.
type twin[T client.Element] struct {
	name    string
	in, out int
	inPlace bool
	host    func(out, in []T) error
	// gpu starts the call, and returns a wait for it.
	gpu func(out, in cuda.Slice[T]) wait
}

type (
	wait   = func() error
	floats = cuda.Slice[float32]
)

func allReduce[T client.Element](r *rank, count int, op client.Op, inPlace bool) twin[T] {
	return twin[T]{fmt.Sprintf("all-reduce (%v) of %T", op, *new(T)), count, count, inPlace,
		func(out, in []T) error { return client.AllReduceInto(r.ctx, r.comm, out, in, op) },
		func(out, in cuda.Slice[T]) wait {
			return cuda.StartAllReduce(r.ctx, r.comm, out, in, op, cuda.Stream(r.stream)).Wait
		}}
}

// everyCall has count elements for each rank.
func everyCall(r *rank, count int) []twin[float32] {
	ctx, c, s := r.ctx, r.comm, cuda.Stream(r.stream)
	size := c.Size()
	whole, root, next, previous := count*size, size-1, (c.Rank()+1)%size, (c.Rank()+size-1)%size
	var counts []int
	total := 0
	for peer := range size {
		counts = append(counts, count*((c.Rank()+peer)%3)/2)
		total += counts[peer]
	}
	return []twin[float32]{
		allReduce[float32](r, count, client.Sum, true),
		allReduce[float32](r, count, client.Avg, false),
		{"broadcast", count, count, true,
			func(data, _ []float32) error { return client.Broadcast(ctx, c, data, root) },
			func(data, _ floats) wait { return cuda.StartBroadcast(ctx, c, data, root, s).Wait }},
		{"reduce", count, count, false,
			func(out, in []float32) error { return client.Reduce(ctx, c, out, in, client.Avg, root) },
			func(out, in floats) wait { return cuda.StartReduce(ctx, c, out, in, client.Avg, root, s).Wait }},
		{"all-gather", count, whole, false,
			func(out, in []float32) error { return client.AllGather(ctx, c, out, in) },
			func(out, in floats) wait { return cuda.StartAllGather(ctx, c, out, in, s).Wait }},
		{"reduce-scatter", whole, count, false,
			func(out, in []float32) error { return client.ReduceScatter(ctx, c, out, in, client.Avg) },
			func(out, in floats) wait { return cuda.StartReduceScatter(ctx, c, out, in, client.Avg, s).Wait }},
		{"gather", count, whole, false,
			func(out, in []float32) error { return client.Gather(ctx, c, out, in, root) },
			func(out, in floats) wait { return cuda.StartGather(ctx, c, out, in, root, s).Wait }},
		{"scatter", whole, count, false,
			func(out, in []float32) error { return client.Scatter(ctx, c, out, in, root) },
			func(out, in floats) wait { return cuda.StartScatter(ctx, c, out, in, root, s).Wait }},
		{"all-to-all", total, total, false,
			func(out, in []float32) error { return client.AllToAll(ctx, c, out, in, counts, counts) },
			func(out, in floats) wait { return cuda.StartAllToAll(ctx, c, out, in, counts, counts, s).Wait }},
		{"send and receive", count, count, false,
			func(out, in []float32) error {
				sent := client.StartSend(ctx, c, in, next, 7)
				_, err := client.Receive(ctx, c, out, previous, 7)
				return cmp.Or(err, sent.Wait())
			},
			func(out, in floats) wait {
				sender := -1
				sent, received := cuda.StartSend(ctx, c, in, next, 7, s), cuda.StartReceive(ctx, c, out, client.AnyRank, 7, &sender, s)
				return func() error {
					if err := cmp.Or(sent.Wait(), received.Wait()); err != nil || sender == previous {
						return err
					}
					return fmt.Errorf("the message came from rank %d", sender)
				}
			}},
	}
}

var draws uint64

// values are small whole numbers, whose sums and products are exact in any order. No two draws are alike.
func values[T client.Element](r *rank, count int) []T {
	var choices [8]T
	for i := range choices {
		switch choice := any(&choices[i]).(type) {
		case *client.Float16:
			*choice = client.NewFloat16(float32(i - 3))
		case *client.BFloat16:
			*choice = client.NewBFloat16(float32(i - 3))
		default:
			choices[i] = T(i - 3)
		}
	}
	draws++
	random, data := rand.NewPCG(uint64(r.id), draws), make([]T, count)
	for i := range data {
		data[i] = choices[random.Uint64()%8]
	}
	return data
}

// prepare makes the call on the host, and returns its input, what its output held before, and its result.
func (call twin[T]) prepare(r *rank) (in, before, want []T) {
	in, before = values[T](r, call.in), values[T](r, call.out)
	if call.inPlace {
		before = in
	}
	want = slices.Clone(before)
	must(r.T, call.host(want, in))
	return in, before, want
}

// check requires the bits of the call on the host from the call on the GPU.
func (call twin[T]) check(r *rank) {
	r.Helper()
	in, before, want := call.prepare(r)
	if r.onHost {
		got := slices.Clone(before)
		must(r.T, call.host(got, in))
		wantSame(r, call.name, got, want)
		return
	}
	input := upload(r, 0, in)
	output := input
	if !call.inPlace {
		output = upload(r, 1, before)
	}
	must(r.T, call.gpu(output, input)())
	wantSame(r, call.name, download(r, output), want)
	if !call.inPlace {
		wantSame(r, call.name+", input", download(r, input), in)
	}
}

// checkTypes all-reduces every type, with each op at least once.
func checkTypes(r *rank, bytes int) {
	for _, op := range []client.Op{client.Sum, client.Avg, client.Prod} {
		allReduce[client.Float16](r, bytes/2+1, op, true).check(r)
		allReduce[client.BFloat16](r, bytes/2+1, op, false).check(r)
	}
	allReduce[float32](r, bytes/4+1, client.Min, true).check(r)
	allReduce[float64](r, bytes/8+1, client.Avg, true).check(r)
	allReduce[int8](r, bytes+1, client.Max, true).check(r)
	allReduce[uint8](r, bytes+1, client.Xor, false).check(r)
	allReduce[int16](r, bytes/2+1, client.And, true).check(r)
	allReduce[int32](r, bytes/4+1, client.Or, true).check(r)
	allReduce[int64](r, bytes/8+1, client.Avg, true).check(r)
}
