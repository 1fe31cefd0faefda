package comm

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/testbed/fixture"
	"github.com/ringd/ringd/internal/wire"
)

// fakeDaemon is the other end of a session, for a group of two ranks on one node of which the test has the first.
type fakeDaemon struct {
	*testing.T
	conn *wire.Conn
}

func newFakeDaemon(t *testing.T) (fakeDaemon, *session) {
	near, far := fixture.Conns(t)
	s := newSession(near, job.Job{}, settings.Default())
	t.Cleanup(func() { _ = s.leave() })
	return fakeDaemon{t, far}, s
}

func (d fakeDaemon) reply(reply wire.Reply, files ...*os.File) {
	if err := d.conn.Send(reply, time.Minute, files...); err != nil {
		d.Error(err)
	}
}

func (d fakeDaemon) place(layout *wire.Layout) {
	file, err := shm.Create("window", shm.WindowBytes(fixture.Topology(d, layout, 0))+shm.MaxHoldBytes)
	if err != nil {
		d.Fatal(err)
	}
	d.reply(wire.Reply{Epoch: &wire.Epoch{Layout: *layout}}, file, file)
	wire.CloseFiles([]*os.File{file})
}

func (d fakeDaemon) awaitRecover() {
	for request := new(wire.Request); request.Recover == nil; {
		if _, err := d.conn.Receive(request, time.Minute); err != nil {
			d.Fatal(err)
		}
	}
}

func connect(t *testing.T, minRanks int) (fakeDaemon, *Comm) {
	daemon, s := newFakeDaemon(t)
	layout := fixture.Layout(2)
	layout.MinRanks = minRanks
	daemon.place(layout)
	first, err := s.await(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	return daemon, newComm(first)
}

func causeOf(request Request) wire.Cause {
	_, err := request.Wait(time.Minute)
	if fault, ok := errors.AsType[*wire.Fault](err); ok {
		return fault.Cause
	}
	return wire.Cause(fmt.Sprint(err))
}

func TestARefusalReachesTheCallerAsText(t *testing.T) {
	daemon, s := newFakeDaemon(t)
	daemon.reply(wire.Reply{Refusal: "no\x1b[2J"})
	if _, err := s.await(t.Context()); err == nil || err.Error() != "no?[2J" {
		t.Error(err)
	}
}

func TestADaemonThatDiesFailsTheCalls(t *testing.T) {
	daemon, c := connect(t, 1)
	request := c.Submit(t.Context(), &engine.Spec{Kind: plan.Barrier}, engine.Async)
	daemon.conn.Close()
	if cause := causeOf(request); cause != wire.NodeLost {
		t.Error(cause)
	}
}

func TestWhatAnElasticCallDoesAfterAFault(t *testing.T) {
	for _, c := range []struct {
		kind        plan.Kind
		root        int
		fault, want wire.Cause
	}{
		{plan.AllReduce, 0, wire.RankLost, "<nil>"},
		{plan.AllReduce, 0, wire.LinkBroken, "<nil>"},
		{plan.AllReduce, 0, wire.Aborted, wire.Aborted},
		{plan.Broadcast, 0, wire.NodeLost, "<nil>"},
		{plan.Broadcast, 1, wire.NodeLost, wire.RankLost},
		{plan.Reduce, 0, wire.NodeLost, wire.NodeLost},
	} {
		daemon, comm := connect(t, 1)
		data := []byte{5}
		request := comm.Submit(t.Context(), &engine.Spec{Kind: c.kind, DType: kernel.Uint8, Op: kernel.Avg, Root: c.root,
			In: buffer.Host(data), Out: buffer.Host(data)}, engine.Async)
		daemon.reply(wire.Reply{View: &wire.View{Faults: wire.Faults{{Cause: c.fault}}}})
		if c.fault != wire.Aborted {
			daemon.awaitRecover()
			alone := fixture.Layout(1)
			alone.Epoch, alone.Size, alone.MinRanks = 1, 2, 1
			daemon.place(alone)
		}
		if cause := causeOf(request); cause != c.want || data[0] != 5 || comm.Size() != 2 {
			t.Errorf("%+v: %s, with %v", c, cause, data)
		}
		if c.want == "<nil>" && !slices.Equal(request.Contributors(), []int{0}) {
			t.Errorf("%+v: the contributors are %v", c, request.Contributors())
		}
	}
}

func TestASubgroupNeedsAListWithThisRankOnce(t *testing.T) {
	_, c := connect(t, 0)
	for _, ranks := range [][]int{{1}, {0, 0}, {0, 2}, {-1, 0}, nil} {
		if _, err := c.Subgroup(t.Context(), ranks, 0); !errors.Is(err, errs.ErrInvalid) {
			t.Errorf("%v: %v", ranks, err)
		}
	}
}
