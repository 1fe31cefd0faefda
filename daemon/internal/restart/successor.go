package restart

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/agree"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// mostStrikes is how many restarts a node may cause before a spare with fewer takes its place.
	mostStrikes = 2
	mostHistory = 10
	// signalWithin lets a signal that has ended one node's tasks reach the others, before any rank starts again.
	signalWithin = time.Second
)

// Certainty ranks the failures that the nodes report, since most follow from one.
type Certainty int

const (
	// Suspected is a silence.
	Suspected Certainty = iota + 1
	// Reported is a fault of a group, or what a rank did after one.
	Reported
	// Witnessed is the end of a rank that nothing else explains.
	Witnessed
)

// Failure is why a generation has ended.
type Failure struct {
	Certainty Certainty `msgpack:"certainty"`
	// Node is the one to blame, or -1. Code is for the job to exit with.
	Node    int    `msgpack:"node"`
	Code    int    `msgpack:"code"`
	Message string `msgpack:"message"`
}

// note is what a node brings to the agreement, once its ranks have ended.
type note struct {
	Tasks   int     `msgpack:"tasks"`
	Done    bool    `msgpack:"done"`
	Failure Failure `msgpack:"failure"`
	// Lapse is, for a holder, when all leases of this generation have run out, and Earlier when those of earlier ones have.
	Lapse   time.Duration `msgpack:"lapse"`
	Earlier time.Duration `msgpack:"earlier"`
	// Dead lists holders whose daemons have died, which makes their wrappers end their ranks.
	Dead []int `msgpack:"dead"`
}

// successor must give every node the same plan.
func (p *Plan) successor(decision agree.Decision) *Plan {
	next := &Plan{Generation: p.Generation + 1, MaxRestarts: p.MaxRestarts, Nodes: slices.Clone(p.Nodes), Places: slices.Clone(p.Places),
		History: p.History, FirstCause: p.FirstCause}
	voters, notes, dead := p.voters(), make([]*note, len(p.Nodes)), map[int]bool{}
	for _, survivor := range decision.Survivors {
		if said := new(note); wire.Unmarshal(survivor.Note, said) == nil {
			notes[voters[survivor.Node]], next.Nodes[voters[survivor.Node]].Tasks = said, said.Tasks
			for _, node := range said.Dead {
				dead[node] = true
			}
		}
	}
	for node, said := range notes {
		next.Nodes[node].Absent = said == nil
	}
	for _, replacement := range decision.Admitted {
		if node := replacement.Rank; node < len(notes) {
			next.Nodes[node].Daemon, next.Nodes[node].Absent, dead[node] = replacement.Node, false, true
		}
	}
	if !slices.ContainsFunc(p.Places, func(place Place) bool { return notes[place.Node] == nil || !notes[place.Node].Done }) {
		next.End = &wire.End{}
		return next
	}
	failure := p.firstFailure(notes, dead)
	next.FirstCause = cmp.Or(p.FirstCause, failure.Message)
	giveUp := func(why string) *Plan {
		next.Places, next.End = p.Places, &wire.End{Code: max(failure.Code, 1), Cause: fmt.Sprintf("%s; %s, so the job ends", failure.Message, why)}
		if next.FirstCause != failure.Message {
			next.End.Cause += "; its first failure was: " + next.FirstCause
		}
		return next
	}
	if failure.Node >= 0 && failure.Node < len(notes) {
		next.Nodes[failure.Node].Strikes++
	}
	if p.Generation >= p.MaxRestarts {
		return giveUp(fmt.Sprintf("no restart is left (--max-restarts %d)", p.MaxRestarts))
	}
	moves, filled := next.fillPlaces(notes, failure.Node)
	if !filled {
		return giveUp("no spare is left")
	}
	next.Delay = p.delay(notes, dead)
	line := fmt.Sprintf("restart %d of %d: %s%s", next.Generation, p.MaxRestarts, failure.Message, moves)
	next.History = append(slices.Clone(p.History[max(len(p.History)+1-mostHistory, 0):]), line)
	return next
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
		if said != nil && said.Failure.Certainty > first.Certainty {
			first = said.Failure
		}
	}
	first.Message = wire.Printable(first.Message)
	return first
}

// fillPlaces serves the places that need a spare before those that would only be better off with one.
func (p *Plan) fillPlaces(notes []*note, blamed int) (moves string, filled bool) {
	fits := func(node int, place Place) bool { return !p.Nodes[node].Absent && p.Nodes[node].Tasks >= place.Ranks }
	for _, needed := range []bool{true, false} {
		for i, place := range p.Places {
			holder, limit := p.Nodes[place.Node], math.MaxInt
			switch {
			case needed == fits(place.Node, place):
				continue
			case needed:
			case notes[place.Node] == nil || (place.Node == blamed && holder.Strikes >= mostStrikes):
				limit = holder.Strikes
			default:
				continue
			}
			spares := slices.DeleteFunc(p.voters()[len(p.Places):], func(node int) bool { return !fits(node, place) || p.Nodes[node].Strikes >= limit })
			if len(spares) > 0 {
				p.Places[i].Node = slices.MinFunc(spares, func(a, b int) int { return cmp.Compare(p.Nodes[a].Strikes, p.Nodes[b].Strikes) })
				moves += fmt.Sprintf("; %s takes the place of %s", p.Host(p.Places[i].Node), holder.Daemon.Host)
			} else if needed {
				return "", false
			}
		}
	}
	return moves, true
}

// delay is how long the next generation must wait. A lease needs all holders, so the note of any one of them bounds every
// lease, and the shortest bound will do. Every quorum includes a holder.
func (p *Plan) delay(notes []*note, dead map[int]bool) time.Duration {
	var least time.Duration
	lapse, earlier, unfenced := time.Duration(math.MaxInt64), time.Duration(math.MaxInt64), false
	for _, place := range p.Places {
		said := notes[place.Node]
		if said == nil {
			unfenced = unfenced || !dead[place.Node]
			continue
		}
		lapse, earlier = min(lapse, said.Lapse), min(earlier, said.Earlier)
		if said.Tasks < place.Ranks {
			least = signalWithin
		}
	}
	if !unfenced {
		lapse = 0
	}
	return max(least, lapse, earlier)
}
