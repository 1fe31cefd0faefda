package diagnose

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

// A straggler is in calls for less of its usual steps than the typical rank, which waits there for it. That is sampled ten times
// a second, so each round is noisy. What exceeds the harmless share adds up from round to round, and what falls short counts against it.
const (
	harmlessShare = 0.1
	// By chance, two equal ranks reach enoughExcess about once in 10,000 weeks.
	enoughExcess = 5 * time.Second
	// It must also have gone on for some time and some steps.
	leastLagTime, leastLagSteps = 15 * time.Second, 10
)

type lag struct {
	excess, lost, time, stepTime time.Duration
	steps                        uint64
	isNamed                      bool
}

// Suspect is a straggler whose stacks have yet to be compared with those of a typical Peer.
type Suspect struct {
	Rank, Peer int
	lag
	hasOptimizer bool
}

// Straggler takes all ranks of a round, and returns the worst new one, or nil.
func (h *Health) Straggler(ranks []wire.RankVitals) (worst *Suspect) {
	// A rank that has run out of input, or only serves the others, makes no steps.
	hasOptimizer := slices.ContainsFunc(ranks, func(r wire.RankVitals) bool { return r.HasOptimizer })
	ranks = slices.DeleteFunc(slices.Clone(ranks), func(r wire.RankVitals) bool { return r.Usual.Time <= 0 || r.HasOptimizer != hasOptimizer })
	if len(ranks) < 2 {
		return nil
	}
	share := func(r wire.RankVitals) float64 { return float64(r.Usual.InCalls) / float64(r.Usual.Time) }
	slices.SortFunc(ranks, func(a, b wire.RankVitals) int { return cmp.Compare(share(a), share(b)) })
	typical := ranks[len(ranks)/2]
	for _, r := range ranks {
		l := cmp.Or(h.lag[r.Rank], new(lag))
		h.lag[r.Rank] = l
		lost := time.Duration((share(typical) - share(r)) * float64(r.Usual.Time))
		l.excess += lost - time.Duration(harmlessShare*float64(r.Usual.Time))
		l.lost, l.time, l.stepTime, l.steps = l.lost+lost, l.time+r.Usual.Time, l.stepTime+r.StepTime, l.steps+r.Steps
		switch {
		case l.excess <= 0:
			*l = lag{isNamed: l.isNamed}
		case l.isNamed || l.excess < enoughExcess || l.time < leastLagTime || l.steps < leastLagSteps || r.Rank == typical.Rank:
		case worst == nil || l.excess > worst.excess:
			worst = &Suspect{r.Rank, typical.Rank, *l, hasOptimizer}
		}
	}
	if worst != nil {
		h.lag[worst.Rank].isNamed = true
	}
	return worst
}

// StragglerFinding takes samples of where the suspect and its peer were.
func (h *Health) StragglerFinding(s *Suspect, own, peers []wire.Whereabouts) wire.Event {
	share := float64(s.lost) / float64(s.time)
	message := fmt.Sprintf("%s is a straggler: the others wait for it %.0f%% of the time", h.name([]int{s.Rank}), 100*share)
	if s.hasOptimizer {
		message += fmt.Sprintf(", or %s of each step", Rough(time.Duration(share*float64(s.stepTime)/float64(s.steps))))
	}
	more := map[string]float64{}
	for weight, samples := range map[float64][]wire.Whereabouts{1: own, -1: peers} {
		for _, where := range samples {
			if frames := wire.FromOwn(where.Stack); len(frames) > 0 {
				more[frames[0].String()] += weight / float64(len(samples))
			}
		}
	}
	if lines := slices.Sorted(maps.Keys(more)); len(own) > 0 && len(lines) > 0 {
		if line := slices.MaxFunc(lines, func(a, b string) int { return cmp.Compare(more[a], more[b]) }); more[line] > share/4 {
			message += ". It spends the difference at " + line
		}
	}
	return wire.Event{Kind: wire.Straggler, Key: fmt.Sprint(s.Rank, h.hosts[s.Rank]), Ranks: []int{s.Rank}, Message: message}
}
