package launch

import (
	"cmp"
	"time"

	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/wire"
)

// A rank is still while it takes less than stillShare of a core, and passes less than stillBytes a second. That leaves room
// for threads that poll.
const stillShare, stillBytes = 0.1, 64 << 10

// pulse follows one rank through all its groups.
type pulse struct {
	// vitals are those since the node was last asked.
	vitals wire.RankVitals
	// These are gathered from the rank's seats on each tick.
	calls, optimizerSteps uint64
	isSeen, isInCall      bool

	// steps is how many had ended at the start of the present stretch, which lasts until more have. usual is the median stretch.
	steps   uint64
	stretch wire.Span
	usual   time.Duration

	usage   Usage
	usageAt time.Duration
	growth  diagnose.Growth
}

// Usage is what a rank's processes hold and have done, as in package process.
type Usage struct {
	Memory, Room uint64
	CPU          time.Duration
	Passed       uint64
	IsFlushing   bool
}

// sample ends a tick that has lasted for some time, and reports whether the rank has made a step, and whether it was its first.
func (p *pulse) sample(lasted time.Duration) (hasStepped, isFirst bool) {
	span := wire.Span{Time: lasted}
	if p.isInCall {
		span.InCalls, p.vitals.Still = lasted, 0
	}
	p.isSeen, p.isInCall = false, false
	p.vitals.All.Add(span)
	p.stretch.Add(span)
	if p.optimizerSteps > 0 && !p.vitals.HasOptimizer {
		p.vitals = wire.RankVitals{Rank: p.vitals.Rank, All: p.vitals.All, Memory: p.vitals.Memory, HasOptimizer: true}
		p.steps, p.usual = 0, 0
	}
	before, stretch := p.steps, p.stretch
	p.steps = cmp.Or(p.optimizerSteps, p.calls)
	if p.steps <= before {
		return false, false
	}
	p.stretch = wire.Span{}
	if before == 0 {
		p.vitals.FirstSteps = p.steps
		return true, true
	}
	p.vitals.Steps, p.vitals.StepTime = p.vitals.Steps+p.steps-before, p.vitals.StepTime+stretch.Time
	p.usual = cmp.Or(p.usual, stretch.Time)
	if stretch.Time <= 2*p.usual+lasted {
		p.vitals.Usual.Add(stretch)
	}
	if stretch.Time > p.usual {
		p.usual += p.usual / 8
	} else {
		p.usual -= p.usual / 9
	}
	return true, false
}

// measured returns the leak that the rank has, or nil.
func (p *pulse) measured(usage Usage, now time.Duration, sharers int) *diagnose.Leak {
	before, lasted := p.usage, now-p.usageAt
	p.usage, p.usageAt, p.vitals.Memory = usage, now, usage.Memory
	p.vitals.Still += lasted
	// The counts fall as a child ends.
	isStill := (usage.CPU-before.CPU).Abs().Seconds() < stillShare*lasted.Seconds() &&
		float64(max(usage.Passed, before.Passed)-min(usage.Passed, before.Passed)) < stillBytes*lasted.Seconds()
	if !isStill || usage.IsFlushing || before.Memory == 0 {
		p.vitals.Still = 0
	}
	return p.growth.Add(diagnose.MemorySample{At: now, Memory: float64(usage.Memory), Room: float64(usage.Room), Steps: p.steps}, sharers)
}

// take returns the vitals, and starts them afresh.
func (p *pulse) take() wire.RankVitals {
	taken := p.vitals
	p.vitals = wire.RankVitals{Rank: taken.Rank, HasOptimizer: taken.HasOptimizer, Memory: taken.Memory, Still: taken.Still}
	return taken
}
