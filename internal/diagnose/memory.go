package diagnose

import (
	"fmt"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

const (
	// Growth is looked for on several scales of time, each four times as long as the one before, and over some points of each.
	memoryScales, memoryPoints = 10, 5
	// foresight is how many times further than it has been seen a trend is followed. A cache that fills looks like a leak.
	foresight = 3
)

// MemorySample is a look at one rank. Room is what it can still get before the kernel kills, and Steps counts those so far.
type MemorySample struct {
	At           time.Duration
	Memory, Room float64
	Steps        uint64
}

// Growth follows one rank's memory.
type Growth struct {
	scales [memoryScales]struct {
		// A point is the lowest of some samples, so that what a step takes and gives back does not count.
		next    MemorySample
		samples int
		points  []MemorySample
	}
}

// Leak is a steady growth, in bytes per second, at which the room lasts for Left.
type Leak struct {
	Rate, Memory float64
	Left         time.Duration
}

// Add returns the leak that the samples so far show, or nil. The room is shared by some ranks.
func (g *Growth) Add(sample MemorySample, sharers int) (leak *Leak) {
	for i := range g.scales {
		scale := &g.scales[i]
		if scale.samples == 0 {
			scale.next = sample
		}
		scale.next = MemorySample{sample.At, min(scale.next.Memory, sample.Memory), max(scale.next.Room, sample.Room), sample.Steps}
		scale.samples++
		if scale.samples < 2<<(2*i) {
			continue
		}
		scale.samples, scale.points = 0, append(scale.points[max(len(scale.points)+1-memoryPoints, 0):], scale.next)
		if leak == nil && len(scale.points) == memoryPoints {
			leak = leakIn(scale.points, sharers)
		}
	}
	return leak
}

func leakIn(points []MemorySample, sharers int) *Leak {
	first, last := points[0], points[len(points)-1]
	grown, taken := last.Memory-first.Memory, first.Room-last.Room
	if taken <= 0 || foresight*taken < last.Room || 2*grown*float64(sharers) < taken {
		return nil
	}
	for i, point := range points[1:] {
		if point.Steps == points[i].Steps || point.Memory-points[i].Memory < grown/(memoryPoints-1)/2 {
			return nil
		}
	}
	span := last.At - first.At
	return &Leak{grown / span.Seconds(), last.Memory, time.Duration(last.Room / taken * float64(span))}
}

// Finding words a leak.
func (l *Leak) Finding(rank int, host string) wire.Event {
	rate := Size(l.Rate*60) + " a minute"
	if l.Left > 2*time.Hour {
		rate = Size(l.Rate*3600) + " an hour"
	}
	return wire.Event{Kind: wire.MemoryGrows, Ranks: []int{rank}, Message: fmt.Sprintf(
		"memory grows towards the job's limit: rank %d (%s) holds %s, and takes %s. If that goes on, it will be killed in about %s",
		rank, host, Size(l.Memory), rate, Rough(l.Left))}
}
