package launch

import (
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/daemon/internal/journal"
	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/wire"
)

// A job's reporter is its first node that lives. It polls all nodes, logs the findings and writes the report. The next node keeps a copy
// of its journal, for whoever takes its place.

const (
	firstPollAfter, pollEvery, pollEveryPerNode = time.Second, 2 * time.Second, 10 * time.Millisecond
	// The report is written, and the journal copied, after a hundredth of the job's time, within these bounds.
	leastWritePause, mostWritePause = 4 * time.Second, time.Minute
	// idleDeadAfters is the shortest pause that counts as a hang, in multiples of --dead-after.
	idleDeadAfters = 6
	// A straggler and its peer are each asked profileSamples times where they are, with a mean pause between.
	profileSamples, profilePause = 60, 50 * time.Millisecond
)

// Poll asks the nodes for their vitals.
type Poll struct {
	Job      string    `msgpack:"job"`
	Reporter wire.Node `msgpack:"reporter"`
	// Revision is that of the reporter's journal. A node that has a newer one sends it.
	Revision uint64 `msgpack:"revision"`
	// Findings lets any node show them.
	Findings []wire.Event `msgpack:"findings"`
}

// PollAnswer is one node's.
type PollAnswer struct {
	Vitals  *wire.Vitals     `msgpack:"vitals"`
	Journal *journal.Journal `msgpack:"journal"`
}

// reporter is the part of a recorder that works only on that node, apart from knowing which it is.
type reporter struct {
	// polledBy is the reporter that has last asked. isHeir says that one has left its work to this node.
	polledBy          wire.Node
	isHeir, isPolling bool
	pollAt, writeAt   time.Duration
	health            *diagnose.Health
	// hasFigures says that this node has been the reporter while the job ran, or has its copy. hasParted is by host.
	hasFigures bool
	hasParted  map[string]bool
	// endProfile is set while a straggler's stacks are being sampled, and names it at once.
	endProfile func()
}

// base is the epoch whose nodes are polled, or nil.
func (r *recorder) base() *epoch.Machine {
	if r.launch == nil {
		return nil
	}
	return r.launch.widest()
}

func (r *recorder) isReporter() bool {
	if restarter := r.node.restarter; restarter != nil && restarter.machine != nil {
		m := restarter.machine
		if first := m.Plan().Places[0].Node; !m.Plan().Nodes[first].Absent {
			return first == m.Node && !m.CutOff() && restarter.cutOffIn != m.Plan()
		}
		return m.Speaks()
	}
	if base := r.base(); base != nil {
		alive := base.OthersAlive()
		return r.isHeir || len(alive) == 0 || alive[0] > base.Topology.Self
	}
	return r.hasRankZero
}

func (r *recorder) tickReporter() {
	if r.isPolling || r.isClosing || r.node.now < r.pollAt {
		return
	}
	r.pollAt = r.node.now + pollEvery
	if r.isReporter() {
		r.poll(statusWithin, func([]wire.Node) { r.publish() })
	}
}

// poll calls then with the other nodes that are still open.
func (r *recorder) poll(within time.Duration, then func(open []wire.Node)) {
	n, base := r.node, r.base()
	if base == nil || (n.restarter != nil && r.launch != n.restarter.launch() && !r.isClosing) {
		r.hear(r.take(1))
		then(nil)
		return
	}
	r.isPolling = true
	order := SurveyOrder{Nodes: base.OthersAlive(), Within: within, Poll: &Poll{r.journal.Job, n.Daemon.Self(), r.journal.Revision, r.journal.Findings()}}
	own := r.take(len(base.Layout.Nodes))
	n.survey(base, order, func(parts []Part) {
		r.isPolling = false
		r.pollAt += pollEveryPerNode * time.Duration(len(base.Layout.Nodes))
		nodes, open := []*wire.Vitals{own}, []wire.Node(nil)
		for _, part := range parts {
			if part.Journal != nil {
				r.journal.Adopt(part.Journal)
			}
			if part.Vitals == nil || part.Node < 0 || part.Node >= len(base.Layout.Nodes) {
				continue
			}
			nodes = append(nodes, part.Vitals)
			if part.Vitals.IsOpen {
				open = append(open, base.Layout.Nodes[part.Node])
			}
		}
		r.journal.Revision++
		r.hasFigures = r.hasFigures || len(nodes) > 1
		for _, node := range nodes {
			r.hear(node)
		}
		if base == r.base() {
			r.judge(nodes, len(nodes) > len(order.Nodes))
		}
		then(open)
	})
}

// answerPoll says nothing on the reporter itself, which has taken its own vitals.
func (n *Node) answerPoll(poll *Poll, nodes int) (answer PollAnswer) {
	r := n.recorders[poll.Job]
	if r == nil || poll.Reporter.Boot == n.Daemon.Self().Boot {
		return answer
	}
	r.polledBy = poll.Reporter
	for _, finding := range poll.Findings {
		r.journal.Add(finding)
	}
	if r.journal.Revision > poll.Revision {
		answer.Journal = r.journal.Clone()
	}
	if answer.Vitals = r.parting; r.parting != nil {
		r.finish()
	} else {
		answer.Vitals = r.take(nodes)
	}
	return answer
}

