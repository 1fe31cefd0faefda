package restart

import (
	"cmp"
	"slices"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

// mostRepeats is how many generations may fail in one place. The third has run on a spare, if one node had failed the first two.
const mostRepeats = 3

// Certainty ranks the failures that the nodes report, since most follow from one.
type Certainty int

const (
	// Suspected is a silence.
	Suspected Certainty = iota + 1
	// Followed is an exception from a call with other ranks, where ringd knows of no fault.
	Followed
	// Reported is a fault of a group, or what a rank did after one.
	Reported
	// Exited is an exit code that nothing explains.
	Exited
	// Raised is an exception of the program's own.
	Raised
	// Struck is a rank that was killed or stopped.
	Struck
)

// Failure is why a generation has ended.
type Failure struct {
	Certainty Certainty `msgpack:"certainty"`
	// Node is the one to blame, or -1. Code is for the job to exit with.
	Node    int    `msgpack:"node"`
	Code    int    `msgpack:"code"`
	Message string `msgpack:"message"`
	// Place is a digest of where the program has failed, whichever rank has, and is zero if the cause is outside the program.
	// Counters is one of an exception's counters, or zero.
	Place    uint32 `msgpack:"place"`
	Counters uint32 `msgpack:"counters"`
	// At is by the node's wall clock, which is good enough to choose a message, but not to blame a node.
	At time.Duration `msgpack:"at"`
	// Final completes the sentence that says why there is to be no restart, if there is not.
	Final string `msgpack:"final"`
	// strikes is what it costs the node, if that is more than one.
	strikes int
}

func (f Failure) precedes(other Failure) bool {
	if f.Certainty != other.Certainty {
		return f.Certainty > other.Certainty
	}
	return f.At > 0 && f.At < other.At
}

// Trail is how far a node's ranks have come in their generation.
type Trail struct {
	wire.Run `msgpack:",inline"`
	// Arrived says that all have begun to make their group, and Saved that one seems to have written a checkpoint.
	Arrived bool `msgpack:"arrived"`
	Saved   bool `msgpack:"saved"`
	// Calls is the mean number of their calls.
	Calls uint64 `msgpack:"calls"`
}

func mergeTrails(notes []*note) (all Trail) {
	for _, said := range notes {
		if said == nil || said.Trail.Began == 0 {
			continue
		}
		own := said.Trail
		all.Began, all.LastWork = min(cmp.Or(all.Began, own.Began), own.Began), min(cmp.Or(all.LastWork, own.LastWork), own.LastWork)
		all.Trained, all.Saved, all.Calls = all.Trained || own.Trained, all.Saved || own.Saved, max(all.Calls, own.Calls)
	}
	return all
}

func (p *Plan) firstFailure(notes []*note, dead map[int]bool) Failure {
	for _, place := range p.Places {
		switch said := notes[place.Node]; {
		case said == nil && dead[place.Node]:
			return Failure{Node: place.Node, Message: "the daemon on " + p.Host(place.Node) + " died"}
		case said == nil:
			return Failure{Node: place.Node, Message: p.Host(place.Node) + " is frozen, down or cut off"}
		}
	}
	first := Failure{Node: -1, Message: "the ranks were stopped"}
	for _, said := range notes {
		if said != nil && said.Failure.precedes(first) {
			first = said.Failure
		}
	}
	first.Message = wire.Printable(first.Message)
	blamesAnother := func(said *note) bool {
		return said != nil && said.Failure.Certainty == first.Certainty && said.Failure.Node >= 0 && said.Failure.Node != first.Node
	}
	if first.Node >= 0 && slices.ContainsFunc(notes, blamesAnother) {
		first.Node, first.Message = -1, first.Message+", and other nodes failed at the same time"
	}
	if late := p.onlyLatecomer(notes); late >= 0 && first.Node < 0 && first.Certainty <= Reported {
		// Each further try would cost another timeout.
		first.Node, first.strikes, first.Message = late, mostStrikes, "a rank on "+p.Host(late)+" never got as far as connecting: "+first.Message
	}
	return first
}

// onlyLatecomer returns the one holder whose ranks the others have waited for, or -1.
func (p *Plan) onlyLatecomer(notes []*note) int {
	late := slices.DeleteFunc(slices.Clone(p.Places), func(place Place) bool { return notes[place.Node].Trail.Arrived })
	if len(late) != 1 || len(p.Places) == 1 {
		return -1
	}
	return late[0].Node
}

// A Streak is the newest generations that have failed in one place. All but Count describe the last of them.
type Streak struct {
	Count    int           `msgpack:"count"`
	Place    uint32        `msgpack:"place"`
	Counters uint32        `msgpack:"counters"`
	Calls    uint64        `msgpack:"calls"`
	Lasted   time.Duration `msgpack:"lasted"`
}

// after does not ask the second generation to have come as far as the first, which may have begun at an earlier checkpoint.
func (s Streak) after(failure Failure, trail Trail) Streak {
	next := Streak{Place: failure.Place, Counters: failure.Counters, Calls: trail.Calls, Lasted: trail.LastWork - trail.Began}
	switch {
	case next.Place == 0:
	case next.Place != s.Place:
		next.Count = 1
	case s.Count > 1 && next.isAtSameStep(s, trail.Saved):
		next.Count = s.Count + 1
	default:
		next.Count = 2
	}
	return next
}

// isAtSameStep tells a bug from bad luck that strikes at one line, and from a leak that a restart does cure.
func (s Streak) isAtSameStep(before Streak, hasSaved bool) bool {
	switch {
	case s.Counters != before.Counters || hasSaved:
		return false
	case s.Calls+before.Calls > 0:
		return max(s.Calls, before.Calls)-min(s.Calls, before.Calls) <= 2+s.Calls/50
	}
	return s.Counters != 0 || (s.Lasted-before.Lasted).Abs() <= max(10*time.Second, s.Lasted/20)
}
