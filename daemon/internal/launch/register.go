package launch

import (
	"math/rand/v2"
	"time"

	"github.com/ringd/ringd/daemon/internal/roster"
	"github.com/ringd/ringd/internal/wire"
)

// retryAfter keeps a registration that nobody holds from being repeated at once.
const retryAfter = 20 * time.Millisecond

// register tells the leader of this node's waiting ranks. Each answer leads to the next registration, until the formation ends.
func (f *formation) register() {
	var err error
	if !f.ended {
		err = f.openPort() // first, since the registration counts the rails that this finds
	}
	if err != nil {
		f.fail(err.Error())
		f.end()
	}
	f.reviewClaim()
	if f.ended {
		return
	}
	n, sent := f.node, new(f.registration())
	f.asking = &Call{To: f.knownLeader(), Key: f.launch.claimKey(), Question: Question{Register: sent}, Within: HoldFor + n.DeadAfter}
	f.asking.Then = func(answer *Answer) {
		isOutdated := f.ended || f.version != sent.Version
		f.absorb(sent, answer, isOutdated)
		if !isOutdated && (answer.Err != nil || answer.NotLeader) {
			n.do(After{retryAfter, f.register})
		} else {
			n.do(deferred(f.register)) // an epoch that the answer has brought must be open by then
		}
	}
	n.do(f.asking)
}

func (f *formation) interrupt() {
	if f.asking != nil {
		f.node.do(Cancel{f.asking})
	}
}

// reviewClaim makes the daemon of rank 0 the leader of a job that is forming.
func (f *formation) reviewClaim() {
	if f.isNewcomer() {
		f.hasClaimed = false // the running group holds the claim
		return
	}
	isFirst := !f.ended && f.join.Subgroup == nil && (f.waiting[0] != nil || (f.hasClaimed && f.failure != ""))
	leads, successor := isFirst && f.node.hasPort(), f.launch.formations[f.name]
	if leads || (f.hasClaimed && (successor == nil || successor == f)) {
		f.node.do(Claim{Key: f.launch.claimKey(), Leads: leads})
	}
	f.hasClaimed = leads
}

func (f *formation) openPort() error {
	if f.isNewcomer() || f.join.OneNode {
		return nil
	}
	nodes := len(f.join.Hosts)
	if nodes == 0 && f.join.LocalSize > 0 {
		nodes = f.join.Size / f.join.LocalSize
	}
	return f.node.Daemon.OpenPort(nodes)
}

// knownLeader returns the zero Node if gossip has to find the leader.
func (f *formation) knownLeader() wire.Node {
	switch {
	case f.join.Subgroup != nil:
		return f.join.Subgroup.Leader
	case f.isNewcomer() || f.join.OneNode:
		return f.node.Daemon.Self()
	}
	return wire.Node{}
}

func (f *formation) absorb(sent *roster.Registration, result *Answer, isOutdated bool) {
	f.node.metWrongSecret = f.node.metWrongSecret || result.SecretsDiffer
	if result.Layout != nil {
		f.attempt = rand.Uint64()
		f.node.Install(result.Layout)
	}
	if result.Applied {
		f.heardAt = f.node.now
	}
	if result.Progress != nil || result.Applied || result.Failure != "" {
		for _, seat := range f.waiting {
			f.node.reply(seat, wire.Reply{Led: true})
		}
		f.progress, f.applied = result.Progress, result.Applied
	}
	switch {
	case result.Failure != "":
		f.fail(wire.Printable(result.Failure), result.Odd...)
		f.end()
	case len(f.waiting) == 0 && (f.failure == "" || (result.Err == nil && !result.NotLeader && sent.Failure != "")):
		// The leader forgets a node that stops asking.
		f.end()
	case result.Err != nil && !isOutdated:
		f.progress, f.applied, f.trouble = nil, false, result.Err.Error()
	}
	if len(f.waiting) == f.join.Size {
		f.review()
	}
}
