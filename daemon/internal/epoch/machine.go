// Package epoch decides, for one node, what becomes of one member list of one group: which fault ends it, who has
// left, when a stall is looked into, and what the next member list is.
//
// It has no clock, lock, goroutine or I/O. The daemon tells a Machine of each event, and then carries out the actions
// that Next returns, in order. An action with an outcome carries the function to call with it, which is an event too.
package epoch

import (
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/agree"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

// ID names an epoch.
type ID struct {
	Group uint64 `msgpack:"group"`
	Epoch int    `msgpack:"epoch"`
}

// Progress is what the window and the operating system show of a local rank.
type Progress struct {
	// Started and Finished count collectives, and Held the elastic ones whose result the rank has set aside.
	Started, Finished, Held uint64
	// Made counts those that the rank has given to a watched backend, or is wire.Uncounted.
	Made uint64
	// Moves changes whenever the rank gets on with a call.
	// Naps changes as long as anything works on the rank's calls.
	Moves, Naps     uint64
	InMail, Stopped bool
	// InCall says that it has a call unfinished, in ringd or in a watched backend. Steps counts those of its optimizer.
	InCall bool
	Steps  uint64
	// InBackend says that a watched backend holds the rank up.
	InBackend bool
	GPU       string
	// Carried changes whenever the node's lanes move any bytes.
	Carried uint64
}

// Config places a Machine.
type Config struct {
	Layout    *wire.Layout
	Topology  *plan.Topology
	DeadAfter time.Duration
	// Failure is why the daemon could not give its ranks their places, if it could not.
	Failure *wire.Fault
	// Label is the program's name for the group, and Role what ringd does for another backend. Both may change.
	Label, Role string
	// Progress is asked only while some local rank is present.
	Progress func(local int) Progress
	// MayWarn is asked before each warning of a stall.
	MayWarn func() bool
}

// Machine is one node's part in one epoch. It is not safe for concurrent use.
type Machine struct {
	Config
	// now is the daemon's running time at the last tick.
	now     time.Duration
	self    int
	members []member
	state   State
	actions []Action
	// ended is set once nothing more is to be decided, and retired once the daemon has been told so.
	ended, retired bool
	flooding       bool
	faultedAt      time.Duration
	// unexplained holds the faults that wait for a survey to name those involved.
	unexplained []complaint
	stalls
	recovery
}

// member is a local rank.
type member struct {
	rank                int
	present, recovering bool
	// moves has not changed since stalledSince, naps not since nappedAt, and stopped not since stoppedAt.
	moves, naps                       uint64
	stopped                           bool
	stalledSince, nappedAt, stoppedAt time.Duration
}

// New greets the neighbours, and reports the local ranks that left before they got their place.
func New(config Config, now time.Duration, present []bool) *Machine {
	m := &Machine{Config: config, now: now, self: config.Topology.Self}
	m.agreement = agree.New(m.self, len(m.Layout.Nodes))
	var news State
	if m.Failure != nil {
		news.Faults = wire.Faults{*m.Failure}
	}
	for local, rank := range m.Topology.Ranks[m.self] {
		m.members = append(m.members, member{rank: rank, present: present[local], stalledSince: now})
		if !present[local] {
			news.Faults = append(news.Faults, m.Layout.Blame(rank, wire.RankLost, "left as the group formed"))
			news.Left = append(news.Left, rank)
		}
	}
	for _, node := range m.neighbours() {
		m.send(node, Message{State: m.State(), WantState: true})
	}
	m.watch()
	m.merge(news)
	return m
}

// Tick should come about every 100 ms.
func (m *Machine) Tick(now time.Duration) {
	m.now = now
	if !m.ended {
		m.followStalls()
		m.tickRecovery()
	}
}

// Next returns the oldest action that has not been returned yet, or nil.
func (m *Machine) Next() Action {
	if len(m.actions) == 0 {
		return nil
	}
	action := m.actions[0]
	m.actions = m.actions[1:]
	return action
}

func (m *Machine) do(action Action) { m.actions = append(m.actions, action) }

func (m *Machine) ID() ID { return ID{m.Layout.Group, m.Layout.Epoch} }

// Present reports whether any local rank is still there.
func (m *Machine) Present() bool {
	return slices.ContainsFunc(m.members, func(r member) bool { return r.present })
}

func (m *Machine) host() string { return m.Layout.Nodes[m.self].Host }
