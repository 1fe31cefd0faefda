package inspect

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/ringd/ringd/internal/wire"
)

// Text is the report for people. It is safe to print.
func (r Report) Text() string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	line := func(cells ...string) {
		for i, cell := range cells {
			cells[i] = wire.Printable(cell)
		}
		_, _ = fmt.Fprintln(table, strings.Join(cells, "\t")) // a Builder takes anything
	}
	for _, silent := range r.SilentDaemons {
		line(silent.String() + ". Ask on another node of its job.")
	}
	for i, job := range r.Jobs {
		if i > 0 || len(r.SilentDaemons) > 0 {
			line()
		}
		job.write(line)
	}
	_ = table.Flush()
	return text.String()
}

func (d SilentDaemon) String() string {
	return fmt.Sprintf("no answer from a daemon on this machine (pid %d): %s", d.Pid, d.Reason)
}

func (j Job) write(line func(...string)) {
	line(fmt.Sprintf("job %s, as seen from %s (daemon pid %d)", j.ID, j.Daemon.Host, j.Daemon.Pid))
	for _, finding := range j.Findings {
		line(finding.Message)
		for _, detail := range finding.Details {
			line("  " + detail)
		}
	}
	if j.Daemon.Metrics != nil {
		line("metrics: http://" + *j.Daemon.Metrics + "/metrics")
	}
	if j.Restarts != nil {
		j.Restarts.write(line)
	}
	for _, forming := range j.Forming {
		line("forming: " + forming)
	}
	if len(j.Groups)+len(j.Forming) == 0 {
		line("no rank is connected")
	}
	isShown := func(g Group) bool { return g.Fault != nil && g.Fault.Message == j.LastFault.Message }
	if j.LastFault != nil && !slices.ContainsFunc(j.Groups, isShown) {
		line("last fault: " + j.LastFault.Message)
	}
	shown := j.notable()
	for _, group := range shown {
		line()
		group.write(line, j.ID)
	}
	if more := len(j.Groups) - len(shown); more > 0 {
		line()
		line("and " + counted(more, "more subgroup") + "; --json lists all")
	}
}

func (r Restarts) write(line func(...string)) {
	summary := fmt.Sprintf("restarts: %d of %d; spares: %s", r.Count, r.Max, cmp.Or(strings.Join(r.Spares, ", "), "none"))
	if len(r.Lost) > 0 {
		summary += "; lost: " + strings.Join(r.Lost, ", ")
	}
	if r.CutOff {
		summary += "; this node has lost touch with most of the job"
	}
	line(summary)
	for _, restart := range r.History {
		line("  " + restart)
	}
}

// notable returns each launch's own group and a screenful of subgroups, first those in which something is amiss.
func (j Job) notable() (shown []Group) {
	const mostSubgroups = 16
	room, chosen := mostSubgroups, make([]bool, len(j.Groups))
	for _, onlyAmiss := range []bool{true, false} {
		for i, g := range j.Groups {
			amiss := g.Fault != nil || slices.ContainsFunc(g.Waits, func(w Wait) bool { return w.Seconds > 0 })
			if g.Subgroup && !chosen[i] && room > 0 && (amiss || !onlyAmiss) {
				chosen[i], room = true, room-1
			}
		}
	}
	for i, g := range j.Groups {
		if chosen[i] || !g.Subgroup {
			shown = append(shown, g)
		}
	}
	return shown
}

func (g Group) title(job string) string {
	title := "group"
	if g.Subgroup {
		title = "subgroup"
	}
	if g.Name != nil {
		title += " " + *g.Name
	}
	if g.Launch != job {
		title += " of " + g.Launch
	}
	title += fmt.Sprintf(": %s on %s, epoch %d", counted(len(g.Ranks), "rank"), counted(len(g.Nodes), "node"), g.Epoch)
	if g.Role != nil {
		title += "; ringd " + *g.Role
	}
	return title
}

func counted(count int, noun string) string {
	if count != 1 {
		noun += "s"
	}
	return fmt.Sprint(count, " ", noun)
}

// write gives a row to each node, in ring order, and more to one whose ranks are not all at the same point.
func (g Group) write(line func(...string), job string) {
	line(g.title(job))
	if g.Fault != nil {
		line("fault: " + g.Fault.Message)
	}
	const mostWaits = 8
	// A healthy job is always in some wait that has only just begun.
	waits := slices.DeleteFunc(slices.Clone(g.Waits), func(w Wait) bool { return w.Seconds == 0 })
	for _, wait := range waits[:min(len(waits), mostWaits)] {
		line("wait: " + wait.Message)
	}
	if more := len(waits) - mostWaits; more > 0 {
		line(fmt.Sprintf("wait: and %d more", more))
	}
	type point struct{ state, last, pending string }
	byID := map[int]Rank{}
	for _, rank := range g.Ranks {
		byID[rank.Rank] = rank
	}
	line("RING", "NODE", "RANKS", "STATE", "LAST CALL", "PENDING CALL")
	for place, node := range g.Nodes {
		var points []point
		ranks := map[point][]int{}
		for _, id := range node.Ranks {
			rank := byID[id]
			at := point{rank.State, rank.LastCall.text(), rank.PendingCall.text()}
			if ranks[at] == nil {
				points = append(points, at)
			}
			ranks[at] = append(ranks[at], id)
		}
		for _, at := range points {
			state := at.state
			if state == unknown && !node.Answered {
				state = "no answer"
			}
			line(fmt.Sprint(place), node.Host, wire.Ranges(ranks[at]), state, at.last, at.pending)
		}
	}
	g.writeLinks(line)
}

// writeLinks counts the links that go the same way, and names a few of each kind.
func (g Group) writeLinks(line func(...string)) {
	const mostNamed = 3
	names := map[string][]string{}
	for _, link := range g.Links {
		if via := wire.Via(link.Transport, link.Devices); via != "" {
			names[via] = append(names[via], link.From+" -> "+link.To)
		}
	}
	for _, via := range slices.Sorted(maps.Keys(names)) {
		text := strings.Join(names[via][:min(len(names[via]), mostNamed)], ", ")
		if more := len(names[via]) - mostNamed; more > 0 {
			text += fmt.Sprintf(" and %d more", more)
		}
		line("links over " + via + ": " + text)
	}
}

func (c *Call) text() string {
	if c == nil {
		return "-"
	}
	return c.Description
}
