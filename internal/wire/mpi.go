package wire

import (
	"fmt"
	"slices"
)

const (
	// MaxCommunicators is how many an MPIState counts the collectives of.
	MaxCommunicators = 8
	// MaxRelay bounds the data of a Relay.
	MaxRelay = 256 << 10
	// maxStrides is enough for any members of the largest group.
	maxStrides = 1 << 14

	// MPI is the backend that such a group is said to watch.
	MPI = "MPI"

	// NoRank stands for a root or partner that a call lacks. Any is a partner or tag that the call leaves open.
	NoRank, Any = -2, -1
)

// Relay passes from one rank to another through their daemons, which do not read it. It may be lost.
type Relay struct {
	From int    `msgpack:"from"`
	To   int    `msgpack:"to"`
	Data []byte `msgpack:"data"`
}

// MPICall is what the ranks of a communicator must agree on about a collective.
type MPICall struct {
	Name string `msgpack:"name"`
	// Type is what Count counts, or empty. Op is empty unless the call reduces.
	Count uint64 `msgpack:"count"`
	Type  string `msgpack:"type"`
	Op    string `msgpack:"op"`
	Root  int    `msgpack:"root"`
}

func (c MPICall) String() string {
	text := c.Name
	if c.Type != "" {
		text += fmt.Sprintf(" of %d %s", c.Count, c.Type)
	}
	if c.Op != "" {
		text += fmt.Sprintf(" (%s)", c.Op)
	}
	if c.Root != NoRank {
		text += fmt.Sprintf(" with root %d", c.Root)
	}
	return text
}

// Essence leaves out the size of a call that only moves data. MPI forbids a receiver to give a larger size than the sender,
// but many programs do, and they work.
func (c MPICall) Essence() MPICall {
	if c.Op == "" {
		c.Count = 0
	}
	return c
}

// Clean makes a call from outside safe to print.
func (c *MPICall) Clean() { c.Name, c.Type, c.Op = Name(c.Name), Name(c.Type), Name(c.Op) }

// MPIState is what a rank of an MPI program says of itself once it has stood still. It is empty while the rank goes from call to call.
type MPIState struct {
	// Made counts the collectives on the communicators that it has used last.
	Made []MPICount `msgpack:"made"`
	// Wait is the call that it is in, or nil.
	Wait *MPIWait `msgpack:"wait"`
}

// MPICount counts a rank's collectives on a communicator.
type MPICount struct {
	Communicator uint64 `msgpack:"communicator"`
	Calls        uint64 `msgpack:"calls"`
}

// MPIWait is a call that holds a rank up. Ranks are those of MPI_COMM_WORLD, apart from the call's root.
type MPIWait struct {
	Call MPICall `msgpack:"call"`
	Site string  `msgpack:"site"`
	// Communicator is the same number on all its Members, and Label names it for people.
	Communicator uint64   `msgpack:"communicator"`
	Label        string   `msgpack:"label"`
	Members      []Stride `msgpack:"members"`
	// Number counts the communicator's collectives from 1, and is 0 for any other call.
	Number uint64 `msgpack:"number"`
	// IsUnsure says that the ranks may have missed calls, and so may number this one differently.
	IsUnsure bool `msgpack:"is_unsure"`
	// A call that may be waiting for anything, such as MPI_Wait, has Any in all four.
	To         int `msgpack:"to"`
	From       int `msgpack:"from"`
	SendTag    int `msgpack:"send_tag"`
	ReceiveTag int `msgpack:"receive_tag"`
}

// Clean bounds a state from outside, and makes it safe to print.
func (s *MPIState) Clean() {
	s.Made = s.Made[:min(len(s.Made), MaxCommunicators)]
	if w := s.Wait; w != nil {
		w.Call.Clean()
		w.Site, w.Label, w.Members = Name(w.Site), Name(w.Label), w.Members[:min(len(w.Members), maxStrides)]
	}
}

// Stride is Count ranks from First on, each Step above the last. Most communicators are one or a few of them.
type Stride struct {
	First int `msgpack:"first"`
	Step  int `msgpack:"step"`
	Count int `msgpack:"count"`
}

// Strides is the short form of a set of ranks.
func Strides(ranks []int) (strides []Stride) {
	for _, rank := range slices.Sorted(slices.Values(ranks)) {
		if len(strides) > 0 {
			last := &strides[len(strides)-1]
			if last.Count == 1 {
				last.Step = rank - last.First
			}
			if rank == last.First+last.Count*last.Step {
				last.Count++
				continue
			}
		}
		strides = append(strides, Stride{First: rank, Step: 1, Count: 1})
	}
	return strides
}

// Ranks is the inverse of Strides. It stops at the first rank that does not ascend, or that a group of this size lacks.
func Ranks(strides []Stride, size int) (ranks []int) {
	least := 0
	for _, stride := range strides {
		for i, rank := 0, stride.First; i < stride.Count; i, rank = i+1, rank+stride.Step {
			if rank < least || rank >= size {
				return ranks
			}
			ranks, least = append(ranks, rank), rank+1
		}
	}
	return ranks
}
