// Package journal keeps what has happened to a job, through all its restarts, in memory that does not grow with its length.
//
// Every node has one with the events that it knows of. The reporter's also has the figures, and passes from node to node.
package journal

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

const (
	// Of more than mostEvents or mostLives, the first keptFirst stay, and the newest.
	mostEvents, mostLives, keptFirst = 200, 200, 20
	// mostFindings are kept of each kind, and mostRanks of the ranks that an event names.
	mostFindings, mostRanks = 8, 64
	mostLinks               = 4096
	// All ranks together have memoryPoints, within the bounds for one.
	pacePoints, memoryPoints, leastRankPoints, mostRankPoints = 256, 1 << 16, 4, 64
)

// State is what a report says of a job that has not failed. Its spelling is stored.
type State string

// A job has only Ended if it was cancelled, or if its nodes never met, so that none knows how all ranks have fared.
const (
	Running  State = "running"
	Finished State = "finished"
	Ended    State = "ended"
)

// Journal has times that are readings of wire.WallClock.
type Journal struct {
	Job   string        `msgpack:"job"`
	Began time.Duration `msgpack:"began"`
	// Events has the oldest first, and so has Lives.
	Events []wire.Event `msgpack:"events"`
	Lives  []wire.Life  `msgpack:"lives"`
	// Restarts counts all. ForgottenLoss is the time that those have lost whose lives are no longer kept.
	Restarts      int           `msgpack:"restarts"`
	ForgottenLoss time.Duration `msgpack:"forgotten_loss"`
	// FirstCause is that of the first restart, or of the failure that none followed.
	FirstCause string `msgpack:"first_cause"`
	Figures    `msgpack:",inline"`
}

// Figures are kept only for a report.
type Figures struct {
	// Revision counts the rounds that they have seen.
	Revision uint64        `msgpack:"revision"`
	Ranks    map[int]*Rank `msgpack:"ranks"`
	// Pace has the seconds for each step of an optimizer, if the job HasOptimizer, and otherwise for each collective.
	Pace         Series `msgpack:"pace"`
	HasOptimizer bool   `msgpack:"has_optimizer"`
	Steps        uint64 `msgpack:"steps"`
	// Sent has the bytes by sender and receiver. Traffic also counts those of the links that found no room there.
	Sent    map[string]map[string]uint64 `msgpack:"sent"`
	Links   int                          `msgpack:"links"`
	Traffic uint64                       `msgpack:"traffic"`
	Saved   uint64                       `msgpack:"saved"`
}

// Rank sums all lives of a rank. Host is its newest.
type Rank struct {
	Host      string `msgpack:"host"`
	wire.Span `msgpack:",inline"`
	Peak      uint64 `msgpack:"peak"`
	Memory    Series `msgpack:"memory"`
}

// Add reports whether an event is new.
func (j *Journal) Add(event wire.Event) bool {
	event.Message, event.Key, event.Ranks = wire.Printable(event.Message), wire.Name(event.Key), event.Ranks[:min(len(event.Ranks), mostRanks)]
	alike := 0
	for i := range j.Events {
		if known := &j.Events[i]; known.Kind == event.Kind && known.Key == event.Key {
			known.Fails = known.Fails || event.Fails
			return false
		} else if known.Kind == event.Kind {
			alike++
		}
	}
	if event.Kind.IsFinding() && alike >= mostFindings {
		return false
	}
	if event.Kind == wire.Restarted {
		j.Restarts = max(j.Restarts, event.Generation+1)
	}
	at, _ := slices.BinarySearchFunc(j.Events, event.At+1, func(known wire.Event, at time.Duration) int { return cmp.Compare(known.At, at) })
	j.Events = slices.Insert(j.Events, at, event)
	if len(j.Events) > mostEvents {
		oldest := keptFirst + slices.IndexFunc(j.Events[keptFirst:], func(e wire.Event) bool { return !e.Kind.IsFinding() })
		j.Events = slices.Delete(j.Events, oldest, oldest+1)
	}
	return true
}

// Findings lists the events that have raised no error.
func (j *Journal) Findings() []wire.Event {
	return slices.DeleteFunc(slices.Clone(j.Events), func(e wire.Event) bool { return !e.Kind.IsFinding() })
}

