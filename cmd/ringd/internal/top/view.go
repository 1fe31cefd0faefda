package top

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/ringd/ringd/cmd/ringd/internal/inspect"
	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/wire"
)

// averaged is how many intervals the figures cover.
const averaged = 3

// View is what ringd top shows: a page for each group, and for each job that has none.
type View struct {
	history []inspect.Snapshot
	pages   []page
	// shown is the page on the screen, and scrolled the lines of its tables that are above the screen.
	shown, scrolled int
}

type page struct {
	title string
	group uint64
	notes []row
	// activity is nil for a job with no group.
	activity *activity
}

// Add takes in the newest snapshot.
func (v *View) Add(snapshot inspect.Snapshot) {
	v.history = append(v.history[max(len(v.history)-averaged, 0):], snapshot)
	var silent []row
	for _, daemon := range snapshot.Silent {
		silent = append(silent, row{daemon.String(), alarming})
	}
	var pages []page
	for _, job := range snapshot.Jobs {
		notes := slices.Clone(silent)
		for _, finding := range job.Findings {
			notes = append(notes, row{finding.Message, alarming})
		}
		for _, forming := range job.Forming {
			notes = append(notes, row{text: "forming: " + forming})
		}
		if len(job.Groups) == 0 {
			pages = append(pages, page{title: job.Job, notes: append(notes, row{text: "no group is running"})})
		}
		pages = append(pages, v.pagesOf(&job, notes)...)
	}
	if pages == nil {
		pages = []page{{title: "no job", notes: append(silent, row{text: "no daemon answers here now"})}}
	}
	if v.pages != nil {
		was := v.pages[v.shown]
		v.shown = max(slices.IndexFunc(pages, func(p page) bool { return p.group == was.group && p.title == was.title }), 0)
	}
	v.pages = pages
}

func (v *View) pagesOf(job *wire.Status, notes []row) []page {
	pages, subgroups := make([]page, len(job.Groups)), map[string][]*activity{}
	for _, isSubgroup := range []bool{true, false} {
		for i := range job.Groups {
			group, launch := &job.Groups[i], job.Groups[i].Layout.Job
			if isSubgroup != (group.Layout.Name != "") {
				continue
			}
			p := page{title: launch, group: group.Layout.Group, notes: notes}
			if isSubgroup {
				p.title, p.activity = launch+", "+diagnose.GroupName(group), measure(v.oldest(group), group)
				subgroups[launch] = append(subgroups[launch], p.activity)
			} else {
				p.activity = measure(v.oldest(group), group, subgroups[launch]...)
			}
			if index := slices.IndexFunc(job.Diagnoses, func(d wire.Diagnosis) bool { return d.Launch == launch && d.For >= hungAfter }); index >= 0 {
				p.activity.findings = diagnose.Findings(&job.Diagnoses[index])
			}
			pages[i] = p
		}
	}
	return pages
}

// oldest finds the first remembered survey of the same epoch.
func (v *View) oldest(group *wire.GroupStatus) *wire.GroupStatus {
	for _, snapshot := range v.history {
		for _, job := range snapshot.Jobs {
			for i, known := range job.Groups {
				if known.Layout.Group == group.Layout.Group && known.Layout.Epoch == group.Layout.Epoch {
					return &job.Groups[i]
				}
			}
		}
	}
	return group
}

// lines returns the part of a page that stays in place, and its tables.
func (p page) lines(width, height int) (head, body []line) {
	head = []line{{{fit("ringd top: "+p.title, width), bold}}}
	var sentences []row
	if p.activity != nil {
		sentences = p.activity.summary()
	}
	for _, sentence := range append(sentences, p.notes...) {
		head = append(head, sentence.wrap(width)...)
	}
	if p.activity == nil {
		return head, nil
	}
	head = append(head, nil)
	body = p.activity.ring(width).lines(width, height-len(head))
	if others := p.activity.otherLinks(width).lines(width, height-len(head)-len(body)-1); others != nil {
		body = slices.Concat(body, []line{nil}, others)
	}
	return head, body
}

// Text is every page in full, with no control characters.
func (v *View) Text() string {
	const width = 120
	var pages []string
	for _, p := range v.pages {
		var text strings.Builder
		head, body := p.lines(width, math.MaxInt32)
		for _, l := range append(head, body...) {
			text.WriteString(l.render(false) + "\n")
		}
		pages = append(pages, text.String())
	}
	return strings.Join(pages, "\n")
}

// screen fills a terminal.
func (v *View) screen(width, height int) []line {
	head, body := v.pages[v.shown].lines(width, height-1)
	head = head[:min(len(head), max(height/2, height-1-len(body)))]
	room := max(height-1-len(head), 0)
	v.scrolled = max(min(v.scrolled, len(body)-room), 0)
	end := min(v.scrolled+room, len(body))
	help := "q quit"
	if len(body) > room {
		help += fmt.Sprintf("  j/k %d-%d of %d", v.scrolled+1, end, len(body))
	}
	if len(v.pages) > 1 {
		help += fmt.Sprintf("  tab group %d of %d", v.shown+1, len(v.pages))
	}
	lines := make([]line, height)
	copy(lines, append(head, body[v.scrolled:end]...))
	lines[height-1] = line{{fit(help, width), inverse}}
	return lines
}
