package client_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/ringd/ringd/client"
)

// addTensor adds what a rank holds, so that any rank can work out any result. It only ever fills fresh memory,
// where the race detector would find nothing and take most of the tests' time.
//
//go:norace
func addTensor(sum []int32, rank int, salt int32) {
	for i := range sum {
		sum[i] += int32(i)*(2*int32(rank)+1) + salt*int32(rank+7)
	}
}

func tensor(rank, count int, salt int32) []int32 {
	data := make([]int32, count)
	addTensor(data, rank, salt)
	return data
}

func naiveSum(size, count int, salt int32) []int32 {
	sum := make([]int32, count)
	for rank := range size {
		addTensor(sum, rank, salt)
	}
	return sum
}

func naiveGather(size, count int, salt int32) (all []int32) {
	for rank := range size {
		all = append(all, tensor(rank, count, salt)...)
	}
	return all
}

func check[T comparable](err error, got, want []T) error {
	if err != nil || slices.Equal(got, want) {
		return err
	}
	for i := range min(len(got), len(want)) {
		if got[i] != want[i] {
			return fmt.Errorf("element %d of %d is %v, not %v", i, len(want), got[i], want[i])
		}
	}
	return fmt.Errorf("%d elements, not %d", len(got), len(want))
}

// trial is one random call, the same on all ranks.
type trial struct {
	*client.Comm
	count, root int
	salt        int32
	inPlace     bool
}

func (r trial) own(count int) []int32 { return tensor(r.Rank(), count, r.salt) }

func (r trial) piece(whole []int32) []int32 { return whole[r.Rank()*r.count:][:r.count] }

var collectives = map[string]func(context.Context, trial) error{
	"all-reduce": func(ctx context.Context, r trial) error {
		in, out := r.own(r.count), make([]int32, r.count)
		if r.inPlace {
			return check(client.AllReduce(ctx, r.Comm, in, client.Sum), in, naiveSum(r.Size(), r.count, r.salt))
		}
		err := client.AllReduceInto(ctx, r.Comm, out, in, client.Sum)
		return check(check(err, out, naiveSum(r.Size(), r.count, r.salt)), in, r.own(r.count))
	},
	"all-reduce, some buffers shared": func(ctx context.Context, r trial) (err error) {
		data := make([]int32, r.count+1)
		if r.inPlace || r.Rank() == r.root {
			data, err = client.Alloc[int32](r.Comm, r.count+1)
			if err != nil {
				return err
			}
			defer func() { err = errors.Join(err, client.Free(r.Comm, data)) }()
		}
		copy(data[1:], r.own(r.count))
		return check(client.AllReduce(ctx, r.Comm, data[1:], client.Sum), data[1:], naiveSum(r.Size(), r.count, r.salt))
	},
	"broadcast": func(ctx context.Context, r trial) error {
		data := r.own(r.count)
		return check(client.Broadcast(ctx, r.Comm, data, r.root), data, tensor(r.root, r.count, r.salt))
	},
	"reduce": func(ctx context.Context, r trial) error {
		data, want := r.own(r.count), r.own(r.count)
		if r.Rank() == r.root {
			want = naiveSum(r.Size(), r.count, r.salt)
		}
		return check(client.Reduce(ctx, r.Comm, data, data, client.Sum, r.root), data, want)
	},
	"all-gather": func(ctx context.Context, r trial) error {
		in, out := r.own(r.count), make([]int32, r.count*r.Size())
		if r.inPlace {
			copy(r.piece(out), in)
			in = r.piece(out)
		}
		return check(client.AllGather(ctx, r.Comm, out, in), out, naiveGather(r.Size(), r.count, r.salt))
	},
	"reduce-scatter": func(ctx context.Context, r trial) error {
		in, out := r.own(r.count*r.Size()), make([]int32, r.count)
		if r.inPlace {
			out = r.piece(in)
		}
		return check(client.ReduceScatter(ctx, r.Comm, out, in, client.Sum), out, r.piece(naiveSum(r.Size(), len(in), r.salt)))
	},
	"gather": func(ctx context.Context, r trial) error {
		var out, want []int32
		if r.Rank() == r.root {
			out, want = make([]int32, r.count*r.Size()), naiveGather(r.Size(), r.count, r.salt)
		}
		return check(client.Gather(ctx, r.Comm, out, r.own(r.count), r.root), out, want)
	},
	"scatter": func(ctx context.Context, r trial) error {
		out, all := make([]int32, r.count), r.count*r.Size()
		return check(client.Scatter(ctx, r.Comm, out, r.own(all), r.root), out, r.piece(tensor(r.root, all, r.salt)))
	},
	"all-to-all": func(ctx context.Context, r trial) error {
		count := func(from, to int) int { return r.count * ((from + 2*to) % 3) / 2 }
		var in, want []int32
		var inCounts, outCounts []int
		for peer := range r.Size() {
			in = append(in, tensor(r.Rank(), count(r.Rank(), peer), int32(peer))...)
			want = append(want, tensor(peer, count(peer, r.Rank()), int32(r.Rank()))...)
			inCounts, outCounts = append(inCounts, count(r.Rank(), peer)), append(outCounts, count(peer, r.Rank()))
		}
		out := make([]int32, len(want))
		return check(client.AllToAll(ctx, r.Comm, out, in, outCounts, inCounts), out, want)
	},
	"send and receive": func(ctx context.Context, r trial) error {
		to, from := (r.Rank()+r.root)%r.Size(), (r.Rank()+r.Size()-r.root)%r.Size()
		first := client.StartSend(ctx, r.Comm, r.own(r.count), to, int64(r.salt))
		second := client.StartSend(ctx, r.Comm, r.own(3), to, -1)
		long, short := make([]int32, r.count), make([]int32, 3)
		_, err := client.Receive(ctx, r.Comm, short, from, -1)
		sender, anyErr := client.Receive(ctx, r.Comm, long, client.AnyRank, int64(r.salt))
		err = check(errors.Join(err, anyErr, first.Wait(), second.Wait()), []int{sender}, []int{from})
		return check(check(err, long, tensor(from, r.count, r.salt)), short, tensor(from, 3, r.salt))
	},
}

