package launch

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/internal/wire"
)

const (
	tickEvery    = 100 * time.Millisecond
	deadAfter    = 5 * time.Second
	startTimeout = 20 * time.Second
)

// cluster wires some nodes together in memory. Messages take no time.
type cluster struct {
	*testing.T
	now     time.Duration
	hosts   []*host
	leaders map[uint64]*host
	// soon holds the events that are due before the clock moves.
	soon    []func()
	tickets uint64
	got     map[*Seat][]wire.Reply
}

// host is a Node with the daemon around it.
type host struct {
	*Node
	cluster  *cluster
	self     wire.Node
	hasPort  bool
	isDead   bool
	calls    []*call
	watched  []wire.Node
	warnings []string
}

// call is a registration that waits for its answer. outcome is nil until it has reached a leader.
type call struct {
	*Register
	began         time.Duration
	settled       <-chan struct{}
	outcome       func() Outcome
	isInterrupted bool
}

func (h *host) Self() wire.Node                   { return h.self }
func (h *host) IsSelf(node wire.Node) bool        { return node.Boot == h.self.Boot }
func (h *host) OpenPort(int) error                { h.hasPort = true; return nil }
func (h *host) HasPort() bool                     { return h.hasPort }
func (*host) Divided() bool                       { return false }
func (*host) Obstructed() bool                    { return false }
func (*host) Trouble() string                     { return "" }
func (*host) AddressOf(node wire.Node) string     { return node.Host }
func (*host) Lanes([]*Seat, bool) int             { return 1 }
func (*host) Hint(int, time.Duration) string      { return "" }
func (*host) Progress(*Group, int) epoch.Progress { return epoch.Progress{} }

func newCluster(t *testing.T, names ...string) *cluster {
	c := &cluster{T: t, leaders: map[uint64]*host{}, got: map[*Seat][]wire.Reply{}}
	for i, name := range names {
		h := &host{cluster: c, self: wire.Node{Boot: uint64(i + 1), Host: name}}
		h.Node = New(Config{Daemon: h, Host: name, Job: "job", Hosts: names, DeadAfter: deadAfter, Timeout: time.Minute,
			Clock: func() time.Duration { return time.Hour + c.now }})
		c.hosts = append(c.hosts, h)
	}
	return c
}

func (c *cluster) hostOf(node wire.Node) *host { return c.hosts[node.Boot-1] }

// settle goes on until nothing more happens without time passing.
func (c *cluster) settle() {
	for {
		for _, h := range c.hosts {
			for action := h.Next(); action != nil; action = h.Next() {
				if !h.isDead {
					h.perform(action)
				}
			}
		}
		if len(c.soon) > 0 {
			event := c.soon[0]
			c.soon = c.soon[1:]
			event()
		} else if !slices.ContainsFunc(c.hosts, (*host).advanceCall) {
			return
		}
	}
}

func (c *cluster) pass(span time.Duration) {
	for end := c.now + span; c.now < end; {
		c.now += tickEvery
		for _, h := range c.hosts {
			h.Tick(c.now)
			c.settle()
		}
	}
}

func (h *host) perform(action Action) {
	c := h.cluster
	switch a := action.(type) {
	case Reply:
		c.got[a.To] = append(c.got[a.To], a.Reply)
	case Warn:
		h.warnings = append(h.warnings, a.Text)
	case Claim:
		if a.Leads {
			c.leaders[a.Key] = h
		} else if c.leaders[a.Key] == h {
			delete(c.leaders, a.Key)
		}
	case *Register:
		h.calls = append(h.calls, &call{Register: a, began: c.now})
	case Interrupt:
		for _, waiting := range h.calls {
			waiting.isInterrupted = waiting.isInterrupted || waiting.Register == a.Register
		}
	case Trace:
		c.soon = append(c.soon, func() { a.Then(new(wire.Diagnosis)) })
	case Open:
		a.Then(nil)
	case OfEpoch:
		h.performForEpoch(a.Group, a.Action)
	case Post:
		c.soon = append(c.soon, func() {
			if a.Restart != nil {
				c.hostOf(a.To).HearOfRestart(h.self, a.Restart)
			} else {
				c.hostOf(a.To).HearOfEpoch(h.self, a.Epoch)
			}
		})
	case WatchDaemons:
		h.watched = a.Daemons
	}
}

