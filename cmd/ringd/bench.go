package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/cmd/ringd/internal/bench"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/settings"
)

type benchOptions struct {
	bench.Options
	sizes                 []string
	collective, dtype, op string
	device                string
	shared, asJSON        bool
}

func benchCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "bench [flags]",
		Short: "check and time a collective, as one rank of a job",
		Example: `  ringd run -n 4 --nodes 2 -- ringd bench --sizes 8,4K,25M
  srun -N4 --ntasks-per-node=8 ringd bench --json
  mpirun -np 8 ringd bench --collective all-gather --dtype bfloat16`,
		Args: cobra.NoArgs,
	}
	flags := c.Flags()
	o := new(benchOptions)
	flags.StringSliceVar(&o.sizes, "sizes", []string{"8", "4K", "64K", "1M", "25M"}, "`bytes` in a call's largest buffer; K, M and G are powers of 1024")
	flags.StringVar(&o.collective, "collective", string(bench.AllReduce), "the `name` of one of "+strings.Join(bench.Collectives(), ", "))
	flags.StringVar(&o.dtype, "dtype", "float32", "the element `type`")
	flags.StringVar(&o.op, "op", "sum", "the `reduction`")
	flags.StringVar(&o.device, "device", "cpu", "`where` the buffers are: cpu or cuda")
	flags.BoolVar(&o.shared, "shared", false, "allocate the buffers in shared memory")
	flags.IntVar(&o.Async, "async", 0, "start `N` all-reduces, then wait for them; the time is per call")
	flags.DurationVar(&o.Idle, "idle", 0, "sleep this `long` before each timed call")
	flags.BoolVar(&o.Once, "once", false, "make and time only one checked call per size")
	flags.BoolVar(&o.asJSON, "json", false, "print a line of JSON per size")
	return withSettings(c, o.run)
}

func (o *benchOptions) run(s settings.Settings, _ []string) (err error) {
	sizes, err := o.parse()
	if err != nil {
		return usageError{err}
	}
	var gpu bench.GPU
	if o.device == "cuda" {
		gpu, err = bench.OpenGPU(s.Devices)
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, gpu.Close()) }()
	}
	ctx := context.Background()
	comm, err := connectWith(ctx, s)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, comm.Close()) }()
	var device bench.Device = bench.Host{Comm: comm, Shared: o.shared}
	if gpu != nil {
		device = gpu.On(comm)
	}
	var wrong int64
	for i, bytes := range sizes {
		result, err := bench.Measure(ctx, comm, device, o.Options, bytes)
		if err == nil && comm.Rank() == 0 {
			err = o.print(result, i == 0)
		}
		if err != nil {
			return err
		}
		wrong += result.Wrong
	}
	if wrong > 0 {
		return fmt.Errorf("%d elements were wrong", wrong)
	}
	return nil
}

func (o *benchOptions) parse() (sizes []int, err error) {
	var problems [3]error
	o.Collective, problems[0] = bench.ParseCollective(o.collective)
	o.DType, problems[1] = kernel.ParseDType(o.dtype)
	o.Op, problems[2] = kernel.ParseOp(o.op)
	if err := errors.Join(problems[:]...); err != nil {
		return nil, err
	}
	for _, text := range o.sizes {
		bytes, err := bench.ParseSize(text)
		if err != nil {
			return nil, err
		}
		sizes = append(sizes, bytes)
	}
	switch {
	case o.device != "cpu" && o.device != "cuda":
		return nil, fmt.Errorf("unknown device %.40q; use cpu or cuda", o.device)
	case o.device == "cuda" && o.shared:
		return nil, errors.New("--shared is host memory, so it does not go with --device cuda")
	case len(sizes) == 0:
		return nil, errors.New("--sizes is empty")
	case o.Collective == bench.Barrier:
		sizes = []int{0}
	}
	return sizes, o.Validate()
}

// connectWith joins the job as a trainer does. The client reads its settings from the environment.
func connectWith(ctx context.Context, s settings.Settings) (*client.Comm, error) {
	environ := s.ReplaceIn(os.Environ())
	os.Clearenv()
	for _, entry := range environ {
		if name, value, _ := strings.Cut(entry, "="); name != "" {
			if err := os.Setenv(name, value); err != nil {
				return nil, err
			}
		}
	}
	return client.Connect(ctx)
}

func (o *benchOptions) print(r bench.Result, isFirst bool) error {
	if o.asJSON {
		return json.NewEncoder(os.Stdout).Encode(r)
	}
	var text string
	if isFirst {
		const columns = "#%12s %12s %12s %13s %13s %7s\n"
		text = fmt.Sprintf("# %s of %s on %d ranks\n", r.Collective, strings.TrimSpace(r.DType+" "+r.Op), r.Ranks) +
			fmt.Sprintf(columns, "size (B)", "count", "time (us)", "algbw (GB/s)", "busbw (GB/s)", "wrong")
	}
	_, err := fmt.Printf("%s%13d %12d %12.2f %13.3f %13.3f %7d\n", text, r.Bytes, r.Count, r.Microseconds, r.AlgorithmRate, r.BusRate, r.Wrong)
	return err
}
