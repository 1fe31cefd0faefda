package comm

import (
	"errors"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/internal/data/lane"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

// epoch is a rank's place in one member list.
type epoch struct {
	session *session
	layout  *wire.Layout
	rank    int
	ids     []int
	engine  *engine.Engine

	// holding guards what follows, and is held while a call uses the held result.
	holding sync.Mutex
	window  *os.File
	hold    []byte
	// holdPins lets GPUs read hold.
	holdPins engine.Pins
}

// newEpoch takes over the window's file. The caller holds the session's lock.
func newEpoch(s *session, given *wire.Epoch, window *os.File) (*epoch, error) {
	flags := s.nextFlags
	if s.settings.RoundOnce {
		flags |= plan.RoundOnce
	}
	running, err := engine.New(engine.Config{Epoch: given, Window: window, Heap: s.daemon.heap, Flags: flags, Timeout: &s.timeout,
		PeerPath: s.settings.GPUPath == "peer", Log: s.settings.Logger(process.Stderr), Keeper: keeper{s, given.Layout.Epoch},
		NotFinite: func(call plan.Signature) { s.notFinite(&given.Layout, call) },
		Raise:     func(fault wire.Fault) { s.send(wire.Request{Epoch: given.Layout.Epoch, Raise: &fault}) }})
	if err != nil {
		return nil, errors.Join(err, window.Close())
	}
	// A forked loader worker would inherit the file, and keep the window alive.
	if given.Layout.MinRanks == 0 {
		wire.CloseFiles([]*os.File{window})
		window = nil
	}
	return &epoch{session: s, layout: &given.Layout, rank: given.Rank, ids: given.Layout.IDs(), engine: running, window: window}, nil
}

// keeper is the daemon as the lender of an epoch's links.
type keeper struct {
	session *session
	epoch   int
}

func (k keeper) Ask(id wire.LinkID, number int) {
	k.session.send(wire.Request{Epoch: k.epoch, Link: &wire.LinkRequest{ID: id, Number: number}})
}

func (k keeper) Broken(id wire.LinkID, seq uint64, err error) {
	k.session.send(wire.Request{Epoch: k.epoch, Broken: new(lane.Fault(id, seq, err))})
}

func (k keeper) Routed(route wire.LinkRoute) {
	k.session.send(wire.Request{Epoch: k.epoch, Route: &route})
}

// held returns room for the node's one copy of an elastic call's result. The caller holds e.holding.
func (e *epoch) held(bytes int) ([]byte, error) {
	if e.window == nil {
		return nil, errs.ErrClosed
	}
	if bytes > len(e.hold) {
		larger, err := shm.Map(e.window, shm.WindowBytes(e.engine.Topology), bytes, unix.PROT_READ|unix.PROT_WRITE)
		if err != nil {
			return nil, err
		}
		_ = unix.Madvise(larger, unix.MADV_DONTFORK) // it only saves memory
		err = e.unmapHold()
		e.hold = larger
		if err != nil {
			return nil, err
		}
	}
	return e.hold[:bytes], nil
}

func (e *epoch) unmapHold() error {
	hold, pins := e.hold, e.holdPins
	e.hold, e.holdPins = nil, nil
	if hold == nil {
		return nil
	}
	return engine.Unmap(pins, func() error { return unix.Munmap(hold) })
}

func (e *epoch) close() error {
	err := e.engine.Close()
	e.holding.Lock()
	defer e.holding.Unlock()
	if window := e.window; window != nil {
		e.window = nil
		err = errors.Join(err, e.unmapHold(), window.Close())
	}
	return err
}
