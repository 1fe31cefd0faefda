package epoch

import (
	"time"

	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/internal/wire"
)

// Action is one of the types of this file.
type Action any

// Send is a message for another daemon.
type Send struct {
	To      wire.Node
	Message Message
}

// Watch replaces the nodes of which Judged is to hear.
type Watch struct{ Nodes []int }

// Show gives news to the local ranks.
type Show struct{ View *wire.View }

// Deliver gives a local rank the message of another.
type Deliver struct {
	Local int
	Relay *wire.Relay
}

// Expel tells a local rank that it cannot go on. It is then no longer present.
type Expel struct {
	Local int
	Fault *wire.Fault
}

// Limit keeps the node's lanes from the calls from Seq on.
type Limit struct{ Seq uint64 }

// Seal keeps the node from sending any more data. It must be in force before the next action.
type Seal struct{}

// Faulted gives the fault that has ended the epoch, and Warn describes a long wait.
type (
	Faulted struct{ Fault *wire.Fault }
	Warn    struct{ Text string }
)

// After is a timer.
type After struct {
	Delay time.Duration
	Then  func()
}

// Survey collects this node's report, and those of the others that answer in time.
type Survey struct {
	Within time.Duration
	// OfStall has the higher nodes leave the stall to this one.
	OfStall bool
	Then    func([]wire.NodeReport)
}

// Probe dials a node afresh. One that is Alive has also answered with its state.
type Probe struct {
	Node   int
	Within time.Duration
	Then   func(liveness.State, *State)
}

// Examine tries two new connections to a node: one with small packets only, and one with large ones.
type Examine struct {
	Node   int
	Within time.Duration
	Then   func(small, large bool)
}

// Diagnose follows the waits of some ranks through all groups of the launch. Inquire asks some members where their
// programs are, and where they made a call if Call is its number plus one. Both take ids, and give up in good time.
type (
	Diagnose struct {
		Ranks []int
		Then  func(*wire.Diagnosis)
	}
	Inquire struct {
		Ranks []int
		Call  uint64
		Then  func([]wire.Whereabouts)
	}
)

// Flush waits until the mail that a departed rank had sent has arrived.
type Flush struct {
	Local  int
	Within time.Duration
	Then   func()
}

// Install starts the next epoch, to which the recovering ranks move.
type Install struct {
	Layout *wire.Layout
	Then   func()
}

// Resign hands this node's last state to its neighbours, before the daemon may exit.
type Resign struct {
	State      *State
	Neighbours []int
}

// Retire releases all that the epoch holds. Later the machine only answers stragglers. Failed says that a fault has
// ended the epoch, so that the data still on its links is of no use.
type Retire struct{ Failed bool }
