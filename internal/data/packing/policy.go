package packing

import (
	"cmp"
	"time"
)

const (
	// Plain records double in length from shortestRun to longestRun. After each, the link is looked at again.
	shortestRun, longestRun = 256 << 10, 8 << 20
	// A batch that has paid earns credit for gain times its bytes, up to mostCredit. That bridges the moments at which a slow
	// link is idle, as between two calls.
	gain, mostCredit = 4, 8 << 20
	// leastSaving is the share of a batch that is worth an idle core.
	leastSaving = 1.0 / 32
	// A batch of less than leastTimed takes mostly the time of starting. The speed of packing is taken for fastest at first,
	// and falls by at most slowing with each batch, since any one may have been interrupted.
	leastTimed, fastest, slowing = 16 << 10, 5e9, 0.8
)

// policy decides when to pack. It has no effect on any result, so it may follow the clock.
type policy struct {
	// credit is how many more bytes are packed without a sign that it pays. isSpent says that the last batch has used it up.
	credit  int
	isSpent bool
	run     int
	// speed is that of packing, in bytes per second.
	speed float64
}

// batch is what packing some bytes has shown. limit is the link's speed, if it held data up at the time.
type batch struct {
	plain, saved int
	took         time.Duration
	limit        float64
	hasCore      bool
}

// plainRun returns how many bytes to send as they are, or zero to pack a batch. With no credit, that is a trial.
func (p *policy) plainRun(limit float64) int {
	if p.credit > 0 || (limit > 0 && !p.isSpent) {
		return 0
	}
	p.run, p.isSpent = min(max(2*p.run, shortestRun), longestRun), false
	return p.run
}

func (p *policy) learn(b batch) {
	p.speed = cmp.Or(p.speed, fastest)
	if b.plain >= leastTimed {
		p.speed = max(float64(b.plain)/max(b.took, time.Microsecond).Seconds(), slowing*p.speed)
	}
	// The cost is counted in the bytes that the link carries meanwhile. A node unpacks about as much as it packs.
	cost := 2 * float64(b.plain) / p.speed * b.limit
	switch saved, plain := float64(b.saved), float64(b.plain); {
	case b.limit > 0 && saved > cost:
		// This pays even if the time is taken from the program.
		p.credit, p.run = min(p.credit+gain*b.plain, mostCredit), 0
	case b.limit > 0 && b.hasCore && plain > cost && saved > leastSaving*plain:
		// This pays only while the link stays busy, so it gathers no credit.
		p.credit, p.run = max(p.credit, gain*b.plain), 0
	default:
		p.credit = max(p.credit-b.plain, 0)
		p.isSpent = p.credit == 0
	}
}
