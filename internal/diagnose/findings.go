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

// Findings words a diagnosis.
func Findings(d *wire.Diagnosis) (findings []Finding) {
	var order []string
	alike := map[string][]wire.Culprit{}
	for _, culprit := range d.Culprits {
		key := fmt.Sprint(culprit.Deadlock, culprit.State, culprit.Where.Stack)
		if alike[key] == nil {
			order = append(order, key)
		}
		alike[key] = append(alike[key], culprit)
	}
	for _, key := range order[:min(len(order), mostFindings)] {
		findings = append(findings, finding(alike[key]))
	}
	if more := len(order) - mostFindings; more > 0 {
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

// Line is the finding with the innermost frames of its stack, and the program's own line if that is not among them.
func (f Finding) Line() string {
	const mostFrames = 3
	var frames []string
	shown := f.Where.Site == ""
	for _, frame := range f.Where.Stack[:min(len(f.Where.Stack), mostFrames)] {
		frames, shown = append(frames, frame.String()), shown || strings.HasPrefix(frame.String(), f.Where.Site+" ")
	}
	if !shown && strings.HasPrefix(f.Text, "deadlock") {
		frames = nil // they are all ringd's own
	}
	if !shown {
		frames = append(frames, f.Where.Site)
	}
	if frames == nil {
		return f.Text
	}
	return f.Text + ", at " + strings.Join(frames, ", from ")
}

// WithStack is the finding with all its frames.
func (f Finding) WithStack() string {
	text, link := f.Text, ", at "
	for _, frame := range f.Where.Stack {
		text, link = text+link+frame.String(), ", from "
	}
	return text
}

// Summary is a diagnosis as the end of a one-line message, or nothing.
func Summary(d *wire.Diagnosis) string {
	var text strings.Builder
	for _, f := range Findings(d) {
		text.WriteString("; " + f.Line())
	}
	return text.String()
}
