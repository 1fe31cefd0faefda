package wire

import (
	"time"

	"github.com/ringd/ringd/internal/data/plan"
)

// These carry what may go wrong with a job without an error: from ranks to their daemon, and from there to the job's reporter.

// MaxFingerprints bounds the parameters of a Replica.
const MaxFingerprints = 128

// Note is what a rank has noticed of itself. One field is set.
type Note struct {
	Replica   *Replica   `msgpack:"replica" json:"replica"`
	NotFinite *NotFinite `msgpack:"not_finite" json:"-"`
	// Exception is the one with which the rank closes its group. It may yet be caught, unless IsUncaught.
	Exception  *Exception `msgpack:"exception" json:"exception"`
	IsUncaught bool       `msgpack:"is_uncaught" json:"is_uncaught"`
	// Ranks, which the daemon sets, have all said the same.
	Ranks []int `msgpack:"ranks" json:"-"`
}

// Replica is one rank's copy of a DDP model, after an optimizer's step.
type Replica struct {
	// Key is the same on those of the group's Size ranks whose weights should now be equal.
	Key  uint32 `msgpack:"key" json:"key"`
	Size int    `msgpack:"size" json:"size"`
	Step int    `msgpack:"step" json:"step"`
	// Weights and Gradients have a fingerprint for each parameter, which moves by about the share that the numbers do.
	Weights   []float32 `msgpack:"weights" json:"weights"`
	Gradients []float32 `msgpack:"gradients" json:"gradients"`
	Tolerance float32   `msgpack:"tolerance" json:"tolerance"`
	Rate      float32   `msgpack:"rate" json:"rate"`
	// Names comes from the group's first rank alone.
	Names []string `msgpack:"names" json:"names"`
}

// NotFinite is a rank's first sum whose input had a NaN or an infinity.
type NotFinite struct {
	Call  plan.Signature `msgpack:"call"`
	Group uint64         `msgpack:"group"`
	Size  int            `msgpack:"size"`
	// Steps counts the optimizer's steps before it, and At is a reading of WallClock.
	Steps uint64        `msgpack:"steps"`
	At    time.Duration `msgpack:"at"`
}

// Vitals is what a node's ranks have done since it was last asked.
type Vitals struct {
	Ranks  []RankVitals `msgpack:"ranks"`
	Notes  []Note       `msgpack:"notes"`
	Events []Event      `msgpack:"events"`
	// Launch is the one that Ranks and Notes are about, and Lives has it last.
	Launch string `msgpack:"launch"`
	Host   string `msgpack:"host"`
	Lives  []Life `msgpack:"lives"`
	// Sent has the bytes for each host, and Saved those that did not have to be sent.
	Sent  map[string]uint64 `msgpack:"sent"`
	Saved uint64            `msgpack:"saved"`
	// Idle is for how long none of its ranks has got on with a call, once they have made some.
	Idle time.Duration `msgpack:"idle"`
	// IsOpen says that the node still has ranks or wrappers.
	IsOpen bool `msgpack:"is_open"`
}

// Span is some time, and the part of it in which a rank was seen in a call.
type Span struct {
	Time    time.Duration `msgpack:"time"`
	InCalls time.Duration `msgpack:"in_calls"`
}

// Add makes a span longer.
func (s *Span) Add(more Span) { s.Time, s.InCalls = s.Time+more.Time, s.InCalls+more.InCalls }

// RankVitals is one rank's part. A step is one of its optimizer if it HasOptimizer, and otherwise a collective.
type RankVitals struct {
	Rank int  `msgpack:"rank"`
	All  Span `msgpack:"all"`
	// Steps have ended, and took StepTime. Usual leaves out those that took far longer than most, as one with an evaluation does.
	Steps        uint64        `msgpack:"steps"`
	StepTime     time.Duration `msgpack:"step_time"`
	Usual        Span          `msgpack:"usual"`
	HasOptimizer bool          `msgpack:"has_optimizer"`
	// FirstSteps have ended too, but their time cannot be told from that of the start-up.
	FirstSteps uint64 `msgpack:"first_steps"`
	// Memory is what its processes hold. Still is for how long they have hardly computed, read or written, and not been in a call.
	Memory uint64        `msgpack:"memory"`
	Still  time.Duration `msgpack:"still"`
}

// Life is one generation of a job. Its times are readings of WallClock, and those of work are zero if there was none.
type Life struct {
	Generation int           `msgpack:"generation"`
	Began      time.Duration `msgpack:"began"`
	FirstWork  time.Duration `msgpack:"first_work"`
	LastWork   time.Duration `msgpack:"last_work"`
}

// EventKind appears in status output and in the report, so its spelling is fixed.
type EventKind string

// The first five are findings.
const (
	ReplicasDiffer EventKind = "replicas-differ"
	NotFiniteInput EventKind = "not-finite"
	Straggler      EventKind = "straggler"
	Idle           EventKind = "idle"
	MemoryGrows    EventKind = "memory-grows"
	Faulted        EventKind = "fault"
	Raised         EventKind = "exception"
	Exited         EventKind = "exit"
	Restarted      EventKind = "restart"
	Ended          EventKind = "end"
)

// IsFinding reports whether the kind is of something that has raised no error.
func (k EventKind) IsFinding() bool {
	return k == ReplicasDiffer || k == NotFiniteInput || k == Straggler || k == Idle || k == MemoryGrows
}

// Event is something that a job's summary and report tell of.
type Event struct {
	Kind EventKind `msgpack:"kind"`
	// Key tells it from the others of its kind. Many nodes may see the same one.
	Key        string        `msgpack:"key"`
	At         time.Duration `msgpack:"at"`
	Generation int           `msgpack:"generation"`
	Ranks      []int         `msgpack:"ranks"`
	Message    string        `msgpack:"message"`
	// Fails says that the job has failed if this generation is its last. Blamed lists the hosts that were themselves at fault.
	Fails  bool     `msgpack:"fails"`
	Blamed []string `msgpack:"blamed"`
	// Replaced lists the hosts that have lost their place for failing again and again, which may be the program's fault.
	Replaced []string `msgpack:"replaced"`
	// IsLoss marks a fault in which a rank or node was lost.
	IsLoss bool `msgpack:"is_loss"`
}