func (h *host) performForEpoch(g *Group, action epoch.Action) {
	soon := func(then func()) {
		h.cluster.soon = append(h.cluster.soon, func() { g.Tell(func(*epoch.Machine) { then() }) })
	}
	switch a := action.(type) {
	case epoch.Send:
		h.perform(Post{To: a.To, Epoch: &a.Message})
	case epoch.After:
		soon(a.Then)
	case epoch.Flush:
		soon(a.Then)
	}
}

// advanceCall takes one registration a step further, and reports whether any was due.
func (h *host) advanceCall() bool {
	for i, waiting := range h.calls {
		leader := h.cluster.leaders[waiting.Key]
		if waiting.Leader.Boot != 0 {
			leader = h.cluster.hostOf(waiting.Leader)
		}
		var result Outcome
		var err error
		switch {
		case waiting.isInterrupted:
			err = errors.New("interrupted")
		case waiting.outcome == nil && leader != nil:
			waiting.settled, waiting.outcome = leader.Registered(h.self, &waiting.Registration)
			return true
		case !isClosed(waiting.settled) && h.cluster.now-waiting.began < HoldFor:
			continue
		case waiting.outcome == nil:
			err = errors.New("found no leader")
		default:
			result = waiting.outcome()
		}
		h.calls = slices.Delete(h.calls, i, i+1)
		waiting.Then(result, err, waiting.isInterrupted)
		return true
	}
	return false
}

func isClosed(channel <-chan struct{}) bool {
	select {
	case <-channel:
		return true
	default:
		return false
	}
}

// place is that of a rank in a job with one rank on each host.
func (c *cluster) place(rank int) wire.Join {
	return wire.Join{Job: "job", Rank: rank, Size: len(c.hosts), LocalSize: 1, Hosts: c.hosts[0].Hosts, Timeout: startTimeout}
}

func (c *cluster) newSeat(join *wire.Join) *Seat {
	c.tickets++
	return &Seat{Ticket: c.tickets, Join: join, OnlyWatches: func() bool { return false }}
}

func (h *host) join(join wire.Join) *Seat {
	seat := h.cluster.newSeat(&join)
	h.Join(seat)
	h.cluster.settle()
	return seat
}

// joinAll returns a seat for each host.
func (c *cluster) joinAll(change func(*wire.Join)) (seats []*Seat) {
	for rank, h := range c.hosts {
		join := c.place(rank)
		change(&join)
		seats = append(seats, h.join(join))
	}
	return seats
}

func (h *host) leave(seat *Seat, how Departure) {
	h.Leave(seat, how)
	h.cluster.settle()
}

func (h *host) exit(wrapper *Seat, said wire.Exit, code int) {
	h.Exited(wrapper, Exit{&said, code, "has exited"})
	h.cluster.settle()
}

// die is noticed by the daemons that watch this one.
func (h *host) die() {
	h.isDead = true
	for _, other := range h.cluster.hosts {
		if slices.ContainsFunc(other.watched, h.IsSelf) {
			other.DaemonGone(h.self.Boot)
			h.cluster.settle()
		}
	}
}

func (c *cluster) refusal(seat *Seat) string {
	for _, reply := range c.got[seat] {
		if reply.Refusal != "" {
			return reply.Refusal
		}
	}
	return ""
}

func (c *cluster) wantRefusal(seat *Seat, text string) {
	c.Helper()
	if got := c.refusal(seat); !strings.Contains(got, text) {
		c.Errorf("rank %d was refused with %q, want %q", seat.ID(), got, text)
	}
}

// wantGroup checks that the seats are all the members of one epoch, in this order.
func (c *cluster) wantGroup(number int, seats ...*Seat) {
	c.Helper()
	for rank, seat := range seats {
		if seat.Group == nil {
			c.Fatalf("rank %d is in no group; it got %+v", seat.ID(), c.got[seat])
		}
		layout := seat.Group.Layout
		if layout.Group != seats[0].Group.Layout.Group || layout.Epoch != number || len(layout.Members) != len(seats) || layout.Members[rank].Ticket != seat.Ticket {
			c.Fatalf("want id %d as rank %d of %d in epoch %d: %+v", seat.ID(), rank, len(seats), number, layout)
		}
	}
}

// newestOrder returns the last of a kind that a wrapper has got, or nil.
func (c *cluster) newestOrder(wrapper *Seat, isOfKind func(*wire.Order) bool) *wire.Order {
	for _, reply := range slices.Backward(c.got[wrapper]) {
		if reply.Order != nil && isOfKind(reply.Order) {
			return reply.Order
		}
	}
	return nil
}
