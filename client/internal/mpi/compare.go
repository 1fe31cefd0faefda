package mpi

import (
	"fmt"
	"slices"
	"strings"

	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/wire"
)

// The members of a communicator stand in a ring, and each compares its collectives with its two neighbours'. It sends them
// a mark: how many it has made, and their digest. Whoever has made at least as many can check that. If the digests differ,
// the two send each other probes, which close in on the first call that does. This file has no clock and no I/O.

const (
	// A call is compared once refusalTicks have passed, or another has followed it, since MPI may still refuse it.
	refusalTicks = 2
	// A rank that keeps making calls sends a mark only every markTicks, or else before its history would grow long.
	markTicks, markRuns = 5, mostRuns / 8
	// A mismatch is raised without its two sides if they have not been found in searchTicks.
	searchTicks = 15
	// A communicator that has been freed is kept for freedTicks, unless its calls are agreed sooner.
	freedTicks = 50
	// probes is how many places one round of the search looks at.
	probes = 16
)

// mark stands for a rank's first Calls collectives on a communicator.
type mark struct {
	_msgpack     struct{} `msgpack:",as_array"` //nolint:unused // it halves the time that a mark takes
	Communicator uint64
	Calls        uint64
	Digest       digest
	// IgnoresSizes says that sizes have differed there, and that the user has been told.
	IgnoresSizes bool
	// IsUnsure says that some rank may have made calls that were not seen.
	IsUnsure bool
	Probe    *probe
}

// probe adds the last of a mark's calls, and the digest of those before it.
type probe struct {
	Call   wire.MPICall `msgpack:"call"`
	Site   string       `msgpack:"site"`
	Before digest       `msgpack:"before"`
}

type communicator struct {
	history
	// id is the same on all members.
	id uint64
	// members and peers hold ranks of the world. peers is whom sends and receives can name: on an intercommunicator, the other side.
	members, peers []int
	// membersHash stands for the members. children counts the communicators made from this one, by what they were made of.
	membersHash uint64
	children    map[uint64]uint64
	neighbours  []neighbour
	// nonBlocking has the collectives that do not block, once there is one.
	nonBlocking *communicator
	// usedAt is the tick of the newest collective, and freedAt that of MPI_Comm_free, or 0. told is what the last mark has counted.
	usedAt, freedAt int
	told            uint64
	ignoresSizes    bool
}

type neighbour struct {
	rank   int
	agreed uint64
	// ahead holds the oldest and the newest of its marks that count more calls than this rank has made.
	ahead []mark
	// differsBy counts some calls that are known to differ, or is 0. That was found at the tick differedAt.
	differsBy  uint64
	differedAt int
}

// comparer is one rank's part in the comparison of all its communicators.
type comparer struct {
	layout *wire.Layout
	rank   int
	code   Code
	// isUnsure makes a mismatch a warning, after which nothing more is compared.
	isUnsure, hasGivenUp bool
	hasWarnedOfSizes     bool

	ticks int
	world *communicator
	byID  map[uint64]*communicator
	// unsettled holds the communicators whose calls are not all agreed.
	unsettled map[*communicator]bool

	// These are its output. The caller empties warnings, and outbox, which has the marks for each rank.
	outbox   map[int][]mark
	fault    *wire.Fault
	warnings []string
}

// firm counts the calls that MPI can no longer refuse.
func (p *comparer) firm(c *communicator) uint64 {
	if p.ticks < c.usedAt+refusalTicks && c.freedAt == 0 {
		return max(c.made, 1) - 1
	}
	return c.made
}

// hurry has all calls so far compared at once.
func (p *comparer) hurry() {
	for c := range p.unsettled {
		c.usedAt = min(c.usedAt, p.ticks-refusalTicks)
		p.advance(c, true)
	}
}

func (p *comparer) tick() {
	p.ticks++
	for c := range p.unsettled {
		p.advance(c, p.ticks%markTicks == 0)
	}
}

func (p *comparer) advance(c *communicator, isMarkDue bool) {
	firm, agreed := p.firm(c), c.made
	if p.hasGivenUp {
		c.neighbours, c.told = nil, c.made
	}
	if firm > max(c.told, c.oldest) && (isMarkDue || firm == c.made) {
		c.told = firm
		for _, n := range c.neighbours {
			p.outbox[n.rank] = append(p.outbox[n.rank], p.markAt(c, firm))
		}
	}
	for i := range c.neighbours {
		n := &c.neighbours[i]
		for len(n.ahead) > 0 && n.ahead[0].Calls <= firm {
			p.check(c, n, &n.ahead[0])
			n.ahead = n.ahead[1:]
		}
		if n.differsBy > 0 && p.ticks >= n.differedAt+searchTicks {
			p.raise(n.rank, fmt.Sprintf("mismatch on %s: %s and %s differ in one of their first %d collectives",
				p.label(c), p.layout.Who(p.rank), p.layout.Who(n.rank), n.differsBy))
		}
		agreed = min(agreed, n.agreed)
	}
	c.forget(min(agreed, c.told))
	if min(agreed, c.told) >= c.made || (c.freedAt > 0 && p.ticks >= c.freedAt+freedTicks) {
		delete(p.unsettled, c)
		if c.freedAt > 0 {
			delete(p.byID, c.id)
		}
	}
}

