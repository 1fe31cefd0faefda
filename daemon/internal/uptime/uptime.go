// Package uptime measures the time in which this process ran, so that it does not blame its peers
// for a silence during which it was itself stopped or starved.
package uptime

import (
	"time"
)

// Clock has no goroutine: its user's own periodic readings advance it, each by at most a fixed step.
// It is not safe for concurrent use.
type Clock struct {
	maxStep time.Duration
	read    time.Time
	elapsed time.Duration
}

// New returns a clock at zero. A gap between two readings counts as maxStep at most, so read it more
// often than that while something is being timed; twice the period of the polling loop suits.
func New(maxStep time.Duration) *Clock {
	return &Clock{maxStep: maxStep, read: time.Now()}
}

// Now returns the running time since New.
func (c *Clock) Now() time.Duration {
	now := time.Now()
	c.elapsed += min(now.Sub(c.read), c.maxStep)
	c.read = now
	return c.elapsed
}
