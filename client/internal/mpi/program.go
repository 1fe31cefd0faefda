package mpi

import (
	"slices"

	"github.com/ringd/ringd/internal/wire"
)

// Handle is this rank's number for a communicator. Zero is one that is not followed.
type Handle uint64

// World is that of MPI_COMM_WORLD.
const World Handle = 1

// mostRecipes limits the different tags and lists of members among a communicator's children. Each takes memory for as long as the parent lives.
const mostRecipes = 1 << 16

// Role says what an Event is.
type Role int

const (
	// Collective is a call that all members must make. Refusal takes the newest one back. Made starts the communicator, and Freed ends it.
	Collective Role = iota + 1
	Refusal
	Made
	Freed
	// Message is a send, a receive or any other wait. It and Finalize are not compared, and matter only when a rank stays in them.
	Message
	Finalize
)

// Event is something that the program has done.
type Event struct {
	Role   Role
	Handle Handle
	// Parent and Sides are what a new communicator is made of.
	Parent Handle
	Sides  Sides
	Call   *Signature
	Site   uintptr
	// IsNonBlocking marks a collective that the call only starts.
	IsNonBlocking bool
	// These are as in wire.MPIWait, but with the communicator's own ranks.
	To, From, SendTag, ReceiveTag int
}

// Sides holds ranks of the world. A duplicate has none, and only an intercommunicator has remote ones.
type Sides struct {
	// Tag tells apart the communicators that threads make at once.
	Tag           int
	Local, Remote []int
}

// Code is what the process has loaded.
type Code interface {
	// Describe says where an address is in the program, or returns "".
	Describe(site uintptr) string
	// MayLackCalls reports whether some of it can make calls that give no Event.
	MayLackCalls() bool
}

// program is what one rank knows of its own communicators and calls.
type program struct {
	comparer
	handles map[Handle]*communicator
	// orphans is the parent of the communicators that have none.
	orphans communicator
	// recent holds some that have lately had a collective, and always the last.
	recent [wire.MaxCommunicators]*communicator
}

func newProgram(layout *wire.Layout, rank int, code Code) *program {
	p := &program{handles: map[Handle]*communicator{}, comparer: comparer{layout: layout, rank: rank, code: code,
		byID: map[uint64]*communicator{}, unsettled: map[*communicator]bool{}, outbox: map[int][]mark{}}}
	p.add(World, 0, Sides{Local: layout.IDs()})
	p.world = p.handles[World]
	return p
}

// add follows a new communicator. Its members give it the same id without a word, since they make the children of one parent in the same order.
func (p *program) add(handle, parent Handle, sides Sides) {
	from, c := p.handles[parent], new(communicator)
	if parent == 0 {
		from = &p.orphans
	} else if from == nil {
		return
	}
	if sides.Local == nil {
		c.seatLike(from)
	} else {
		c.seat(p.rank, sides.Local, sides.Remote)
	}
	if from.children == nil {
		from.children = map[uint64]uint64{}
	}
	recipe := mix(c.membersHash, uint64(sides.Tag))
	if from.children[recipe] == 0 && len(from.children) == mostRecipes {
		return
	}
	from.children[recipe]++
	c.id = mix(mix(from.id, recipe), from.children[recipe])
	p.handles[handle], p.byID[c.id] = c, c
}

func (c *communicator) seatLike(other *communicator) {
	c.members, c.peers, c.membersHash = other.members, other.peers, other.membersHash
	for _, n := range other.neighbours {
		c.neighbours = append(c.neighbours, neighbour{rank: n.rank})
	}
}

func (c *communicator) seat(rank int, local, remote []int) {
	c.members, c.peers = local, local
	if len(remote) > 0 {
		c.members, c.peers = slices.Sorted(slices.Values(slices.Concat(local, remote))), remote
	}
	for _, member := range c.members {
		c.membersHash = mix(c.membersHash, uint64(member))
	}
	own, size := slices.Index(c.members, rank), len(c.members)
	for _, other := range slices.Compact([]int{c.members[(own+1)%size], c.members[(own+size-1)%size]}) {
		c.neighbours = append(c.neighbours, neighbour{rank: other})
	}
}

// orderOf returns what an event belongs to, or nil. The standard wants one order of all collectives, but every MPI matches those
// that do not block only with each other, and some programs lean on that.
func (p *program) orderOf(e *Event) *communicator {
	c := p.handles[e.Handle]
	if c == nil || !e.IsNonBlocking {
		return c
	}
	if c.nonBlocking == nil {
		c.nonBlocking = &communicator{id: mix(c.id, 0)}
		c.nonBlocking.seatLike(c)
		p.byID[c.nonBlocking.id] = c.nonBlocking
	}
	return c.nonBlocking
}

func (p *program) take(e *Event) {
	c := p.orderOf(e)
	switch {
	case e.Role == Made:
		p.add(e.Handle, e.Parent, e.Sides)
	case c == nil:
	case e.Role == Collective:
		c.add(e.Call, e.Site)
		p.use(c)
	case e.Role == Refusal:
		c.retract()
	case e.Role == Freed:
		delete(p.handles, e.Handle)
		for ; c != nil; c = c.nonBlocking {
			c.freedAt = p.ticks + 1
			if !p.unsettled[c] {
				delete(p.byID, c.id)
			}
		}
	}
}

func (p *program) use(c *communicator) {
	if c.usedAt != p.ticks || c.made == 1 {
		c.usedAt, p.unsettled[c] = p.ticks, true
	}
	if len(c.runs) >= markRuns && c.made-c.told >= markRuns {
		p.advance(c, true)
	}
	if !slices.Contains(p.recent[:], c) {
		copy(p.recent[1:], p.recent[:])
		p.recent[0] = c
	}
}

// state describes a rank that stands still: inside a call, or with nil outside any.
func (p *program) state(inside *Event) *wire.MPIState {
	state := new(wire.MPIState)
	for _, c := range p.recent {
		if c != nil {
			state.Made = append(state.Made, wire.MPICount{Communicator: c.id, Calls: c.made})
		}
	}
	if inside == nil {
		return state
	}
	w := &wire.MPIWait{Call: inside.Call.MPICall, Site: p.code.Describe(inside.Site), To: wire.Any, From: wire.Any, SendTag: wire.Any, ReceiveTag: wire.Any}
	state.Wait, w.IsUnsure = w, p.doubts()
	c := p.orderOf(inside)
	if c == nil {
		w.Members = wire.Strides(p.world.members)
		return state
	}
	members := c.members
	switch inside.Role {
	case Collective:
		w.Number = c.made
	case Finalize:
		w.Number = c.made + 1
	default:
		w.To, w.From, w.SendTag, w.ReceiveTag = c.peer(inside.To), c.peer(inside.From), inside.SendTag, inside.ReceiveTag
		members = c.peers
	}
	w.Communicator, w.Label, w.Members = c.id, p.label(c), wire.Strides(members)
	return state
}

func (c *communicator) peer(rank int) int {
	switch {
	case rank == wire.Any:
		return wire.Any
	case rank < 0 || rank >= len(c.peers):
		return wire.NoRank
	}
	return c.peers[rank]
}
