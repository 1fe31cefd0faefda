package wire

import "time"

// These pass between a daemon and the wrappers of a launch whose ranks restart together.

// TermWithin is how long a rank has between TERM and KILL.
const TermWithin = time.Second

// Enrol offers a wrapper's task for ranks.
type Enrol struct {
	// Join is the task's place in the launch.
	Join        Join `msgpack:"join"`
	Spares      int  `msgpack:"spares"`
	MaxRestarts int  `msgpack:"max_restarts"`
	// SavedState is the newest that an earlier daemon has sent, if there was one.
	SavedState []byte `msgpack:"saved_state"`
}

// Order tells a wrapper what to do. Any order also shows that the daemon is alive.
type Order struct {
	// Start is answered by one Exit.
	Start *Place `msgpack:"start"`
	// Lease is the reading of process.SinceBoot until which the rank may run.
	Lease time.Duration `msgpack:"lease"`
	Stop  bool          `msgpack:"stop"`
	// SavedState is for the wrapper to keep, and to give to the next daemon if this one dies.
	SavedState []byte `msgpack:"saved_state"`
	End        *End   `msgpack:"end"`
}

// Place is the world as one rank of a generation sees it.
type Place struct {
	Restarts  int `msgpack:"restarts"`
	LocalRank int `msgpack:"local_rank"`
	// Node indexes Hosts, and Ranks, which counts each host's.
	Node  int      `msgpack:"node"`
	Hosts []string `msgpack:"hosts"`
	Ranks []int    `msgpack:"ranks"`
	// Master is an address of the first host.
	Master string `msgpack:"master"`
	// Mark is a NAME=value that no other processes than this rank's have.
	Mark string `msgpack:"mark"`
}

// End is how a launch has ended.
type End struct {
	Code  int    `msgpack:"code"`
	Cause string `msgpack:"cause"`
}

// Restarts is such a launch's part of a Status.
type Restarts struct {
	Count   int      `msgpack:"count"`
	Most    int      `msgpack:"most"`
	History []string `msgpack:"history"`
	// Spares and Lost hold the hosts that run no ranks. CutOff says that this one has lost touch with most others.
	Spares []string `msgpack:"spares"`
	Lost   []string `msgpack:"lost"`
	CutOff bool     `msgpack:"cut_off"`
}
