// Package bench checks and times one collective. Its method is that of scripts/bench/mpibench.c,
// so that the two can be compared.
package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/internal/data/kernel"
)

const (
	batches       = 9
	bytesPerBatch = 32 << 20
	maxIterations = 200

	// MaxBytes bounds one rank's input, over all calls in flight.
	MaxBytes = 1 << 40
	// MaxAsync bounds the calls in flight.
	MaxAsync = 1 << 20
)

// Options say what to measure.
type Options struct {
	Collective Collective
	DType      kernel.DType
	Op         kernel.Op
	// Async is the number of all-reduces that are started together, each on a buffer of its own. With 0, calls block.
	Async int
	// Idle is how long all ranks sleep before each timed call.
	Idle time.Duration
	// Once times the checked call itself, and makes no other.
	Once bool
}

// Validate refuses what no job could measure.
func (o Options) Validate() error {
	switch {
	case o.Async < 0 || o.Async > MaxAsync:
		return fmt.Errorf("--async wants 0 to %d calls, not %d", MaxAsync, o.Async)
	case o.Async > 0 && o.Collective != AllReduce:
		return fmt.Errorf("--async works with %s only, not with %s", AllReduce, o.Collective)
	case o.Idle < 0:
		return fmt.Errorf("--idle %v is negative", o.Idle)
	}
	return kernel.Check(o.DType, o.Op)
}

// Result is the same on all ranks.
type Result struct {
	Collective Collective `json:"collective"`
	DType      string     `json:"dtype"`
	Op         string     `json:"op,omitempty"`
	Ranks      int        `json:"ranks"`
	// Bytes and Count describe a call's largest buffer.
	Bytes int `json:"bytes"`
	Count int `json:"count"`
	// Microseconds is the median, over the batches, of the slowest rank's mean time per call.
	Microseconds float64 `json:"time_us"`
	// AlgorithmRate is Bytes over the time, in GB/s. BusRate scales it to what one rank's link would carry.
	AlgorithmRate float64 `json:"algbw_gb_s"`
	BusRate       float64 `json:"busbw_gb_s"`
	// Wrong counts the wrong elements of all ranks.
	Wrong int64 `json:"wrong"`
}

// Measure is collective. It rounds bytes down to whole elements per rank, but not to none.
func Measure(ctx context.Context, comm *client.Comm, device Device, o Options, bytes int) (result Result, err error) {
	if bytes < 0 || bytes > MaxBytes/max(o.Async, 1) {
		return result, fmt.Errorf("%d calls of %d bytes exceed the limit of %d bytes", max(o.Async, 1), bytes, MaxBytes)
	}
	call := newCall(o, comm.Rank(), comm.Size(), bytes)
	buffers, err := device.Prepare(ctx, call)
	if err != nil {
		return result, err
	}
	defer func() { err = errors.Join(err, buffers.Free()) }()

	trial := trial{comm, call, buffers}
	times, wrong, err := trial.run(ctx)
	if err != nil {
		return result, err
	}
	total := []int64{wrong}
	if err := client.AllReduce(ctx, comm, total, client.Sum); err != nil {
		return result, err
	}
	if err := client.AllReduce(ctx, comm, times, client.Max); err != nil {
		return result, err
	}
	slices.Sort(times)
	// The total went through the code under test. If that is broken, this rank's own count must still show.
	return call.result(times[len(times)/2], max(wrong, total[0])), nil
}

func (c Call) result(seconds float64, wrong int64) Result {
	r := Result{Collective: c.Collective, DType: c.DType.String(), Ranks: c.Size, Count: c.count(), Microseconds: seconds * 1e6, Wrong: wrong}
	if c.Collective.reduces() {
		r.Op = c.Op.String()
	}
	r.Bytes = r.Count * c.DType.Size()
	if seconds > 0 {
		r.AlgorithmRate = float64(r.Bytes) / seconds / 1e9
		r.BusRate = r.AlgorithmRate * c.Collective.busFactor(c.Size)
	}
	return r
}

type trial struct {
	comm    *client.Comm
	call    Call
	buffers Buffers
}

// run checks a call before the timed ones, and another after them, when every slot has been reused.
func (t trial) run(ctx context.Context) (times []float64, wrong int64, err error) {
	first, wrong, err := t.check(0)
	if err != nil || t.call.Once {
		return []float64{first}, wrong, err
	}
	// Repeated sums of other numbers than zeros and NaNs would overflow. Zeros alone would pack to nothing, and flatter a slow link.
	steady := append(slices.Repeat([]byte{0xFF}, 8), make([]byte, 56)...)
	if err := t.buffers.Access(func(in, _ []byte) { tile(in, steady) }); err != nil {
		return nil, 0, err
	}
	times = make([]float64, batches)
	for i := range times {
		times[i], err = t.batch(ctx)
		if err != nil {
			return nil, 0, err
		}
	}
	_, wrongAfter, err := t.check(1)
	return times, wrong + wrongAfter, err
}

func (t trial) check(round int) (seconds float64, wrong int64, err error) {
	values := pattern{t.call, round}
	if err := t.buffers.Access(values.fill); err != nil {
		return 0, 0, err
	}
	seconds, err = t.time(1)
	if err != nil {
		return 0, 0, err
	}
	err = t.buffers.Access(func(_, out []byte) { wrong = values.countWrong(out) })
	return seconds, wrong, err
}

func (t trial) batch(ctx context.Context) (seconds float64, err error) {
	if err := t.comm.Barrier(ctx); err != nil {
		return 0, err
	}
	if t.call.Idle == 0 {
		return t.time(t.call.iterations())
	}
	// Go's own timers are too coarse to wake all ranks together.
	left := unix.NsecToTimespec(t.call.Idle.Nanoseconds())
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Nanosleep(&left, &left)
	}
	if err != nil {
		return 0, fmt.Errorf("sleep for --idle: %w", err)
	}
	return t.time(1)
}

func (t trial) time(iterations int) (seconds float64, err error) {
	start := time.Now()
	err = t.buffers.Repeat(iterations)
	return time.Since(start).Seconds() / float64(iterations*t.call.inFlight()), err
}

func (c Call) iterations() int {
	return max(1, min(maxIterations, bytesPerBatch/max(1, c.count()*c.DType.Size()))/c.inFlight())
}
