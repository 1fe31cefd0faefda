package wire

import "time"

// These pass between a daemon and the wrappers of a launch whose ranks restart together.

// TermWithin is how long a rank has between TERM and KILL.
const TermWithin = time.Second

// WallClock is the time since 1970, on which nodes and file servers roughly agree.
func WallClock() time.Duration { return time.Duration(time.Now().UnixNano()) }

// Enrol offers a wrapper's task for ranks.
type Enrol struct {
	// Join is the task's place in the launch.
	Join        Join `msgpack:"join"`
	Spares      int  `msgpack:"spares"`
	MaxRestarts int  `msgpack:"max_restarts"`
	// Checkpoints says that the wrapper knows where the job's are.
	Checkpoints bool `msgpack:"checkpoints"`
	// SavedState is the newest that an earlier daemon has sent, if there was one.
	SavedState []byte `msgpack:"saved_state"`
	// Rejoins says that the task has been started again on a node that was lost, in a job that is running.
	Rejoins bool `msgpack:"rejoins"`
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
	// These come with SavedState. IsSpare says that the node has no ranks in the plan, and Votes that it counts towards a majority.
	IsSpare bool `msgpack:"is_spare"`
	Votes   bool `msgpack:"votes"`
	End     *End `msgpack:"end"`
	// Review is answered by a TaskState that says Reviewed. No rank of the job starts before that. Beside End, it
	// only asks for the last one to be undone.
	Review *Review `msgpack:"review"`
	// Preload lists files for an idle spare to read.
	Preload []string `msgpack:"preload"`
}

// TaskState is what a wrapper knows of its task. It is sent when it changes, and all the time while a rank is ending.
type TaskState struct {
	// Arrived says that the rank has begun to make its group, and Stepped that its optimizer has made a step.
	Arrived bool `msgpack:"arrived"`
	Stepped bool `msgpack:"stepped"`
	// Stopped says that it has been stopped for --dead-after.
	Stopped bool `msgpack:"stopped"`
	// Saving says that it is to end, and is being left to finish a save.
	Saving bool `msgpack:"saving"`
	// Reviewed is the number of restarts in the last Review that has been done.
	Reviewed int `msgpack:"reviewed"`
}

// Review asks for a look at the checkpoints, after a generation has failed by itself before it made any progress.
type Review struct {
	Restarts int `msgpack:"restarts"`
	// Runs has the newest generations, and the failed one last. Repeats counts those that have failed as it has.
	Runs    []Run `msgpack:"runs"`
	Repeats int   `msgpack:"repeats"`
}

// A Run is how far a generation has come.
type Run struct {
	// These are readings of WallClock. At LastWork its ranks were last known to do something other than save.
	Began    time.Duration `msgpack:"began"`
	LastWork time.Duration `msgpack:"last_work"`
	// Trained says that they have made a training step.
	Trained bool `msgpack:"trained"`
}

// An Exception is one that a Python program has not caught.
type Exception struct {
	Type    string `msgpack:"type" json:"type"`
	Message string `msgpack:"message" json:"message"`
	// Site is the file and line of the program's own innermost frame, and Counters lists its variables that count steps.
	Site     string `msgpack:"site" json:"site"`
	Counters string `msgpack:"counters" json:"counters"`
	// FromPeers says that it comes from a call with other ranks, and so may only follow from their failure.
	FromPeers bool `msgpack:"from_peers" json:"from_peers"`
	// At is a reading of WallClock.
	At time.Duration `msgpack:"at" json:"-"`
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
	// Agreed is false if only this node has given up.
	Agreed bool `msgpack:"agreed"`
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
