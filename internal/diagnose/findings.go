package diagnose

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/ringd/ringd/internal/wire"
)

// mostFindings keeps a diagnosis readable.
const mostFindings = 8

// Finding is one sentence of a diagnosis, about ranks that are all in the same state and at the same line.
type Finding struct {
	Text  string
	Where wire.Whereabouts
}

// setsAlike puts the culprits together that are in the same state and at the same lines.
func setsAlike(culprits []wire.Culprit) (groups [][]wire.Culprit) {
	places := map[string]int{}
	for _, culprit := range culprits {
		key := fmt.Sprint(culprit.Deadlock, culprit.State, culprit.Where.Stack, culprit.Where.Worker)
		if _, isKnown := places[key]; !isKnown {
			places[key], groups = len(groups), append(groups, nil)
		}
		groups[places[key]] = append(groups[places[key]], culprit)
	}
	return groups
}

// Findings words a diagnosis.
func Findings(d *wire.Diagnosis) (findings []Finding) {
	groups := setsAlike(d.Culprits)
	for _, alike := range groups[:min(len(groups), mostFindings)] {
		findings = append(findings, finding(alike))
	}
	if more := len(groups) - mostFindings; more > 0 {
		findings = append(findings, Finding{Text: fmt.Sprintf("and %d more sets of ranks", more)})
	}
	for _, text := range d.Data {
		findings = append(findings, Finding{Text: "network: " + text})
	}
	return findings
}

func finding(alike []wire.Culprit) Finding {
	var ids []int
	hosts := map[string]bool{}
	for _, culprit := range alike {
		ids, hosts[culprit.Host] = append(ids, culprit.Rank), true
	}
	kind, verb := "culprit", "is"
	if alike[0].Deadlock > 0 {
		kind = "deadlock"
	}
	if len(ids) > 1 {
		verb = "are"
	}
	text := fmt.Sprintf("%s: %s (%s) %s %s", kind, wire.RankList(ids), wire.HostList(slices.Sorted(maps.Keys(hosts))), verb, alike[0].State)
	return Finding{text, alike[0].Where}
}

// Line is the finding with the innermost frames of the program's own code.
func (f Finding) Line() string { return f.with(3) }

// WithStack is the finding with all of those.
func (f Finding) WithStack() string { return f.with(wire.MaxFrames) }

func (f Finding) with(mostFrames int) string {
	text, place := f.Text, Place(f.Where.Stack, mostFrames)
	// The site is that of another thread than the stack's, if that one is in a call.
	if site := f.Where.Site; site != "" && !strings.Contains(place, site+" ") {
		place = strings.TrimSuffix(site+", beside "+place, ", beside ")
	}
	if place != "" {
		text += ", at " + place
	}
	if f.Where.Worker != nil {
		text += ", with its loader's worker at " + Place(f.Where.Worker, mostFrames)
	}
	return text
}

// Place leads with a stack's own frames, and ends with the library's that they are inside.
func Place(stack []wire.StackFrame, mostFrames int) string {
	own := wire.FromOwn(stack)
	var frames []string
	for _, frame := range own {
		if len(frames) < mostFrames && frame.IsOwn == own[0].IsOwn {
			frames = append(frames, frame.String())
		}
	}
	if len(own) < len(stack) {
		return strings.Join(frames, ", from ") + ", inside " + stack[0].String()
	}
	return strings.Join(frames, ", from ")
}

// Summary is a diagnosis as the end of a one-line message, or nothing.
func Summary(d *wire.Diagnosis) string {
	var text strings.Builder
	for _, f := range Findings(d) {
		text.WriteString("; " + f.Line())
	}
	return text.String()
}
