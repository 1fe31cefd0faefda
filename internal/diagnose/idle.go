package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

// A pause is suspect once it is idleFactor times as long as any before.
const idleFactor = 10

// IsIdle takes the vitals of all nodes, and is true once in a pause that lasts at least so long. An evaluation computes and a save
// writes, so all ranks must also have been still for half of that.
func (h *Health) IsIdle(nodes []*wire.Vitals, least time.Duration) bool {
	idle := slices.MinFunc(nodes, func(a, b *wire.Vitals) int { return cmp.Compare(a.Idle, b.Idle) }).Idle
	if idle < h.idle {
		h.longestIdle, h.hasWarned = max(h.longestIdle, h.idle), false
	}
	h.idle = idle
	enough := max(least, idleFactor*h.longestIdle)
	isWorking := func(node *wire.Vitals) bool {
		return slices.ContainsFunc(node.Ranks, func(r wire.RankVitals) bool { return r.Still < enough/2 })
	}
	if h.hasWarned || idle < enough || slices.ContainsFunc(nodes, isWorking) {
		return false
	}
	h.hasWarned = true
	return true
}

// IdleFinding takes where the ranks are.
func (h *Health) IdleFinding(found *wire.Diagnosis) wire.Event {
	event := wire.Event{Kind: wire.Idle, Key: Rough(h.longestIdle)}
	var places []string
	for _, alike := range setsAlike(found.Culprits) {
		var ranks []int
		for _, culprit := range alike {
			ranks = append(ranks, culprit.Rank)
		}
		event.Ranks = append(event.Ranks, ranks...)
		if where := alike[0].Where; len(where.Stack) > 0 && len(places) < mostFindings/2 {
			places = append(places, Finding{h.name(ranks), where}.Line())
		}
	}
	event.Message = fmt.Sprintf("the job seems to hang: no rank has made a call for %s, and none is computing or writing", Rough(h.idle))
	if places != nil {
		event.Message += ". Stacks: " + strings.Join(places, "; ")
	}
	return event
}
