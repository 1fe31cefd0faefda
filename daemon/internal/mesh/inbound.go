package mesh

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ringd/ringd/transport"
)

// maxCalls bounds the handlers that one connection can have running.
const maxCalls = 1024

// inbox outlives a sender's connections, to recognise the messages that it repeats.
type inbox struct {
	connections atomic.Int64

	mu     sync.Mutex // held while a message is handled
	lastID uint64
}

// inbound is a control connection that a peer dialled.
type inbound struct {
	mesh *Mesh
	conn *transport.Conn
	box  *inbox
	// These belong to the reader.
	lastMessage uint64
	ackAt       time.Time

	writeMu sync.Mutex
	calls   map[uint64]context.CancelFunc // guarded by mesh.mu
}

func (m *Mesh) serveLink(conn *transport.Conn) {
	ctx, cancel := context.WithCancel(m.ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { discard(conn) })

	m.mu.Lock()
	in := &inbound{mesh: m, conn: conn, box: cmp.Or(m.inboxes[conn.Peer.Boot], new(inbox)), calls: map[uint64]context.CancelFunc{}}
	m.inboxes[conn.Peer.Boot] = in.box
	m.mu.Unlock()
	in.box.connections.Add(1)
	defer in.box.connections.Add(-1)
	in.ackAt = time.Now().Add(m.beat() / 2)
	if err := readFrames(conn, in.ack, func(f frame) error { return in.receive(ctx, f) }); !errors.Is(err, io.EOF) && ctx.Err() == nil {
		m.config.Log.Debug("a control link broke", "from", hostOf(conn.Peer), "error", err)
	}
}

// ack answers messages and pings at once. The sender's pings queue behind a long frame, so it is also told unasked that
// bytes are still arriving.
func (in *inbound) ack() {
	if time.Now().After(in.ackAt) {
		in.write(frame{kind: frameAck, id: in.lastMessage})
		in.ackAt = time.Now().Add(in.mesh.beat() / 2)
	}
}

func (in *inbound) receive(ctx context.Context, f frame) error {
	switch f.kind {
	case frameMessage:
		in.lastMessage, in.ackAt = f.id, time.Time{}
		in.box.mu.Lock()
		defer in.box.mu.Unlock()
		if f.id > in.box.lastID && ctx.Err() == nil {
			in.box.lastID = f.id
			in.mesh.config.OnMessage(in.conn.Peer, f.payload)
		}
	case frameCall:
		in.startCall(ctx, f)
	case frameCancel:
		in.mesh.mu.Lock()
		defer in.mesh.mu.Unlock()
		if cancel := in.calls[f.id]; cancel != nil {
			cancel()
		}
	case framePing:
		in.ackAt = time.Time{}
	default:
		return fmt.Errorf("unexpected control frame of kind %d", f.kind)
	}
	return nil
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
		reply := m.config.OnCall(ctx, in.conn.Peer, f.payload)
		if ctx.Err() == nil {
			in.write(frame{kind: frameReply, id: f.id, payload: reply})
		}
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(in.calls, f.id)
		m.handling--
	}()
}
