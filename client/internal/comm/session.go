package comm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/client/internal/heap"
	"github.com/ringd/ringd/internal/attach"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

// recovering is the text of the fault with which a rank's recovery ends an epoch.
const recovering = "began to recover"

// session is one rank's part in one group, through all its epochs.
type session struct {
	daemon   *daemon
	seat     int
	settings settings.Settings
	// timeout starts as the setting's, and holds a time.Duration.
	timeout atomic.Int64
	led     atomic.Bool
	// relayed hears the other ranks' relays, once it is set.
	relayed atomic.Pointer[func(*wire.Relay)]
	// placed gets each new epoch. ended closes when no more can come, and err then says why.
	placed chan *epoch
	ended  chan struct{}
	// settled gets the answer to the goodbye.
	settled chan struct{}

	mu        sync.Mutex
	current   *epoch
	nextFlags plan.Flags
	err       error
	closed    bool
}

func (s *session) callTimeout() time.Duration { return time.Duration(s.timeout.Load()) }

// await waits for the next epoch. A rank that gives up on it leaves the group.
func (s *session) await(ctx context.Context) (*epoch, error) {
	var err error
	select {
	case next := <-s.placed:
		return next, nil
	case <-s.ended:
		err = s.err
	case <-ctx.Done():
		err = context.Cause(ctx)
		s.end(err)
	}
	return nil, errors.Join(err, s.leave())
}

func (s *session) send(request wire.Request) {
	request.Seat = s.seat
	// A write fails only if the daemon is gone or frozen, which its connection reports.
	_ = s.daemon.conn.Send(request, attach.SendWithin)
}

// hear takes over the files.
func (s *session) hear(reply *wire.Reply, files []*os.File) {
	switch {
	case reply.Epoch != nil:
		if err := s.enter(reply.Epoch, files); err != nil {
			s.end(s.refuse(reply.Epoch, err))
		}
		return
	case reply.Link != nil:
		if current := s.epoch(); current != nil && current.layout.Epoch == reply.Link.Epoch {
			current.engine.Lend(*reply.Link, append(files, nil)[0])
			return
		}
	case reply.View != nil:
		s.update(reply.View)
	case reply.Excluded != nil:
		s.end(reply.Excluded)
	case reply.Refusal != "":
		s.end(errors.New(wire.Printable(reply.Refusal)))
	case reply.Led:
		s.led.Store(true)
	case reply.Inquiry != nil:
		go s.answer(reply.Inquiry)
	case reply.Relay != nil:
		if hear := s.relayed.Load(); hear != nil {
			(*hear)(reply.Relay)
		}
	case reply.Settled && len(s.settled) == 0:
		s.settled <- struct{}{}
	}
	wire.CloseFiles(files)
}

func (s *session) enter(given *wire.Epoch, files []*os.File) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.err != nil || len(s.placed) > 0:
		wire.CloseFiles(files)
		return errors.New("the daemon has sent an epoch that nobody asked for")
	case len(files) == 0 || (s.daemon.heap == nil && len(files) == 1):
		wire.CloseFiles(files)
		return unix.EMFILE // the kernel drops the descriptors for which there is no room
	case s.daemon.heap == nil:
		s.daemon.heap = heap.New(files[1], given.HeapRange)
	default:
		wire.CloseFiles(files[1:])
	}
	next, err := newEpoch(s, given, files[0])
	if err == nil {
		s.current = next
		s.placed <- next
	}
	return err
}

// refuse tells the other ranks if a limit keeps this one from its place.
func (s *session) refuse(given *wire.Epoch, err error) error {
	shortage := process.ShortageOf(err)
	if _, layoutErr := given.Layout.Topology(0); shortage == nil || layoutErr != nil || given.Rank < 0 || given.Rank >= len(given.Layout.Members) {
		return err
	}
	fault := given.Layout.RanOut(given.Rank, "take the group's shared memory", shortage)
	s.send(wire.Request{Epoch: given.Layout.Epoch, Raise: fault})
	return fault
}

func (s *session) epoch() *epoch {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.current
}

// failure returns why there will be no further epoch, or nil.
func (s *session) failure() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

// update ignores a daemon that has been given up, and has woken since.
func (s *session) update(view *wire.View) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current != nil && (s.err == nil || errors.Is(s.err, errs.ErrClosed)) {
		s.current.engine.Update(view)
	}
}

// end records that there will be no further epoch. A fault also fails the calls of this one.
func (s *session) end(err error) {
	s.mu.Lock()
	first := s.err == nil
	if first {
		s.err = err
		close(s.ended)
	}
	current := s.current
	s.mu.Unlock()
	if fault, ok := errors.AsType[*wire.Fault](err); ok && first && current != nil {
		view := *current.engine.View()
		view.Faults = append(slices.Clip(view.Faults), *fault)
		current.engine.Update(&view)
	}
}

func (s *session) daemonLost(how string) {
	fault := &wire.Fault{Cause: wire.NodeLost, Host: s.settings.Host()}
	if current := s.epoch(); current != nil {
		fault.Host = current.layout.Host(current.rank)
		for rank, member := range current.layout.Members {
			if current.layout.Members[current.rank].Node == member.Node {
				fault.Ranks = append(fault.Ranks, current.ids[rank])
			}
		}
	}
	fault.Message = fmt.Sprintf("the daemon on %s (pid %d) %s", fault.Host, s.daemon.conn.Pid, how)
	s.end(fault)
}

// recover ends an epoch, if nothing else has, and waits for the next. The caller closes the old one.
func (s *session) recover(ctx context.Context, old *epoch, admit bool, flags plan.Flags) (*epoch, error) {
	if err := old.engine.Stop(old.layout.Blame(old.rank, wire.Regroup, recovering)); errors.Is(err, errs.ErrClosed) {
		return nil, err
	}
	s.mu.Lock()
	s.nextFlags = flags
	s.mu.Unlock()
	s.send(wire.Request{Epoch: old.layout.Epoch, Recover: &wire.Recover{Admit: admit}})
	ctx, cancel := context.WithTimeoutCause(ctx, s.callTimeout(), &wire.Fault{Cause: wire.Timeout, Local: context.DeadlineExceeded,
		Message: fmt.Sprintf("not all ranks began to recover within %v; the daemons' warnings name them", s.callTimeout())})
	defer cancel()
	return s.await(ctx)
}

// leave leaves the group at once.
func (s *session) leave() error { return s.finish(false) }

// close also lets the daemon pass on what this rank leaves behind, unless the daemon has been given up.
func (s *session) close() error {
	fault, failed := errors.AsType[*wire.Fault](s.failure())
	return s.finish(!failed || fault.Cause != wire.NodeLost)
}

func (s *session) finish(settle bool) error {
	s.end(errs.ErrClosed)
	s.mu.Lock()
	closed, current := s.closed, s.current
	s.closed = true
	s.mu.Unlock()
	if closed {
		return nil
	}
	var err error
	if current != nil {
		err = current.close()
	}
	var leave wire.Leave
	if current != nil && current.layout.Name == "" {
		leave.Launch = current.layout.Job
	}
	s.send(wire.Request{Leave: &leave})
	if current != nil && settle {
		attach.AwaitSettled(s.settled, s.daemon.hungUp)
	}
	s.daemon.unseat(s)
	return err
}
