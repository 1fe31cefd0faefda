package client_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/client"
)

var naiveOps = map[client.Op]func(a, b int) int{
	client.Sum: func(a, b int) int { return a + b }, client.Avg: func(a, b int) int { return a + b },
	client.Prod: func(a, b int) int { return a * b },
	client.Min:  func(a, b int) int { return min(a, b) }, client.Max: func(a, b int) int { return max(a, b) },
	client.And: func(a, b int) int { return a & b }, client.Or: func(a, b int) int { return a | b },
	client.Xor: func(a, b int) int { return a ^ b },
}

// everyOp uses values whose results every type holds exactly, at an odd alignment.
func everyOp[T client.Element](ctx context.Context, c *client.Comm, last client.Op, from func(float64) T) error {
	value := func(rank, i int) int { return 1 + (i*7+rank*i/3)%3 }
	for op := client.Sum; op <= last; op++ {
		for _, count := range []int{37, 20_001} {
			data, want := make([]T, count+1)[1:], make([]T, count)
			for i := range data {
				result := value(0, i)
				for rank := 1; rank < c.Size(); rank++ {
					result = naiveOps[op](result, value(rank, i))
				}
				data[i], want[i] = from(float64(value(c.Rank(), i))), from(float64(result))
				if op == client.Avg {
					want[i] = from(float64(result) / float64(c.Size()))
				}
			}
			if err := check(client.AllReduce(ctx, c, data, op), data, want); err != nil {
				return fmt.Errorf("%v of %T: %w", op, data, err)
			}
		}
	}
	return nil
}

func convert[T ~float32 | ~float64 | ~int8 | ~uint8 | ~int16 | ~int32 | ~int64](value float64) T {
	return T(value)
}

func TestEveryTypeAndOp(t *testing.T) {
	type weight float32
	for _, nodeOf := range [][]int{{0, 0, 0}, {0, 1, 1, 2}} {
		connect(t, nodeOf).each(t, func(ctx context.Context, c *client.Comm) error {
			return errors.Join(
				everyOp(ctx, c, client.Avg, convert[weight]), everyOp(ctx, c, client.Avg, convert[float64]),
				everyOp(ctx, c, client.Avg, func(v float64) client.Float16 { return client.NewFloat16(float32(v)) }),
				everyOp(ctx, c, client.Avg, func(v float64) client.BFloat16 { return client.NewBFloat16(float32(v)) }),
				everyOp(ctx, c, client.Xor, convert[int8]), everyOp(ctx, c, client.Xor, convert[uint8]),
				everyOp(ctx, c, client.Xor, convert[int16]), everyOp(ctx, c, client.Xor, convert[int32]),
				everyOp(ctx, c, client.Xor, convert[int64]))
		})
	}
}

// A node's only rank divides as it adds the last part, in each algorithm, and the other ranks afterwards.
func TestAReduceScatterDividesOnce(t *testing.T) {
	for _, nodeOf := range [][]int{{0, 1}, {0, 1, 2, 3, 4}, {0, 1, 1}} {
		connect(t, nodeOf).each(t, func(ctx context.Context, c *client.Comm) error {
			for _, count := range []int{3, 2000, 10_000, 300_000} {
				in, out := slices.Repeat([]float32{float32(2 * c.Rank())}, count*c.Size()), make([]float32, count)
				err := client.ReduceScatter(ctx, c, out, in, client.Avg)
				if err := check(err, out, slices.Repeat([]float32{float32(c.Size() - 1)}, count)); err != nil {
					return err
				}
			}
			return nil
		})
	}
}

func TestHalfTypesAreRoundedOnce(t *testing.T) {
	sum := func(ctx context.Context, c *client.Comm) error {
		for _, count := range []int{1, 2048, 9 * 70_000} {
			own := client.NewBFloat16(1)
			if c.Rank() == 0 {
				own = client.NewBFloat16(256)
			}
			data, want := slices.Repeat([]client.BFloat16{own}, count), slices.Repeat([]client.BFloat16{client.NewBFloat16(264)}, count)
			piece := make([]client.BFloat16, count/9)
			err := check(client.ReduceScatter(ctx, c, piece, data[:9*len(piece)], client.Sum), piece, want[:len(piece)])
			err = check(errors.Join(err, client.AllReduce(ctx, c, data, client.Sum)), data, want)
			if err != nil {
				return err
			}
		}
		return nil
	}
	connect(t, make([]int, 9)).each(t, sum)
	connect(t, []int{0, 1, 2, 3, 4, 5, 6, 7, 7}, client.WithRoundOnce()).each(t, sum)
}

