package roster

import (
	"fmt"
	"slices"
	"strings"

	"github.com/ringd/ringd/internal/wire"
)

// mostMissing keeps a Progress small, since every node that waits gets one each second.
const mostMissing = 32

// Progress says who has joined.
type Progress struct {
	Joined int `msgpack:"joined"`
	// Missing has the first of the other ranks.
	Missing []int `msgpack:"missing"`
	// Nodes names those that are missing, if any are known to be.
	Nodes string `msgpack:"nodes"`
}

// Progress is meaningful until the roster has ended. expected lists the job's hosts, if they are known.
func (r *Roster) Progress(expected []string) Progress {
	progress := Progress{Joined: len(r.seats)}
	short := func(host string) string {
		name, _, _ := strings.Cut(host, ".")
		return name
	}
	present, size := map[string]bool{}, 0
	for _, n := range r.nodes {
		present[short(n.Host)], size = true, n.Size
	}
	for rank := 0; rank < size && len(progress.Missing) < mostMissing; rank++ {
		if r.seats[rank].node == nil {
			progress.Missing = append(progress.Missing, rank)
		}
	}
	absent := slices.DeleteFunc(slices.Clone(expected), func(host string) bool { return present[short(host)] })
	if len(absent) > 0 {
		progress.Nodes = fmt.Sprintf("%d of %d nodes joined; missing %s", len(expected)-len(absent), len(expected), wire.HostList(absent))
	}
	return progress
}

// Describe says who is missing.
func (p Progress) Describe(size int) string {
	text := fmt.Sprintf("%d of %d ranks joined; missing %s", p.Joined, size, wire.RankList(p.Missing))
	if more := size - p.Joined - len(p.Missing); more > 0 {
		text += fmt.Sprintf(" and %d more", more)
	}
	if p.Nodes != "" {
		text += "; " + wire.Printable(p.Nodes)
	}
	return text
}
