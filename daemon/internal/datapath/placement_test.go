package datapath

import (
	"slices"
	"testing"

	"github.com/ringd/ringd/internal/wire"
)

func TestWhoRunsWhichLane(t *testing.T) {
	const daemon = wire.Daemon
	for name, c := range map[string]struct {
		ranks, cores, rails, streams int
		isSubgroup                   bool
		want                         []int
	}{
		"no spare core":     {2, 2, 1, 0, false, []int{0}},
		"two spare cores":   {2, 4, 1, 0, false, []int{0, daemon, daemon}},
		"many ranks":        {8, 8, 1, 0, false, []int{0, 1, 3, 4, 6}},
		"a subgroup":        {4, 64, 1, 0, true, []int{0, 1, 2}},
		"two rails":         {1, 1, 2, 0, false, []int{0, 0, 0}},
		"the user's choice": {1, 64, 1, 2, false, []int{0, daemon, daemon}},
	} {
		if got := Drivers(c.ranks, c.cores, Lanes(c.ranks, c.cores, c.rails, c.streams, c.isSubgroup), c.isSubgroup); !slices.Equal(got, c.want) {
			t.Errorf("%s: %v, want %v", name, got, c.want)
		}
	}
}
