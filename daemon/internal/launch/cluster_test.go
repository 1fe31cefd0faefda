package launch

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/internal/data/plan"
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
	// timers has the soonest first.
	timers    []timer
	tickets   uint64
	got       map[*Seat][]wire.Reply
	inBarrier map[*Seat]bool
	// callDelay is for each question and each answer.
	callDelay func() time.Duration
}

type timer struct {
	at  time.Duration
	run func()
}

// host is a Node with the daemon around it.
type host struct {
	*Node
	cluster *cluster
	self    wire.Node
	isOpen  bool
	// obstacle is what the network says keeps this node from the others.
	obstacle string
	// A dead daemon refuses calls, and a frozen one leaves them unanswered.
	isDead, isFrozen bool
	// lag delays what the node says unasked, but not its questions and answers.
	lag     time.Duration
	cancels map[*Call]func(*Answer)
	watches map[any]Watch
	// asked counts the surveys of launches that this node was asked for, and askedOfGroups those of single groups.
	asked, askedOfGroups int
	warnings             []string
	faults               []*wire.Fault
	closed, summary      []string
	reports              []WriteReport
}

func (h *host) Self() wire.Node    { return h.self }
func (h *host) OpenPort(int) error { h.isOpen = true; return nil }

func (h *host) Network() Network {
	if !h.isOpen {
		return nil
	}
	return h
}

func (*host) Others() []wire.Node             { return nil }
func (*host) AddressOf(node wire.Node) string { return node.Host }
func (*host) MetWrongSecret() bool            { return false }
func (h *host) Obstructed() bool              { return h.obstacle != "" }
func (h *host) Trouble() string               { return h.obstacle }
func (*host) Lanes([]*Seat, bool) int         { return 1 }
func (*host) Hint(int, time.Duration) string  { return "" }

func (h *host) Progress(g *Group, local int) epoch.Progress {
	if h.cluster.inBarrier[g.Seats[local]] {
		return epoch.Progress{Started: 1, Naps: uint64(h.cluster.now)}
	}
	return epoch.Progress{}
}

func (h *host) HasSummed(*Group, int) bool { return false }

func (h *host) Report(g *Group, _ bool) wire.NodeReport {
	node := wire.NodeReport{Node: g.Topology.Self}
	for local, seat := range g.Seats {
		if seat == nil {
			continue
		}
		var report wire.RankReport
		if h.cluster.inBarrier[seat] {
			report.Pending, report.Awaits = &plan.Signature{Kind: plan.Barrier}, wire.AwaitsCollective
		}
		g.Machine.Complete(local, &report)
		node.Ranks = append(node.Ranks, report)
	}
	return node
}

func newCluster(t *testing.T, names ...string) *cluster {
	c := &cluster{T: t, leaders: map[uint64]*host{}, got: map[*Seat][]wire.Reply{}, inBarrier: map[*Seat]bool{},
		callDelay: func() time.Duration { return 0 }}
	for i, name := range names {
		h := &host{cluster: c, self: wire.Node{Boot: uint64(i + 1), Host: name}, cancels: map[*Call]func(*Answer){}, watches: map[any]Watch{}}
		h.Node = New(Config{Daemon: h, Host: name, Job: "job", Hosts: names, DeadAfter: deadAfter, Timeout: time.Minute,
			Clock: func() time.Duration { return time.Hour + c.now }, WallClock: func() time.Duration { return 2*time.Hour + c.now }})
		c.hosts = append(c.hosts, h)
		h.after(tickEvery, h.tick)
	}
	return c
}

func (c *cluster) hostOf(node wire.Node) *host { return c.hosts[node.Boot-1] }

func (h *host) runs() bool { return !h.isDead && !h.isFrozen }

// after runs an event on a host, if that still runs by then.
func (h *host) after(delay time.Duration, event func()) {
	c := h.cluster
	at, _ := slices.BinarySearchFunc(c.timers, c.now+delay+1, func(t timer, at time.Duration) int { return cmp.Compare(t.at, at) })
	c.timers = slices.Insert(c.timers, at, timer{c.now + delay, func() {
		if h.runs() {
			event()
		}
	}})
}

// pass lets time go by, and returns when nothing more is due.
func (c *cluster) pass(span time.Duration) {
	end := c.now + span
	for {
		for _, h := range c.hosts {
			for action := h.Next(); action != nil; action = h.Next() {
				h.perform(action)
			}
		}
		if len(c.timers) == 0 || c.timers[0].at > end {
			c.now = end
			return
		}
		next := c.timers[0]
		c.timers, c.now = c.timers[1:], next.at
		next.run()
	}
}

