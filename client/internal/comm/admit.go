package comm

import (
	"context"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
)

// Admit lets in the ranks that are waiting to join an elastic group, and returns their ids. It is collective, and
// must be a newcomer's first call. In an ordinary group it returns nothing at once.
func (c *Comm) Admit(ctx context.Context) ([]int, error) {
	e := c.elastic
	if e == nil {
		return nil, nil
	}
	e.takeTurn(ctx)
	defer e.turn.Unlock()
	if !e.newcomer.Load() {
		if opened, err := e.admitApplicants(ctx); !opened || err != nil {
			return nil, err
		}
	}
	flags := make([]byte, c.Size())
	if e.newcomer.Load() {
		flags[c.Rank()] = 1
	}
	if _, err := e.run(ctx, anyOf(flags)); err != nil {
		return nil, err
	}
	e.newcomer.Store(false)
	var newcomers []int
	for id, flag := range flags {
		if flag != 0 {
			newcomers = append(newcomers, id)
		}
	}
	return newcomers, nil
}

// admitApplicants starts an epoch with the applicants, if any rank has heard of some.
func (e *elastic) admitApplicants(ctx context.Context) (bool, error) {
	waiting := []byte{0}
	if e.comm.current.Load().engine.View().Applicants {
		waiting[0] = 1
	}
	moved, err := e.run(ctx, anyOf(waiting))
	if err != nil || waiting[0] == 0 {
		return false, err
	}
	// If the vote itself has ended through a recovery, that has taken the place of the one which the other ranks ask for.
	if moved {
		return true, nil
	}
	old := e.comm.current.Load()
	if _, err := e.advance(ctx, old, true); err != nil {
		return false, err
	}
	return true, old.close()
}

func anyOf(flags []byte) *engine.Spec {
	return &engine.Spec{Kind: plan.AllReduce, DType: kernel.Uint8, Op: kernel.Max, In: buffer.Host(flags), Out: buffer.Host(flags)}
}
