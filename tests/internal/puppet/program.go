package puppet

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/internal/data/plan"
)

// A program is a random list of collectives and messages in several groups. Each rank does its part of them in that
// order, and may start a send any time before. So no program can deadlock.

// Subgroups lists the members of a seed's groups. The first is the whole job.
func Subgroups(seed uint64, size int) [][]int {
	random, groups := rand.New(rand.NewPCG(seed, 1)), [][]int{make([]int, size)}
	for rank := range size {
		groups[0][rank] = rank
	}
	for range 4 {
		groups = append(groups, random.Perm(size)[:2+random.IntN(size-1)])
	}
	return groups
}

// SubgroupName is the Group of the orders that make them.
func SubgroupName(index int) string {
	if index == 0 {
		return ""
	}
	return fmt.Sprint("subgroup ", index)
}

// action is a collective, or a message from one member to the call's Root.
type action struct {
	group int
	call  Call
	from  int
	// sentAt is the action before which the sender starts.
	sentAt int
}

func drawProgram(seed uint64, groups [][]int, length int) []action {
	random, actions := rand.New(rand.NewPCG(seed, 2)), make([]action, length)
	for i := range actions {
		a := &actions[i]
		a.group = random.IntN(len(groups))
		a.call = randomCall(random, groups[0][:len(groups[a.group])])
		if random.IntN(2) == 0 {
			size := len(groups[a.group])
			a.call.Kind, a.call.Salt, a.from = plan.Send, i, (a.call.Root+1+random.IntN(size-1))%size
			a.sentAt = max(i-random.IntN(3)*random.IntN(20), 0)
		}
	}
	// No rank ends before all have done their part.
	return append(actions, action{call: Call{Kind: plan.Barrier}})
}

// Program runs the order's Count of actions, which its Seed draws, in the groups that its Groups draws. With a Hang it
// waits for Resume before that action, counted from 1.
func (p *Puppet) Program(order Order, report *Report) error {
	return p.obey(order, report, func(ctx context.Context, whole *client.Comm) (*client.Comm, error) {
		groups := Subgroups(order.Groups, whole.Size())
		actions, sends := drawProgram(order.Seed, groups, order.Count), map[int]client.Request{}
		for now, a := range actions {
			for later, b := range actions {
				if b.call.Kind == plan.Send && b.sentAt == now && groups[b.group][b.from] == p.id {
					data := repeat(pattern[int32](b.call.Salt, p.id), 0, b.call.Count)
					sends[later] = client.StartSend(ctx, p.group(SubgroupName(b.group)), data, b.call.Root, int64(b.call.Salt))
				}
			}
			if now+1 == order.Hang {
				<-p.resumed
			}
			err, members := sends[now].Wait(), groups[a.group]
			if a.call.Kind == plan.Send {
				members, a.call = members[a.call.Root:][:1], Call{Kind: plan.Receive, Integers: true, Count: a.call.Count, Root: a.from, Salt: a.call.Salt}
			}
			if slices.Contains(members, p.id) {
				err = a.call.make(ctx, p.group(SubgroupName(a.group)), p.id, report)
			}
			report.Steps++
			if err != nil || report.Wrong != "" {
				return nil, errors.Join(err, fmt.Errorf("in action %d, %+v", now, a))
			}
		}
		return nil, nil
	})
}

// Resume lets a Program that hangs go on.
func (p *Puppet) Resume(Order, *Report) error {
	p.resumed <- struct{}{}
	return nil
}
