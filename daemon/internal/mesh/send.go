package mesh

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/ringd/ringd/internal/wire"
)

// Send takes over a payload for the node's OnMessage, and never blocks. Messages arrive in order
// and at most once, also across a broken link. They are dropped only if the queue is full, the node
// is gone, or nobody watches it and it stays silent.
func (m *Mesh) Send(to wire.Node, payload []byte) {
	if _, _, err := m.queue(to, frame{kind: frameMessage, payload: payload}, nil); err != nil && !errors.Is(err, errClosed) {
		m.config.Log.Warn("dropped a control message", "to", hostOf(to), "error", err)
	}
}

// queue numbers a message, or a call that waits for its reply, and puts it on the node's link.
func (m *Mesh) queue(to wire.Node, f frame, waiting *call) (l *link, id uint64, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.ctx.Err() != nil {
		return nil, 0, errClosed
	}
	m.lastID++
	l, f.id = m.linkTo(to), m.lastID
	err = l.enqueue(f)
	if err == nil && waiting != nil {
		l.calls[f.id] = waiting
	}
	return l, f.id, err
}

// call is a Call that waits for its reply.
type call struct {
	sent   bool
	result chan callResult // has room for the one result
}

type callResult struct {
	reply []byte
	err   error
}

// Call takes over a payload, and returns what the node's OnCall makes of it. It fails at once if the node is gone, the
// link breaks under it or the mesh closes, and then the handler may or may not have run.
func (m *Mesh) Call(ctx context.Context, to wire.Node, payload []byte) ([]byte, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	waiting := &call{result: make(chan callResult, 1)}
	l, id, err := m.queue(to, frame{kind: frameCall, payload: payload}, waiting)
	if err != nil {
		return nil, fmt.Errorf("cannot call %s: %w", hostOf(to), err)
	}
	select {
	case result := <-waiting.result:
		return result.reply, result.err
	case <-ctx.Done():
		return nil, fmt.Errorf("no reply from %s%s: %w", hostOf(to), l.abandon(id), ctx.Err())
	}
}

// abandon gives a call up. If it was never sent, it says why, in brackets.
func (l *link) abandon(id uint64) string {
	l.mesh.mu.Lock()
	defer l.mesh.mu.Unlock()
	c := l.calls[id]
	delete(l.calls, id)
	if c == nil || c.sent {
		l.enqueueControl(frame{kind: frameCancel, id: id})
		return ""
	}
	i := slices.IndexFunc(l.unsent, func(f frame) bool { return f.id == id })
	l.queued -= l.unsent[i].cost()
	l.unsent = slices.Delete(l.unsent, i, i+1)
	if l.dialErr != nil {
		return fmt.Sprintf(" (%v)", l.dialErr)
	}
	return wire.Printable(fmt.Sprintf(" (no connection to %v)", l.peer.Addrs))
}
