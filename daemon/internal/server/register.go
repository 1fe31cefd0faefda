package server

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/ringd/ringd/daemon/internal/launch"
	"github.com/ringd/ringd/daemon/internal/mesh"
	"github.com/ringd/ringd/daemon/internal/roster"
	"github.com/ringd/ringd/internal/wire"
)

// retryAfter keeps a registration that nobody holds from being repeated at once.
const retryAfter = 20 * time.Millisecond

func (s *Server) register(a *launch.Register) {
	ctx, cancel := context.WithCancel(context.Background())
	s.interrupts[a] = cancel
	go func(network *mesh.Mesh) {
		defer cancel()
		result, err := s.askLeader(ctx, network, a)
		if ctx.Err() == nil && (err != nil || result.NotLeader) {
			time.Sleep(retryAfter)
		}
		s.locked(func() {
			delete(s.interrupts, a)
			s.secretsDiffer = s.secretsDiffer || result.Divided
			a.Then(result, err, ctx.Err() != nil || errors.Is(err, context.Canceled))
		})
	}(s.mesh)
}

// askLeader must be called without the lock.
func (s *Server) askLeader(ctx context.Context, network *mesh.Mesh, a *launch.Register) (result launch.Outcome, err error) {
	leader := a.Leader
	if leader.Boot == 0 {
		findCtx, cancel := context.WithTimeout(ctx, launch.HoldFor)
		defer cancel()
		if leader, err = network.Find(findCtx, a.Key); err != nil {
			return result, err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, launch.HoldFor+s.settings.DeadAfter)
	defer cancel()
	err = s.call(ctx, leader, question{Register: &a.Registration}, &result)
	return result, err
}

// answerRegistration holds the answer back for a while, in the hope of an outcome. It must be called without the lock.
func (s *Server) answerRegistration(ctx context.Context, from wire.Node, r *roster.Registration) (result launch.Outcome) {
	ctx, cancel := context.WithTimeout(ctx, launch.HoldFor)
	defer cancel()
	for {
		var settled <-chan struct{}
		var outcome func() launch.Outcome
		s.locked(func() { settled, outcome = s.node.Registered(from, r) })
		if settled != nil {
			select {
			case <-settled:
			case <-ctx.Done():
			}
		}
		s.locked(func() { result = outcome() })
		if !result.Applied || len(r.Entries) == 0 || ctx.Err() != nil {
			return result
		}
		time.Sleep(retryAfter)
	}
}

// announcement spares the leader encoding the same member list for every node.
type announcement struct {
	mu      sync.Mutex
	layout  *wire.Layout
	encoded msgpack.RawMessage
}

// of returns something that encodes like the outcome.
func (a *announcement) of(result launch.Outcome) any {
	if result.Layout == nil {
		return result
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.layout != result.Layout {
		encoded, err := wire.Marshal(result)
		if err != nil {
			return result // the caller meets the same error
		}
		a.layout, a.encoded = result.Layout, encoded
	}
	return a.encoded
}
