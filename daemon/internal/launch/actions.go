package launch

import (
	"time"

	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/daemon/internal/journal"
	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/internal/wire"
)

// Action is one of the types in this file.
type Action any

// Reply sends a message to a seat's process, if that is still there.
type Reply struct {
	To    *Seat
	Reply wire.Reply
}

// Over tells all wrappers that a launch has ended, so that they restart none of its ranks.
type Over struct{ Launch string }

// Warn writes a line to the job's log.
type Warn struct{ Text string }

// Claim starts or stops the gossip that this node leads a launch. IsRunning marks the claim of an elastic group that has formed.
type Claim struct {
	Key              uint64
	Leads, IsRunning bool
}

// After is a timer.
type After epoch.After

// Call asks a daemon, which may be this one. Without a To, gossip first gets HoldFor to find the node that claims the Key.
// It is an action by its address, which Cancel refers to.
type Call struct {
	To       wire.Node
	Key      uint64
	Question Question
	Within   time.Duration
	// IsOwed says that other nodes depend on the call, so that the daemon and its last rank must wait for it.
	IsOwed bool
	Then   func(*Answer)
}

// Cancel ends the wait of a Call that is out of date. Its Then still runs.
type Cancel struct{ *Call }

// Post sends a message that needs no answer.
type Post struct {
	To      wire.Node
	Message Message
}

// Watch replaces the daemons that an Owner watches. Then hears of each change in one of them.
type Watch struct {
	Owner   any
	Daemons []wire.Node
	Then    func(wire.Node, liveness.State)
}

// AskForSecret has the local tasks fetch rank 0's secret through the launcher.
type AskForSecret struct{}

// Forgive lets nodes meet again after a cut, although their link may not have been redialled yet.
type Forgive struct{ Nodes []wire.Node }

// Open makes an epoch's shared memory and data path, and hands its ranks their places. Then gets a failure, or nil,
// before Next is called again.
type Open struct {
	Group *Group
	Then  func(*wire.Fault)
}

// OfEpoch is an action of an epoch's own machine that needs the group's window or links.
type OfEpoch struct {
	Group  *Group
	Action epoch.Action
}

// LogFault records the fault that has ended an epoch, in the log, the metrics and the trace.
type LogFault struct {
	Group *Group
	Fault *wire.Fault
}

// Closed says that the last group of a launch has closed on this node.
type Closed struct{ Launch string }

// WriteReport replaces a job's report. The journal is the daemon's to keep.
type WriteReport struct {
	Path    string
	Journal *journal.Journal
	State   journal.State
}

// Summarize ends the job's log.
type Summarize struct{ Lines []string }

// KillRank kills the processes that have a mark.
type KillRank struct{ Mark string }

// EndRank ends a rank that has hung, once it is not saving.
type EndRank struct{ Pid int }

// KillWrapper kills a ringd run that does not obey.
type KillWrapper struct{ Pid int }
