package main

// #include "bridge.h"
import "C"

import (
	"context"
	"encoding/json"
	"errors"
	"runtime"
	"strings"
	"sync/atomic"
	"time"

	"github.com/ringd/ringd/client/internal/comm"
	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/client/internal/python"
	"github.com/ringd/ringd/client/internal/watch"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/settings"
)

// leastThreads lets the driver, the session and a waiting caller run without queueing for one another, also
// in a task that is bound to one core.
const leastThreads = 4

// group is what a ringd_comm_t names. Recovery replaces the Comm and keeps the handle.
type group struct {
	comm   atomic.Pointer[comm.Comm]
	closed atomic.Bool
	// order is set if the group watches another backend, and torch if it is a backend of PyTorch's.
	order atomic.Pointer[watch.Order]
	torch atomic.Pointer[torchRules]
}

var groups = newTable[*group]("communicator")

func callOn(handle C.uintptr_t, options *C.ringd_options_t, body func(*group, callOptions) error) C.ringd_status_t {
	return withOptions(options, func(m callOptions) error {
		g, err := groups.get(uintptr(handle))
		if err != nil {
			return err
		}
		return body(g, m)
	})
}

func withComm(handle C.uintptr_t, body func(*comm.Comm) error) C.ringd_status_t {
	return callOn(handle, nil, func(g *group, _ callOptions) error { return body(g.comm.Load()) })
}

// open runs a call that makes a group.
func (m callOptions) open(out *C.uintptr_t, join func(context.Context) (*comm.Comm, error)) error {
	if out == nil {
		return missing("connect", "the place for the new communicator")
	}
	*out = 0
	g := new(group)
	return m.runTask(func(ctx context.Context) error {
		joined, err := join(ctx)
		g.comm.Store(joined)
		return err
	}, func() { *out = C.uintptr_t(groups.add(g)) })
}

//export goConnect
func goConnect(out *C.uintptr_t, given *C.ringd_config_t, options *C.ringd_options_t) C.ringd_status_t {
	return withOptions(options, func(m callOptions) error {
		config, err := readSized("ringd_config_t", given)
		err = errors.Join(err, syncEnviron())
		if err != nil {
			return err
		}
		chosen := comm.Options{Rank: int(config.rank), Size: int(config.size), LocalSize: int(config.local_size),
			MinRanks: int(config.min_ranks), RoundOnce: config.round_once != 0,
			Timeout: groupTimeout(config.timeout_ms), StartTimeout: groupTimeout(config.start_timeout_ms)}
		if config.unique_id != nil {
			chosen.UniqueID, _, _ = strings.Cut(C.GoStringN(&config.unique_id.text[0], C.RINGD_UNIQUE_ID_BYTES), "\x00")
		}
		return m.open(out, func(ctx context.Context) (*comm.Comm, error) { return connect(ctx, chosen) })
	})
}

func connect(ctx context.Context, options comm.Options) (*comm.Comm, error) {
	runtime.GOMAXPROCS(min(max(runtime.GOMAXPROCS(0), leastThreads), process.MostProcs))
	return comm.Connect(ctx, options)
}

//export goSubgroup
func goSubgroup(handle C.uintptr_t, listed *C.int, count C.size_t, timeout C.int64_t, out *C.uintptr_t, options *C.ringd_options_t) C.ringd_status_t {
	return callOn(handle, options, func(g *group, m callOptions) error {
		c := g.comm.Load()
		if listed == nil || count > C.size_t(c.Size()) {
			return errs.Invalid("subgroup", "list from 1 to %d ranks", c.Size())
		}
		ranks := readRanks(listed, count)
		return m.open(out, func(ctx context.Context) (*comm.Comm, error) {
			return c.Subgroup(ctx, ranks, groupTimeout(timeout))
		})
	})
}

//export goClose
func goClose(handle C.uintptr_t) C.ringd_status_t {
	return guard(func() error {
		if handle == 0 {
			return nil
		}
		g, err := groups.remove(uintptr(handle))
		if err != nil {
			return err
		}
		g.closed.Store(true)
		if order := g.order.Load(); order != nil {
			order.Close()
		}
		return g.comm.Load().Close()
	})
}

func giveNumber(handle C.uintptr_t, call string, out *C.int, read func(*comm.Comm) int) C.ringd_status_t {
	return withComm(handle, func(c *comm.Comm) error {
		if out == nil {
			return missing(call, "the place for the result")
		}
		*out = C.int(read(c))
		return nil
	})
}

//export goRank
func goRank(handle C.uintptr_t, out *C.int) C.ringd_status_t {
	return giveNumber(handle, "rank", out, (*comm.Comm).Rank)
}

