package launch

import (
	"slices"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

// latecomer finds out that restarted ranks of an elastic job have nobody left to join. They can enter a running
// group, or form a new one with all ranks. So they are too late if no group answers and some rank has ended for good.
type latecomer struct {
	// heardAt is when a running group last answered.
	heardAt time.Duration
	// asked counts the nodes that have been asked for such a rank, and askAt is when the next one is due.
	asked int
	askAt time.Duration
}

func (f *formation) tickLatecomer() {
	n := f.node
	if f.join.MinRanks == 0 || len(f.waiting) == 0 || f.isNewcomer() {
		return
	}
	if !f.join.OneNode && n.now-max(f.began, f.heardAt) < n.DeadAfter {
		return
	}
	if n.finished != "" {
		f.endJob(n.finished)
		return
	}
	last := n.past.whole(f.launch.Name)
	if last == nil || !n.hasPort() || n.now < f.askAt {
		return
	}
	nodes := last.Layout.Nodes
	node, heardAt := nodes[f.asked%len(nodes)], f.heardAt
	f.asked, f.askAt = f.asked+1, n.now+HoldFor
	n.do(&Call{To: node, Question: Question{Finished: true}, Within: HoldFor, Then: func(answer *Answer) {
		// A daemon that was killed has a successor by now, if its ranks were restarted.
		isSuccessor := func(other wire.Node) bool { return other.Host == node.Host && other.Boot != node.Boot }
		switch {
		case f.ended || f.heardAt != heardAt:
		case answer.Finished != "":
			f.endJob(wire.Printable(answer.Finished))
		case answer.IsGone && !isSuccessor(n.Daemon.Self()) && !slices.ContainsFunc(n.Daemon.Network().Others(), isSuccessor):
			f.endJob("the daemon on " + node.Host + " has exited")
		}
	}})
}

// endJob tells the wrappers first, so that they stop restarting the ranks that it turns away. One that hears late restarts once more.
func (f *formation) endJob(because string) {
	f.node.do(Over{f.launch.Name})
	f.fail("the job has ended, so there is no group to join: " + because)
}
