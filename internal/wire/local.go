package wire

import "time"

// Request is a message to the daemon on its Unix socket. One field besides Version and Seat is set.
type Request struct {
	Version int `msgpack:"version"`
	// Seat says which of the rank's groups is meant. All share one connection, and the one that opened it is 0.
	Seat int `msgpack:"seat"`
	// Join, Hold or Status opens a connection. A later Join asks for a subgroup, in a new seat.
	Join   *Join `msgpack:"join"`
	Hold   bool  `msgpack:"hold"`
	Status bool  `msgpack:"status"`
	// Local, beside Status, asks no other node.
	Local bool `msgpack:"local"`

	// Raise ends the epoch that Epoch names, and Recover asks for the one after it.
	Epoch   int      `msgpack:"epoch"`
	Raise   *Fault   `msgpack:"raise"`
	Recover *Recover `msgpack:"recover"`
	// Link, Route and Broken are about the links of that epoch.
	Link   *LinkRequest `msgpack:"link"`
	Route  *LinkRoute   `msgpack:"route"`
	Broken *LinkFault   `msgpack:"broken"`
	Leave  *Leave       `msgpack:"leave"`
	// Label names the group for people, and Role becomes that of its status.
	Label       string       `msgpack:"label"`
	Role        string       `msgpack:"role"`
	Whereabouts *Whereabouts `msgpack:"whereabouts"`
	Note        *Note        `msgpack:"note"`
	// MPI and Relay come from a rank that watches an MPI.
	MPI   *MPIState `msgpack:"mpi"`
	Relay *Relay    `msgpack:"relay"`
	// Secret answers WantSecret.
	Secret []byte `msgpack:"secret"`
	// Exited is a wrapper's word on how its trainer ended.
	Exited *Exit `msgpack:"exited"`
	// Enrol follows Hold. After Withdraw, the wrapper starts no further rank.
	Enrol    *Enrol `msgpack:"enrol"`
	Withdraw bool   `msgpack:"withdraw"`
	// Task and Loaded come from a wrapper that has enrolled. Loaded lists the files of its rank's program.
	Task   *TaskState `msgpack:"task"`
	Loaded []string   `msgpack:"loaded"`
}

// Join asks for a place in a group.
type Join struct {
	Job  string `msgpack:"job"`
	Rank int    `msgpack:"rank"`
	Size int    `msgpack:"size"`
	// LocalSize is zero where unknown.
	LocalSize int `msgpack:"local_size"`
	// OneNode promises that no rank is on another node.
	OneNode bool `msgpack:"one_node"`
	// Hosts lists the nodes that run ranks, if known, and Needs those that may.
	Hosts    []string      `msgpack:"hosts"`
	Needs    []string      `msgpack:"needs"`
	MinRanks int           `msgpack:"min_ranks"`
	Timeout  time.Duration `msgpack:"timeout"`
	// HangAfter is the setting of that name.
	HangAfter time.Duration `msgpack:"hang_after"`
	// Trace and Report are the absolute paths of those that the rank asks for, if any.
	Trace  string `msgpack:"trace"`
	Report string `msgpack:"report"`
	// Hint says why the other ranks may never come.
	Hint string `msgpack:"hint"`
	// Subgroup is nil for the group of the whole job.
	Subgroup *Subgroup `msgpack:"subgroup"`
}

// Subgroup describes a group made of some ranks of another.
type Subgroup struct {
	// Name is the same on all members, and differs from that of any other subgroup that is forming.
	Name string `msgpack:"name"`
	// IDs lists the members as the rank was given them. Its Join's Rank counts those with a lower id, so that ranks which
	// differ on the order still meet. Leader is the node of the lowest.
	IDs    []int `msgpack:"ids"`
	Leader Node  `msgpack:"leader"`
}

// Recover asks for the next epoch.
type Recover struct {
	// Admit lets waiting newcomers in.
	Admit bool `msgpack:"admit"`
}

