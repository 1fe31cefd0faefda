package top

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/wire"
)

// summary says how fast the group goes, and what holds it back.
func (a *activity) summary() []row {
	var bytesPerSecond float64
	for _, l := range a.links {
		bytesPerSecond += l.bytesPerSecond
	}
	rows := []row{{text: fmt.Sprintf("ranks %d, nodes %d, epoch %d, %.1f calls/s, %s between nodes",
		len(a.layout.Members), len(a.layout.Nodes), a.layout.Epoch, a.callsPerSecond, Rate(bytesPerSecond))}}
	alarm := func(format string, args ...any) { rows = append(rows, row{fmt.Sprintf(format, args...), alarming}) }
	const most, mostFrames = 3, 6
	for _, finding := range a.findings {
		alarm("%s", finding.Text)
		own := wire.FromOwn(finding.Where.Stack)
		for _, frame := range own[:min(len(own), mostFrames/min(len(a.findings), mostFrames))] {
			rows = append(rows, row{text: "at " + frame.String()})
		}
		if worker := finding.Where.Worker; worker != nil {
			rows = append(rows, row{text: "its loader's worker is at " + diagnose.Place(worker, 1)})
		}
		if site := finding.Where.Site; site != "" && !slices.ContainsFunc(rows, func(r row) bool { return strings.HasPrefix(r.text, "at "+site+" ") }) {
			rows = append(rows, row{text: "from " + site})
		}
	}
	if a.fault != nil {
		alarm("fault: %s", a.fault.Message)
	}
	for _, wait := range a.hung[:min(len(a.hung), most)] {
		alarm("stalled: %s", wait.Text)
	}
	if silent := a.silentHosts(); silent != nil {
		alarm("no answer: %s", wire.HostList(silent))
	}
	if len(a.stragglers) > 0 && a.findings == nil {
		alarm("straggler: %s; the others wait %s of the time", a.name(a.stragglers), percent(a.typicalWait()))
	}
	for _, way := range a.slowLinks[:min(len(a.slowLinks), most)] {
		alarm("slow link: %s at %s, backed up %s of the time", a.arrow(way), Rate(a.links[way].bytesPerSecond), percent(a.links[way].heldBack))
	}
	if len(a.slowLinks) > most {
		alarm("slow link: and %d more", len(a.slowLinks)-most)
	}
	switch {
	case a.networkBound:
		alarm("network-bound: most links are backed up, and none stands out")
	case len(a.waiting) == 0:
		rows = append(rows, row{text: "measuring..."})
	case len(rows) == 1:
		rows = append(rows, row{text: "no straggler, no slow link"})
	}
	if saved := a.packed + a.rounded; saved > 0 {
		rows = append(rows, row{text: fmt.Sprintf("saved: %s of the bytes, %s by packing and %s by rounding",
			percent(saved/(saved+bytesPerSecond)), Rate(a.packed), Rate(a.rounded))})
	}
	return rows
}

func (a *activity) silentHosts() (hosts []string) {
	for node := range a.layout.Nodes {
		if !a.answered[node] {
			hosts = append(hosts, a.layout.Nodes[node].Host)
		}
	}
	return hosts
}

func (a *activity) name(ranks []int) string {
	var ids []int
	hosts := map[string]bool{}
	for _, rank := range ranks {
		ids, hosts[a.layout.Host(rank)] = append(ids, a.layout.Members[rank].ID), true
	}
	return fmt.Sprintf("%s (%s)", wire.RankList(ids), wire.HostList(slices.Sorted(maps.Keys(hosts))))
}

func (a *activity) arrow(way direction) string {
	return a.layout.Nodes[way.from].Host + " -> " + a.layout.Nodes[way.to].Host
}

func (a *activity) next(node int) direction { return direction{node, (node + 1) % len(a.layout.Nodes)} }

func (a *activity) linkCells(way direction, width int) string {
	l, carries := a.links[way]
	if !carries {
		return a.linkColumns("-", "-", "-", "-", width)
	}
	backlog := percent(l.heldBack)
	if slices.Contains(a.slowLinks, way) {
		backlog = "*" + backlog
	}
	roundTrip := "-"
	if l.roundTrip > 0 {
		roundTrip = Latency(l.roundTrip)
	}
	return a.linkColumns(Rate(l.bytesPerSecond), backlog, roundTrip, l.via, width)
}