func (c *cluster) settle() { c.pass(0) }

func (h *host) tick() {
	h.Tick(h.cluster.now)
	h.after(tickEvery, h.tick)
}

func (h *host) perform(action Action) {
	c := h.cluster
	switch a := action.(type) {
	case Reply:
		c.got[a.To] = append(c.got[a.To], a.Reply)
		if asked := a.Reply.Inquiry; asked != nil {
			h.after(0, func() { h.Located(wire.Whereabouts{ID: asked.ID, Site: fmt.Sprint("train.py:", a.To.id)}) })
		}
	case Warn:
		h.warnings = append(h.warnings, a.Text)
	case LogFault:
		h.faults = append(h.faults, a.Fault)
	case Closed:
		h.closed = append(h.closed, a.Launch)
	case WriteReport:
		h.reports = append(h.reports, a)
	case Summarize:
		h.summary = append(h.summary, a.Lines...)
	case Claim:
		if a.Leads {
			c.leaders[a.Key] = h
		} else if c.leaders[a.Key] == h {
			delete(c.leaders, a.Key)
		}
	case After:
		h.after(a.Delay, a.Then)
	case *Call:
		h.call(a)
	case Cancel:
		if finish := h.cancels[a.Call]; finish != nil {
			finish(&Answer{Err: errors.New("cancelled")})
		}
	case Post:
		to := c.hostOf(a.To)
		to.after(h.lag, func() { to.Hear(h.self, &a.Message) })
	case Watch:
		h.watches[a.Owner] = a
	case Open:
		a.Then(nil)
	case OfEpoch:
		if flush, ok := a.Action.(epoch.Flush); ok {
			h.after(h.lag, func() { a.Group.Tell(func(*epoch.Machine) { flush.Then() }) })
		}
	}
}

func (h *host) call(a *Call) {
	finish := func(answer *Answer) {
		if h.cancels[a] != nil {
			delete(h.cancels, a)
			h.after(h.cluster.callDelay(), func() { a.Then(answer) })
		}
	}
	h.cancels[a] = finish
	to := h.cluster.leaders[a.Key]
	if a.To.Boot != 0 {
		to = h.cluster.hostOf(a.To)
	}
	switch {
	case to == nil:
		h.after(tickEvery, func() { finish(&Answer{Err: errors.New("found no leader")}) })
	case to.isDead:
		finish(&Answer{Err: errors.New("refused"), IsGone: true})
	default:
		h.after(a.Within, func() { finish(&Answer{Err: errors.New("no reply")}) })
		to.after(h.cluster.callDelay(), func() {
			if a.Question.Survey != nil && a.Question.Survey.Launch {
				to.asked++
			} else if a.Question.Survey != nil && a.Question.Survey.Poll == nil {
				to.askedOfGroups++
			}
			to.Asked(h.self, &a.Question, finish)
		})
	}
}

func (h *host) status(isLocal bool) (status *wire.Status) {
	h.Status(isLocal, func(described *wire.Status) { status = described })
	for h.cluster.settle(); status == nil; {
		h.cluster.pass(tickEvery)
	}
	return status
}

// place is that of a rank in a job with one rank on each host.
func (c *cluster) place(rank int) wire.Join {
	return wire.Join{Job: "job", Rank: rank, Size: len(c.hosts), LocalSize: 1, Hosts: c.hosts[0].Hosts, Timeout: startTimeout}
}

func (c *cluster) newSeat(join *wire.Join) *Seat {
	c.tickets++
	return &Seat{Ticket: c.tickets, Join: join, Pid: 1}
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
	c.pass(2 * tickEvery)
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
		for _, watch := range other.watches {
			if slices.ContainsFunc(watch.Daemons, func(node wire.Node) bool { return node.Boot == h.self.Boot }) {
				other.after(0, func() { watch.Then(h.self, liveness.Gone) })
			}
		}
	}
	h.cluster.settle()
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
		c.Errorf("rank %d was refused with %q, want %q", seat.id, got, text)
	}
}

// wantGroup checks that the seats are all the members of one epoch, in this order.
func (c *cluster) wantGroup(number int, seats ...*Seat) {
	c.Helper()
	for rank, seat := range seats {
		if seat.Group == nil {
			c.Fatalf("rank %d is in no group; it got %+v", seat.id, c.got[seat])
		}
		layout := seat.Group.Layout
		if layout.Group != seats[0].Group.Layout.Group || layout.Epoch != number || len(layout.Members) != len(seats) || layout.Members[rank].Ticket != seat.Ticket {
			c.Fatalf("want id %d as rank %d of %d in epoch %d: %+v", seat.id, rank, len(seats), number, layout)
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
