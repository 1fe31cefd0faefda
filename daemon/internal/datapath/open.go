package datapath

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"net"
	"os"
	"slices"
	"time"

	"github.com/ringd/ringd/internal/data/lane"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
	"github.com/ringd/ringd/transport"
)

// Either end of a link may dial its next connection. The other answers with one byte before either uses it. If
// both dial at once, the lower node's connection is the one.
const (
	accepted byte = iota + 1
	superseded
	partnerLeft
	epochEnded
)

// Label says which connection of which link a stream is to be. From and To are ranks, and count only for mail.
type Label struct {
	Lane   int `msgpack:"lane"`
	From   int `msgpack:"from"`
	To     int `msgpack:"to"`
	Number int `msgpack:"number"`
}

// Rail spreads links over a peer's interfaces: large chunks by their lane, and mail by its sender.
func (l Label) Rail() int {
	if wire.IsMail(l.Lane) {
		return l.From
	}
	return max(l.Lane-1, 0)
}

// key names a link on this node. Its owner is a local rank, or wire.Daemon.
type key struct {
	owner int
	id    wire.LinkID
}

type linkState struct {
	// opened counts the connections so far, and dialling is one more than the number of one that is being dialled.
	opened, dialling int
	connections      []*connection
	route            route
}

// NodeOf returns the node at the other end of a link, which may be this one, or -1 if there is no such link.
func (p *Path) NodeOf(id wire.LinkID) int {
	t := p.Topology
	switch {
	case id.Peer < 0:
	case wire.IsMail(id.Lane) && id.Peer < t.Size():
		return t.NodeOf[id.Peer]
	case id.Lane >= 0 && id.Lane < len(p.Drivers) && id.Peer < t.Nodes():
		return id.Peer
	}
	return -1
}

func (p *Path) state(k key) *linkState {
	if p.links[k] == nil {
		p.links[k] = new(linkState)
	}
	return p.links[k]
}

// Ask has a connection opened for an owner, unless it is on its way.
func (p *Path) Ask(owner int, request wire.LinkRequest) {
	p.Pool.mu.Lock()
	defer p.Pool.mu.Unlock()
	k, node, self := key{owner, request.ID}, p.NodeOf(request.ID), p.Topology.Self
	isLane := !wire.IsMail(request.ID.Lane)
	if node < 0 || node == self || p.ctx.Err() != nil || p.sealed || (isLane && p.Drivers[request.ID.Lane] != owner) {
		return
	}
	state := p.state(k)
	// Both ends need a lane's first connection at the same step.
	if request.Number != state.opened || state.dialling > state.opened || (isLane && request.Number == 0 && self > node) {
		return
	}
	state.dialling = request.Number + 1
	label := Label{Lane: request.ID.Lane, Number: request.Number}
	if !isLane {
		label.From, label.To = p.Topology.Ranks[self][owner], request.ID.Peer
	}
	d := p.startDial(node)
	p.running.Go(func() { p.dial(k, d, label) })
}

func (p *Path) dial(k key, d *dialling, label Label) {
	node := d.node
	defer p.Pool.takeTurn(p.ctx, d)()
	answer := []byte{0}
	conn, err := p.Dial(p.ctx, node, label)
	if err == nil {
		stop := context.AfterFunc(p.ctx, func() { _ = conn.Close() })
		_, err = io.ReadFull(conn, answer)
		if !stop() || answer[0] != accepted {
			_ = conn.Close()
		}
	}
	p.Pool.mu.Lock()
	defer p.Pool.mu.Unlock()
	p.endDial(d)
	news := wire.LinkNews{ID: k.id, Number: label.Number, State: wire.LinkFailed}
	switch {
	case answer[0] == accepted:
		p.dialled = true
		d.peer.opened++
		p.open(k, node, label.Number, conn)
	case answer[0] == superseded || label.Number < p.state(k).opened:
	case answer[0] == partnerLeft:
		news.State = wire.LinkLeft
		p.tell(k.owner, news, nil)
	default:
		news.Failure = cmp.Or(err, errors.New("the other end has given the group up")).Error()
		p.tell(k.owner, news, nil)
	}
}

// Accept takes over a connection that another node's path has dialled.
func (p *Path) Accept(node int, label Label, conn net.Conn) {
	p.Pool.mu.Lock()
	defer p.Pool.mu.Unlock()
	k, answer := p.judge(node, label)
	// A new connection has room for a byte. If the write fails, so does the first use.
	_, _ = conn.Write([]byte{answer})
	if answer == accepted {
		p.open(k, node, label.Number, conn)
	} else {
		_ = conn.Close()
	}
}

func (p *Path) judge(node int, label Label) (k key, answer byte) {
	t := p.Topology
	k.id = wire.LinkID{Lane: label.Lane, Peer: node}
	if wire.IsMail(label.Lane) {
		k.id.Peer = label.From
	}
	if p.NodeOf(k.id) != node || p.ctx.Err() != nil || p.sealed {
		return k, epochEnded
	}
	if !wire.IsMail(label.Lane) {
		k.owner = p.Drivers[label.Lane]
	} else {
		k.owner = slices.Index(t.Ranks[t.Self], label.To)
		if k.owner < 0 || p.departed[k.owner] {
			return k, partnerLeft
		}
	}
	if state := p.state(k); label.Number < state.opened || (state.dialling > label.Number && t.Self < node) {
		return k, superseded
	}
	return k, accepted
}

// open keeps a duplicate of a connection, so that a borrower which is killed does not reset it.
func (p *Path) open(k key, node, number int, conn net.Conn) {
	news, state := wire.LinkNews{ID: k.id, Number: number, State: wire.LinkOpen}, p.state(k)
	state.opened = max(state.opened, number+1)
	if number == 0 {
		news.Impassable = maps.Clone(p.Pool.impassable[p.Layout.Nodes[node].Boot])
	}
	if state.route.counters == nil {
		state.route.device = interfaceOf(conn)
	}
	kept, err := transport.NewLink(conn)
	var lent *os.File
	if err == nil {
		c := &connection{key: k, path: p, node: node, number: number, link: kept, opened: time.Now()}
		c.address, _, _ = net.SplitHostPort(conn.RemoteAddr().String()) // it is only shown
		c.before, c.isSparse = c.traffic(), isSparse(c.info())
		state.connections = append(state.connections, c)
		p.Pool.add(c)
		for _, other := range state.connections {
			if other.number < state.opened-1 || p.sealed || (p.departed[k.owner] && wire.IsMail(k.id.Lane)) {
				other.shutDown()
			}
		}
		lent, err = wire.Duplicate(kept.Fd)
	}
	if err != nil {
		news.State, news.Failure = wire.LinkFailed, err.Error()
	}
	if process.ShortageOf(err) != nil {
		go p.Broken(lane.Fault(k.id, 0, err)) // the caller may hold the lock that this takes
		return
	}
	p.tell(k.owner, news, lent)
	p.Pool.trim()
}

func (p *Path) tell(owner int, news wire.LinkNews, socket *os.File) {
	if owner != wire.Daemon {
		p.Borrowers[owner].Lend(news, socket)
		return
	}
	l := p.lanes[news.ID.Lane]
	l.links.Give(news, socket)
	l.wake()
}