func (p *comparer) markAt(c *communicator, calls uint64) mark {
	return mark{Communicator: c.id, Calls: calls, Digest: c.digestAt(calls), IgnoresSizes: c.ignoresSizes, IsUnsure: p.doubts()}
}

// hear takes a neighbour's marks. Probes come in ascending order, and only the first that differs counts.
func (p *comparer) hear(from int, marks []mark) {
	var differing *communicator
	for i, m := range marks {
		p.isUnsure = p.isUnsure || m.IsUnsure
		c := p.byID[m.Communicator]
		if c == nil || c == differing {
			continue
		}
		place := slices.IndexFunc(c.neighbours, func(n neighbour) bool { return n.rank == from })
		if place < 0 {
			continue
		}
		n := &c.neighbours[place]
		c.ignoresSizes, p.unsettled[c] = c.ignoresSizes || m.IgnoresSizes, true
		if m.Calls > p.firm(c) {
			n.ahead = append(n.ahead[:min(len(n.ahead), 1)], m)
		} else if !p.check(c, n, &marks[i]) {
			differing = c
		}
	}
}

func (c *communicator) agrees(calls uint64, other digest) bool {
	own := c.digestAt(calls)
	return own.Essence == other.Essence && (own.Whole == other.Whole || c.ignoresSizes)
}

// check compares a mark that this rank has caught up with, and reports whether nothing differs.
func (p *comparer) check(c *communicator, n *neighbour, m *mark) bool {
	known := max(n.agreed, c.oldest)
	if m.Calls <= known {
		return true
	}
	if c.agrees(m.Calls, m.Digest) {
		n.agreed = m.Calls
		return true
	}
	if n.differsBy == 0 && c.digestAt(m.Calls).Essence != m.Digest.Essence {
		n.differsBy, n.differedAt = m.Calls, p.ticks
	}
	switch {
	case m.Probe != nil && c.agrees(m.Calls-1, m.Probe.Before):
		p.found(c, n, m)
	case m.Probe == nil || m.Calls-1 > known:
		p.probe(c, n, known, m.Calls)
	}
	return false
}

// probe sends a neighbour some of the calls after one, up to another.
func (p *comparer) probe(c *communicator, n *neighbour, after, through uint64) {
	places := min(through-after, probes)
	for i := range places {
		calls := after + (through-after)*(i+1)/places
		m, r := p.markAt(c, calls), c.runOf(calls)
		m.Probe = &probe{Call: r.call.MPICall, Site: p.code.Describe(r.site), Before: c.digestAt(calls - 1)}
		p.outbox[n.rank] = append(p.outbox[n.rank], m)
	}
}

// found takes the probe of the first call that differs.
func (p *comparer) found(c *communicator, n *neighbour, m *mark) {
	own := c.runOf(m.Calls)
	m.Probe.Call.Clean()
	sides := []string{
		p.layout.Who(p.rank) + " called " + diagnose.MPICallAt(own.call.MPICall, p.code.Describe(own.site)),
		p.layout.Who(n.rank) + " called " + diagnose.MPICallAt(m.Probe.Call, wire.Name(m.Probe.Site)),
	}
	if n.rank < p.rank {
		slices.Reverse(sides)
	}
	text := fmt.Sprintf("%s #%d on %s mismatch: %s", own.call.Name, m.Calls, p.label(c), strings.Join(sides, "; "))
	switch {
	case own.call.Essence() != m.Probe.Call.Essence():
		p.raise(n.rank, text)
	case n.rank < p.rank:
		p.probe(c, n, m.Calls-1, m.Calls) // the lower of the two tells the user
	default:
		c.ignoresSizes, c.told = true, 0
		if !p.hasWarnedOfSizes {
			p.warnings = append(p.warnings, text+"; only the sizes differ, which MPI forbids but may survive, so ringd lets the job go on")
		}
		p.hasWarnedOfSizes = true
	}
}

// doubts reports whether any rank may have made calls that were not seen. It looks afresh, since a program may load code at any time.
func (p *comparer) doubts() bool {
	p.isUnsure = p.isUnsure || p.code.MayLackCalls()
	return p.isUnsure
}

func (p *comparer) raise(other int, text string) {
	switch {
	case p.hasGivenUp || p.fault != nil:
	case p.doubts():
		p.hasGivenUp = true
		p.warnings = append(p.warnings, text+"; ringd may have missed a call from Fortran, so it lets the job go on")
	default:
		ranks := []int{min(p.rank, other), max(p.rank, other)}
		p.fault = &wire.Fault{Cause: wire.Mismatch, Ranks: ranks, Host: p.layout.Host(ranks[0]), Message: text}
	}
}

func (p *comparer) label(c *communicator) string {
	if c == p.world || c == p.world.nonBlocking {
		return "MPI_COMM_WORLD"
	}
	return "a communicator of " + wire.RankList(slices.Sorted(slices.Values(c.members)))
}

// differs reports whether a mismatch has been found, or is being searched for.
func (p *comparer) differs() bool {
	for c := range p.unsettled {
		if slices.ContainsFunc(c.neighbours, func(n neighbour) bool { return n.differsBy > 0 }) {
			return true
		}
	}
	return false
}