// linkColumns leaves out what a narrow terminal has no room for.
func (a *activity) linkColumns(rate, backlog, roundTrip, via string, width int) string {
	const roomy, wide = 60, 80
	switch {
	case width < roomy:
		return fmt.Sprintf("%10s", rate)
	case width < wide:
		return fmt.Sprintf("%10s %7s %7s", rate, backlog, roundTrip)
	}
	return fmt.Sprintf("%10s %7s %7s %s", rate, backlog, roundTrip, fit(via, min(max(a.longestVia, len("VIA")), width/4)))
}

// ring has a row for each node, with its link to the next. Ranks that do not fit go on further rows.
func (a *activity) ring(width int) table {
	hostWidth, ranks := len("RING"), make([][]int, len(a.layout.Nodes))
	for rank, member := range a.layout.Members {
		ranks[member.Node] = append(ranks[member.Node], rank)
		hostWidth = max(hostWidth, min(len(a.layout.Host(rank)), width/3))
	}
	start := func(host, link string) string {
		if len(ranks) == 1 {
			return fit(host, hostWidth) + " "
		}
		return fit(host, hostWidth) + " " + link + " "
	}
	t := table{heading: start("RING", a.linkColumns("TO NEXT", "BACKLOG", "RTT", "VIA", width)) + " RANK:WAIT"}
	for node, own := range ranks {
		lead := start(a.layout.Nodes[node].Host, a.linkCells(a.next(node), width))
		current := row{text: lead}
		if !a.answered[node] || slices.Contains(a.slowLinks, a.next(node)) {
			current.style = alarming
		}
		for i, rank := range own {
			cell := a.rankCell(rank)
			if i > 0 && length(current.text)+len(cell) > width {
				t.rows, current = append(t.rows, current), row{text: fit("", length(lead))}
			}
			current.text += cell
			if slices.Contains(a.stragglers, rank) {
				current.style = alarming
			}
		}
		t.rows = append(t.rows, current)
	}
	return t
}

func (a *activity) rankCell(rank int) string {
	wait := "?"
	if share, known := a.waiting[rank]; known {
		wait = percent(share)
	} else if slices.Contains(a.left, rank) {
		wait = "left"
	}
	if slices.Contains(a.stragglers, rank) {
		wait += "*"
	}
	return fmt.Sprintf(" %*d:%-4s", len(fmt.Sprint(a.layout.Size-1)), a.layout.Members[rank].ID, wait)
}

// otherLinks lists those that cut across the ring, as small calls and all-to-all do.
func (a *activity) otherLinks(width int) table {
	ways := slices.DeleteFunc(slices.SortedFunc(maps.Keys(a.links), compareDirections), func(way direction) bool { return way == a.next(way.from) })
	const heading = "OTHER LINKS"
	nameWidth := len(heading)
	for _, way := range ways {
		nameWidth = max(nameWidth, min(len(a.arrow(way)), width*2/3))
	}
	t := table{heading: fit(heading, nameWidth) + " " + a.linkColumns("RATE", "BACKLOG", "RTT", "VIA", width)}
	for _, way := range ways {
		r := row{text: fit(a.arrow(way), nameWidth) + " " + a.linkCells(way, width)}
		if slices.Contains(a.slowLinks, way) {
			r.style = alarming
		}
		t.rows = append(t.rows, r)
	}
	return t
}

func percent(share float64) string { return fmt.Sprintf("%.0f%%", 100*share) }

// Rate writes bytes per second with three digits or so.
func Rate(bytesPerSecond float64) string {
	units := []string{"B/s", "kB/s", "MB/s", "GB/s", "TB/s"}
	for ; bytesPerSecond >= 999.5 && len(units) > 1; units = units[1:] {
		bytesPerSecond /= 1000
	}
	return fmt.Sprintf("%.3g %s", bytesPerSecond, units[0])
}

// Latency writes a short time.
func Latency(d time.Duration) string {
	if d < time.Millisecond {
		return fmt.Sprintf("%d us", d.Microseconds())
	}
	return fmt.Sprintf("%.1f ms", d.Seconds()*1000)
}
