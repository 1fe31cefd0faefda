// Package comm is the one implementation of the client. The Go, C, Python and CUDA APIs only add types to it.
package comm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

// Comm is a rank's handle on a group. An ordinary one stays in one epoch; an elastic one moves on by itself.
type Comm struct {
	session *session
	current atomic.Pointer[epoch]
	// elastic is nil in an ordinary group.
	elastic *elastic
	// replaced is set once Recover has given the session to another Comm.
	replaced atomic.Bool

	mu sync.Mutex
	// subgroups counts the subgroups made so far with each list of ranks.
	subgroups map[string]int
}

func newComm(first *epoch) *Comm {
	c := &Comm{session: first.session, subgroups: map[string]int{}}
	c.current.Store(first)
	if first.layout.MinRanks > 0 {
		c.elastic = newElastic(c, first)
	}
	return c
}

// Rank is dense in an ordinary group. In an elastic one it is the rank's id, and never changes.
func (c *Comm) Rank() int {
	current := c.current.Load()
	if c.elastic != nil {
		return current.ids[current.rank]
	}
	return current.rank
}

// Size bounds Rank. In an elastic group it is the size at launch, whoever is missing.
func (c *Comm) Size() int {
	current := c.current.Load()
	if c.elastic != nil {
		return current.layout.Size
	}
	return len(current.ids)
}

// Elastic reports whether the group outlives its ranks.
func (c *Comm) Elastic() bool { return c.elastic != nil }

// Members lists the ids of the present ranks, in rank order. The caller must not change it.
func (c *Comm) Members() []int { return c.current.Load().ids }

// Contributors lists the ids of the ranks that took part in the last collective that succeeded.
func (c *Comm) Contributors() []int {
	if c.elastic != nil {
		return *c.elastic.contributors.Load()
	}
	return c.Members()
}

// Submit starts a call, and works on it for as long as patience allows. The call's buffers are
// not the caller's until the request has ended.
func (c *Comm) Submit(ctx context.Context, spec *engine.Spec, patience time.Duration) Request {
	if c.elastic != nil {
		return c.elastic.submit(ctx, spec, patience)
	}
	return Request{plain: c.current.Load().engine.Submit(ctx, spec, patience)}
}

// TryShort spares a caller what Submit needs, if the call can be made at once. If not, the caller must Submit it.
func (c *Comm) TryShort(spec *engine.Spec, patience time.Duration) bool {
	running := c.current.Load().engine
	return c.elastic == nil && running.OneNode && patience != engine.Async && running.TryShort(spec, patience)
}

// Engine is the present epoch's.
func (c *Comm) Engine() *engine.Engine { return c.current.Load().engine }

// Run makes a call and waits for it.
func (c *Comm) Run(ctx context.Context, spec *engine.Spec) error {
	_, err := c.Submit(ctx, spec, engine.Forever).Wait(engine.Forever)
	return err
}

// SetTimeout changes how long this rank's calls wait, those that are pending too.
func (c *Comm) SetTimeout(timeout time.Duration) error {
	changed := c.session.settings
	changed.Timeout = timeout
	if err := changed.Validate(); err != nil {
		return errs.Invalid("set-timeout", "%v", err)
	}
	c.session.timeout.Store(int64(timeout))
	return nil
}

// Timeout is what SetTimeout, or else the settings, have given.
func (c *Comm) Timeout() time.Duration { return c.session.callTimeout() }

// SetLabel gives the group a name for people.
func (c *Comm) SetLabel(label string) { c.session.send(wire.Request{Label: wire.Name(label)}) }

// SetRole tells people what ringd does for another backend in this group.
func (c *Comm) SetRole(role string) { c.session.send(wire.Request{Role: wire.Name(role)}) }

// ShowMPI tells the daemon where a watched MPI program stands.
func (c *Comm) ShowMPI(state *wire.MPIState) { c.session.send(wire.Request{MPI: state}) }

// Relay sends a message to another rank through the daemons.
func (c *Comm) Relay(to int, data []byte) {
	c.session.send(wire.Request{Relay: &wire.Relay{To: to, Data: data}})
}

// OnRelay sets the function that gets such messages. It must not wait.
func (c *Comm) OnRelay(hear func(*wire.Relay)) { c.session.relayed.Store(&hear) }

// Settings returns those that the group was made with.
func (c *Comm) Settings() settings.Settings { return c.session.settings }

// Abort ends the epoch on all ranks.
func (c *Comm) Abort(reason string) {
	reason = wire.Printable(reason)
	current := c.current.Load()
	fault := current.layout.Blame(current.rank, wire.Aborted, "aborted: %s", reason)
	fault.Reason = reason
	if c.elastic != nil {
		c.elastic.abort(fault)
	} else {
		_ = current.engine.Stop(fault) // later calls return it
	}
}

// Recover returns the group's next epoch, once every rank that is left has asked for it.
func (c *Comm) Recover(ctx context.Context) (*Comm, error) {
	if c.replaced.Swap(true) {
		return nil, errs.Invalid("recover", "this communicator has been recovered already; use the one that Recover returned")
	}
	var flags plan.Flags
	if c.elastic != nil {
		flags = plan.Restarted
		c.elastic.retire(ctx)
	}
	old := c.current.Load()
	next, err := c.session.recover(ctx, old, false, flags)
	err = errors.Join(err, old.close())
	if err != nil {
		return nil, errors.Join(err, c.session.leave())
	}
	recovered := newComm(next)
	if c.elastic != nil {
		recovered.elastic.newcomer.Store(c.elastic.newcomer.Load())
	}
	return recovered, nil
}

// Alloc returns memory that the node's other ranks can read in place.
func (c *Comm) Alloc(bytes int) ([]byte, error) {
	memory, err := c.session.daemon.heap.Alloc(bytes)
	if shortage := process.ShortageOf(err); shortage != nil {
		current := c.current.Load()
		return nil, fmt.Errorf("cannot allocate %d bytes: %s %w", bytes, current.layout.Who(current.rank), shortage)
	}
	return memory, err
}

// Free releases what Alloc returned, on this Comm or on a related one. It works after Close too.
func (c *Comm) Free(memory []byte) error { return c.session.daemon.heap.Free(memory) }

// Close leaves the group and fails this rank's pending calls. After Recover it does nothing.
func (c *Comm) Close() error {
	if c.replaced.Load() && c.session.epoch() != c.current.Load() {
		return nil
	}
	return errors.Join(c.session.close(), c.current.Load().close())
}

// CheckEven refuses to infer an all-to-all's pieces while ranks are missing: a buffer that was laid out for all
// of them might divide among the rest as well.
func (c *Comm) CheckEven(outCounts, inCounts []int) error {
	if members := len(c.Members()); members != c.Size() && (outCounts == nil || inCounts == nil) {
		return errs.Invalid(plan.AllToAll, "only %d of %d ranks are present, so give a count for each member", members, c.Size())
	}
	return nil
}

// index turns a rank as the caller names it into its place in an epoch.
func (c *Comm) index(current *epoch, rank int) int {
	if c.elastic != nil {
		return slices.Index(current.ids, rank)
	}
	if rank < 0 || rank >= len(current.ids) {
		return -1
	}
	return rank
}
