package mesh

import (
	"context"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/hex"
	"log/slog"
	"net"
	"strconv"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/ringd/ringd/internal/wire"
	"github.com/ringd/ringd/transport"
)

const (
	// Timers stretch by one step for every nodesPerStep daemons, up to maxScale.
	nodesPerStep, maxScale = 64, 8
	maxWanted              = 32
	// goodbyeFanout spares a job that ends the cost of everyone telling everyone.
	goodbyeFanout = 8
)

// gossip runs memberlist, and is its delegate. memberlist's timers are slow, to cost nothing while
// the job computes; claims overtake them in notes, which are sent at once.
type gossip struct {
	mesh    *Mesh
	carrier *carrier
	list    *memberlist.Memberlist
	changed chan struct{} // this daemon's card has changed
}

// note is a datagram between daemons, or opens a visit to a seed. It is answered with the cards of those who claim the wanted keys.
type note struct {
	Card   []byte   `msgpack:"card"`
	Rumour bool     `msgpack:"rumour"` // the card is not the sender's own
	Wanted []uint64 `msgpack:"wanted"`
}

func (m *Mesh) scale() time.Duration {
	return time.Duration(min(max((m.config.Nodes+nodesPerStep-1)/nodesPerStep, 1), maxScale))
}

func memberName(boot uint64) string { return strconv.FormatUint(boot, 16) }

// bootOf returns 0 for a name that memberName did not make.
func bootOf(name string) uint64 {
	boot, err := strconv.ParseUint(name, 16, 64)
	if err != nil {
		return 0
	}
	return boot
}

func startGossip(m *Mesh) (*gossip, error) {
	key, err := hkdf.Key(sha256.New, m.config.Secret, []byte(m.config.JobID), "ringd gossip "+strconv.Itoa(wire.Version), 32)
	if err != nil {
		return nil, err
	}
	g := &gossip{mesh: m, carrier: newCarrier(m), changed: make(chan struct{}, 1)}
	jobHash := sha256.Sum256([]byte(m.config.JobID))

	config := memberlist.DefaultLANConfig()
	config.Name = memberName(m.self.Boot)
	config.Label = hex.EncodeToString(jobHash[:4])
	config.SecretKey = key
	config.Transport, config.Delegate, config.Events = g.carrier, g, g
	config.Logger = slog.NewLogLogger(m.config.Log.Handler(), slog.LevelDebug)
	config.EnableCompression = false // costs more CPU than small packets are worth
	config.RetransmitMult = 2
	config.GossipInterval = 500 * time.Millisecond * m.scale()
	config.ProbeInterval = 2 * time.Second * m.scale()
	config.ProbeTimeout = config.ProbeInterval / 2
	config.PushPullInterval = 15 * time.Second * m.scale()
	g.list, err = memberlist.Create(config)
	if err != nil {
		return nil, err
	}
	go g.carrier.receive()
	go g.announce()
	return g, nil
}

func (g *gossip) stop() { g.debug("stop", g.list.Shutdown()) }

// debug logs a failure that gossip's repetition makes up for.
func (g *gossip) debug(action string, err error) {
	if err != nil {
		g.mesh.config.Log.Debug("gossip: "+action, "error", err)
	}
}

// visit dials a seed, and trades notes with it. The connection may then serve a join.
func (g *gossip) visit(ctx context.Context, addrs []string, wanted []uint64) (*transport.Conn, error) {
	greeting, err := encodeNote(g.mesh.directory.ownCard(), asking(wanted))
	if err != nil {
		return nil, err
	}
	conn, err := g.mesh.dial(ctx, wire.Node{Addrs: addrs}, append([]byte{purposeVisit}, greeting...)...)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { discard(conn) })()
	var notes [][]byte
	if err := wire.ReadFrame(conn, &notes); err != nil {
		discard(conn)
		return nil, err
	}
	for _, n := range notes {
		g.hear(n)
	}
	return conn, nil
}

func (g *gossip) answerVisit(conn *transport.Conn) {
	_, answers := g.hear(conn.Greeting[1:])
	own, err := encodeNote(g.mesh.directory.ownCard(), note{})
	frame, frameErr := wire.Frame(append(answers, own))
	if err == nil && frameErr == nil {
		_, _ = conn.Write(frame) // the visitor comes again
	}
	g.carrier.accept(conn)
}

// join exchanges member lists over a connection to a seed.
func (g *gossip) join(conn *transport.Conn) error {
	name, withdraw := g.carrier.offer(conn)
	defer withdraw()
	_, err := g.list.Join([]string{name + "/" + conn.RemoteAddr().String()})
	return err
}

