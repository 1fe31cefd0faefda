package server

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/wire"
	"github.com/ringd/ringd/ring"
)

const (
	// newsWithin is how long a closed socket waits for the news that would explain it.
	newsWithin = 150 * time.Millisecond
	// gatherFor lets the other ranks reach a call, so that a mismatch can name the odd ones.
	gatherFor     = 100 * time.Millisecond
	explainWithin = 400 * time.Millisecond
)

func (e *epoch) raise(fault wire.Fault) { e.merge(state{Faults: wire.Faults{fault}}) }

// raiseFor takes a fault from a local rank.
func (e *epoch) raiseFor(m *member, fault wire.Fault) {
	fault.Latent = false
	fault.Ranks = fault.Ranks[:min(len(fault.Ranks), len(e.layout.Members))]
	if fault.Cause == wire.Mismatch || fault.Cause == wire.Timeout {
		e.explain(fault, e.layout.Members[m.rank].ID)
	} else {
		e.raise(fault)
	}
}

// explain asks all nodes what their ranks are doing before it raises a fault, so as to name those involved.
func (e *epoch) explain(fault wire.Fault, witness int) {
	if e.explaining || !e.state.Faults.Adds(&fault) {
		return
	}
	e.explaining = true
	e.chore(func() {
		if fault.Cause == wire.Mismatch {
			time.Sleep(gatherFor)
		}
		survey := diagnose.New(e.survey(explainWithin))
		if mismatch := survey.Mismatch(); mismatch != nil {
			mismatch.From = min(mismatch.From, fault.From)
			fault = *mismatch
		} else if fault.Cause == wire.Timeout {
			nameTheMissing(&fault, survey.Waits(), witness)
		}
		e.locked(func() {
			e.explaining = false
			e.raise(fault)
		})
	})
}

func nameTheMissing(fault *wire.Fault, waits []diagnose.Wait, witness int) {
	if index := slices.IndexFunc(waits, func(w diagnose.Wait) bool { return slices.Contains(w.Waiting, witness) }); index >= 0 {
		wait := waits[index]
		fault.Message += ", waiting for " + wait.Reason
		fault.Ranks, fault.Host = wait.Missing, wait.Host
	}
}

// broken hears from the data path. A closed socket is rarely the first cause, so it looks for an earlier one.
func (e *epoch) broken(node int, seq uint64, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	host, peer := e.local.Host, e.layout.Nodes[node]
	switch {
	case e.ctx.Err() != nil:
	case errors.Is(err, shm.ErrScribbled):
		e.raise(wire.Fault{Cause: wire.Corrupt, Host: host, Message: fmt.Sprintf("on %s, %v", host, err)})
	case errors.Is(err, ring.ErrUnexpectedFrame):
		// A number from shared memory may be wrong, and no rank of this node can finish the call in any case.
		seq = min(seq, e.window.Ranks[0].Finished.Load()+shm.Cells)
		e.explain(wire.Fault{Cause: wire.Mismatch, Host: peer.Host, From: seq,
			Message: fmt.Sprintf("call #%d mismatch between %s and %s: %v", seq+1, host, peer.Host, err)}, -1)
	case seq < e.state.Faults.Limit():
		go e.investigate(node, seq, err)
	}
}

func (e *epoch) investigate(node int, seq uint64, cause error) {
	peer, start := e.layout.Nodes[node], time.Now()
	ctx, cancel := context.WithTimeout(e.ctx, e.settings.DeadAfter+time.Second)
	defer cancel()
	verdict := e.mesh.Probe(ctx, peer)
	if verdict == liveness.Alive {
		// A daemon that is being killed may still accept for an instant, so it has to answer as well.
		var theirs state
		if e.call(ctx, peer, question{ID: e.id(), Exchange: &state{}}, &theirs) == nil {
			e.locked(func() { e.merge(theirs) })
		} else {
			verdict = e.mesh.Probe(ctx, peer)
		}
	}
	if verdict != liveness.Alive {
		time.Sleep(newsWithin - time.Since(start))
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case seq >= e.state.Faults.Limit():
	case verdict == liveness.Alive:
		e.raise(e.linkFault(node, cause.Error()))
	default:
		e.giveUp(node, verdict)
	}
}

func (e *epoch) linkFault(node int, how string) wire.Fault {
	return wire.Fault{Cause: wire.LinkBroken, Message: fmt.Sprintf("the link between %s and %s broke (%s); both daemons are alive",
		e.layout.Nodes[min(node, e.node)].Host, e.layout.Nodes[max(node, e.node)].Host, how)}
}

func (e *epoch) giveUp(node int, verdict liveness.State) {
	fault := wire.Fault{Cause: wire.NodeLost, Host: e.layout.Nodes[node].Host}
	for _, rank := range e.topology.Ranks[node] {
		fault.Ranks = append(fault.Ranks, e.layout.Members[rank].ID)
	}
	fault.Message = fmt.Sprintf("the daemon on %s died, with %s", fault.Host, wire.RankList(fault.Ranks))
	if verdict != liveness.Gone {
		fault.Message = fmt.Sprintf("%s, with %s, has been silent for %v: it is frozen, down or cut off from %s",
			fault.Host, wire.RankList(fault.Ranks), e.settings.DeadAfter, e.local.Host)
	}
	e.merge(state{Faults: wire.Faults{fault}, Dead: []int{node}})
}

// neighbours are the nodes that this one watches and tells its news: those beside it in the ring, whoever is
// left; its relatives in a binary tree, which carry news everywhere in a logarithmic number of hops; and those
// opposite, so that every node of a rack that vanishes is watched from outside it.
func (e *epoch) neighbours() []int {
	count := len(e.layout.Nodes)
	nodes := []int{(e.node - 1) / 2, 2*e.node + 1, 2*e.node + 2, (e.node + count/2) % count, (e.node + count - count/2) % count}
	for _, direction := range []int{1, count - 1} {
		next := (e.node + direction) % count
		for next != e.node && e.gone(next) {
			next = (next + direction) % count
		}
		nodes = append(nodes, next)
	}
	slices.Sort(nodes)
	return slices.DeleteFunc(slices.Compact(nodes), func(node int) bool { return node >= count || node == e.node || e.gone(node) })
}

func (e *epoch) rewatch() {
	wanted := e.neighbours()
	if e.recovering {
		wanted = append(wanted, e.machine.Watch()...)
	}
	keep := map[int]bool{}
	for _, node := range wanted {
		if keep[node] = !e.gone(node); keep[node] && e.watches[node] == nil {
			e.watches[node] = e.mesh.Watch(e.layout.Nodes[node], func(verdict liveness.State) { e.judge(node, verdict) })
		}
	}
	for node, stop := range e.watches {
		if !keep[node] {
			stop()
			delete(e.watches, node)
		}
	}
}

func (e *epoch) judge(node int, verdict liveness.State) {
	if verdict == liveness.Gone {
		time.Sleep(newsWithin)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case e.ctx.Err() != nil || e.gone(node):
	case verdict == liveness.Alive:
		e.machine.Trust(node)
		e.send(node, message{State: &e.state})
	case verdict == liveness.Blocked:
		e.machine.Suspect(node)
		e.raise(e.linkFault(node, "TCP is silent, though gossip gets through"))
		e.reviewRecovery()
	case verdict == liveness.Gone && len(e.state.Faults) > 0:
		// As a job ends, a daemon may exit before word of that gets here. If a call needs it, its link will say so.
		e.merge(state{Dead: []int{node}})
	default:
		e.giveUp(node, verdict)
	}
}
