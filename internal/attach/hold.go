package attach

import (
	"context"
	"io"
	"sync/atomic"
	"syscall"

	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

// Held is a wrapper's connection, which keeps the node's daemon running between trainers.
type Held struct {
	conn   *wire.Conn
	join   wire.Join
	hungUp chan struct{}
	over   atomic.Bool
	orders chan *wire.Order
	// leaving is closed once nobody reads the orders.
	leaving chan struct{}
	// secret is set once the launcher has passed on rank 0's.
	secret atomic.Pointer[[]byte]
}

// Hold finds the daemon that the job will probably use, or starts it while the trainer loads.
func Hold(ctx context.Context, j job.Job, s settings.Settings) (*Held, error) {
	if standing := StandingSocket(j, s); standing != "" {
		askCtx, cancel := context.WithTimeout(ctx, s.DeadAfter)
		defer cancel()
		if conn, _, err := Ask(askCtx, standing, wire.Request{Hold: true}); err == nil {
			return hold(conn, j, s), nil
		}
	}
	return HoldOwn(ctx, j, s)
}

// HoldOwn is Hold for the launch's own daemon, even if there is a standing one.
func HoldOwn(ctx context.Context, j job.Job, s settings.Settings) (*Held, error) {
	conn, err := Own(ctx, j, s, wire.Request{Hold: true})
	if err != nil {
		return nil, err
	}
	return hold(conn, j, s), nil
}

func hold(conn *wire.Conn, j job.Job, s settings.Settings) *Held {
	h := &Held{conn: conn, join: JoinRequest(j, s), hungUp: make(chan struct{}), orders: make(chan *wire.Order), leaving: make(chan struct{})}
	go h.listen(j, s)
	return h
}

func (h *Held) listen(j job.Job, s settings.Settings) {
	defer close(h.hungUp)
	defer close(h.orders)
	for {
		var reply wire.Reply
		files, err := h.conn.Receive(&reply, 0)
		if err != nil || reply.Settled {
			return
		}
		wire.CloseFiles(files)
		PrintLog(&reply)
		if reply.WantSecret {
			go func() { h.secret.Store(new(ShareSecret(h.conn, j, s))) }()
		}
		h.passOrder(&reply)
		if reply.Over == h.join.Job {
			h.over.Store(true)
		}
	}
}

// Secret returns the one that has replaced the job's own, or nil.
func (h *Held) Secret() []byte {
	if secret := h.secret.Load(); secret != nil {
		return *secret
	}
	return nil
}

// Pid is the daemon's, or zero if that is in another pid namespace.
func (h *Held) Pid() int { return h.conn.Pid }

// JobOver reports whether the daemon has found that the job's other ranks have ended.
func (h *Held) JobOver() bool { return h.over.Load() }

// PrintLog writes a line of the daemon's log, if the reply holds one.
func PrintLog(reply *wire.Reply) {
	if reply.Log != "" {
		_, _ = io.WriteString(process.Stderr, reply.Log) // there is nowhere else to say it
	}
}

// Exited tells the daemon how a rank's process ended, so that the other ranks can be told.
func (h *Held) Exited(pid int, status syscall.WaitStatus, final bool) {
	exit := wire.Exit{Pid: pid, Status: uint32(status), Final: final, Join: h.join}
	_ = h.conn.Send(wire.Request{Exited: &exit}, SendWithin) // a daemon that is gone has been reported already
}

// Close lets the daemon go. It must be called once.
func (h *Held) Close() {
	close(h.leaving)
	if h.conn.Send(wire.Request{Leave: &wire.Leave{Launch: h.join.Job}}, SendWithin) == nil {
		AwaitSettled(nil, h.hungUp)
	}
	h.conn.Close()
}
