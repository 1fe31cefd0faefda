package launch

import "time"

const (
	// callsPerTick bounds the calls with which a node begins surveys.
	callsPerTick = 32
	// mostWarnings are given within one DeadAfter. Each costs a survey of the whole launch.
	mostWarnings = 16
)

// ration shares out what a node spends on the stalls of subgroups. Thousands may have one at once, and following them
// all would crowd out the work that ends them.
type ration struct {
	// surveys wait for their turn, oldest first.
	surveys []queuedSurvey
	// warnings counts those that have been due since a time.
	warnings int
	since    time.Duration
}

type queuedSurvey struct {
	calls int
	begin func()
}

func (r *ration) tick() {
	for left := callsPerTick; left > 0 && len(r.surveys) > 0; {
		next := r.surveys[0]
		r.surveys[0], r.surveys = queuedSurvey{}, r.surveys[1:]
		left -= max(next.calls, 1)
		next.begin()
	}
}

func (g *Group) mayWarn() bool {
	n := g.launch.node
	if g.Layout.Name == "" {
		return true
	}
	r := &n.ration
	if r.warnings == 0 || n.now-r.since >= n.DeadAfter {
		r.warnings, r.since = 0, n.now
	}
	r.warnings++
	if r.warnings == mostWarnings+1 {
		n.do(Warn{"ranks wait in further subgroups; ringd status shows them"})
	}
	return r.warnings <= mostWarnings
}
