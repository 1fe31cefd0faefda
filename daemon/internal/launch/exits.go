package launch

import (
	"fmt"
	"hash/crc32"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/restart"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

// anyExit is the place of all exits, since a rank that has closed its group may be ended before its code is known.
const anyExit = "exit"

// outcome is what has become of the ranks that a restarter has started last.
type outcome struct {
	// Of so many ranks, some have ended, and some of those have exited on purpose with the same code.
	ranks, ended, onPurpose, code int
	// failAt is when the generation fails, unless all its ranks have exited as one of these has. It is in running time.
	failAt time.Duration
	// These are readings of the wall clock.
	began, endedAt time.Duration
	hasSaved       bool
}

// exited hears of the end of a task's rank.
func (r *restarter) exited(seat *Seat, exit Exit) {
	t := r.taskOf(seat)
	if t == nil {
		return
	}
	r.tell(func() {
		rank := t.rank
		if !exit.Remains {
			t.rank = -1
		}
		if rank < 0 || !r.isCurrent() {
			return
		}
		r.recorder().exited(exit, fmt.Sprintf("rank %d (%s) %s", rank, r.node.Host, exit.Fate))
		r.hasSaved = r.hasSaved || exit.Saved
		if r.endedAt == 0 && (exit.Code != 0 || exit.Ordered) && exit.Remains {
			r.endedAt = r.node.WallClock()
		}
		switch {
		case exit.Refusal != "":
			r.machine.Fail(restart.Failure{Certainty: restart.Struck, Node: -1, Final: "no restart cures that",
				Message: fmt.Sprintf("rank %d (%s) %s", rank, r.node.Host, exit.Refusal)})
		case !exit.Ordered || exit.Exception != nil: // it may have raised, and then hung on its way out
			r.judge(rank, exit)
		}
	})
}

// judge lets the other ranks go on for a while after an exit on purpose, because they may be about to do the same.
func (r *restarter) judge(rank int, exit Exit) {
	failure := r.failureAt(rank, exit)
	isOnPurpose := exit.Code == 0 || (failure.Certainty == restart.Exited && (failure.Final != "" || (exit.Code != 1 && process.DeathOf(exit.Code) == process.NoSignal)))
	r.ended++
	if isOnPurpose && !exit.Ordered && (r.onPurpose == 0 || r.code == exit.Code) {
		r.onPurpose, r.code = r.onPurpose+1, exit.Code
	}
	if exit.Code != 0 {
		r.machine.Note(failure)
	}
	switch {
	case !isOnPurpose || (r.ended == r.ranks && r.onPurpose < r.ranks):
		r.machine.Fail(restart.Failure{})
	case exit.Code != 0 && r.failAt == 0:
		r.failAt = r.node.now + r.node.DeadAfter
		if failure.Final != "" {
			r.failAt = r.node.now + r.node.Timeout // nothing will restart, and the others have the time that the warning gives them
		}
	}
}

// failureAt blames a rank unless its end may follow from what has happened to another.
func (r *restarter) failureAt(rank int, exit Exit) restart.Failure {
	failure := restart.Failure{Certainty: restart.Exited, Node: r.machine.Node, Place: digest(anyExit), At: r.node.WallClock()}
	fate, fault, raised := exit.Fate, r.launch().firstFault(), exit.Exception
	death := process.DeathOf(exit.Code)
	isKilled := death == process.Killed && !exit.Ordered
	if raised != nil {
		fate, failure.Place, failure.Counters, failure.At = describe(raised), digest(raised.Type+raised.Site), digest(raised.Counters), raised.At
	}
	isVictim := fault != nil && (fault.Cause != wire.RankLost || !slices.Contains(fault.Ranks, rank))
	switch {
	case exit.OutOfMemory != "" && (isKilled || raised != nil && !raised.FromPeers):
		failure.Certainty, failure.Place, failure.Counters = restart.Struck, digest("out of memory"), 0
		fate += " after an OOM kill: " + wire.Name(exit.OutOfMemory)
	case raised != nil && !raised.FromPeers:
		failure.Certainty = restart.Raised
	case isKilled:
		failure.Certainty, failure.Place = restart.Struck, 0
	case isVictim:
		failure = r.failureOf(fault)
		failure.Code = exit.Code
		return failure
	case raised != nil:
		failure.Certainty, failure.Node = restart.Followed, -1
	case death == process.Terminated:
		failure.Certainty, failure.Place = restart.Struck, 0
	case death == process.Warned || death == process.Crashed:
		failure.Certainty = restart.Struck
	}
	if exit.Warned && raised == nil && (death == process.NoSignal || death == process.Warned) {
		failure.Final = "that is its answer to the launcher's warning"
	}
	failure.Code, failure.Message = exit.Code, fmt.Sprintf("rank %d (%s) %s", rank, r.node.Host, fate)
	if exit.Ordered {
		failure.Code = 1
	}
	return failure
}

// describe completes a sentence about a rank. The exception's own text comes last, since the sentence may be cut.
func describe(raised *wire.Exception) string {
	text := "raised " + wire.Name(raised.Type)
	if raised.Site != "" {
		text += " at " + wire.Name(raised.Site)
	}
	if raised.Counters != "" {
		text += " (" + wire.Name(raised.Counters) + ")"
	}
	if raised.Message != "" {
		text += ": " + wire.Printable(raised.Message)
	}
	return text
}

// digest is zero for no text.
func digest(text string) uint32 { return crc32.ChecksumIEEE([]byte(text)) }

// failureOf blames a node only if the fault is with its ranks alone, and is no disagreement.
func (r *restarter) failureOf(fault *wire.Fault) restart.Failure {
	failure := restart.Failure{Certainty: restart.Reported, Node: -1, Message: fault.Message}
	if len(fault.Ranks) > 0 && fault.Cause != wire.Mismatch {
		node := r.started.NodeOf(fault.Ranks[0])
		if !slices.ContainsFunc(fault.Ranks, func(rank int) bool { return r.started.NodeOf(rank) != node }) {
			failure.Node = node
		}
	}
	if fault.Goodbye {
		failure.Place = digest(anyExit)
	} else if slices.Contains([]wire.Cause{wire.Mismatch, wire.Timeout, wire.Aborted, wire.Exhausted}, fault.Cause) {
		failure.Place = digest(string(fault.Cause))
	}
	return failure
}

func (r *restarter) trail() restart.Trail {
	l := r.launch()
	trail := restart.Trail{Saved: r.hasSaved, Calls: l.calls / uint64(r.ranks)}
	trail.Began, trail.LastWork, trail.Trained = r.began, l.calledAtByWall, l.hasSummed
	if l.calls == 0 {
		trail.LastWork = max(r.endedAt-time.Second, r.began) // it is not known better
	}
	arrived := 0
	for _, t := range r.tasks {
		trail.Trained = trail.Trained || t.state.Stepped
		if t.state.Arrived {
			arrived++
		}
	}
	trail.Arrived = arrived >= r.ranks
	return trail
}
