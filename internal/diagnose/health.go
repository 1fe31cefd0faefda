package diagnose

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

// Health finds, in the vitals of one launch, what goes wrong without an error. Its findings lack their time and generation.
type Health struct {
	layout    *wire.Layout
	hosts     map[int]string
	replicas  replicas
	notFinite notFinite
	lag       map[int]*lag
	// longestIdle is that of the pauses that have ended, and idle that of the present one, which hasWarned may have been told of.
	longestIdle, idle time.Duration
	hasWarned         bool
}

// NewHealth knows of no rank yet.
func NewHealth() *Health {
	return &Health{hosts: map[int]string{}, replicas: replicas{}, lag: map[int]*lag{}}
}

// Place says where the ranks are.
func (h *Health) Place(layout *wire.Layout) {
	if layout != h.layout {
		for rank, member := range layout.Members {
			h.hosts[member.ID] = layout.Host(rank)
		}
	}
	h.layout = layout
}

// Hear takes a node's notes.
func (h *Health) Hear(notes []wire.Note) {
	for _, note := range notes {
		switch {
		case len(note.Ranks) == 0:
		case note.Replica != nil:
			h.replicas.add(note)
		case note.NotFinite != nil:
			h.notFinite.add(note)
		}
	}
}

// Findings comes after each round in which all nodes were asked. After the last, it waits for no further note.
func (h *Health) Findings(isLast bool) []wire.Event {
	return slices.Concat(h.judgeReplicas(isLast), h.judgeNotFinite(isLast))
}

// Unjudged returns the notes that another Health must hear to take this one's place.
func (h *Health) Unjudged() (notes []wire.Note) {
	for _, c := range h.replicas {
		notes = append(notes, c.notes...)
	}
	return append(notes, wire.Note{NotFinite: h.notFinite.first, Ranks: h.notFinite.ranks})
}

// name writes "ranks 0-2 (node01, node02)".
func (h *Health) name(ranks []int) string {
	hosts := map[string]bool{}
	for _, rank := range ranks {
		hosts[h.hosts[rank]] = true
	}
	return fmt.Sprintf("%s (%s)", wire.RankList(ranks), wire.HostList(slices.Sorted(maps.Keys(hosts))))
}

// Rough writes a time with no more digits than a person needs.
func Rough(d time.Duration) string {
	switch {
	case d >= 48*time.Hour:
		return fmt.Sprintf("%.1f days", d.Hours()/24)
	case d >= 2*time.Hour:
		return fmt.Sprintf("%.1f hours", d.Hours())
	case d >= 2*time.Minute:
		return fmt.Sprintf("%.0f minutes", d.Minutes())
	case d >= 10*time.Second:
		return fmt.Sprintf("%.0f s", d.Seconds())
	case d >= time.Second:
		return fmt.Sprintf("%.1f s", d.Seconds())
	}
	return fmt.Sprintf("%.3g ms", d.Seconds()*1000)
}

// Size writes bytes in the same way.
func Size(bytes float64) string {
	units := []string{"B", "KiB", "MiB", "GiB", "TiB", "PiB"}
	for ; bytes >= 999.5 && len(units) > 1; units = units[1:] {
		bytes /= 1024
	}
	return fmt.Sprintf("%.3g %s", bytes, units[0])
}
