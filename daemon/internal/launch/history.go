package launch

import (
	"slices"

	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/internal/wire"
)

const (
	maxGroups = 4096
	maxEnded  = 64
)

// history remembers enough of ended epochs to answer a node that is still in one.
type history struct {
	// newest holds each group's highest epoch, and groups their order of arrival.
	newest map[uint64]int
	groups []uint64
	ended  []*epoch.Machine
}

// advance records an epoch, and reports whether it is new.
func (h *history) advance(layout *wire.Layout) bool {
	known, ok := h.newest[layout.Group]
	if ok && known >= layout.Epoch {
		return false
	}
	if !ok {
		h.groups = append(h.groups, layout.Group)
	}
	if len(h.groups) > maxGroups {
		delete(h.newest, h.groups[0])
		h.groups = h.groups[1:]
	}
	h.newest[layout.Group] = layout.Epoch
	return true
}

func (h *history) had(id epoch.ID) bool {
	known, ok := h.newest[id.Group]
	return ok && known >= id.Epoch
}

// whole returns the newest ended epoch of a job's own group, or nil.
func (h *history) whole(job string) *epoch.Machine {
	for _, ended := range slices.Backward(h.ended) {
		if ended.Layout.Job == job && ended.Layout.Name == "" {
			return ended
		}
	}
	return nil
}

func (h *history) keep(ended *epoch.Machine) {
	ended.Progress = nil // it would keep the group's buffers alive
	h.ended = append(h.ended[max(len(h.ended)+1-maxEnded, 0):], ended)
}

// machine returns the machine of an ended epoch, or nil.
func (h *history) machine(id epoch.ID) *epoch.Machine {
	for _, ended := range h.ended {
		if ended.ID() == id {
			return ended
		}
	}
	return nil
}