//export goSize
func goSize(handle C.uintptr_t, out *C.int) C.ringd_status_t {
	return giveNumber(handle, "size", out, (*comm.Comm).Size)
}

//export goIsElastic
func goIsElastic(handle C.uintptr_t, out *C.int) C.ringd_status_t {
	return giveNumber(handle, "is-elastic", out, func(c *comm.Comm) int {
		if c.Elastic() {
			return 1
		}
		return 0
	})
}

//export goMembers
func goMembers(handle C.uintptr_t, ranks *C.int, capacity C.size_t, count *C.size_t) C.ringd_status_t {
	return withComm(handle, func(c *comm.Comm) error { return rankList{ranks, capacity, count}.give("members", c.Members()) })
}

//export goContributors
func goContributors(handle C.uintptr_t, ranks *C.int, capacity C.size_t, count *C.size_t) C.ringd_status_t {
	return withComm(handle, func(c *comm.Comm) error {
		return rankList{ranks, capacity, count}.give("contributors", c.Contributors())
	})
}

//export goSetTimeout
func goSetTimeout(handle C.uintptr_t, timeout C.int64_t) C.ringd_status_t {
	return withComm(handle, func(c *comm.Comm) error { return c.SetTimeout(groupTimeout(timeout)) })
}

//export goSetLabel
func goSetLabel(handle C.uintptr_t, label *C.char) C.ringd_status_t {
	return withComm(handle, func(c *comm.Comm) error {
		c.SetLabel(C.GoString(label))
		return nil
	})
}

//export goStandIn
func goStandIn(handle C.uintptr_t, replaced *C.char) C.ringd_status_t {
	return withComm(handle, func(c *comm.Comm) error {
		standIn(c, replaced)
		if c.Rank() == 0 && c.Engine().Layout.Name == "" {
			announce(c.Settings(), "ringd carries this job's collectives in place of "+C.GoString(replaced))
		}
		return nil
	})
}

func standIn(c *comm.Comm, replaced *C.char) {
	c.SetRole("carries its calls in place of " + C.GoString(replaced))
}

// announce is the one line of information that is shown by default.
func announce(s settings.Settings, text string) {
	if s.LogLevel == "warn" {
		s.LogLevel = "info"
	}
	s.Logger(process.Stderr).Info(text)
}

//export goCheckGroup
func goCheckGroup(handle C.uintptr_t) C.ringd_status_t {
	return withComm(handle, func(c *comm.Comm) error {
		if fault := c.Engine().View().Faults.First(); fault != nil {
			return fault
		}
		return c.Engine().Err()
	})
}

//export goAdoptPython
func goAdoptPython(described *C.char) C.ringd_status_t {
	return guard(func() error {
		var interpreter python.Interpreter
		if err := json.Unmarshal([]byte(C.GoString(described)), &interpreter); err != nil {
			return err
		}
		return python.Adopt(&interpreter)
	})
}

//export goAbort
func goAbort(handle C.uintptr_t, reason *C.char) C.ringd_status_t {
	return withComm(handle, func(c *comm.Comm) error {
		c.Abort(C.GoString(reason))
		return nil
	})
}

//export goRecover
func goRecover(handle C.uintptr_t, options *C.ringd_options_t) C.ringd_status_t {
	return callOn(handle, options, func(g *group, m callOptions) error {
		return m.runTask(func(ctx context.Context) error {
			next, err := g.comm.Load().Recover(ctx)
			if err != nil {
				return err
			}
			if order := g.order.Load(); order != nil {
				order.Recovered(next)
			}
			g.comm.Store(next)
			if g.closed.Load() {
				return errors.Join(errs.ErrClosed, next.Close())
			}
			return nil
		}, nil)
	})
}

//export goAdmit
func goAdmit(handle C.uintptr_t, ranks *C.int, capacity C.size_t, count *C.size_t, options *C.ringd_options_t) C.ringd_status_t {
	return callOn(handle, options, func(g *group, m callOptions) error {
		c, list := g.comm.Load(), rankList{ranks, capacity, count}
		if err := list.check("admit"); err != nil {
			return err
		}
		var newcomers []int
		return m.runTask(func(ctx context.Context) (err error) {
			newcomers, err = c.Admit(ctx)
			return err
		}, func() { list.fill(newcomers) })
	})
}

// groupTimeout reads RINGD_FOREVER as the longest time that a setting may have.
func groupTimeout(count C.int64_t) time.Duration {
	return min(milliseconds(count), settings.MaxDuration)
}