func randomCalls(ctx context.Context, c *client.Comm) error {
	var names []string
	for name := range collectives {
		names = append(names, name)
	}
	slices.Sort(names)
	random := rand.New(rand.NewPCG(1, uint64(c.Size())))
	for _, around := range []int{0, 1, 1024, 2500, 8192, 70_000, 270_000, 1_100_000} {
		if around*c.Size()*c.Size() > 12<<20 {
			break // the twin of a gather takes that many elements
		}
		for _, name := range names {
			r := trial{c, around, random.IntN(c.Size()), random.Int32(), random.IntN(2) == 0}
			if around > 1 {
				r.count += random.IntN(5) - 2
			}
			if err := collectives[name](ctx, r); err != nil {
				return fmt.Errorf("%s of %d with root %d: %w", name, r.count, r.root, err)
			}
		}
	}
	return c.Barrier(ctx)
}

func TestEveryCollectiveMatchesItsNaiveTwin(t *testing.T) { onEveryLayout(t, randomCalls) }

func TestEveryCollectiveOnLargeNodes(t *testing.T) {
	for name, nodeOf := range map[string][]int{"1x16": make([]int, 16), "1x64": make([]int, 64), "1+16": append(make([]int, 16), 1), "1+64": append(make([]int, 64), 1)} {
		t.Run(name, func(t *testing.T) {
			g := connect(t, nodeOf)
			g.each(t, randomCalls)
			want := naiveSum(len(g), 700_001, 1)
			g.each(t, func(ctx context.Context, c *client.Comm) error {
				data := tensor(c.Rank(), len(want), 1)
				return check(client.AllReduce(ctx, c, data, client.Sum), data, want)
			})
		})
	}
}

func TestEveryCollectiveInOtherModes(t *testing.T) {
	for variable, value := range map[string]string{"RINGD_STREAMS": "3", "RINGD_ENCRYPT": "true", "RINGD_MIN_RANKS": "1"} {
		t.Run(variable, func(t *testing.T) {
			t.Setenv(variable, value)
			connect(t, []int{0, 1, 0}).each(t, randomCalls)
		})
	}
}

