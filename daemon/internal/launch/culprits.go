package launch

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/wire"
)

const (
	behindSurveyWithin = 400 * time.Millisecond
	inquireWithin      = 250 * time.Millisecond
	behindWithin       = behindSurveyWithin + inquireWithin + 150*time.Millisecond
	// shareFor is how long after its start a survey serves further questions.
	shareFor = 100 * time.Millisecond
	// mostStacks is how many culprits are asked where they are.
	mostStacks = 64
)

// Behind asks what holds some ranks of a launch up.
type Behind struct {
	Launch string `msgpack:"launch"`
	Ranks  []int  `msgpack:"ranks"`
}

// Inquiry asks a node where one of its ranks is. Group matters only beside a Call.
type Inquiry struct {
	Launch string `msgpack:"launch"`
	Rank   int    `msgpack:"rank"`
	Group  uint64 `msgpack:"group"`
	Call   uint64 `msgpack:"call"`
}

// diagnose leaves the survey to the launch's first node, because most groups ask at the same moment when a job hangs.
// If that node does not answer, the diagnosis is empty.
func (l *Launch) diagnose(ranks []int, then func(*wire.Diagnosis)) {
	first := l.node.Daemon.Self()
	if base := l.widest(); base != nil && len(base.Lower()) > 0 {
		first = base.Layout.Nodes[base.Lower()[0]]
	}
	l.node.do(&Call{To: first, Question: Question{Behind: &Behind{l.Name, ranks}}, Within: behindWithin,
		Then: func(answer *Answer) { then(&answer.Diagnosis) }})
}

// sharedSurvey serves all who ask about a launch at about the same time. They wait until there is a job.
type sharedSurvey struct {
	job     *diagnose.Job
	waiting []func()
}

func (l *Launch) answerBehind(ranks []int, reply func(*Answer)) {
	shared, deadline := cmp.Or(l.recent, new(sharedSurvey)), l.node.Clock()+behindWithin
	answer := func() {
		// Following the waits of a large job for each of its groups could hold the daemon up until it is given up for frozen.
		if l.node.Clock() > deadline {
			reply(new(Answer))
			return
		}
		l.locate(shared.job, shared.job.Behind(ranks), func(found wire.Diagnosis) { reply(&Answer{Diagnosis: found}) })
	}
	if shared.job != nil {
		answer()
		return
	}
	shared.waiting = append(shared.waiting, answer)
	if l.recent == nil {
		l.recent = shared
		l.node.do(After{shareFor, func() { l.recent = nil }})
		l.survey(behindSurveyWithin, false, func(job *diagnose.Job) {
			shared.job = job
			for _, answer := range shared.waiting {
				answer()
			}
		})
	}
}

// locate adds the culprits' stacks. Those whose state is rarest come first, since they are the odd ones.
func (l *Launch) locate(job *diagnose.Job, found wire.Diagnosis, then func(wire.Diagnosis)) {
	found.Launch = l.Name
	alike, culprits := map[string]int{}, make([]*wire.Culprit, len(found.Culprits))
	for i := range found.Culprits {
		culprits[i] = &found.Culprits[i]
		alike[culprits[i].State]++
	}
	slices.SortStableFunc(culprits, func(a, b *wire.Culprit) int { return alike[a.State] - alike[b.State] })
	asking := l.node.whenDone(func() { then(found) })
	for _, culprit := range culprits[:min(len(culprits), mostStacks)] {
		if node, ok := job.Nodes[culprit.Rank]; ok {
			l.node.inquire(asking, node, Question{Inquiry: &Inquiry{Launch: l.Name, Rank: culprit.Rank}}, func(a *Answer) { culprit.Where = a.Where })
		}
	}
}

func (g *Group) inquire(a epoch.Inquire) {
	n, answers := g.launch.node, make([]wire.Whereabouts, len(a.Ranks))
	asking := n.whenDone(func() {
		a.Then(answers)
		g.follow()
	})
	for i, id := range a.Ranks {
		if rank := slices.Index(g.Layout.IDs(), id); rank >= 0 {
			question := Question{ID: g.Machine.ID(), Inquiry: &Inquiry{g.Layout.Job, id, g.Layout.Group, a.Call}}
			n.inquire(asking, g.Layout.NodeOf(rank), question, func(answer *Answer) {
				answers[i] = answer.Where
				// A rank that has its own daemon's fault has moved on, and that fault is the one that knows where it was.
				g.Tell(func(m *epoch.Machine) { m.Hear(g.Layout.Members[rank].Node, &epoch.Message{State: &answer.State}) })
			})
		}
	}
}

// inquire passes an empty answer on if the rank gives none in time.
func (n *Node) inquire(asking *waitGroup, node wire.Node, question Question, then func(*Answer)) {
	asking.add()
	n.do(&Call{To: node, Question: question, Within: inquireWithin, Then: func(answer *Answer) {
		answer.Where.Clean()
		then(answer)
		asking.done()
	}})
}

func (n *Node) answerInquiry(asked *Inquiry, reply func(*Answer)) {
	for _, seat := range n.seats {
		g := seat.Group
		if g == nil || g.Layout.Job != asked.Launch || seat.id != asked.Rank || (asked.Call > 0 && g.Layout.Group != asked.Group) {
			continue
		}
		if n.Daemon.Progress(g, seat.Local).Stopped {
			break
		}
		id := rand.Uint64()
		n.inquiries[id] = reply
		n.reply(seat, wire.Reply{Inquiry: &wire.Inquiry{ID: id, Call: asked.Call}})
		n.do(After{inquireWithin, func() { n.Located(wire.Whereabouts{ID: id}) }})
		return
	}
	reply(new(Answer))
}

// Located takes a rank's answer to an inquiry.
func (n *Node) Located(where wire.Whereabouts) {
	if reply := n.inquiries[where.ID]; reply != nil {
		delete(n.inquiries, where.ID)
		where.Clean()
		reply(&Answer{Where: where})
	}
}
