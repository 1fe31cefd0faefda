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

// note is what a node brings to the agreement, once its ranks have ended.
type note struct {
	Tasks   int     `msgpack:"tasks"`
	Done    bool    `msgpack:"done"`
	Code    int     `msgpack:"code"`
	Failure Failure `msgpack:"failure"`
	Trail   Trail   `msgpack:"trail"`
	// Lapse is, for a holder, when all leases of this generation have run out, and Earlier when those of earlier ones have.
	Lapse   time.Duration `msgpack:"lapse"`
	Earlier time.Duration `msgpack:"earlier"`
	// Dead lists holders whose daemons have died, which makes their wrappers end their ranks.
	Dead []int `msgpack:"dead"`
}

// successor must give every node the same plan.
func (p *Plan) successor(decision agree.Decision) *Plan {
	next := &Plan{Generation: p.Generation + 1, MaxRestarts: p.MaxRestarts, Checkpoints: p.Checkpoints, Nodes: slices.Clone(p.Nodes),
		Places: slices.Clone(p.Places), History: p.History, FirstCause: p.FirstCause}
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
	next.End = p.unanimousEnd(notes)
	if next.End != nil {
		return next
	}
	failure, trail := p.firstFailure(notes, dead), mergeTrails(notes)
	next.FirstCause, next.Streak, next.Runs = cmp.Or(p.FirstCause, failure.Message), p.Streak.after(failure, trail), p.Runs
	if trail.Began > 0 {
		next.Runs = appendNewest(p.Runs, trail.Run)
	}
	// A checkpoint that an earlier generation has torn would fail a program in just this way.
	failedToResume := failure.Place != 0 && (failure.Certainty >= Exited || next.Streak.Count > 1) && len(next.Runs) > 1 && !trail.Trained
	if failedToResume && p.Checkpoints {
		next.Review = &wire.Review{Restarts: next.Generation, Runs: next.Runs, Repeats: next.Streak.Count}
	}
	giveUp := func(why string) *Plan {
		cause := fmt.Sprintf("%s; %s, so the job ends", failure.Message, why)
		if next.FirstCause != failure.Message && next.Streak.Count <= p.Generation {
			cause += "; its first failure was: " + next.FirstCause
		}
		if failedToResume && !p.Checkpoints && next.Streak.Count < len(next.Runs) {
			cause += "; if that has left a torn checkpoint, --checkpoints DIR would set it aside"
		}
		next.Places, next.End = p.Places, &wire.End{Code: max(failure.Code, 1), Cause: cause, Agreed: true}
		return next
	}
	if failure.Node >= 0 && failure.Node < len(notes) {
		next.Nodes[failure.Node].Strikes += max(failure.strikes, 1)
	}
	switch {
	case failure.Final != "":
		return giveUp(wire.Printable(failure.Final))
	case p.Generation >= p.MaxRestarts:
		return giveUp(fmt.Sprintf("no restart is left (--max-restarts %d)", p.MaxRestarts))
	case next.Streak.Count >= mostRepeats:
		return giveUp("it has failed in the same place three times, which no restart cures")
	}
	moves, filled := next.fillPlaces(notes, failure.Node)
	if !filled {
		return giveUp("no spare is left")
	}
	next.Delay = p.delay(notes, dead)
	next.History = appendNewest(p.History, fmt.Sprintf("restart %d of %d: %s%s", next.Generation, p.MaxRestarts, failure.Message, moves))
	return next
}

func appendNewest[T any](list []T, item T) []T {
	return append(slices.Clone(list[max(len(list)+1-mostHistory, 0):]), item)
}

// unanimousEnd returns nil unless all ranks have exited on purpose, with one code.
func (p *Plan) unanimousEnd(notes []*note) *wire.End {
	first := notes[p.Places[0].Node]
	for _, place := range p.Places {
		if said := notes[place.Node]; said == nil || !said.Done || said.Code != first.Code {
			return nil
		}
	}
	end := &wire.End{Code: first.Code, Agreed: true}
	if end.Code != 0 {
		end.Cause = fmt.Sprintf("all ranks have exited with code %d, so the job ends", end.Code)
	}
	return end
}

// fillPlaces serves the places that need a spare before those that would only be better off with one.
func (p *Plan) fillPlaces(notes []*note, blamed int) (moves string, filled bool) {
	for _, needed := range []bool{true, false} {
		for i, place := range p.Places {
			holder, limit := p.Nodes[place.Node], math.MaxInt
			switch {
			case needed == p.Fits(place.Node, place):
				continue
			case needed:
			case notes[place.Node] == nil || (place.Node == blamed && holder.Strikes >= mostStrikes):
				limit = holder.Strikes
			default:
				continue
			}
			spares := slices.DeleteFunc(p.voters()[len(p.Places):], func(node int) bool { return !p.Fits(node, place) || p.Nodes[node].Strikes >= limit })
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