func (g *gossip) announce() {
	for {
		select {
		case <-g.mesh.ctx.Done():
			return
		case <-g.changed:
		}
		// The update is queued at once. Its only error says that it has not been gossiped yet.
		_ = g.list.UpdateNode(time.Nanosecond)
		g.tell(g.mesh.directory.others(), nil)
	}
}

// tell sends this daemon's card to some nodes, and asks them who claims the wanted keys.
func (g *gossip) tell(nodes []wire.Node, wanted []uint64) {
	g.send(nodes, g.mesh.directory.ownCard(), asking(wanted))
}

func asking(wanted []uint64) note { return note{Wanted: wanted[max(len(wanted)-maxWanted, 0):]} }

// sayGoodbye is a note, since memberlist's Leave would wait for its next round of gossip.
func (g *gossip) sayGoodbye() {
	last := g.mesh.directory.ownCard()
	nodes := g.mesh.directory.sample(goodbyeFanout)
	if len(last.Claims) > 0 {
		nodes = g.mesh.directory.others()
	}
	g.send(nodes, card{Node: last.Node, Version: last.Version + 1, Left: true}, note{})
}

func encodeNote(c card, n note) (_ []byte, err error) {
	n.Card, err = c.encode()
	if err != nil {
		return nil, err
	}
	return wire.Marshal(n)
}

func (g *gossip) send(nodes []wire.Node, c card, n note) {
	encoded, err := encodeNote(c, n)
	g.debug("encode a note", err)
	if err == nil {
		g.sendEncoded(encoded, nodes...)
	}
}

func (g *gossip) sendEncoded(encoded []byte, nodes ...wire.Node) {
	for _, node := range nodes {
		if addr, ok := g.mesh.endpoint.Route(node); ok {
			g.debug("send a note", g.list.SendToAddress(memberlist.Address{Addr: addr.String(), Name: memberName(node.Boot)}, encoded))
		}
	}
}

// ping reports whether the node answers a direct gossip ping.
func (g *gossip) ping(node wire.Node) bool {
	addr, ok := g.mesh.endpoint.Route(node)
	if !ok {
		return false
	}
	_, err := g.list.Ping(memberName(node.Boot), net.UDPAddrFromAddrPort(addr))
	return err == nil
}

func (g *gossip) learn(encoded []byte, from source) (card, bool) {
	c, err := decodeCard(encoded)
	if err != nil {
		g.debug("read a member's description", err)
		return c, false
	}
	g.mesh.directory.learn(c, from)
	return c, true
}

// hear takes a note in, and returns the notes that answer it.
func (g *gossip) hear(encoded []byte) (from wire.Node, answers [][]byte) {
	var n note
	if err := wire.Unmarshal(encoded, &n); err != nil {
		g.debug("read a note", err)
		return from, nil
	}
	if n.Rumour {
		g.learn(n.Card, fromRumour)
		return from, nil
	}
	sender, ok := g.learn(n.Card, fromOwner)
	if !ok {
		return from, nil
	}
	for _, key := range n.Wanted[:min(len(n.Wanted), maxWanted)] {
		if claimant, ok := g.mesh.directory.claimant(key); ok && claimant.Node.Boot != sender.Node.Boot {
			answer, err := encodeNote(claimant, note{Rumour: claimant.Node.Boot != g.mesh.self.Boot})
			g.debug("encode a note", err)
			answers = append(answers, answer)
		}
	}
	return sender.Node, answers
}

func (g *gossip) NotifyMsg(encoded []byte) {
	from, answers := g.hear(encoded)
	for _, answer := range answers {
		g.sendEncoded(answer, from)
	}
}

func (g *gossip) NodeMeta(int) []byte {
	encoded, err := g.mesh.directory.ownCard().encode()
	g.debug("describe this daemon", err)
	return encoded
}

// LocalState repeats the card, because memberlist ignores that of a member which it believes dead.
func (g *gossip) LocalState(bool) []byte                { return g.NodeMeta(maxCard) }
func (g *gossip) MergeRemoteState(state []byte, _ bool) { g.learn(state, fromOwner) }
func (g *gossip) GetBroadcasts(int, int) [][]byte       { return nil }

func (g *gossip) NotifyJoin(node *memberlist.Node)   { g.learn(node.Meta, fromMemberlist) }
func (g *gossip) NotifyUpdate(node *memberlist.Node) { g.learn(node.Meta, fromMemberlist) }
func (g *gossip) NotifyLeave(node *memberlist.Node)  { g.mesh.directory.noteDeath(bootOf(node.Name)) }
