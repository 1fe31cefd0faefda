package puppet

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/internal/data/plan"
)

// randomCall draws a collective. Its sizes reach into every algorithm, and over several chunks.
func randomCall(random *rand.Rand, roots []int) Call {
	call := Call{Kind: plan.AllReduce + plan.Kind(random.IntN(int(plan.Scatter))), Integers: random.IntN(2) == 0,
		Op: []client.Op{client.Sum, client.Max, client.Avg}[random.IntN(3)], Root: roots[random.IntN(len(roots))],
		Count: random.IntN([]int{3, 1000, 1000, 20_000, 300_000}[random.IntN(5)]), Salt: random.Int(),
		Shared: random.IntN(4) == 0, Uneven: random.IntN(2) == 0}
	if random.IntN(3) == 0 {
		call.Kind, call.Async = plan.AllReduce, random.IntN(4)
	}
	if call.Kind >= plan.AllGather {
		call.Count /= len(roots)
	}
	return call
}

// Work makes the order's Count of random calls in an ordinary group, and stops at the first that fails.
func (p *Puppet) Work(order Order, report *Report) error {
	return p.obey(order, report, func(ctx context.Context, comm *client.Comm) (*client.Comm, error) {
		random, ranks := rand.New(rand.NewPCG(order.Seed, 0)), make([]int, comm.Size())
		for rank := range ranks {
			ranks[rank] = rank
		}
		for ; report.Wrong == "" && (order.Count == 0 || report.Steps < int64(order.Count)); report.Steps++ {
			call := randomCall(random, ranks)
			if random.IntN(8) == 0 {
				call.Kind, call.Exchange, call.Root = plan.Send, true, (comm.Rank()+call.Root)%comm.Size()
			}
			err := call.make(ctx, comm, p.id, report)
			if order.Trusting {
				report.Wrong = ""
			}
			if err != nil {
				return nil, err
			}
		}
		return nil, nil
	})
}

// Train takes steps in an elastic group until some rank has been told to Halt. A step makes the order's Call,
// or else a random one. Ranks whose digests are equal have seen the same outcome and contributors in every call.
func (p *Puppet) Train(order Order, report *Report) error {
	return p.obey(order, report, func(ctx context.Context, comm *client.Comm) (*client.Comm, error) {
		for report.Wrong == "" {
			if _, err := comm.Admit(ctx); err != nil {
				return nil, err
			}
			// A newcomer has zeros, so this gives it the others' state.
			state := p.state()
			own := slices.Clone(state)
			if err := client.AllReduce(ctx, comm, state, client.Max); err != nil {
				return nil, err
			}
			report.Steps, report.Digest = state[0], state[1]
			if own[0] > 0 && !slices.Equal(own[:2], state[:2]) {
				report.Wrong = fmt.Sprintf("this rank is at step %d with digest %x, another at %d with %x", own[0], own[1], state[0], state[1])
			}
			if state[2] != 0 {
				p.mu.Lock()
				p.halting = false
				p.mu.Unlock()
				break
			}
			if err := p.step(ctx, comm, order, report); err != nil {
				return nil, err
			}
			time.Sleep(order.Pause)
		}
		return nil, nil
	})
}

func (p *Puppet) state() []int64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	state := []int64{p.progress.Steps, p.progress.Digest, 0}
	if p.halting {
		state[2] = 1
	}
	return state
}

func (p *Puppet) step(ctx context.Context, comm *client.Comm, order Order, report *Report) error {
	voters, call := comm.Contributors(), order.Call
	call.Salt = int(report.Steps)
	if call.Kind == 0 {
		call = randomCall(rand.New(rand.NewPCG(order.Seed, uint64(report.Steps))), voters)
	}
	err := call.make(ctx, comm, p.id, report)
	if err != nil && !mayFail(call, err, comm) {
		return fmt.Errorf("%+v: %w", call, err)
	}
	hash := fnv.New64a()
	_, _ = fmt.Fprint(hash, report.Digest, voters, comm.Contributors(), err == nil) // a hash never fails
	p.mu.Lock()
	defer p.mu.Unlock()
	p.progress.Steps, p.progress.Digest = report.Steps+1, int64(hash.Sum64()>>1)
	if !slices.Equal(p.progress.Contributors, comm.Contributors()) {
		p.progress.Contributors, p.progress.At = comm.Contributors(), time.Now()
	}
	return nil
}

// mayFail reports whether an elastic group is allowed to fail this call after a loss.
func mayFail(call Call, err error, comm *client.Comm) bool {
	fault, ok := errors.AsType[*client.Fault](err)
	if !ok || !slices.Contains([]client.Cause{client.RankLost, client.NodeLost, client.LinkBroken}, fault.Cause) {
		return false
	}
	return call.Kind > plan.Broadcast || call.Kind == plan.Broadcast && !slices.Contains(comm.Members(), call.Root)
}

// Progress reports the newest step of Train.
func (p *Puppet) Progress(_ Order, report *Report) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	*report = p.progress
	return nil
}

// Halt makes Train return on all ranks.
func (p *Puppet) Halt(Order, *Report) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.halting = true
	return nil
}
