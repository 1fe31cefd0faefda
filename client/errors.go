package client

import (
	"errors"
	"slices"

	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/internal/wire"
)

var (
	// ErrInvalid marks a call that was refused on this rank alone. It never started, and the group goes on.
	ErrInvalid = errs.ErrInvalid
	// ErrClosed is the error of calls on a Comm that this rank has closed.
	ErrClosed = errs.ErrClosed
)

// Cause is the kind of a [Fault]. Later releases may add more.
type Cause string

const (
	// Mismatch means that ranks disagreed about a call. No buffer was written.
	Mismatch = Cause(wire.Mismatch)
	// RankLost means that a trainer died, froze or left.
	RankLost = Cause(wire.RankLost)
	// NodeLost means that a daemon died or froze, or that its node went silent.
	NodeLost = Cause(wire.NodeLost)
	// LinkBroken means that a connection failed between two daemons that both live.
	LinkBroken = Cause(wire.LinkBroken)
	// Aborted means that a rank called Abort.
	Aborted = Cause(wire.Aborted)
	// Timeout means that a call's deadline passed on some rank.
	Timeout = Cause(wire.Timeout)
	// Canceled means that a call's context was canceled on some rank.
	Canceled = Cause(wire.Canceled)
	// Regroup means that another rank called Recover.
	Regroup = Cause(wire.Regroup)
	// Excluded means that this rank cannot go on: it was given up for dead, or too few others are left.
	Excluded = Cause(wire.Excluded)
	// Corrupt means that some process overwrote the group's shared memory.
	Corrupt = Cause(wire.Corrupt)
	// DeviceError means that a GPU operation failed.
	DeviceError = Cause(wire.DeviceError)
	// Exhausted means that a rank or a daemon has run out of descriptors, threads, address space or memory.
	Exhausted = Cause(wire.Exhausted)
)

// Fault is why a group's calls fail. Every rank gets the first cause. On the rank whose context
// ended, it wraps the context's error.
type Fault struct {
	Cause Cause
	// Ranks lists who is at fault, by the ranks that they were launched with. A broken link blames nobody.
	Ranks []int
	// Host is where the first of them runs.
	Host string
	// Reason is what was passed to Abort.
	Reason string

	err error
}

func (f *Fault) Error() string {
	if f.err == nil {
		return string(f.Cause)
	}
	return f.err.Error()
}

// Unwrap gives errors.Is the context's error, if there is one.
func (f *Fault) Unwrap() error { return f.err }

func public(err error) error {
	if err == nil {
		return nil
	}
	if fault, ok := errors.AsType[*wire.Fault](err); ok {
		return &Fault{Cause: Cause(fault.Cause), Ranks: slices.Clone(fault.Ranks), Host: fault.Host, Reason: fault.Reason, err: err}
	}
	return err
}