// hear takes a node's vitals, whether they were asked for or not.
func (r *recorder) hear(node *wire.Vitals) {
	// A node's last ones may come both ways.
	if r.hasParted[node.Host] && !node.IsOpen {
		return
	}
	r.hasParted[node.Host] = !node.IsOpen
	for _, life := range node.Lives {
		r.journal.Live(life)
	}
	for _, event := range node.Events {
		r.add(event)
	}
	base := r.base()
	if base == nil || node.Launch != r.launch.Name {
		return
	}
	r.healthOf(base.Layout).Hear(node.Notes)
	if r.path != "" {
		r.journal.Count(node, base.Layout.Size, base.Layout.Members[0].ID, r.node.WallClock())
	}
}

func (r *recorder) healthOf(layout *wire.Layout) *diagnose.Health {
	if r.health == nil {
		r.health = diagnose.NewHealth()
	}
	r.health.Place(layout)
	return r.health
}

// add logs a finding that is new.
func (r *recorder) add(event wire.Event) {
	if event.At == 0 {
		event.At, event.Generation = r.node.WallClock(), r.life.Generation
	}
	if !r.journal.Add(event) {
		return
	}
	r.writeAt = 0
	if event.Kind.IsFinding() {
		r.pollAt = 0 // so that all nodes can show it
		r.node.do(Warn{wire.Printable(event.Message)})
	}
}

// judge takes a round, which isWhole if every node has answered.
func (r *recorder) judge(nodes []*wire.Vitals, isWhole bool) {
	l, health := r.launch, r.healthOf(r.base().Layout)
	for _, finding := range health.Findings(false) {
		r.add(finding)
	}
	if r.isClosing || len(l.groups) == 0 {
		return
	}
	var ranks []wire.RankVitals
	for _, node := range nodes {
		ranks = append(ranks, node.Ranks...)
	}
	if r.endProfile == nil {
		if suspect := health.Straggler(ranks); suspect != nil {
			r.profile(health, suspect)
		}
	}
	if isWhole && health.IsIdle(nodes, idleDeadAfters*r.node.DeadAfter) {
		l.survey(statusWithin, false, func(job *diagnose.Job) {
			l.locate(job, job.Behind(slices.Sorted(maps.Keys(job.Nodes))), func(found wire.Diagnosis) { r.add(health.IdleFinding(&found)) })
		})
	}
}

// profile names a straggler once it has seen where that spends its time.
func (r *recorder) profile(health *diagnose.Health, suspect *diagnose.Suspect) {
	n, name, layout := r.node, r.launch.Name, r.base().Layout
	samples, rounds := map[int][]wire.Whereabouts{}, 0
	r.endProfile = func() {
		r.endProfile, rounds = nil, profileSamples
		r.add(health.StragglerFinding(suspect, samples[suspect.Rank], samples[suspect.Peer]))
	}
	var sample func()
	sample = func() {
		rounds++
		if rounds == profileSamples {
			r.endProfile()
		}
		if rounds >= profileSamples {
			return
		}
		asking := n.whenDone(func() { n.do(After{rand.N(2 * profilePause), sample}) })
		for _, id := range []int{suspect.Rank, suspect.Peer} {
			if rank := slices.Index(layout.IDs(), id); rank >= 0 {
				n.inquire(asking, layout.NodeOf(rank), Question{Inquiry: &Inquiry{Launch: name, Rank: id}}, func(a *Answer) { samples[id] = append(samples[id], a.Where) })
			}
		}
	}
	sample()
}

// publish writes the report, and has the next node keep a copy of the journal, if that is due.
func (r *recorder) publish() {
	n := r.node
	if n.now < r.writeAt || r.isClosing || (r.path == "" && len(r.journal.Events) == 0) {
		return
	}
	r.writeAt = n.now + min(max((n.WallClock()-r.journal.Began)/100, leastWritePause), mostWritePause)
	copied := r.write(journal.Running)
	if base := r.base(); base != nil && len(base.OthersAlive()) > 0 {
		r.lend(base.Layout.Nodes[base.OthersAlive()[0]], copied)
	}
}

// write returns the copy of the journal that the report shows, if there is one. A node that is cut off takes all others for
// lost, so it blames none, and does not replace a report with its own few figures.
func (r *recorder) write(state journal.State) *journal.Journal {
	copied, base := r.journal.Clone(), r.base()
	isCutOff := r.node.restarter == nil && base != nil && 2*(len(base.OthersAlive())+1) < len(base.Layout.Nodes)
	for i := 0; isCutOff && i < len(copied.Events); i++ {
		copied.Events[i].Blamed = nil
	}
	if r.path != "" && (!isCutOff || r.hasFigures) {
		r.node.do(WriteReport{Path: r.path, Journal: copied, State: state})
	}
	return copied
}

func (r *recorder) lend(to wire.Node, copied *journal.Journal) {
	r.node.do(&Call{To: to, Question: Question{Bequest: &Bequest{Job: copied.Job, Journal: copied}}, Within: r.node.DeadAfter, Then: func(*Answer) {}})
}
