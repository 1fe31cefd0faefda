package bench

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/ringd/ringd/client"
)

// Collective names what is measured.
type Collective string

// The collectives. In SendReceive each rank sends to the next and receives from the one before.
const (
	AllReduce     Collective = "all-reduce"
	Broadcast     Collective = "broadcast"
	Reduce        Collective = "reduce"
	AllGather     Collective = "all-gather"
	ReduceScatter Collective = "reduce-scatter"
	AllToAll      Collective = "all-to-all"
	Gather        Collective = "gather"
	Scatter       Collective = "scatter"
	SendReceive   Collective = "send-receive"
	Barrier       Collective = "barrier"
)

// Root is the root of the collectives that have one.
const Root = 0

// Collectives lists the names of all collectives.
func Collectives() []string {
	var names []string
	for _, c := range []Collective{AllReduce, Broadcast, Reduce, AllGather, ReduceScatter, AllToAll, Gather, Scatter, SendReceive, Barrier} {
		names = append(names, string(c))
	}
	return names
}

// ParseCollective accepts the names that Collectives lists.
func ParseCollective(name string) (Collective, error) {
	if !slices.Contains(Collectives(), name) {
		return "", fmt.Errorf("unknown collective %.40q; use one of %s", name, strings.Join(Collectives(), ", "))
	}
	return Collective(name), nil
}

func (c Collective) reduces() bool { return c == AllReduce || c == Reduce || c == ReduceScatter }

// splits reports whether the largest buffer holds a piece for each rank.
func (c Collective) splits() bool {
	return c == AllGather || c == ReduceScatter || c == AllToAll || c == Gather || c == Scatter
}

// busFactor is the share of the largest buffer that the busiest rank must send or receive.
func (c Collective) busFactor(ranks int) float64 {
	others := float64(ranks-1) / float64(ranks)
	switch {
	case c == AllReduce:
		return 2 * others
	case c.splits():
		return others
	}
	return 1
}

// Call is one rank's part in the measured call.
type Call struct {
	Options
	Rank, Size int
	// Piece counts the elements for each rank where the collective splits its buffer, and otherwise those of one call.
	Piece int
}

func newCall(o Options, rank, size, bytes int) Call {
	c := Call{Options: o, Rank: rank, Size: size, Piece: bytes / o.DType.Size()}
	if o.Collective.splits() {
		c.Piece /= size
	}
	switch {
	case o.Collective == Barrier:
		c.Piece = 0
	case bytes > 0:
		c.Piece = max(c.Piece, 1)
	}
	return c
}

func (c Call) inFlight() int { return max(c.Async, 1) }

func (c Call) count() int {
	if c.Collective.splits() {
		return c.Piece * c.Size
	}
	return c.Piece
}

// InPlace reports whether input and output are one buffer.
func (c Call) InPlace() bool { return c.Collective == AllReduce || c.Collective == Broadcast }

// Counts returns the elements of this rank's buffers. Asynchronous calls take a Piece each, one after the other.
func (c Call) Counts() (in, out int) {
	in = c.count() * c.inFlight()
	out = in
	switch c.Collective {
	case AllGather, Gather:
		in = c.Piece
	case ReduceScatter, Scatter:
		out = c.Piece
	}
	switch {
	case c.Rank == Root:
	case c.Collective == Reduce, c.Collective == Gather:
		out = 0
	case c.Collective == Scatter:
		in = 0
	}
	return in, out
}

// A Device is a kind of memory that collectives can be made on.
type Device interface {
	// Prepare allocates a call's buffers. The context bounds the calls.
	Prepare(ctx context.Context, call Call) (Buffers, error)
}

// A GPU is opened before the job is joined, so that a rank without one fails at once.
type GPU interface {
	// On returns the Device of the GPU's memory. Close the Comm before the GPU.
	On(comm *client.Comm) Device
	Close() error
}

// Buffers are those of one Call.
type Buffers interface {
	// Access shows the buffers in host memory, and keeps what visit writes. In place, out is in.
	Access(visit func(in, out []byte)) error
	// Repeat makes the call that many times, and returns when the last has finished.
	Repeat(times int) error
	Free() error
}
