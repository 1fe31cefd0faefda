package launch

import (
	"time"

	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/daemon/internal/restart"
	"github.com/ringd/ringd/daemon/internal/roster"
	"github.com/ringd/ringd/internal/wire"
)

// fetchAfter is how long a node waits to get an epoch in the usual way, once a neighbour has spoken of it.
const fetchAfter = 300 * time.Millisecond

// Message passes between daemons. One field is set.
type Message struct {
	Epoch   *epoch.Message   `msgpack:"epoch"`
	Restart *restart.Message `msgpack:"restart"`
	Hang    *Hang            `msgpack:"hang"`
}

// Question is a call to a daemon. At most one field besides ID is set. With none, it asks for the epoch's state.
type Question struct {
	ID       epoch.ID             `msgpack:"id"`
	Register *roster.Registration `msgpack:"register"`
	// Fetch asks for the epoch's layout, and State tells of the asker's state in it.
	Fetch   bool         `msgpack:"fetch"`
	State   *epoch.State `msgpack:"state"`
	Survey  *SurveyOrder `msgpack:"survey"`
	Behind  *Behind      `msgpack:"behind"`
	Inquiry *Inquiry     `msgpack:"inquiry"`
	Bequest *Bequest     `msgpack:"bequest"`
	// Finished asks which rank has ended for good on that node.
	Finished bool `msgpack:"finished"`
	// Plan and Loaded ask a daemon whose ranks restart together for its newest plan, and for the files of their program.
	Plan   bool `msgpack:"plan"`
	Loaded bool `msgpack:"loaded"`
}

// Answer has the fields that its question calls for. One with a Layout has nothing else.
type Answer struct {
	// Err is set, by the asking daemon, if no answer came. IsGone says that the other daemon has died or exited.
	Err    error `msgpack:"-"`
	IsGone bool  `msgpack:"-"`

	// Layout, Failure, Odd and Progress are as in a roster.
	Layout   *wire.Layout     `msgpack:"layout"`
	Failure  string           `msgpack:"failure"`
	Odd      []int            `msgpack:"odd"`
	Progress *roster.Progress `msgpack:"progress"`
	// SecretsDiffer says that the leader has met a daemon with another secret.
	SecretsDiffer bool `msgpack:"secrets_differ"`
	// Applied says that the group is running, and may admit the ranks, or that a Bequest is in good hands.
	Applied   bool `msgpack:"applied"`
	NotLeader bool `msgpack:"not_leader"`

	State     epoch.State      `msgpack:"state"`
	Parts     []Part           `msgpack:"parts"`
	Diagnosis wire.Diagnosis   `msgpack:"diagnosis"`
	Where     wire.Whereabouts `msgpack:"where"`
	Finished  string           `msgpack:"finished"`
	Plan      *restart.Plan    `msgpack:"plan"`
	Loaded    []string         `msgpack:"loaded"`
}

// Asked takes a daemon's question. It calls reply once, at once or in a later event.
func (n *Node) Asked(from wire.Node, q *Question, reply func(*Answer)) {
	machine := n.past.machine(q.ID)
	g, node := n.GroupWith(q.ID, from)
	if g != nil {
		machine = g.Machine
	}
	switch {
	case q.Register != nil:
		n.registered(from, q.Register, reply)
	case q.Behind != nil:
		n.find(q.Behind.Launch).answerBehind(q.Behind.Ranks, reply)
	case q.Inquiry != nil:
		n.answerInquiry(q.Inquiry, func(answer *Answer) {
			if machine != nil {
				answer.State = *machine.State()
			}
			reply(answer)
		})
	case q.Bequest != nil:
		reply(&Answer{Applied: n.inherit(q.Bequest)})
	case q.Finished:
		reply(&Answer{Finished: n.finished})
	case q.Plan && n.restarter != nil:
		reply(&Answer{Plan: n.restarter.saved})
	case q.Loaded && n.restarter != nil:
		reply(&Answer{Loaded: n.restarter.loaded})
	case machine == nil:
		reply(new(Answer))
	case q.Survey != nil:
		n.answerSurvey(machine, *q.Survey, reply)
	case q.Fetch:
		reply(&Answer{Layout: machine.Layout})
	default:
		if g != nil {
			g.Tell(func(m *epoch.Machine) { m.Hear(node, &epoch.Message{State: q.State}) })
		}
		reply(&Answer{State: *machine.State()})
	}
}

// Hear takes another daemon's message.
func (n *Node) Hear(from wire.Node, message *Message) {
	switch {
	case message.Restart != nil:
		n.restarter.tell(func() { n.restarter.machine.Hear(from, message.Restart) })
	case message.Epoch != nil:
		n.hearOfEpoch(from, message.Epoch)
	case message.Hang != nil:
		n.find(message.Hang.Launch).hung(message.Hang.Fault)
	}
}

// hearOfEpoch also takes a message about an epoch that has ended here, or has yet to begin.
func (n *Node) hearOfEpoch(from wire.Node, message *epoch.Message) {
	g, node := n.GroupWith(message.ID, from)
	switch ended := n.past.machine(message.ID); {
	case g != nil:
		g.Tell(func(m *epoch.Machine) { m.Hear(node, message) })
	case ended != nil && ended.Layout.NodeIndex(from.Boot) >= 0:
		ended.Hear(ended.Layout.NodeIndex(from.Boot), message)
		for action := ended.Next(); action != nil; action = ended.Next() {
			if answer, ok := action.(epoch.Send); ok {
				n.do(Post{answer.To, Message{Epoch: &answer.Message}})
			}
		}
	case n.Had(message.ID) && (message.Vote != nil || message.WantState):
		isOutdated := n.Had(epoch.ID{Group: message.ID.Group, Epoch: message.ID.Epoch + 1})
		n.do(Post{from, Message{Epoch: &epoch.Message{ID: message.ID, Outdated: isOutdated}}})
	case message.WantState:
		n.do(After{fetchAfter, func() { n.fetch(from, message.ID) }})
	}
}

// fetch joins an epoch whose announcement this node has missed, if only to say that its ranks are gone.
func (n *Node) fetch(from wire.Node, id epoch.ID) {
	if n.Had(id) {
		return
	}
	n.do(&Call{To: from, Question: Question{ID: id, Fetch: true}, Within: n.DeadAfter, Then: func(answer *Answer) {
		if answer.Layout != nil {
			n.Install(answer.Layout)
		}
	}})
}

// hold puts an answer off until release is called, or a limit has passed.
func (n *Node) hold(limit time.Duration, answer func()) (release func()) {
	release = func() {
		if answer != nil {
			answer()
			answer = nil
		}
	}
	n.do(After{limit, release})
	return release
}

// waitGroup is sync.WaitGroup for events.
type waitGroup struct {
	pending int
	then    func()
}

// whenDone calls then once all that is added to the group is done, and never within the present event.
func (n *Node) whenDone(then func()) *waitGroup {
	w := &waitGroup{1, then}
	n.do(deferred(w.done))
	return w
}

func (w *waitGroup) add() { w.pending++ }

func (w *waitGroup) done() {
	w.pending--
	if w.pending == 0 {
		w.then()
	}
}
