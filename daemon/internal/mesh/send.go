package mesh

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/ringd/ringd/internal/wire"
)

var errQueueFull = fmt.Errorf("more than %d MiB of control messages are waiting for it", maxQueued>>20)

// Send queues a copy of payload for the node's OnMessage, and never blocks. Messages arrive in order
// and at most once, also across a broken link. They are dropped only if the queue is full, the node
// is gone, or nobody watches it and it stays silent.
func (m *Mesh) Send(to wire.Node, payload []byte) {
	if err := m.send(to, payload); err != nil && !errors.Is(err, ErrClosed) {
		m.config.Log.Warn("dropped a control message", "to", hostOf(to), "error", err)
	}
}

func (m *Mesh) send(to wire.Node, payload []byte) error {
	if err := checkSize(int64(len(payload))); err != nil {
		return err
	}
	f := frame{kind: frameMessage, payload: bytes.Clone(payload)}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.ctx.Err() != nil {
		return ErrClosed
	}
	m.lastID++
	f.id = m.lastID
	if to.Boot != m.self.Boot {
		return m.linkTo(to).enqueue(f)
	}
	if !m.inboxOf(m.self).put(f) {
		return errQueueFull
	}
	return nil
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

// Call returns what the node's OnCall makes of payload. It fails at once if the node is gone or the
// link breaks under it, and then the handler may or may not have run.
func (m *Mesh) Call(ctx context.Context, to wire.Node, payload []byte) ([]byte, error) {
	if err := errors.Join(checkSize(int64(len(payload))), ctx.Err()); err != nil {
		return nil, err
	}
	if m.ctx.Err() != nil {
		return nil, ErrClosed
	}
	pending := &call{result: make(chan callResult, 1)}
	start := m.startCall
	if to.Boot == m.self.Boot {
		start = m.startOwnCall
	}
	abandon, err := start(ctx, to, bytes.Clone(payload), pending)
	if err != nil {
		return nil, fmt.Errorf("cannot call %s: %w", hostOf(to), err)
	}
	select {
	case result := <-pending.result:
		return result.reply, result.err
	case <-m.ctx.Done():
		abandon()
		return nil, ErrClosed
	case <-ctx.Done():
		return nil, fmt.Errorf("no reply from %s%s: %w", hostOf(to), abandon(), ctx.Err())
	}
}

// startCall returns a function that gives the call up and says, in brackets, why it was never sent.
func (m *Mesh) startCall(_ context.Context, to wire.Node, payload []byte, pending *call) (func() string, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.lastID++
	id, l := m.lastID, m.linkTo(to)
	if err := l.enqueue(frame{kind: frameCall, id: id, payload: payload}); err != nil {
		return nil, err
	}
	l.calls[id] = pending
	return func() string {
		m.mu.Lock()
		defer m.mu.Unlock()
		if l.calls[id] == nil {
			return ""
		}
		delete(l.calls, id)
		if pending.sent {
			l.enqueueControl(frame{kind: frameCancel, id: id})
			return ""
		}
		i := slices.IndexFunc(l.unsent, func(f frame) bool { return f.id == id })
		l.queued -= l.unsent[i].cost()
		l.unsent = slices.Delete(l.unsent, i, i+1)
		if l.dialErr != nil {
			return fmt.Sprintf(" (%v)", l.dialErr)
		}
		return printable(fmt.Sprintf(" (no connection to %v)", to.Addrs))
	}, nil
}

func (m *Mesh) startOwnCall(ctx context.Context, _ wire.Node, payload []byte, pending *call) (func() string, error) {
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		defer cancel()
		if reply, err := m.handleCall(ctx, m.self, payload); ctx.Err() == nil {
			pending.result <- callResult{reply, err}
		}
	}()
	return func() string {
		cancel()
		return ""
	}, nil
}

func (m *Mesh) handleCall(ctx context.Context, from wire.Node, payload []byte) ([]byte, error) {
	if m.config.OnCall == nil {
		return nil, errors.New("it takes no calls")
	}
	reply := m.config.OnCall(ctx, from, payload)
	if err := checkSize(int64(len(reply))); err != nil {
		return nil, err
	}
	return reply, nil
}
