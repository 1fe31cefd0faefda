package wire

import (
	"time"

	"github.com/ringd/ringd/internal/data/plan"
)

// Status is one daemon's answer about all the groups that it serves.
type Status struct {
	Host string `msgpack:"host"`
	Pid  int    `msgpack:"pid"`
	// Job and Allocation are the daemon's own. Metrics is where it serves them, if it does.
	Job        string `msgpack:"job"`
	Allocation string `msgpack:"allocation"`
	Metrics    string `msgpack:"metrics"`

	Groups []GroupStatus `msgpack:"groups"`
	// Forming describes the groups that still wait for ranks.
	Forming []string `msgpack:"forming"`
	// Diagnoses has one for each launch in which ranks wait.
	Diagnoses []Diagnosis `msgpack:"diagnoses"`
	// Findings has those of all jobs that run here.
	Findings []Event `msgpack:"findings"`
	// LastFault is the newest fault of any group, ended ones too.
	LastFault *Fault `msgpack:"last_fault"`
	// Restarts is nil unless the job has --spares.
	Restarts *Restarts `msgpack:"restarts"`
}

// GroupStatus is a survey of one epoch.
type GroupStatus struct {
	Layout Layout `msgpack:"layout"`
	// Label is the program's name for the group, if it has one.
	Label string `msgpack:"label"`
	// Role says what ringd does for another backend, as in "watches nccl".
	Role   string `msgpack:"role"`
	Faults Faults `msgpack:"faults"`
	// Ended is how long ago a fault has ended the epoch.
	Ended time.Duration `msgpack:"ended"`
	// Left lists the ranks that are gone.
	Left []int `msgpack:"left"`
	// Reports lacks the nodes that did not answer in time.
	Reports []NodeReport `msgpack:"reports"`
}

// Watches starts the Role of a group that watches another backend.
const Watches = "watches "

// NodeReport is what one daemon sees of its part of a group.
type NodeReport struct {
	Node int `msgpack:"node"`
	// Clock is the node's own, and good only for the time between two of its reports.
	Clock time.Duration `msgpack:"clock"`
	Ranks []RankReport  `msgpack:"ranks"`
	Links []LinkReport  `msgpack:"links"`
	// Packed and Rounded count the bytes that the node has not had to send in this epoch.
	Packed  uint64 `msgpack:"packed,omitempty"`
	Rounded uint64 `msgpack:"rounded,omitempty"`
}

// RankReport is read from shared memory, so it is only as honest as the rank's node.
type RankReport struct {
	Rank int `msgpack:"rank"`
	Pid  int `msgpack:"pid"`
	// Finished counts collectives. Last is the newest of them, and Pending the one that the rank is in.
	Finished uint64          `msgpack:"finished"`
	Last     *plan.Signature `msgpack:"last"`
	Pending  *plan.Signature `msgpack:"pending"`
	// Mail is the send or receive that the rank waits for, or else its oldest. Its Root is the partner.
	Mail       *plan.Signature `msgpack:"mail"`
	MailTag    int64           `msgpack:"mail_tag"`
	Recovering bool            `msgpack:"recovering"`
	// Stalled is how long the rank has been waiting without progress, and Stopped how long its process has been stopped.
	Stalled time.Duration `msgpack:"stalled"`
	Stopped time.Duration `msgpack:"stopped"`
	// Waited sums all its waits in this epoch.
	Waited time.Duration `msgpack:"waited"`
	// Inert is how long nothing has worked on the rank's pending calls.
	Inert  time.Duration `msgpack:"inert"`
	Awaits Awaits        `msgpack:"awaits"`
	// InBackend says that a watched backend is holding a call up.
	InBackend bool `msgpack:"in_backend,omitempty"`
	// Uncounted says that the rank gives that backend calls which ringd cannot see.
	Uncounted bool `msgpack:"uncounted,omitempty"`
	// MPI is nil unless the group watches an MPI.
	MPI *MPIState `msgpack:"mpi,omitempty"`
}

// Awaits says what holds a rank's program up. A program with only asynchronous calls pending may be anywhere else.
type Awaits uint64

const (
	AwaitsCollective Awaits = 1 << iota
	AwaitsMail
	// AwaitsDevice is set while a call cannot go on until the rank's GPU has caught up.
	AwaitsDevice
	// AwaitsConnection is set while the rank has asked its daemon for one.
	AwaitsConnection
)

// LinkReport counts what has passed between the reporting node and a peer in this epoch.
type LinkReport struct {
	Peer     int    `msgpack:"peer"`
	Sent     uint64 `msgpack:"sent"`
	Received uint64 `msgpack:"received"`
	// Transport is "rdma", "tcp" or "rdma+tcp", and Devices lists this node's ports and interfaces that carry it.
	Transport string   `msgpack:"transport,omitempty"`
	Devices   []string `msgpack:"devices,omitempty"`
	// Address is the peer's end of one of the sockets, RoundTrip the shortest that TCP has seen on any, and
	// Retransmitted counts their repeated segments.
	Address       string        `msgpack:"address"`
	RoundTrip     time.Duration `msgpack:"round_trip"`
	Retransmitted uint64        `msgpack:"retransmitted"`
	// Undelivered counts the bytes that have yet to be confirmed. Opening says that a connection is being dialled, and
	// Quiet is for how long no data has come in.
	Undelivered uint64        `msgpack:"undelivered"`
	Opening     bool          `msgpack:"opening"`
	Quiet       time.Duration `msgpack:"quiet"`
	// Samples counts looks at the sockets, which are taken only while somebody watches. In Queued of them data
	// had yet to leave this node although the peer had room, in Unacknowledged it had yet to be confirmed, and in
	// Unread the peer's data had yet to be read.
	Samples        uint64 `msgpack:"samples"`
	Queued         uint64 `msgpack:"queued"`
	Unacknowledged uint64 `msgpack:"unacknowledged"`
	Unread         uint64 `msgpack:"unread"`
}
