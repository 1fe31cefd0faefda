package client_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/ringd/ringd/client"
)

func gradient(rank, count int) []float32 {
	random, data := rand.New(rand.NewPCG(uint64(rank), 1)), make([]float32, count)
	for i := range data {
		data[i] = float32(random.NormFloat64())
	}
	return data
}

func averageGradient(ranks, count int) []float32 {
	average := make([]float32, count)
	for rank := range ranks {
		for i, value := range gradient(rank, count) {
			average[i] += value / float32(ranks)
		}
	}
	return average
}

func checkError(err error, got, want []float32, least, most float64) error {
	var wrong, all float64
	for i := range want {
		wrong, all = wrong+float64((got[i]-want[i])*(got[i]-want[i])), all+float64(want[i]*want[i])
	}
	if share := math.Sqrt(wrong / all); err == nil && !(share >= least && share <= most) {
		return fmt.Errorf("the relative error of %d elements is %g, and not between %g and %g", len(want), share, least, most)
	}
	return err
}

func TestOnlyWhatCrossesTheNetworkIsRounded(t *testing.T) {
	for _, name := range []string{"1x2", "2x1", "3+1+1"} {
		ranks := len(layouts[name])
		count, g := ranks*120_001, connect(t, layouts[name])
		want := averageGradient(ranks, count)
		for format, bound := range map[client.Format]float64{client.BF16: 0.003, client.Int8: 0.01} {
			least, most, how := bound/10, bound, client.Compression{Format: format}
			if name == "1x2" {
				least, most = 0, 1e-6
			}
			g.each(t, func(ctx context.Context, c *client.Comm) error {
				in, out, piece := gradient(c.Rank(), count), make([]float32, count), count/ranks
				return errors.Join(checkError(client.AllReduceCompressed(ctx, c, out, in, client.Avg, how), out, want, least, most),
					checkError(client.ReduceScatterCompressed(ctx, c, out[:piece], in, client.Avg, how), out, want[c.Rank()*piece:][:piece], least, most))
			})
		}
	}
}

func TestCompressedHalfTypesAreSummedInFloat32(t *testing.T) {
	connect(t, layouts["5x1"]).each(t, func(ctx context.Context, c *client.Comm) error {
		data := slices.Repeat([]client.BFloat16{client.NewBFloat16([]float32{256, 1, 1, 1, 1}[c.Rank()])}, 100_000)
		err := client.AllReduceCompressed(ctx, c, data, data, client.Sum, client.Compression{Format: client.BF16})
		return check(err, data, slices.Repeat([]client.BFloat16{client.NewBFloat16(260)}, len(data)))
	})
}

func TestInt8CarriesItsErrorAndGivesTheSameBitsEverywhere(t *testing.T) {
	const count, steps = 600_000, 8
	want := averageGradient(3, count)
	var mu sync.Mutex
	var first []float32
	for _, streams := range []string{"1", "4"} {
		t.Setenv("RINGD_STREAMS", streams)
		connect(t, []int{0, 1, 1}).each(t, func(ctx context.Context, c *client.Comm) error {
			in, outs, mean := gradient(c.Rank(), count), make([]float32, (steps+1)*count), make([]float32, count)
			var last client.Request
			for step := range steps + 1 {
				how := client.Compression{Format: client.Int8, Buffer: 7}
				if step == steps {
					how.Buffer += 1 << 16
				}
				last = client.StartAllReduceCompressed(ctx, c, outs[step*count:][:count], in, client.Avg, how)
			}
			err := last.Wait()
			for i, value := range outs[count : steps*count] { // the first call keeps no errors
				mean[i%count] += value / (steps - 1)
			}
			mu.Lock()
			defer mu.Unlock()
			if first == nil {
				first = outs
			}
			return errors.Join(checkError(err, mean, want, 0, 0.01/(steps-1)), check(nil, outs[steps*count:], outs[:count]), check(nil, outs, first))
		})
	}
}

func TestWhatIsNotFiniteSurvivesCompression(t *testing.T) {
	inf := float32(math.Inf(1))
	connect(t, []int{0, 1, 2}).each(t, func(ctx context.Context, c *client.Comm) error {
		for _, format := range []client.Format{client.BF16, client.Int8} {
			for _, isOdd := range []bool{false, true, false} {
				data := gradient(c.Rank(), 9000)
				if isOdd {
					data[4000+c.Rank()] = []float32{inf, -inf, inf - inf}[c.Rank()]
				}
				if err := client.AllReduceCompressed(ctx, c, data, data, client.Sum, client.Compression{Format: format, Buffer: 1}); err != nil {
					return err
				}
				odd := fmt.Sprint(slices.DeleteFunc(data, func(value float32) bool { return value-value == 0 }))
				if want := map[bool]string{true: "[+Inf -Inf NaN]", false: "[]"}[isOdd]; odd != want {
					return fmt.Errorf("format %d has left %s, and not %s", format, odd, want)
				}
			}
		}
		return nil
	})
}

func TestCompressionIsCheckedAndCompared(t *testing.T) {
	connect(t, layouts["2x1"]).each(t, func(ctx context.Context, c *client.Comm) error {
		data, how := gradient(0, 9000), client.Compression{Format: client.Int8}
		for _, err := range []error{
			client.AllReduceCompressed(ctx, c, []int32{1}, []int32{1}, client.Sum, how),
			client.AllReduceCompressed(ctx, c, data, data, client.Max, how),
			client.AllReduceCompressed(ctx, c, data, data, client.Sum, client.Compression{Format: 3}),
		} {
			if !errors.Is(err, client.ErrInvalid) {
				return fmt.Errorf("a call that cannot be compressed gave %w", err)
			}
		}
		how.Format = []client.Format{client.Int8, 0}[c.Rank()]
		err := client.AllReduceCompressed(ctx, c, data, data, client.Sum, how)
		if err == nil || !strings.Contains(err.Error(), "mismatch") || !strings.Contains(err.Error(), "with --compress int8") {
			return fmt.Errorf("different formats gave %w", err)
		}
		return check(nil, data, gradient(0, 9000))
	})
}
