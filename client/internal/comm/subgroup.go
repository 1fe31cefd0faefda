package comm

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"time"

	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/internal/wire"
)

// Subgroup makes a group of some ranks, numbered as they are listed. Only they call it, all with the same
// list. The new group is never elastic, and has faults of its own.
// Its calls have the given timeout, or with zero the parent's.
func (c *Comm) Subgroup(ctx context.Context, ranks []int, timeout time.Duration) (*Comm, error) {
	parent := c.current.Load()
	places, ids, seen := make([]int, len(ranks)), make([]int, len(ranks)), map[int]bool{}
	for i, rank := range ranks {
		places[i] = c.index(parent, rank)
		if places[i] < 0 || seen[rank] {
			return nil, errs.Invalid("subgroup", "rank %d is listed twice, or is not in the group", rank)
		}
		ids[i], seen[rank] = parent.ids[places[i]], true
	}
	ascending := slices.Sorted(slices.Values(ids))
	own := slices.Index(ascending, parent.ids[parent.rank])
	if own < 0 {
		return nil, errs.Invalid("subgroup", "this is rank %d, which is not in the list", c.Rank())
	}
	select {
	case <-c.session.ended:
		return nil, c.session.err
	default:
	}

	layout, settings := parent.layout, c.session.settings
	settings.Timeout = cmp.Or(timeout, c.session.callTimeout())
	if err := settings.Validate(); err != nil {
		return nil, errs.Invalid("subgroup", "%v", err)
	}
	list := fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, layout.Group, layout.Epoch, ascending)))[:16]
	c.mu.Lock()
	c.subgroups[list]++
	name := fmt.Sprintf("%s.%d", list, c.subgroups[list])
	c.mu.Unlock()

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go watchMembers(ctx, parent, places, cancel)
	request := wire.Join{Job: layout.Job, Rank: own, Size: len(ranks), Timeout: settings.Timeout,
		Subgroup: &wire.Subgroup{Name: name, IDs: ids, Leader: layout.Nodes[layout.Members[slices.Index(parent.ids, ascending[0])].Node]}}
	session := c.session.daemon.seat(settings)
	session.send(wire.Request{Join: &request})
	first, err := session.await(ctx)
	if err != nil {
		return nil, err
	}
	return newComm(first), nil
}

// watchMembers gives up on a subgroup whose member has left the parent, or whose parent's epoch has ended. It allows
// one period more, since that member may have joined the subgroup first.
func watchMembers(ctx context.Context, parent *epoch, places []int, giveUp context.CancelCauseFunc) {
	const period = 300 * time.Millisecond
	for pause(ctx, period) {
		if fault := obstacle(parent, places); fault != nil && pause(ctx, period) {
			giveUp(fault)
		}
	}
}

func obstacle(parent *epoch, places []int) *wire.Fault {
	view := parent.engine.View()
	if fault := view.Faults.Ending(); fault != nil {
		return fault
	}
	for _, place := range places {
		if slices.Contains(view.Left, place) {
			return cmp.Or(view.Faults.Blaming(parent.ids[place]), new(parent.layout.Blame(place, wire.RankLost, "left before it joined the subgroup")))
		}
	}
	return nil
}
