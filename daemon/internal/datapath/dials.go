package datapath

import (
	"context"
	"sync/atomic"
	"time"
)

// mostDials bounds the connections that all groups are opening to one daemon. Thousands at once would use up the
// descriptors of both before the pool could end any.
const mostDials = 16

// peerDials is the dials to one daemon, of all paths.
type peerDials struct {
	turns chan struct{}
	// users counts those that have a turn or wait for one, and opened those that have succeeded.
	users, opened int
}

// dialling is a connection that is being opened.
type dialling struct {
	node    int
	peer    *peerDials
	hasTurn atomic.Bool
	// since is when the watch last saw any connection open, and opened is the peer's count at that time.
	since  time.Duration
	opened int
}

// startDial and endDial need the pool's lock.
func (p *Path) startDial(node int) *dialling {
	boot := p.Layout.Nodes[node].Boot
	if p.Pool.peers[boot] == nil {
		p.Pool.peers[boot] = &peerDials{turns: make(chan struct{}, mostDials)}
	}
	d := &dialling{node: node, peer: p.Pool.peers[boot]}
	d.peer.users++
	p.dials[d] = true
	return d
}

func (p *Path) endDial(d *dialling) {
	delete(p.dials, d)
	d.peer.users--
	if d.peer.users == 0 {
		delete(p.Pool.peers, p.Layout.Nodes[d.node].Boot)
	}
}

// takeTurn returns when a dial may begin, or the context has ended.
func (p *Pool) takeTurn(ctx context.Context, d *dialling) (release func()) {
	select {
	case <-ctx.Done():
		return func() {}
	case d.peer.turns <- struct{}{}:
	}
	p.MakeRoom(ctx)
	d.hasTurn.Store(true)
	return func() { <-d.peer.turns }
}

// MakeRoom holds a dial or its answer back while many connections wait for their peers to end them too, or for their borrowers.
func (p *Pool) MakeRoom(ctx context.Context) {
	const patience = time.Second
	for start := time.Now(); ctx.Err() == nil && time.Since(start) < patience; time.Sleep(time.Millisecond) {
		p.mu.Lock()
		crowded := len(p.connections)+int(p.Unsent.Load()) > max(p.most, fewConnections)*3/2
		if crowded {
			p.sweep()
		}
		p.mu.Unlock()
		if !crowded {
			return
		}
	}
}
