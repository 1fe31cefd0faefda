package main

import (
	"os"
	"os/exec"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/ringd/ringd/cmd/ringd/internal/steps"
	"github.com/ringd/ringd/cmd/ringd/internal/supervise"
	"github.com/ringd/ringd/internal/settings"
)

const (
	// maxLocalRanks bounds the processes that one ringd run starts.
	maxLocalRanks = 4096
	// restartsWithSpares stands in for --max-restarts, without which a spare would be of no use.
	restartsWithSpares = 10
)

type runOptions struct {
	supervise.Options
	ranks, nodes int
	layout       []int
}

func runCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "run [flags] -- COMMAND [ARG...]",
		Short: "wrap one rank under a launcher, or launch several on this machine",
		Example: `  ringd run -n 4 -- python train.py
  ringd run -n 4 --nodes 2 -- ./trainer
  srun -N4 --ntasks-per-node=8 ringd run --bind-gpu -- python train.py
  ringd run --spares 1 --checkpoints out -- python train.py    # in a batch script
  mpirun -np 32 ringd run -- ./trainer`,
	}
	flags := c.Flags()
	o := &runOptions{Options: supervise.Options{Report: report}}
	flags.IntVarP(&o.ranks, "ranks", "n", 0, "launch `N` ranks on this machine, with no other launcher")
	flags.IntVar(&o.nodes, "nodes", 0, "spread them over `K` daemons that talk over loopback")
	flags.IntSliceVar(&o.layout, "layout", nil, "or give the `ranks` of each daemon, such as 3,1,1")
	flags.IntVar(&o.MaxRestarts, "max-restarts", 0, "start a rank that failed again, up to `N` times; with --spares, all ranks")
	flags.IntVar(&o.Spares, "spares", 0, "restart all ranks after a failure, and keep the last `K` nodes to replace lost ones")
	flags.StringVar(&o.Checkpoints, "checkpoints", "", "with --spares, the `folder` of the job's checkpoints: a torn one is set aside")
	flags.BoolVar(&o.BindGPU, "bind-gpu", false, "narrow each rank's CUDA_VISIBLE_DEVICES to its own GPU")
	flags.VisitAll(func(flag *pflag.Flag) { o.Consumed = append(o.Consumed, settings.Variable(flag.Name)) })
	flags.SetInterspersed(false)
	return withSettings(c, func(s settings.Settings, argv []string) error {
		// Zero otherwise means that another launcher places the ranks.
		if flags.Changed("ranks") && o.ranks == 0 {
			return usagef("-n wants 1 to %d ranks, not 0", maxLocalRanks)
		}
		isGiven := func(name string) bool { return flags.Changed(name) || os.Getenv(settings.Variable(name)) != "" }
		o.Argv, o.Together = argv, isGiven("spares")
		if o.Together && !isGiven("max-restarts") {
			o.MaxRestarts = restartsWithSpares
		}
		return o.run(s)
	})
}

func (o *runOptions) run(s settings.Settings) error {
	layout, err := o.placeRanks()
	switch {
	case err != nil:
		return err
	case len(o.Argv) == 0:
		return usagef("no command given")
	case o.MaxRestarts < 0:
		return usagef("--max-restarts %d is negative", o.MaxRestarts)
	case o.Spares < 0:
		return usagef("--spares %d is negative", o.Spares)
	case o.Together && s.MinRanks > 0:
		return usagef("--spares restarts all ranks, and --min-ranks goes on with those that are left: choose one")
	case o.Checkpoints != "" && !o.Together:
		return usagef("--checkpoints matters only when all ranks restart: add --spares, if only as 0")
	case layout != nil && s.MinRanks > o.ranks:
		return usagef("--min-ranks %d is more than the %d ranks of the job", s.MinRanks, o.ranks)
	}
	if info, err := os.Stat(o.Checkpoints); err == nil && !info.IsDir() {
		return usagef("--checkpoints wants the folder that holds the checkpoints, and %s is a file", o.Checkpoints)
	}
	if err := s.PrepareReport(); err != nil {
		return usageError{err}
	}
	if _, err := exec.LookPath(o.Argv[0]); err != nil {
		report("ringd run: %v", err)
		return supervise.StartFailure(err)
	}
	if layout != nil {
		return supervise.Launch(o.Options, layout, s)
	}
	if o.Together && steps.IsWanted() {
		return steps.Run(os.Args[1:], report)
	}
	id, err := detect()
	if err != nil {
		return err
	}
	o.Step, err = steps.Inherit()
	if err != nil {
		return err
	}
	return supervise.Wrap(o.Options, id, s)
}

// placeRanks returns the number of ranks on each node, or nil if another launcher places them. It sets o.ranks to their sum.
func (o *runOptions) placeRanks() ([]int, error) {
	if o.layout != nil {
		total := 0
		for _, ranks := range o.layout {
			total += ranks
			if ranks < 1 || ranks > maxLocalRanks || total > maxLocalRanks {
				return nil, usagef("--layout wants at least one rank on each node, and at most %d in all", maxLocalRanks)
			}
		}
		if o.ranks != 0 && o.ranks != total || o.nodes != 0 && o.nodes != len(o.layout) {
			return nil, usagef("--layout has %d ranks on %d nodes, which contradicts -n or --nodes", total, len(o.layout))
		}
		o.ranks = total
		return o.layout, nil
	}
	switch {
	case o.ranks == 0 && o.nodes == 0:
		return nil, nil
	case o.ranks < 1 || o.ranks > maxLocalRanks:
		return nil, usagef("-n wants 1 to %d ranks, not %d", maxLocalRanks, o.ranks)
	case o.nodes < 0 || o.nodes > o.ranks:
		return nil, usagef("--nodes wants 1 to %d nodes for %d ranks, not %d", o.ranks, o.ranks, o.nodes)
	}
	layout := make([]int, max(o.nodes, 1))
	for rank := range o.ranks {
		layout[rank%len(layout)]++
	}
	return layout, nil
}
