package datapath

import (
	"context"
	"io"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ringd/ringd/internal/data/shm"
)

// anyCall is the call that a broken outgoing link stops: it matters only in an epoch with no other fault,
// since a node whose ranks have left may close it.
const anyCall = math.MaxUint64 - 1

// relay carries mail between the window's mailboxes and other nodes. Each node dials its own outgoing links.
type relay struct {
	*Path
	// inboxes has an entry for each local rank.
	inboxes []inbox

	mu       sync.Mutex
	outgoing map[int]*mailLink
	incoming map[int]net.Conn
	closed   bool
}

type inbox struct {
	// Mutex gives the mailbox one writer at a time.
	sync.Mutex
	dropped atomic.Bool
}

type mailLink struct {
	// Mutex keeps packets whole. conn is nil if the node could not be reached.
	sync.Mutex
	conn    net.Conn
	broken  bool
	traffic *traffic
	vector  [3][]byte
	buffers net.Buffers
}

func newRelay(path *Path) *relay {
	return &relay{Path: path, inboxes: make([]inbox, path.Topology.Locals()), outgoing: map[int]*mailLink{}, incoming: map[int]net.Conn{}}
}

func (r *relay) endpoint() int { return len(r.inboxes) }

// forward sends the local ranks' mail, a packet from each in turn.
func (r *relay) forward() {
	damaged := make([]bool, len(r.inboxes))
	var packet shm.Packet
	for armed := uint32(0); r.ctx.Err() == nil; {
		moved := false
		for local := range r.inboxes {
			if mailbox := r.Window.Mailbox(local, r.endpoint()); !damaged[local] && !mailbox.Empty() {
				moved, damaged[local] = true, !r.forwardPacket(local, mailbox, &packet)
			}
		}
		switch {
		case moved:
			armed = 0
		case armed == 0:
			armed = r.Window.RelayBell.Arm()
		default:
			r.Window.RelayBell.Sleep(armed, longestSleep)
			armed = 0
		}
	}
}

func (r *relay) forwardPacket(local int, mailbox shm.Mailbox, packet *shm.Packet) bool {
	t := r.Topology
	payload, err := mailbox.Peek(packet)
	if err != nil || packet.Kind >= shm.Flush || int(packet.From) != t.Ranks[t.Self][local] || r.nodeOf(packet.To) < 0 || r.nodeOf(packet.To) == t.Self {
		r.Broken(t.Self, 0, shm.ErrScribbled)
		return false
	}
	node := r.nodeOf(packet.To)
	link := r.linkTo(node)
	link.Lock()
	err = link.write(packet, payload)
	link.Unlock()
	if err != nil && r.ctx.Err() == nil {
		r.Broken(node, anyCall, err)
	}
	mailbox.Take(packet)
	r.Window.RankBell.Ring()
	return true
}

func (r *relay) nodeOf(rank int32) int {
	if rank < 0 || int(rank) >= r.Topology.Size() {
		return -1
	}
	return r.Topology.NodeOf[rank]
}

func (r *relay) linkTo(node int) *mailLink {
	r.mu.Lock()
	link := r.outgoing[node]
	r.mu.Unlock()
	if link != nil {
		return link
	}
	conn, err := r.Dial(r.ctx, node, MailStream)
	if err != nil && r.ctx.Err() == nil {
		r.Broken(node, anyCall, err)
	}
	link = &mailLink{conn: conn, broken: err != nil, traffic: r.trafficWith(node)}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.outgoing[node] = link; r.closed && err == nil {
		_ = conn.Close()
	}
	return link
}

// write reports only a link's first error, and drops what follows.
func (l *mailLink) write(packet *shm.Packet, payload shm.Payload) error {
	if l.broken {
		return nil
	}
	l.vector = [3][]byte{packet.Bytes(), payload[0], payload[1]}
	l.buffers = l.vector[:]
	sent, err := l.buffers.WriteTo(l.conn)
	l.traffic.sent.Add(uint64(sent))
	l.broken = err != nil
	return err
}

// Flush stops delivering to a rank that has left, and waits until the mail that it sent is in its
// receivers' mailboxes, or the context ends.
func (p *Path) Flush(ctx context.Context, local int) {
	r := p.relay
	r.inboxes[local].dropped.Store(true)
	for !r.sentAll(local) && ctx.Err() == nil {
		time.Sleep(time.Millisecond)
	}
	var flushing sync.WaitGroup
	r.mu.Lock()
	for _, link := range r.outgoing {
		flushing.Go(link.flush)
	}
	r.mu.Unlock()
	flushed := make(chan struct{})
	go func() {
		flushing.Wait()
		close(flushed)
	}()
	select {
	case <-flushed:
	case <-ctx.Done():
	}
}

func (r *relay) sentAll(local int) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.closed || r.Window.Mailbox(local, r.endpoint()).Empty()
}

func (l *mailLink) flush() {
	l.Lock()
	defer l.Unlock()
	packet := shm.Packet{Kind: shm.Flush}
	if !l.broken && l.write(&packet, shm.Payload{}) == nil {
		_, _ = io.ReadFull(l.conn, packet.Bytes()) // the receiver reports a link that breaks
	}
}

// close says goodbye, so that the receivers can tell the end of a link from its failure.
func (r *relay) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	r.Window.RelayBell.Ring()
	for _, conn := range r.incoming {
		_ = conn.Close()
	}
	for _, link := range r.outgoing {
		if link.conn == nil {
			continue
		}
		_ = link.conn.SetDeadline(time.Now().Add(100 * time.Millisecond))
		r.running.Go(func() {
			link.Lock()
			defer link.Unlock()
			_, _ = link.write(&shm.Packet{Kind: shm.Goodbye}, shm.Payload{}), link.conn.Close()
		})
	}
}
