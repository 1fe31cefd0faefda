package server

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/wire"
)

const (
	traceSurveyWithin = 400 * time.Millisecond
	inquireWithin     = 250 * time.Millisecond
	traceWithinAll    = traceSurveyWithin + inquireWithin + 150*time.Millisecond
	// mostStacks is how many culprits are asked where they are.
	mostStacks = 64
)

// traceOrder asks what holds some ranks of a launch up.
type traceOrder struct {
	Launch string `msgpack:"launch"`
	Ranks  []int  `msgpack:"ranks"`
}

// inquiry asks a node where one of its ranks is. Group matters only beside a Call.
type inquiry struct {
	Launch string `msgpack:"launch"`
	Rank   int    `msgpack:"rank"`
	Group  uint64 `msgpack:"group"`
	Call   uint64 `msgpack:"call"`
}

// The methods of this file that take a context must be called without the lock.

// trace leaves the survey to the launch's first node. When a job hangs, most of its groups ask at the same moment.
func (s *Server) trace(ctx context.Context, order traceOrder) (found wire.Diagnosis) {
	var first wire.Node
	s.locked(func() {
		if base := s.node.Find(order.Launch).Widest(); base != nil {
			first = base.Layout.Nodes[base.First()]
		}
	})
	ctx, cancel := context.WithTimeout(ctx, traceWithinAll)
	defer cancel()
	if first.Boot == 0 || s.call(ctx, first, question{Behind: &order}, &found) != nil {
		return wire.Diagnosis{} // the message then names only the ranks that its own group waits for
	}
	return found
}

func (s *Server) answerTraceOrder(ctx context.Context, order *traceOrder) wire.Diagnosis {
	view := s.recentView(order.Launch)
	found := diagnose.NewJob(view.groups, view.joining).Behind(order.Ranks)
	s.locate(ctx, order.Launch, view, &found)
	return found
}

// locate adds the culprits' stacks. Those whose state is rarest come first, since they are the odd ones.
func (s *Server) locate(ctx context.Context, launch string, view launchView, found *wire.Diagnosis) {
	alike, culprits := map[string]int{}, make([]*wire.Culprit, len(found.Culprits))
	for i := range found.Culprits {
		culprits[i] = &found.Culprits[i]
		alike[culprits[i].State]++
	}
	slices.SortStableFunc(culprits, func(a, b *wire.Culprit) int { return alike[a.State] - alike[b.State] })
	var asking sync.WaitGroup
	for _, culprit := range culprits[:min(len(culprits), mostStacks)] {
		asking.Go(func() {
			culprit.Where = s.inquire(ctx, view.nodes[culprit.Rank], inquiry{Launch: launch, Rank: culprit.Rank})
		})
	}
	asking.Wait()
	found.Launch = launch
}

// inquireOf asks some members of a group, by their ids.
func (g *group) inquireOf(ctx context.Context, ids []int, call uint64) []wire.Whereabouts {
	answers := make([]wire.Whereabouts, len(ids))
	var asking sync.WaitGroup
	for i, id := range ids {
		if rank := slices.Index(g.Layout.IDs(), id); rank >= 0 {
			node := g.Layout.Nodes[g.Layout.Members[rank].Node]
			asking.Go(func() { answers[i] = g.server.inquire(ctx, node, inquiry{g.Layout.Job, id, g.Layout.Group, call}) })
		}
	}
	asking.Wait()
	return answers
}

// inquire returns nothing for a rank that does not answer in time.
func (s *Server) inquire(ctx context.Context, node wire.Node, asked inquiry) (answer wire.Whereabouts) {
	ctx, cancel := context.WithTimeout(ctx, inquireWithin)
	defer cancel()
	if node.Boot == 0 || s.call(ctx, node, question{Inquiry: &asked}, &answer) != nil {
		return wire.Whereabouts{}
	}
	answer.Clean()
	return answer
}

func (s *Server) answerInquiry(ctx context.Context, asked *inquiry) (answer wire.Whereabouts) {
	id, answered := rand.Uint64(), make(chan wire.Whereabouts, 1)
	var rank *client
	s.locked(func() {
		for _, c := range s.clients {
			if c.Group != nil && c.Join.Job == asked.Launch && c.ID() == asked.Rank && (asked.Call == 0 || c.Group.Layout.Group == asked.Group) && !c.stopped.Load() {
				rank, c.inquiries[id] = c, answered
				c.push(wire.Reply{Inquiry: &wire.Inquiry{ID: id, Call: asked.Call}})
				return
			}
		}
	})
	if rank == nil {
		return answer
	}
	select {
	case answer = <-answered:
	case <-ctx.Done():
	}
	s.locked(func() { delete(rank.inquiries, id) })
	return answer
}

func (c *connection) answered(answer *wire.Whereabouts) {
	if waiting := c.inquiries[answer.ID]; waiting != nil {
		delete(c.inquiries, answer.ID)
		answer.Clean()
		waiting <- *answer
	}
}
