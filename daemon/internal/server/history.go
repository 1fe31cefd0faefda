package server

import (
	"slices"

	"github.com/ringd/ringd/daemon/internal/agree"
	"github.com/ringd/ringd/internal/wire"
)

const (
	maxGroups = 4096
	maxGraves = 64
)

// history remembers enough of ended epochs to answer a node that is still in one.
type history struct {
	// newest holds each group's highest epoch, and groups their order of arrival.
	newest map[uint64]lineage
	groups []uint64
	graves []grave
}

type lineage struct {
	job   string
	epoch int
}

type grave struct {
	layout  *wire.Layout
	machine *agree.Machine
	state   state
}

// advance records an epoch, and reports whether it is new.
func (h *history) advance(layout *wire.Layout) bool {
	known, ok := h.newest[layout.Group]
	if ok && known.epoch >= layout.Epoch {
		return false
	}
	if !ok {
		if h.groups = append(h.groups, layout.Group); len(h.groups) > maxGroups {
			delete(h.newest, h.groups[0])
			h.groups = h.groups[1:]
		}
	}
	if h.newest == nil {
		h.newest = map[uint64]lineage{}
	}
	h.newest[layout.Group] = lineage{layout.Job, layout.Epoch}
	return true
}

func (h *history) had(id epochID) bool {
	known, ok := h.newest[id.Group]
	return ok && known.epoch >= id.Epoch
}

func (h *history) formed(job string) bool {
	for _, known := range h.newest {
		if known.job == job {
			return true
		}
	}
	return false
}

// nodes returns those of a job's newest epoch that has ended here.
func (h *history) nodes(job string) []wire.Node {
	for _, ended := range slices.Backward(h.graves) {
		if ended.layout.Job == job && ended.layout.Name == "" {
			return ended.layout.Nodes
		}
	}
	return nil
}

func (h *history) bury(e *epoch) {
	h.graves = append(h.graves[max(len(h.graves)+1-maxGraves, 0):], grave{e.layout, e.machine, e.state})
}

func (h *history) grave(id epochID) *grave {
	for i := range h.graves {
		if layout := h.graves[i].layout; layout.Group == id.Group && layout.Epoch == id.Epoch {
			return &h.graves[i]
		}
	}
	return nil
}