// Leave is a goodbye. The daemon answers once it has passed on what the node's departed ranks left behind.
type Leave struct {
	// Launch names the trace that is part of that, if there is one.
	Launch string `msgpack:"launch"`
}

// Exit is how a trainer's process ended.
type Exit struct {
	Pid    int    `msgpack:"pid"`
	Status uint32 `msgpack:"status"`
	// Final says that the wrapper will not start the rank again.
	Final bool `msgpack:"final"`
	// Ordered says that the wrapper has ended it.
	Ordered bool `msgpack:"ordered"`
	// Remains says that its descendants have yet to be seen to. A second Exit, which is Ordered, follows then.
	Remains bool `msgpack:"remains"`
	// Warned says that it has lately been passed a warning signal, and Saved that it seems to have written a checkpoint.
	Warned bool `msgpack:"warned"`
	Saved  bool `msgpack:"saved"`
	// OutOfMemory describes the limit at which the kernel has killed one of its processes, if it has.
	OutOfMemory string     `msgpack:"out_of_memory"`
	Exception   *Exception `msgpack:"exception"`
	// Refusal completes a sentence about a rank that the wrapper has ended for doing what cannot work.
	Refusal string `msgpack:"refusal"`
	// Join is the place that the trainer would have asked for.
	Join Join `msgpack:"join"`
}

// Reply is a message from the daemon. One field besides Version and Seat is set.
type Reply struct {
	Version int `msgpack:"version"`
	Seat    int `msgpack:"seat"`
	// Refusal answers a request that cannot be served. Excluded is the fault for which the rank gets no further epoch.
	Refusal  string `msgpack:"refusal"`
	Excluded *Fault `msgpack:"excluded"`
	// Settled answers Leave.
	Settled bool     `msgpack:"settled"`
	Inquiry *Inquiry `msgpack:"inquiry"`
	Relay   *Relay   `msgpack:"relay"`
	// Accepted is the first answer to Join and Hold. From then on the daemon stays until the connection ends.
	Accepted bool `msgpack:"accepted"`
	// Led says that the daemon has reached the node that gathers the group.
	Led   bool      `msgpack:"led"`
	Epoch *Epoch    `msgpack:"epoch"`
	View  *View     `msgpack:"view"`
	Link  *LinkNews `msgpack:"link"`
	// Over tells a wrapper that the launch of this name has ended, so that a restart would find nobody.
	Over  string `msgpack:"over"`
	Order *Order `msgpack:"order"`
	// WantSecret asks a task for rank 0's secret, which it can get through the launcher.
	WantSecret bool `msgpack:"want_secret"`
	// Log is a finished line for the trainer's standard error.
	Log    string  `msgpack:"log"`
	Status *Status `msgpack:"status"`
}

// Epoch gives a trainer its place. The window's descriptor travels with it, and for seat 0 then the heap's.
type Epoch struct {
	Layout Layout `msgpack:"layout"`
	Rank   int    `msgpack:"rank"`
	// HeapRange is the part of the heap that the trainer may allocate from.
	HeapRange int `msgpack:"heap_range"`
	// Cores counts the processors that the rank may run on. Sharers counts the group's ranks that have the same ones, also
	// on other nodes of this machine, and Place is its index among them.
	Cores   int `msgpack:"cores"`
	Sharers int `msgpack:"sharers"`
	Place   int `msgpack:"place"`
	// Drivers has the local rank that runs each lane, or Daemon.
	Drivers []int `msgpack:"drivers"`
	// RDMA is nil on a node that keeps to TCP.
	RDMA *RDMA `msgpack:"rdma"`
}

// Daemon stands in place of a local rank.
const Daemon = -1

// View is what a trainer needs to know about the rest of its epoch.
type View struct {
	Faults Faults `msgpack:"faults"`
	// Left lists the ranks that are gone. All the mail that they finished sending has reached its node.
	Left []int `msgpack:"left"`
	// Applicants says that newcomers are waiting to be admitted.
	Applicants bool `msgpack:"applicants"`
}
