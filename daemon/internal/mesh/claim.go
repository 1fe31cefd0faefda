package mesh

import (
	"context"
	"fmt"

	"github.com/ringd/ringd/internal/wire"
)

// Claim tells the job whether this daemon leads key, which is still forming or already running. If the
// claims outgrow gossip's limit, peers see the newest. It never blocks.
func (m *Mesh) Claim(key uint64, leads, running bool) {
	if m.directory.setClaim(claim{Key: key, Running: running}, leads) {
		signal(m.gossip.changed)
		if leads && !running {
			signal(m.seeker.wake)
		}
	}
}

// Find waits until a live daemon claims key, which may be this one.
func (m *Mesh) Find(ctx context.Context, key uint64) (wire.Node, error) {
	if claimant, ok := m.directory.claimant(key); ok {
		return claimant.Node, nil
	}
	defer m.seeker.open(key)()
	for {
		changed := m.directory.nextChange()
		if claimant, ok := m.directory.claimant(key); ok {
			return claimant.Node, nil
		}
		select {
		case <-changed:
		case <-m.ctx.Done():
			return wire.Node{}, errClosed
		case <-ctx.Done():
			return wire.Node{}, fmt.Errorf("found no daemon that leads the job (%w): %s", ctx.Err(), m.seeker.report())
		}
	}
}

// Others returns the other daemons that gossip believes alive, in no order.
func (m *Mesh) Others() []wire.Node { return m.directory.others() }
