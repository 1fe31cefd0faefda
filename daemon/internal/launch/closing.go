package launch

import (
	"time"

	"github.com/ringd/ringd/daemon/internal/journal"
	"github.com/ringd/ringd/internal/wire"
)

// A node closes a job's recorder when the job's last rank or wrapper there has left. What it knows then goes to the reporter.
// A reporter that closes leaves its work to a node that is still open, so the last one writes the summary.

// closeWithin bounds each question of a node that is closing, since its last task waits for that.
const closeWithin = 500 * time.Millisecond

// Bequest is what one node leaves to another: its last Vitals, or a copy of the Journal, with which the reporter's work may go.
type Bequest struct {
	Job       string           `msgpack:"job"`
	Vitals    *wire.Vitals     `msgpack:"vitals"`
	Journal   *journal.Journal `msgpack:"journal"`
	MakesHeir bool             `msgpack:"makes_heir"`
	// Notes are those that wait for other ranks'.
	Notes []wire.Note `msgpack:"notes"`
}

// Emptied hears that no rank and no wrapper is left on the node.
func (n *Node) Emptied() {
	for _, r := range n.recorders {
		r.close()
	}
}

// IsClosing reports whether the node has yet to pass on, or to say, what it knows of a job that has left it.
func (n *Node) IsClosing() bool { return n.closing > 0 }

func (r *recorder) close() {
	if r == nil || r.isClosing {
		return
	}
	n := r.node
	r.isClosing = true
	n.closing++
	// Without a wrapper, nothing tells whether the program has put up with a fault. With --spares, the plan does.
	if l := r.launch; l != nil && l.fault != nil && n.restarter == nil && (r.exits == 0 || r.failures > 0) {
		r.faulted(l.fault, true)
	}
	if r.endProfile != nil {
		r.endProfile()
	}
	switch {
	case r.isReporter():
		r.poll(closeWithin, func(open []wire.Node) {
			if len(open) > 0 && n.restarter == nil { // under --spares, all close at once
				r.bequeath(open)
			} else {
				r.conclude()
			}
		})
	case r.base() == nil || len(r.base().OthersAlive()) == 0 || (r.path == "" && len(r.unsent.Events)+len(r.unsent.Notes) == 0):
		r.finish()
	default:
		r.part()
	}
}

// part sends the last vitals to the reporter. If that has just left its work to another node, they wait for that node's poll.
func (r *recorder) part() {
	n, base := r.node, r.base()
	to := base.Layout.Nodes[base.OthersAlive()[0]]
	if fault := r.launch.fault; r.polledBy.Boot != 0 && (fault == nil || fault.Cause != wire.NodeLost) {
		to = r.polledBy
	}
	r.parting = r.take(1)
	n.do(&Call{To: to, Question: Question{Bequest: &Bequest{Job: r.journal.Job, Vitals: r.parting}}, Within: closeWithin, Then: func(answer *Answer) {
		if answer.Applied || n.restarter != nil {
			r.finish()
		} else {
			n.do(After{closeWithin, r.finish})
		}
	}})
}

// bequeath asks some nodes in turn to become the reporter. If all have closed meanwhile, it fetches their last vitals.
func (r *recorder) bequeath(open []wire.Node) {
	if len(open) == 0 {
		r.poll(closeWithin, func([]wire.Node) { r.conclude() })
		return
	}
	bequest := &Bequest{Job: r.journal.Job, Journal: r.journal.Clone(), MakesHeir: true}
	if r.health != nil {
		bequest.Notes = r.health.Unjudged()
	}
	r.node.do(&Call{To: open[0], Question: Question{Bequest: bequest}, Within: closeWithin, Then: func(answer *Answer) {
		if answer.Applied {
			r.finish()
		} else {
			r.bequeath(open[1:])
		}
	}})
}

func (r *recorder) conclude() {
	if r.health != nil {
		for _, finding := range r.health.Findings(true) {
			r.add(finding)
		}
	}
	lines := r.write(r.lastState()).Summary()
	if lines != nil && r.path != "" {
		lines = append(lines, "the report is "+r.path)
	}
	if lines != nil {
		r.node.do(Summarize{lines})
	}
	r.finish()
}

func (r *recorder) lastState() journal.State {
	isKnown := r.base() != nil || r.isOnlyNode
	if restarter := r.node.restarter; restarter != nil {
		isKnown = restarter.machine != nil && restarter.machine.Plan().End != nil
	}
	if isKnown {
		return journal.Finished
	}
	return journal.Ended
}

func (r *recorder) finish() {
	if r.isFinished {
		return
	}
	r.isFinished = true
	r.node.closing--
	if r.node.recorders[r.journal.Job] == r {
		delete(r.node.recorders, r.journal.Job)
	}
}

// inherit reports whether this node will still report on the vitals, or has become the reporter.
func (n *Node) inherit(bequest *Bequest) bool {
	r := n.recorders[bequest.Job]
	if r == nil {
		return false
	}
	if bequest.Vitals != nil {
		if !r.isReporter() || (r.isClosing && !r.isPolling) {
			return false
		}
		r.hear(bequest.Vitals)
		return true
	}
	if bequest.Journal != nil {
		r.journal.Adopt(bequest.Journal)
		r.hasFigures = true
	}
	if base := r.base(); bequest.MakesHeir && !r.isClosing && base != nil {
		r.healthOf(base.Layout).Hear(bequest.Notes)
		r.isHeir, r.pollAt = true, 0
		return true
	}
	return false
}
