// Package client gives a Go program the collectives of its Slurm or MPI job.
//
//	comm, err := client.Connect(ctx)
//	...
//	defer comm.Close()
//	err = client.AllReduce(ctx, comm, gradients, client.Sum)
//
// All ranks must make the same collective calls in the same order. A call that cannot finish returns a
// [*Fault] on every rank, and so do all later calls, until [Comm.Recover].
package client

import (
	"context"
	"slices"
	"time"

	"github.com/ringd/ringd/client/internal/comm"
	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/internal/data/plan"
)

// Comm is one rank's handle on a group. It may be used from several goroutines, but the order of
// collectives is then the program's to keep.
type Comm comm.Comm

func (c *Comm) core() *comm.Comm { return (*comm.Comm)(c) }

// An Option overrides what Connect would take from the launcher or from the RINGD_* variables. A zero states nothing.
type Option struct{ apply func(*comm.Options) }

// WithRank states this process's rank and the job's size. One rank gets the id from [NewUniqueID] and hands it round.
func WithRank(rank, size int, uniqueID string) Option {
	return Option{func(o *comm.Options) { o.Rank, o.Size, o.UniqueID = rank, size, uniqueID }}
}

// WithTimeout sets the deadline of each call, like RINGD_TIMEOUT.
func WithTimeout(timeout time.Duration) Option {
	return Option{func(o *comm.Options) { o.Timeout = timeout }}
}

// WithMinRanks makes the group elastic, like RINGD_MIN_RANKS: it goes on while that many ranks are left.
func WithMinRanks(ranks int) Option { return Option{func(o *comm.Options) { o.MinRanks = ranks }} }

// WithRoundOnce carries sums of half types between nodes as float32, like RINGD_ROUND_ONCE.
func WithRoundOnce() Option { return Option{func(o *comm.Options) { o.RoundOnce = true }} }

// NewUniqueID makes the id of a job that states its own ranks. One of them must run on this host.
// The id holds the job's secret.
func NewUniqueID() (string, error) { return comm.NewUniqueID() }

// Connect joins the job, and returns when all its ranks have. It starts this node's daemon if there is none.
// The context bounds only the start-up.
func Connect(ctx context.Context, options ...Option) (*Comm, error) {
	var chosen comm.Options
	for _, option := range options {
		if option.apply != nil {
			option.apply(&chosen)
		}
	}
	core, err := comm.Connect(ctx, chosen)
	return (*Comm)(core), public(err)
}

// Rank is this process's number, from 0 to Size()-1. It never changes.
func (c *Comm) Rank() int { return c.core().Rank() }

// Size counts the group's ranks. In an elastic group it includes those that are missing.
func (c *Comm) Size() int { return c.core().Size() }

// Members lists the ranks that are present, in rank order, by the ranks that they were launched with.
func (c *Comm) Members() []int { return slices.Clone(c.core().Members()) }

// Contributors is what Members was for the last collective that succeeded. Only in an elastic group can they differ.
func (c *Comm) Contributors() []int { return slices.Clone(c.core().Contributors()) }

// Barrier returns when all ranks have called it.
func (c *Comm) Barrier(ctx context.Context) error {
	return c.run(ctx, &engine.Spec{Kind: plan.Barrier})
}

// Subgroup makes a group of the listed ranks, numbered in that order. Only they call it, with the same list.
// It runs beside its parent, has faults of its own, is not elastic, and must be closed by itself.
func (c *Comm) Subgroup(ctx context.Context, ranks []int) (*Comm, error) {
	core, err := c.core().Subgroup(ctx, ranks, 0)
	return (*Comm)(core), public(err)
}

// Abort fails the pending and later calls of all ranks, with a fault that names this rank and the reason.
func (c *Comm) Abort(reason string) { c.core().Abort(reason) }

// Recover returns a working Comm of the ranks that are left, once they have all called it. Their ranks are dense
// again, unless the group is elastic. The old Comm is spent either way, and needs no Close.
func (c *Comm) Recover(ctx context.Context) (*Comm, error) {
	core, err := c.core().Recover(ctx)
	return (*Comm)(core), public(err)
}

// Admit lets restarted ranks into an elastic group, and returns who they are, so that a peer can send them its
// state. All ranks call it at the top of each step; it is a newcomer's first call. In other groups it does nothing.
func (c *Comm) Admit(ctx context.Context) (newcomers []int, err error) {
	newcomers, err = c.core().Admit(ctx)
	return newcomers, public(err)
}

// Close leaves the group. Other ranks finish the calls that this one has finished. It waits for no other rank, but
// gives the daemon up to 3 s to pass on what this one leaves behind.
func (c *Comm) Close() error { return c.core().Close() }

func (c *Comm) run(ctx context.Context, spec *engine.Spec) error {
	return public(c.core().Run(ctx, spec))
}

// Request follows an asynchronous call. It need not be waited for, but the call's buffers must be
// left alone until it has ended.
type Request comm.Request

// Wait returns the call's result once it has ended. The context that started the call bounds the wait.
func (r Request) Wait() error {
	_, err := comm.Request(r).Wait(engine.Forever)
	return public(err)
}

// Done reports whether Wait would return at once.
func (r Request) Done() bool {
	ended, _ := comm.Request(r).Wait(0)
	return ended
}

// Contributors says who took part in an elastic group's collective that has succeeded. Otherwise it is nil.
func (r Request) Contributors() []int { return slices.Clone(comm.Request(r).Contributors()) }