func TestAsynchronousCallsTakeEffectInOrder(t *testing.T) {
	onEveryLayout(t, func(ctx context.Context, c *client.Comm) error {
		var requests []client.Request
		var buffers [][]int32
		chained, power := []int64{1}, int64(1)
		for i := range 300 {
			data := tensor(c.Rank(), 1+i*i*i%40_000*(i%10/9), int32(i))
			requests, buffers = append(requests, client.StartAllReduce(ctx, c, data, data, client.Sum)), append(buffers, data)
			if i%20 == 0 {
				client.StartAllReduce(ctx, c, chained, chained, client.Sum)
				power *= int64(c.Size())
			}
		}
		for i, request := range slices.Backward(requests) {
			if err := check(request.Wait(), buffers[i], naiveSum(c.Size(), len(buffers[i]), int32(i))); err != nil || !request.Done() {
				return fmt.Errorf("call %d: %w", i, err)
			}
		}
		return check(nil, chained, []int64{power})
	})
}

func TestARankInACollectiveHoldsUpNoMail(t *testing.T) {
	const sends = 2000
	connect(t, []int{0, 1, 1}).each(t, func(ctx context.Context, c *client.Comm) (err error) {
		data := make([]byte, 4096)
		var early []client.Request
		switch c.Rank() {
		case 0:
			for range sends {
				early = append(early, client.StartSend(ctx, c, data, 1, 0))
			}
			err = client.Send(ctx, c, data, 2, 0)
		case 2:
			_, err = client.Receive(ctx, c, data, 0, 0)
		}
		err = errors.Join(err, c.Barrier(ctx))
		for i := 0; i < sends && err == nil && c.Rank() == 1; i++ {
			_, err = client.Receive(ctx, c, data, 0, 0)
		}
		for _, request := range early {
			err = cmp.Or(err, request.Wait())
		}
		return err
	})
}

func TestSubgroupsRunSideBySide(t *testing.T) {
	connect(t, layouts["cyclic"]).each(t, func(ctx context.Context, c *client.Comm) error {
		var subgroups []*client.Comm
		for _, ranks := range [][]int{{5, 1, 0}, {0, 3}, {2, 3, 4, 1}, {4}} {
			if !slices.Contains(ranks, c.Rank()) {
				continue
			}
			sub, err := c.Subgroup(ctx, ranks)
			if err != nil {
				return err
			}
			if err := check(nil, append(sub.Members(), ranks[sub.Rank()]), append(ranks, c.Rank())); err != nil {
				return err
			}
			subgroups = append(subgroups, sub)
		}
		results := make(chan error)
		for _, sub := range subgroups {
			go func() {
				results <- errors.Join(collectives["all-reduce"](ctx, trial{Comm: sub, count: 300_000}),
					collectives["all-gather"](ctx, trial{Comm: sub, count: 5}), sub.Close())
			}()
		}
		var err error
		for range subgroups {
			err = errors.Join(err, <-results)
		}
		return errors.Join(err, c.Barrier(ctx))
	})
}

func TestABadArgumentIsRefusedAndTheGroupGoesOn(t *testing.T) {
	connect(t, layouts["1x2"]).each(t, func(ctx context.Context, c *client.Comm) error {
		data := make([]float32, 8)
		_, allocErr := client.Alloc[float64](c, 1<<50)
		_, subgroupErr := c.Subgroup(ctx, []int{0, 1, 1})
		for i, err := range []error{
			client.AllReduce(ctx, c, data, client.Xor),
			client.AllReduce(ctx, c, data, 0),
			client.AllReduceInto(ctx, c, data[:4], data[1:5], client.Sum),
			client.AllReduceInto(ctx, c, data[:3], data[4:], client.Sum),
			client.Broadcast(ctx, c, data, 2),
			client.AllGather(ctx, c, data[:5], data[6:]),
			client.AllToAll(ctx, c, data[:4], data[4:], []int{1, 2}, nil),
			client.Send(ctx, c, data, -1, 0),
			client.Free(c, data),
			allocErr, subgroupErr,
		} {
			if !errors.Is(err, client.ErrInvalid) {
				return fmt.Errorf("call %d returned %v", i, err) //nolint:errorlint // it may be nil
			}
		}
		if err := errors.Join(c.Barrier(ctx), c.Close()); err != nil {
			return err
		}
		return check(nil, []bool{errors.Is(c.Barrier(ctx), client.ErrClosed)}, []bool{true})
	})
}
