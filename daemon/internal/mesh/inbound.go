package mesh

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/ringd/ringd/internal/wire"
	"github.com/ringd/ringd/transport"
)

// maxCalls bounds the handlers that one connection can have running.
const maxCalls = 1024

// inbox hands one sender's messages to OnMessage. It keeps a slow handler from delaying heartbeats,
// and outlives the sender's connections to recognise repeated messages.
type inbox struct {
	mesh     *Mesh
	from     wire.Node
	delivery serial

	// Guarded by mesh.mu.
	lastID      uint64
	queued      int
	room        chan struct{} // if not nil, closed when a message has been handled
	connections int
}

// inboxOf, put and drained need mesh.mu.
func (m *Mesh) inboxOf(from wire.Node) *inbox {
	box := m.inboxes[from.Boot]
	if box == nil {
		box = &inbox{mesh: m, from: from}
		m.inboxes[from.Boot] = box
	}
	return box
}

// put returns false if there is no room.
func (b *inbox) put(f frame) bool {
	if f.id <= b.lastID {
		return true
	}
	if b.queued+f.cost() > maxQueued {
		return false
	}
	b.lastID = f.id
	b.queued += f.cost()
	b.delivery.push(func() {
		if handle := b.mesh.config.OnMessage; handle != nil && b.mesh.ctx.Err() == nil {
			handle(b.from, f.payload)
		}
		b.mesh.mu.Lock()
		defer b.mesh.mu.Unlock()
		b.queued -= f.cost()
		if b.room != nil {
			close(b.room)
			b.room = nil
		}
	})
	return true
}

func (b *inbox) drained() bool { return b.connections == 0 && b.queued == 0 }

// putWhenRoom calls waiting once per heartbeat, for as long as the inbox is full.
func (b *inbox) putWhenRoom(ctx context.Context, f frame, waiting func()) error {
	for {
		b.mesh.mu.Lock()
		if b.put(f) {
			b.mesh.mu.Unlock()
			return nil
		}
		if b.room == nil {
			b.room = make(chan struct{})
		}
		room := b.room
		b.mesh.mu.Unlock()
		select {
		case <-room:
		case <-time.After(b.mesh.beat()):
			waiting()
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// inbound is a control connection that a peer dialled.
type inbound struct {
	mesh *Mesh
	conn *transport.Conn
	box  *inbox

	writeMu sync.Mutex
	calls   map[uint64]context.CancelFunc // guarded by mesh.mu
}

func (m *Mesh) serveLink(conn *transport.Conn) {
	ctx, cancel := context.WithCancel(m.ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { hangUp(conn) })

	m.mu.Lock()
	in := &inbound{mesh: m, conn: conn, box: m.inboxOf(conn.Peer), calls: map[uint64]context.CancelFunc{}}
	in.box.connections++
	m.mu.Unlock()
	if err := in.serve(ctx); !errors.Is(err, io.EOF) && ctx.Err() == nil {
		m.config.Log.Debug("a control link broke", "from", hostOf(conn.Peer), "error", err)
	}
	m.mu.Lock()
	in.box.connections--
	m.mu.Unlock()
}

func (in *inbound) serve(ctx context.Context) error {
	var lastMessage uint64
	acked := time.Now()
	ack := func() {
		in.write(frame{kind: frameAck, id: lastMessage})
		acked = time.Now()
	}
	// The sender's pings queue behind its messages, so it is told unasked that those are still arriving.
	keepAlive := func() {
		if time.Since(acked) >= in.mesh.beat()/2 {
			ack()
		}
	}
	stream := bufio.NewReader(in.conn)
	for ackDue := false; ; {
		f, err := readFrame(stream, keepAlive)
		if err != nil {
			return err
		}
		switch f.kind {
		case frameMessage:
			err = in.box.putWhenRoom(ctx, f, keepAlive)
			lastMessage, ackDue = f.id, true
		case framePing:
			ackDue = true
		case frameCall:
			in.startCall(ctx, f)
		case frameCancel:
			in.cancelCall(f.id)
		default:
			err = fmt.Errorf("unexpected control frame of kind %d", f.kind)
		}
		if err != nil {
			return err
		}
		if ackDue && (stream.Buffered() == 0 || len(f.payload) > stream.Size() || f.kind == framePing) {
			ack()
			ackDue = false
		}
	}
}

// write leaves it to the reader to end a broken connection, since a peer that has closed may still
// have messages waiting in it.
func (in *inbound) write(f frame) {
	in.writeMu.Lock()
	defer in.writeMu.Unlock()
	if _, err := in.conn.Write(f.appendTo(nil)); err != nil {
		in.mesh.config.Log.Debug("cannot answer on a control link", "from", hostOf(in.conn.Peer), "error", err)
	}
}

func (in *inbound) startCall(ctx context.Context, f frame) {
	m := in.mesh
	m.mu.Lock()
	if len(in.calls) >= maxCalls || in.calls[f.id] != nil {
		m.mu.Unlock()
		in.write(frame{kind: frameRefusal, id: f.id, payload: fmt.Appendf(nil, "%d calls are already running", maxCalls)})
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	in.calls[f.id] = cancel
	m.handling++
	m.mu.Unlock()

	go func() {
		defer cancel()
		reply, err := m.handleCall(ctx, in.conn.Peer, f.payload)
		if err != nil {
			in.write(frame{kind: frameRefusal, id: f.id, payload: []byte(err.Error())})
		} else if ctx.Err() == nil {
			in.write(frame{kind: frameReply, id: f.id, payload: reply})
		}
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(in.calls, f.id)
		m.handling--
	}()
}

func (in *inbound) cancelCall(id uint64) {
	in.mesh.mu.Lock()
	defer in.mesh.mu.Unlock()
	if cancel := in.calls[id]; cancel != nil {
		cancel()
	}
}
