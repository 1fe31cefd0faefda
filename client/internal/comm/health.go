package comm

import (
	"sync"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

// health is what a rank notices of itself, in all its groups.
type health struct {
	mu    sync.Mutex
	steps uint64
	// A program that scales its loss overflows on purpose. So its first sum that is not finite is held until it has done harm.
	isScaled, hasTold bool
	held              *wire.NotFinite
}

// notFinite hears of a sum whose input was not finite.
func (s *session) notFinite(layout *wire.Layout, call plan.Signature) {
	h := &s.daemon.health
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.held == nil && !h.hasTold {
		h.held = &wire.NotFinite{Call: call, Group: layout.Group, Size: len(layout.Members), Steps: h.steps, At: wire.WallClock()}
		if !h.isScaled && call.DType != kernel.Float16 {
			s.tellHeld()
		}
	}
}

// tellHeld needs the health's lock.
func (s *session) tellHeld() {
	if h := &s.daemon.health; h.held != nil {
		s.send(wire.Request{Note: &wire.Note{NotFinite: h.held}})
		h.held, h.hasTold = nil, true
	}
}

// Note passes on what the program's own language has noticed.
func (c *Comm) Note(note *wire.Note) { c.session.send(wire.Request{Note: note}) }

// Stepped counts an optimizer's step. It reports whether a sum that was not finite waits to be judged.
func (c *Comm) Stepped() (isHeld bool) {
	h := &c.session.daemon.health
	h.mu.Lock()
	h.steps++
	h.hasTold = h.hasTold && h.steps > 1 // what came before the training may have been meant
	steps, isHeld := h.steps, h.held != nil
	h.mu.Unlock()
	c.Engine().ShowSteps(steps)
	return isHeld
}

// ExpectOverflows says that the program scales its loss.
func (c *Comm) ExpectOverflows() {
	h := &c.session.daemon.health
	h.mu.Lock()
	defer h.mu.Unlock()
	h.isScaled = true
}

// JudgeOverflow tells of the sum that is held if it has done harm, and otherwise forgets it.
func (c *Comm) JudgeOverflow(hasHarmed bool) {
	h := &c.session.daemon.health
	h.mu.Lock()
	defer h.mu.Unlock()
	if hasHarmed {
		c.session.tellHeld()
	}
	h.held = nil
}
