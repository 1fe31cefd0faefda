package server

import (
	"context"
	"errors"
	"hash/fnv"
	"math/rand/v2"
	"time"

	"github.com/ringd/ringd/daemon/internal/mesh"
	"github.com/ringd/ringd/daemon/internal/roster"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// pollFor is how long a leader holds a registration before it answers with its progress.
	pollFor    = time.Second
	retryAfter = 20 * time.Millisecond
)

// claim is what a job's leader gossips.
func (n groupName) claim() uint64 {
	hash := fnv.New64a()
	hash.Write([]byte(n.job))
	return hash.Sum64()
}

// register keeps the leader told of this node's waiting ranks, until they have all had an outcome.
func (f *formation) register() {
	claimed := false
	for {
		f.mu.Lock()
		claimed = f.claimIfFirst(claimed)
		if f.ended {
			f.mu.Unlock()
			return
		}
		ctx, cancel := context.WithCancel(context.Background())
		f.interrupt = cancel
		err := f.prepareNetwork() // the registration counts the rails that this finds
		registration, leader := f.registration(), f.knownLeader()
		if err != nil {
			f.fail(f.cannot("open its port", err))
			f.end()
		}
		network := f.mesh
		f.mu.Unlock()

		var result outcome
		if err == nil {
			err = f.ask(ctx, network, leader, &registration, &result)
		}
		if ctx.Err() == nil && (err != nil || result.NotLeader) {
			time.Sleep(retryAfter)
		}
		interrupted := ctx.Err() != nil
		cancel()
		f.locked(func() { f.absorb(&registration, &result, err, interrupted) })
	}
}

// claimIfFirst makes the daemon of rank 0 the leader of a job that is forming. It returns whether the claim stands.
func (f *formation) claimIfFirst(claimed bool) bool {
	if f.runningElastic(f.name) != nil {
		return false // the claim is the epoch's now
	}
	first := !f.ended && f.join.Subgroup == nil && (f.waiting[0] != nil || (claimed && f.failure != ""))
	if first && f.prepareNetwork() == nil && f.mesh != nil {
		f.mesh.Claim(f.name.claim(), false)
		return true
	}
	if successor := f.formations[f.name]; claimed && (successor == nil || successor == f) {
		f.mesh.Unclaim(f.name.claim())
	}
	return false
}

func (f *formation) prepareNetwork() error {
	if f.runningElastic(f.name) != nil || f.join.OneNode {
		return nil
	}
	nodes := len(f.join.Hosts)
	if nodes == 0 && f.join.LocalSize > 0 {
		nodes = f.join.Size / f.join.LocalSize
	}
	return f.openMesh(nodes)
}

// knownLeader returns the zero Node where gossip has to say.
func (f *formation) knownLeader() wire.Node {
	switch {
	case f.join.Subgroup != nil:
		return f.join.Subgroup.Leader
	case f.runningElastic(f.name) != nil || f.join.OneNode:
		return f.self()
	}
	return wire.Node{}
}

func (f *formation) ask(ctx context.Context, network *mesh.Mesh, leader wire.Node, registration *roster.Registration, result *outcome) error {
	if leader.Boot == 0 {
		findCtx, cancel := context.WithTimeout(ctx, pollFor)
		defer cancel()
		var err error
		if leader, err = network.Find(findCtx, f.name.claim()); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, pollFor+f.settings.DeadAfter)
	defer cancel()
	return f.call(ctx, leader, question{Register: registration}, result)
}

func (f *formation) absorb(sent *roster.Registration, result *outcome, err error, interrupted bool) {
	if result.Layout != nil {
		f.attempt = rand.Uint64()
		f.install(result.Layout)
	}
	f.secretsDiffer = f.secretsDiffer || result.Divided
	if result.Applied {
		f.heardAt = f.now
	}
	if result.Progress != nil || result.Applied || result.Failure != "" {
		for _, c := range f.waiting {
			c.push(wire.Reply{Led: true})
		}
		f.progress, f.applied = result.Progress, result.Applied
	}
	switch {
	case result.Failure != "":
		f.fail(wire.Printable(result.Failure), result.Odd...)
		f.end()
	case len(f.waiting) == 0 && (f.failure == "" || (err == nil && !result.NotLeader && sent.Failure != "")):
		// The leader forgets a node that stops asking.
		f.end()
	case err != nil && !interrupted && !errors.Is(err, context.Canceled):
		f.progress, f.applied, f.trouble = nil, false, err.Error()
	}
	if len(f.waiting) == f.join.Size {
		f.review()
	}
}
