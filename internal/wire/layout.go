package wire

import (
	"fmt"
	"slices"

	"github.com/ringd/ringd/internal/data/plan"
)

// Member is one rank of a group.
type Member struct {
	// ID is the rank that the launcher gave the process. It stays the same in every group and epoch.
	ID   int `msgpack:"id"`
	Node int `msgpack:"node"`
	// Ticket is the node's name for the trainer's connection, so a restarted trainer is another member.
	Ticket uint64 `msgpack:"ticket"`
}

// Layout is a group's member list for one epoch.
type Layout struct {
	Group uint64 `msgpack:"group"`
	Epoch int    `msgpack:"epoch"`
	Job   string `msgpack:"job"`
	// Name is empty for the group of the whole job.
	Name string `msgpack:"name"`
	// Size is the size that the job was launched with.
	Size     int `msgpack:"size"`
	MinRanks int `msgpack:"min_ranks"`
	Lanes    int `msgpack:"lanes"`
	// Nodes stand in ring order and Members in rank order.
	Nodes   []Node   `msgpack:"nodes"`
	Members []Member `msgpack:"members"`
	// Committed counts the elastic calls of the epoch before whose result every survivor holds.
	Committed uint64 `msgpack:"committed"`
	// Futile counts the epochs just before, of the same size, that finished no call.
	Futile int `msgpack:"futile"`
}

// Finishes says whether a survivor that is still in an elastic call of the epoch before (counted from 0)
// returns the result that its node holds. If not, it repeats the call in this epoch.
//
// A call returns only after a barrier that every node entered with the result in hand. So if anyone
// has returned from it, every node's report counts it, and it is never repeated. This rests on one promise
// from the daemon: a node enters no barrier of an epoch once it has reported.
func (l *Layout) Finishes(call uint64) bool { return l.Committed > call }

// Mark stands for the group and the epoch in frames.
func (l *Layout) Mark() uint64 { return l.Group + uint64(l.Epoch) }

// Seat appends a member that is on the given node.
func (l *Layout) Seat(id int, node Node, ticket uint64) {
	index := l.NodeIndex(node.Boot)
	if index < 0 {
		index, l.Nodes = len(l.Nodes), append(l.Nodes, node)
	}
	l.Members = append(l.Members, Member{ID: id, Node: index, Ticket: ticket})
}

// NodeIndex returns a daemon's place in the ring, or -1.
func (l *Layout) NodeIndex(boot uint64) int {
	return slices.IndexFunc(l.Nodes, func(node Node) bool { return node.Boot == boot })
}

// Topology checks the layout and views it from one node.
func (l *Layout) Topology(self int) (*plan.Topology, error) {
	nodeOf := make([]int, len(l.Members))
	for rank, member := range l.Members {
		if l.MinRanks > 0 && (member.ID < 0 || member.ID >= l.Size || l.Size > plan.MaxRanks) {
			return nil, fmt.Errorf("there is no rank %d in an elastic group of %d", member.ID, l.Size)
		}
		nodeOf[rank] = member.Node
	}
	topology, err := plan.NewTopology(nodeOf, self, l.Lanes)
	if err == nil && topology.Nodes() != len(l.Nodes) {
		return nil, fmt.Errorf("a layout lists %d nodes and has ranks on %d", len(l.Nodes), topology.Nodes())
	}
	return topology, err
}

// IDs lists the members' ids in rank order.
func (l *Layout) IDs() []int {
	ids := make([]int, len(l.Members))
	for rank, member := range l.Members {
		ids[rank] = member.ID
	}
	return ids
}

// NodeOf says where a rank is.
func (l *Layout) NodeOf(rank int) Node { return l.Nodes[l.Members[rank].Node] }

// Host is the name of that node.
func (l *Layout) Host(rank int) string { return l.NodeOf(rank).Host }

// Who names a rank as messages do: by its id and its host.
func (l *Layout) Who(rank int) string {
	return fmt.Sprintf("rank %d (%s)", l.Members[rank].ID, l.Host(rank))
}

// Blame starts a fault that one rank caused. The message goes on from the rank's name.
func (l *Layout) Blame(rank int, cause Cause, format string, arguments ...any) Fault {
	return Fault{Cause: cause, Ranks: []int{l.Members[rank].ID}, Host: l.Host(rank),
		Message: l.Who(rank) + " " + fmt.Sprintf(format, arguments...)}
}

// Mismatch is the fault of a rank that has found another in a different call.
func (l *Layout) Mismatch(other int, theirs plan.Signature, finder int, own plan.Signature) *Fault {
	fault := l.Blame(other, Mismatch, "called %v; %s called %v", theirs, l.Who(finder), own)
	fault.Message = own.Name() + " mismatch: " + fault.Message
	return &fault
}

// DeviceFailed is the fault of a rank whose GPU gave an error in a call.
func (l *Layout) DeviceFailed(rank int, call fmt.Stringer, err error) *Fault {
	return new(l.Blame(rank, DeviceError, "failed in %v: %v", call, err))
}

// RanOut is the fault of a rank that has met a limit. purpose completes "and so cannot ...".
func (l *Layout) RanOut(rank int, purpose string, shortage error) *Fault {
	return new(l.Blame(rank, Exhausted, "%v, and so cannot %s", shortage, purpose))
}

// FoundCorrupt is the fault of a rank that found something in shared memory which no correct process wrote.
func (l *Layout) FoundCorrupt(rank int, what string) *Fault {
	return new(l.Blame(rank, Corrupt, "found %s: some process on that node writes where it should not", what))
}
