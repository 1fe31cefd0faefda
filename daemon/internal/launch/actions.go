package launch

import (
	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/daemon/internal/restart"
	"github.com/ringd/ringd/daemon/internal/roster"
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

// Register asks a leader for a group's outcome. Without a Leader, gossip has to find the node that claims the Key.
// It is an action by its address, which Interrupt refers to.
type Register struct {
	Leader       wire.Node
	Key          uint64
	Registration roster.Registration
	Then         func(result Outcome, err error, wasInterrupted bool)
}

// Interrupt ends the wait of a Register that is out of date.
type Interrupt struct{ *Register }

// AskForSecret has the local tasks fetch rank 0's secret through the launcher.
type AskForSecret struct{}

// AskFinished asks a node whether one of its ranks has ended for good, and gets its description or "".
type AskFinished struct {
	Node wire.Node
	Then func(finished string)
}

// Trace finds what holds some ranks of a launch up.
type Trace struct {
	Launch string
	Ranks  []int
	Then   func(*wire.Diagnosis)
}

// Forgive lets nodes meet again after a cut, although their link may not have been redialled yet.
type Forgive struct{ Nodes []wire.Node }

// Open makes an epoch's shared memory and data path, and hands its ranks their places. Then gets a failure, or nil,
// before Next is called again.
type Open struct {
	Group *Group
	Then  func(*wire.Fault)
}

// OfEpoch is an action of an epoch's own machine.
type OfEpoch struct {
	Group  *Group
	Action epoch.Action
}

// Post sends a message about an epoch that has no Group here, or about restarts. One of the two is set.
type Post struct {
	To      wire.Node
	Epoch   *epoch.Message
	Restart *restart.Message
}

// Fetch asks a node, after a while, for an epoch that it has spoken of and that this one has yet to get.
type Fetch struct {
	From wire.Node
	ID   epoch.ID
}

// WatchDaemons replaces the daemons whose death is to be told to DaemonGone.
type WatchDaemons struct{ Daemons []wire.Node }

// KillRank kills the processes that have a mark.
type KillRank struct{ Mark string }

// KillWrapper kills a ringd run that does not obey.
type KillWrapper struct{ Pid int }
