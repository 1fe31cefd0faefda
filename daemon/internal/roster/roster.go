// Package roster gathers the ranks of a group that is forming, on the daemon that leads it. It has no clock and no I/O.
package roster

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

// Entry is one rank that waits for a group.
type Entry struct {
	Rank   int    `msgpack:"rank"`
	ID     int    `msgpack:"id"`
	Ticket uint64 `msgpack:"ticket"`
	// Order is nil unless the rank has listed the members of a subgroup otherwise than by ascending ids.
	Order *Order `msgpack:"order"`
}

// Order is a list of members, with the place in it of the rank that gave it. Text shows its start.
type Order struct {
	Digest uint64 `msgpack:"digest"`
	Place  int    `msgpack:"place"`
	Text   string `msgpack:"text"`
}

// OrderOf describes a list for one of its members.
func OrderOf(ids []int, own int) *Order {
	if slices.IsSorted(ids) {
		return nil
	}
	hash := fnv.New64a()
	_, _ = fmt.Fprint(hash, ids) // a hash never fails
	return &Order{hash.Sum64() | 1, slices.Index(ids, own), listed(ids)}
}

func listed(ids []int) string {
	const most = 64
	if len(ids) > most {
		return fmt.Sprint(ids[:most], " and ", len(ids)-most, " more")
	}
	return fmt.Sprint(ids)
}

// Registration is all that one node has for a group so far.
type Registration struct {
	Job      string  `msgpack:"job"`
	Name     string  `msgpack:"name"`
	Size     int     `msgpack:"size"`
	MinRanks int     `msgpack:"min_ranks"`
	Lanes    int     `msgpack:"lanes"`
	Entries  []Entry `msgpack:"entries"`
	// Attempt changes when the node has had an outcome, and Version when its entries change.
	Attempt uint64 `msgpack:"attempt"`
	Version uint64 `msgpack:"version"`
	// Failure is why the node knows that the group cannot form.
	Failure string `msgpack:"failure"`
}

type node struct {
	wire.Node
	Registration
}

// Roster is one attempt to form a group. It ends with a Layout or a Failure.
type Roster struct {
	Layout  *wire.Layout
	Failure string
	// Odd lists the ids of the ranks to blame, if the failure is that they have listed the members in another order.
	Odd   []int
	nodes map[uint64]*node
	// seats has the ranks that have joined, so that a registration costs only as much as it holds.
	seats map[int]seat
}

// New returns an empty roster.
func New() *Roster { return &Roster{nodes: map[uint64]*node{}, seats: map[int]seat{}} }

// Ended reports whether there is an outcome.
func (r *Roster) Ended() bool { return r.Layout != nil || r.Failure != "" }

// Attempt returns the attempt that a node has registered.
func (r *Roster) Attempt(boot uint64) (uint64, bool) {
	if known := r.nodes[boot]; known != nil {
		return known.Attempt, true
	}
	return 0, false
}

// Forget removes a node that has stopped asking.
func (r *Roster) Forget(boot uint64) {
	if known := r.nodes[boot]; known != nil && !r.Ended() {
		for _, entry := range known.Entries {
			delete(r.seats, entry.Rank)
		}
		delete(r.nodes, boot)
	}
}

// Register takes a node's newest registration.
func (r *Roster) Register(from wire.Node, registration Registration) {
	known := r.nodes[from.Boot]
	if known != nil && known.Attempt == registration.Attempt && known.Version >= registration.Version {
		return
	}
	r.Forget(from.Boot)
	added := &node{from, registration}
	if !r.Ended() {
		r.Failure = cmp.Or(wire.Printable(registration.Failure), r.disagreement(added), r.seat(added))
	}
	r.nodes[from.Boot] = added
	if !r.Ended() && len(r.seats) == added.Size {
		r.form(added)
	}
}

func (r *Roster) disagreement(added *node) string {
	if added.Size < 1 || added.Size > plan.MaxRanks {
		return fmt.Sprintf("a group has 1 to %d ranks, not %d", plan.MaxRanks, added.Size)
	}
	for _, other := range r.nodes {
		if other.Size != added.Size {
			return fmt.Sprintf("the ranks on %s say that the size is %d, those on %s that it is %d", added.Host, added.Size, other.Host, other.Size)
		}
		if other.MinRanks != added.MinRanks {
			return fmt.Sprintf("--min-ranks is %d on %s and %d on %s", added.MinRanks, added.Host, other.MinRanks, other.Host)
		}
		break // the others agree with this one
	}
	return ""
}

type seat struct {
	*node
	Entry
}

// seat returns why a node's ranks cannot all be seated, or nothing.
func (r *Roster) seat(n *node) string {
	for _, entry := range n.Entries {
		if entry.Rank < 0 || entry.Rank >= n.Size {
			return fmt.Sprintf("%s has rank %d, in a group of %d", n.Host, entry.Rank, n.Size)
		}
		if taken := r.seats[entry.Rank]; taken.node != nil {
			return fmt.Sprintf("duplicate rank: two processes say that they are rank %d, on %s and on %s", entry.Rank, taken.Host, n.Host)
		}
		r.seats[entry.Rank] = seat{n, entry}
	}
	return ""
}

// arrange puts the seats of a subgroup into the order that its ranks have listed, or finds that they disagree.
func (r *Roster) arrange(seats []seat) {
	var ascending []int
	sides := map[uint64][]int{}
	for _, s := range seats {
		digest := cmp.Or(s.Order, new(Order)).Digest
		ascending, sides[digest] = append(ascending, s.ID), append(sides[digest], s.Rank)
	}
	if len(sides) == 1 {
		slices.SortStableFunc(seats, func(a, b seat) int { return cmp.Or(a.Order, new(Order)).Place - cmp.Or(b.Order, new(Order)).Place })
		return
	}
	var said []string
	for i, side := range slices.SortedFunc(maps.Values(sides), func(a, b []int) int { return cmp.Or(len(b)-len(a), a[0]-b[0]) }) {
		var ids []int
		for _, rank := range side {
			ids = append(ids, seats[rank].ID)
		}
		if first := seats[side[0]]; i < 4 {
			said = append(said, fmt.Sprintf("%s (%s) listed %s", wire.RankList(ids), first.Host, cmp.Or(first.Order, &Order{Text: listed(ascending)}).Text))
		}
		if i > 0 {
			r.Odd = append(r.Odd, ids...)
		}
	}
	r.Failure = wire.Printable("subgroup mismatch: " + strings.Join(said, "; "))
}

func (r *Roster) form(added *node) {
	seats := make([]seat, added.Size)
	layout := &wire.Layout{Group: rand.Uint64(), Job: added.Job, Name: added.Name, Size: added.Size, MinRanks: added.MinRanks, Lanes: plan.MaxLanes}
	for rank, seat := range r.seats {
		seats[rank], layout.Lanes = seat, max(min(layout.Lanes, seat.Lanes), 1)
	}
	r.arrange(seats)
	if r.Failure != "" {
		return
	}
	for _, seat := range seats {
		layout.Seat(seat.ID, seat.Node, seat.Ticket)
	}
	if _, err := layout.Topology(0); err != nil {
		r.Failure = err.Error()
	} else {
		r.Layout = layout
	}
}