// Live takes in what one node knows of a life.
func (j *Journal) Live(life wire.Life) {
	at, isKnown := slices.BinarySearchFunc(j.Lives, life.Generation, func(l wire.Life, generation int) int { return l.Generation - generation })
	switch {
	case isKnown:
		known := &j.Lives[at]
		known.Began, known.FirstWork, known.LastWork = min(known.Began, life.Began), max(known.FirstWork, life.FirstWork), max(known.LastWork, life.LastWork)
	case len(j.Lives) < mostLives:
		j.Lives = slices.Insert(j.Lives, at, life)
	case at > keptFirst:
		before := j.Loss()
		j.Lives = slices.Delete(j.Lives, keptFirst, keptFirst+1)
		j.ForgottenLoss += before - j.Loss()
		j.Lives = slices.Insert(j.Lives, at-1, life)
	}
}

// Loss is the time from the last work before each restart until the first after it.
func (j *Journal) Loss() time.Duration {
	loss := j.ForgottenLoss
	for i, next := range j.Lives {
		if i > 0 && j.Lives[i-1].Generation+1 == next.Generation {
			before := j.Lives[i-1]
			loss += max(cmp.Or(next.FirstWork, next.Began)-cmp.Or(before.LastWork, before.Began), 0)
		}
	}
	return loss
}

// Count adds a node's figures, for a job of some size. The lowest rank gives the pace.
func (j *Journal) Count(node *wire.Vitals, size, lowest int, now time.Duration) {
	if j.Ranks == nil {
		j.Ranks = map[int]*Rank{}
	}
	for _, r := range node.Ranks {
		if r.Rank < 0 || r.Rank >= size {
			continue
		}
		rank := cmp.Or(j.Ranks[r.Rank], new(Rank))
		j.Ranks[r.Rank], rank.Host, rank.Peak = rank, wire.Name(node.Host), max(rank.Peak, r.Memory)
		rank.Add(r.All)
		if r.Memory > 0 {
			rank.Memory.Add(now-j.Began, float32(r.Memory), 1, min(max(memoryPoints/size, leastRankPoints), mostRankPoints))
		}
		if r.Rank == lowest && r.HasOptimizer && !j.HasOptimizer {
			j.Pace, j.Steps, j.HasOptimizer = Series{}, 0, true
		}
		if r.Rank == lowest && r.HasOptimizer == j.HasOptimizer {
			j.Steps += r.FirstSteps + r.Steps
			j.Pace.Add(now-j.Began, float32(r.StepTime.Seconds()), float32(r.Steps), pacePoints)
		}
	}
	j.Saved += node.Saved
	for to, bytes := range node.Sent {
		j.send(wire.Name(node.Host), wire.Name(to), bytes)
	}
}

func (f *Figures) send(from, to string, bytes uint64) {
	f.Traffic += bytes
	if _, isKnown := f.Sent[from][to]; !isKnown {
		if f.Links == mostLinks {
			return
		}
		f.Links++
	}
	if f.Sent == nil {
		f.Sent = map[string]map[string]uint64{}
	}
	if f.Sent[from] == nil {
		f.Sent[from] = map[string]uint64{}
	}
	f.Sent[from][to] += bytes
}

// Adopt takes in another node's journal, which it may keep parts of. Only the newer figures count.
func (j *Journal) Adopt(other *Journal) {
	for _, event := range other.Events {
		j.Add(event)
	}
	for _, life := range other.Lives {
		j.Live(life)
	}
	j.Restarts, j.ForgottenLoss, j.FirstCause = max(j.Restarts, other.Restarts), max(j.ForgottenLoss, other.ForgottenLoss), cmp.Or(j.FirstCause, other.FirstCause)
	if other.Revision > j.Revision {
		j.Began, j.Figures = other.Began, other.Figures
		maps.DeleteFunc(j.Ranks, func(_ int, rank *Rank) bool { return rank == nil })
	}
}

// Clone shares nothing that changes.
func (j *Journal) Clone() *Journal {
	twin := *j
	twin.Events, twin.Lives, twin.Pace = slices.Clone(j.Events), slices.Clone(j.Lives), j.Pace.clone()
	twin.Ranks, twin.Sent = map[int]*Rank{}, map[string]map[string]uint64{}
	for id, rank := range j.Ranks {
		twin.Ranks[id] = &Rank{rank.Host, rank.Span, rank.Peak, rank.Memory.clone()}
	}
	for from, sent := range j.Sent {
		twin.Sent[from] = maps.Clone(sent)
	}
	return &twin
}
