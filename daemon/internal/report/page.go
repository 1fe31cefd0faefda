package report

import (
	"bytes"
	"cmp"
	_ "embed"
	"errors"
	"fmt"
	"html/template"
	"slices"
	"sync"
	"time"

	"github.com/ringd/ringd/internal/diagnose"
)

// mostRows are shown of the ranks and of the links. The others are folded away.
const mostRows = 8

//go:embed page.html
var pageSource string

var pageTemplate = sync.OnceValues(func() (*template.Template, error) {
	return template.New("page").Funcs(template.FuncMap{
		"time":  func(seconds float64) string { return diagnose.Rough(time.Duration(seconds * float64(time.Second))) },
		"size":  func(bytes uint64) string { return diagnose.Size(float64(bytes)) },
		"share": func(part float64, r Rank) string { return fmt.Sprintf("%.0f%%", 100*r.share(part)) },
		"count": func(index int) int { return index + 1 },
	}).Parse(pageSource)
})

// page is what the template shows. The charts hold no text from the job, so only they are not escaped.
type page struct {
	*Report
	Hosts int
	// All sums the ranks' times, and StepTime is the median.
	All      Rank
	StepTime float64
	// LeastWaiting and Busiest start the lists of ranks and links, in those orders.
	LeastWaiting                                        []Rank
	Busiest                                             []Link
	TimeChart, PaceChart, Timeline, MemoryChart, Routes template.HTML
}

func (r Rank) share(seconds float64) float64 {
	return seconds / cmp.Or(r.ComputingSeconds+r.WaitingSeconds+r.MovingSeconds, 1)
}

func (r *Report) writePage(to *bytes.Buffer) error {
	p, hosts := page{Report: r}, map[string]bool{}
	for _, rank := range r.Ranks {
		hosts[rank.Host] = true
		p.All = Rank{ComputingSeconds: p.All.ComputingSeconds + rank.ComputingSeconds, WaitingSeconds: p.All.WaitingSeconds + rank.WaitingSeconds,
			MovingSeconds: p.All.MovingSeconds + rank.MovingSeconds, PeakBytes: max(p.All.PeakBytes, rank.PeakBytes)}
	}
	if paces := slices.SortedFunc(slices.Values(r.StepSeconds), func(a, b Point) int { return cmp.Compare(a[1], b[1]) }); len(paces) > 0 {
		p.StepTime = paces[len(paces)/2][1]
	}
	p.Hosts = len(hosts)
	p.LeastWaiting = firstBy(r.Ranks, func(rank Rank) float64 { return rank.share(rank.WaitingSeconds) })
	p.Busiest = firstBy(r.Links, func(link Link) float64 { return -float64(link.Bytes) })
	var c charts
	p.TimeChart, p.PaceChart, p.Timeline, p.MemoryChart, p.Routes = c.time(r), c.pace(r), c.timeline(r), c.memory(r), c.links(r)
	layout, err := pageTemplate()
	if err := errors.Join(err, c.err); err != nil {
		return err
	}
	return layout.Execute(to, p)
}

func firstBy[T any](items []T, key func(T) float64) []T {
	return slices.SortedStableFunc(slices.Values(items), func(a, b T) int { return cmp.Compare(key(a), key(b)) })[:min(len(items), mostRows)]
}