func TestAFloat16AverageDoesNotOverflow(t *testing.T) {
	connect(t, layouts["3+1+1"]).each(t, func(ctx context.Context, c *client.Comm) error {
		data := []client.Float16{client.NewFloat16(60000)}
		return check(client.AllReduce(ctx, c, data, client.Avg), data, []client.Float16{client.NewFloat16(60000)})
	})
}

func TestTheBitsDependOnNeitherTimingNorStriping(t *testing.T) {
	for _, nodeOf := range [][]int{{0, 0, 0}, {0, 1, 2}} {
		var mu sync.Mutex
		first := map[int][]float32{}
		for _, streams := range []string{"1", "4"} {
			t.Setenv("RINGD_STREAMS", streams)
			connect(t, nodeOf).each(t, func(ctx context.Context, c *client.Comm) error {
				for _, count := range []int{3, 3, 3, 5000, 700_000, 700_000} {
					data := make([]float32, count)
					for i := range data {
						data[i] = []float32{16777216, 1, -16777216}[(c.Rank()+i)%3]
					}
					time.Sleep(rand.N(3 * time.Millisecond))
					err := client.AllReduce(ctx, c, data, client.Sum)
					mu.Lock()
					if first[count] == nil {
						first[count] = data
					}
					err = check(err, data, first[count])
					mu.Unlock()
					if err != nil {
						return err
					}
				}
				return nil
			})
		}
	}
}

func TestMoreThanFourGibibytes(t *testing.T) {
	const count = (math.MaxUint32 + 1 + 8) / 8
	// Untouched pages read as zeros and cost nothing, and one file mapped many times stands in for the output.
	const tile = 64 << 20
	file, err := unix.MemfdCreate("tile", 0)
	err = errors.Join(err, unix.Ftruncate(file, tile))
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Close(file) }()
	huge := func() ([]int64, func()) {
		memory, err := unix.Mmap(-1, 0, count*8, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
		if err != nil {
			panic(err)
		}
		_ = unix.Madvise(memory, unix.MADV_HUGEPAGE) // only for speed
		return unsafe.Slice((*int64)(unsafe.Pointer(&memory[0])), count), func() { _ = unix.Munmap(memory) }
	}
	connect(t, layouts["2x1"]).each(t, func(ctx context.Context, c *client.Comm) error {
		in, freeIn := huge()
		defer freeIn()
		out, freeOut := huge()
		defer freeOut()
		for start := tile / 8; start+tile/8 < count; start += tile / 8 {
			if _, err := unix.MmapPtr(file, 0, unsafe.Pointer(&out[start]), tile, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_FIXED); err != nil {
				return err
			}
		}
		in[0], in[count-1] = 1, int64(c.Rank()+10)
		err := client.AllReduceInto(ctx, c, out, in, client.Sum)
		return check(err, []int64{out[0], out[1], out[count-1]}, []int64{2, 0, 21})
	})
}

func TestACallAllocatesNothing(t *testing.T) {
	for _, name := range []string{"1x2", "2x1"} {
		g := connect(t, layouts[name])
		const runs = 25
		calls := func(ctx context.Context, c *client.Comm) func() error {
			small, large := make([]float32, 2), make([]float32, 200_000)
			return func() error {
				return errors.Join(client.AllReduce(ctx, c, small, client.Sum), client.AllReduce(ctx, c, large, client.Sum),
					client.StartAllReduce(ctx, c, small, small, client.Max).Wait(), c.Barrier(ctx))
			}
		}
		g.each(t, func(ctx context.Context, c *client.Comm) (err error) {
			call := calls(ctx, c)
			// The watch on the daemon allocates by the clock, which counts on a busy machine. So the median round decides.
			var allocations []float64
			for i := 0; i < runs && err == nil; i++ {
				if c.Rank() == 0 {
					allocations = append(allocations, testing.AllocsPerRun(1, func() { err = errors.Join(err, call()) }))
				} else {
					err = errors.Join(call(), call()) // AllocsPerRun warms up first
				}
			}
			if slices.Sort(allocations); len(allocations) == runs && allocations[runs/2] > 0 {
				return fmt.Errorf("%v allocations per round on %s", allocations, name)
			}
			return err
		})
	}
}
