package datapath

import (
	"cmp"

	"github.com/ringd/ringd/internal/wire"
)

// mostStreams fills a fast link.
const mostStreams = 4

// Lanes is how many a node would like a group to have, given its local ranks and the cores that they share with the daemon.
// The first lane carries calls of one chunk. Longer ones get a lane for each spare core, or else for every two ranks that have a
// core, and as many for each rail. streams is the user's choice of that number, or zero.
func Lanes(ranks, cores, rails, streams int, isSubgroup bool) int {
	wanted := min(cores, ranks) / 2
	if !isSubgroup {
		wanted = max(wanted, cores-ranks)
	}
	streams = cmp.Or(streams, max(min(wanted, mostStreams)/rails, 1)*rails)
	if streams <= 1 {
		return 1
	}
	return 1 + streams
}

// Drivers says who runs each lane. A rank that waits anyway spares a call two wake-ups and two copies, so the daemon
// keeps only lanes of large chunks, and only if it has a core for each. A subgroup costs it no thread.
func Drivers(ranks, cores, lanes int, isSubgroup bool) []int {
	drivers := make([]int, lanes)
	for lane := range drivers {
		drivers[lane] = lane * ranks / lanes
		if lane > 0 && !isSubgroup && cores-ranks >= lanes-1 {
			drivers[lane] = wire.Daemon
		}
	}
	return drivers
}
