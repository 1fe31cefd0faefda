package main

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"strconv"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/settings"
)

const (
	// maxLocalRanks bounds the processes that one ringd run starts.
	maxLocalRanks = 4096
	// restartsWithSpares stands in for --max-restarts, without which a spare would be of no use.
	restartsWithSpares = 10
)

type runOptions struct {
	ranks, nodes int
	layout       []int
	maxRestarts  int
	// together says that --spares was given, if only as 0.
	spares   int
	together bool
	bindGPU  bool
}

func runCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "run [flags] -- COMMAND [ARG...]",
		Short: "wrap one rank under a launcher, or launch several on this machine",
		Example: `ringd run -n 4 -- python train.py
ringd run -n 4 --nodes 2 -- ./trainer
srun -N4 --ntasks-per-node=8 ringd run --bind-gpu -- python train.py
srun -N5 --no-kill -K0 ringd run --spares 1 -- python train.py
mpirun -np 32 ringd run -- ./trainer`,
	}
	flags := c.Flags()
	o := new(runOptions)
	o.bind(flags)
	flags.SetInterspersed(false)
	return withSettings(c, func(s settings.Settings, argv []string) error {
		// Zero otherwise means that another launcher places the ranks.
		if flags.Changed("ranks") && o.ranks == 0 {
			return usagef("-n wants 1 to %d ranks, not 0", maxLocalRanks)
		}
		isGiven := func(name string) bool { return flags.Changed(name) || os.Getenv(settings.Variable(name)) != "" }
		if o.together = isGiven("spares"); o.together && !isGiven("max-restarts") {
			o.maxRestarts = restartsWithSpares
		}
		return o.run(s, argv)
	})
}

func (o *runOptions) bind(flags *pflag.FlagSet) {
	flags.IntVarP(&o.ranks, "ranks", "n", 0, "launch `N` ranks on this machine, with no other launcher")
	flags.IntVar(&o.nodes, "nodes", 0, "spread them over `K` daemons that talk over loopback")
	flags.IntSliceVar(&o.layout, "layout", nil, "or give the `ranks` of each daemon, such as 3,1,1")
	flags.IntVar(&o.maxRestarts, "max-restarts", 0, "start a rank that failed again, up to `N` times; with --spares, all ranks")
	flags.IntVar(&o.spares, "spares", 0, "restart all ranks after a failure, and keep the last `K` nodes to replace lost ones")
	flags.BoolVar(&o.bindGPU, "bind-gpu", false, "narrow each rank's CUDA_VISIBLE_DEVICES to its own GPU")
}

func (o *runOptions) run(s settings.Settings, argv []string) error {
	layout, err := o.placeRanks()
	switch {
	case err != nil:
		return err
	case len(argv) == 0:
		return usagef("no command given")
	case o.maxRestarts < 0:
		return usagef("--max-restarts %d is negative", o.maxRestarts)
	case o.spares < 0:
		return usagef("--spares %d is negative", o.spares)
	case o.together && s.MinRanks > 0:
		return usagef("--spares restarts all ranks, and --min-ranks goes on with those that are left: choose one")
	}
	if _, err := exec.LookPath(argv[0]); err != nil {
		report("ringd run: %v", err)
		return startFailure(err)
	}
	if s.Binary == "" {
		if s.Binary, err = os.Executable(); err != nil {
			return err
		}
	}
	crew := newCrew(argv, o)
	if layout == nil {
		return o.wrap(crew, s)
	}
	return o.launch(crew, layout, s)
}

// placeRanks returns the number of ranks on each node, or nil if another launcher places them.
func (o *runOptions) placeRanks() ([]int, error) {
	if o.layout != nil {
		total := 0
		for _, ranks := range o.layout {
			if total += ranks; ranks < 1 || ranks > maxLocalRanks || total > maxLocalRanks {
				return nil, usagef("--layout wants at least one rank on each node, and at most %d in all", maxLocalRanks)
			}
		}
		if o.ranks != 0 && o.ranks != total || o.nodes != 0 && o.nodes != len(o.layout) {
			return nil, usagef("--layout has %d ranks on %d nodes, which contradicts -n or --nodes", total, len(o.layout))
		}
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

// wrap runs the one rank that a launcher gave this process.
func (o *runOptions) wrap(crew *crew, s settings.Settings) error {
	id, err := detect()
	if err != nil {
		return err
	}
	job.KeepForChild()
	j, err := job.Resolve(crew.starting, id, s)
	if err != nil {
		return crew.explain(err)
	}
	host, port := launcherMaster(crew.starting, id, j)
	only, err := o.newTask(j, s, j.LocalRank, host, port)
	if err != nil {
		return err
	}
	only.stdin = os.Stdin
	failures, err := crew.run([]*task{only})
	if err != nil {
		return err
	}
	// A failed rank does not finalize, so the launcher reacts as it would without a wrapper.
	if len(failures) == 0 || s.MinRanks > 0 {
		if err := job.Finalize(); err != nil {
			report("ringd run: warning: rank %d: %v", j.Rank, err)
		}
	}
	if len(failures) > 0 {
		return failures[0]
	}
	return nil
}

// launch runs a whole job on this machine.
func (o *runOptions) launch(crew *crew, layout []int, s settings.Settings) error {
	jobs := job.OnLoopback(layout)
	if s.MinRanks > len(jobs) {
		return usagef("--min-ranks %d is more than the %d ranks of the job", s.MinRanks, len(jobs))
	}
	port, err := freeMasterPort(crew.starting, jobs[0].ID)
	if err != nil {
		return err
	}
	if s.Job != "" {
		for i := range jobs {
			jobs[i].ID = "job/" + s.Job + "/" + jobs[i].ID
		}
	}
	s.Join, s.Job = "", ""
	var tasks []*task
	for node, ranks := range layout {
		if len(layout) > 1 {
			s.NodeName, s.Interface = jobs[0].Hosts[node], "lo"
		}
		for _, j := range jobs[len(tasks):][:ranks] {
			// The nodes share this machine's GPUs, so they go by rank.
			t, err := o.newTask(j, s, j.Rank, loopback, strconv.Itoa(port))
			if err != nil {
				return err
			}
			tasks = append(tasks, t)
		}
	}
	tasks[0].stdin = os.Stdin
	failures, err := crew.run(tasks)
	if err != nil || len(failures) == 0 || s.MinRanks > 0 && len(tasks)-len(failures) >= s.MinRanks {
		return err
	}
	return failures[0]
}

// startFailure returns the exit code of a shell that could not start a command.
func startFailure(err error) exitCode {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return 127
	}
	return 126
}

// explain replaces the error of a start-up that a signal ended by that signal's exit code.
func (c *crew) explain(err error) error {
	if cause := context.Cause(c.starting); cause != nil {
		return cause
	}
	return err
}
