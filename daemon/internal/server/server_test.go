package server

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

// daemon serves one job on one node, in this process.
type daemon struct {
	*testing.T
	socket *net.UnixAddr
	ended  chan error
}

func newDaemon(t *testing.T) daemon {
	d := daemon{t, &net.UnixAddr{Name: fmt.Sprintf("@server-test-%x", rand.Uint64()), Net: "unix"}, make(chan error, 1)}
	listener := must(net.ListenUnix("unix", d.socket))(t)
	s := New(job.Job{ID: "job", OneNode: true}, settings.Default(), false)
	go func() { d.ended <- s.Serve(context.Background(), listener) }()
	return d
}

func (d daemon) ask(request wire.Request) *wire.Conn {
	conn := must(wire.NewConn(must(net.DialUnix("unix", nil, d.socket))(d)))(d)
	d.Cleanup(conn.Close)
	request.Version = cmp.Or(request.Version, wire.Version)
	d.send(conn, request)
	return conn
}

func (d daemon) send(conn *wire.Conn, request wire.Request) {
	if err := conn.Send(request, time.Minute); err != nil {
		d.Fatal(err)
	}
}

func (d daemon) join(rank, size int, change func(*wire.Join)) *wire.Conn {
	join := &wire.Join{Job: "job", Rank: rank, Size: size, OneNode: true, Timeout: time.Minute}
	if change != nil {
		change(join)
	}
	return d.ask(wire.Request{Join: join})
}

// await returns the first reply that a test accepts.
func (d daemon) await(conn *wire.Conn, accept func(*wire.Reply) bool) *wire.Reply {
	d.Helper()
	for {
		var reply wire.Reply
		wire.CloseFiles(must(conn.Receive(&reply, time.Minute))(d))
		if accept(&reply) {
			return &reply
		}
	}
}

func isAccepted(r *wire.Reply) bool { return r.Accepted }
func isOutcome(r *wire.Reply) bool  { return r.Epoch != nil || r.Refusal != "" }

func (d daemon) wantRefusal(conn *wire.Conn, text string) {
	d.Helper()
	if reply := d.await(conn, isOutcome); !strings.Contains(reply.Refusal, text) {
		d.Errorf("want %q: %+v", text, reply)
	}
}

func TestAGroupFormsOutlivesARankAndTakesItsDaemonWithIt(t *testing.T) {
	d := newDaemon(t)
	second, first := d.join(1, 2, nil), d.join(0, 2, nil)
	for rank, conn := range []*wire.Conn{first, second} {
		if given := d.await(conn, isOutcome).Epoch; given == nil || given.Rank != rank || len(given.Layout.Members) != 2 {
			t.Fatalf("rank %d got %+v", rank, given)
		}
	}
	d.send(first, wire.Request{Leave: new(wire.Leave)})
	if view := d.await(second, func(r *wire.Reply) bool { return r.View != nil }).View; !strings.Contains(view.Faults[0].Message, "closed the group after 0 calls") {
		t.Errorf("%+v", view)
	}
	d.send(second, wire.Request{Recover: new(wire.Recover)})
	if given := d.await(second, isOutcome).Epoch; given.Rank != 0 || given.Layout.Epoch != 1 || !slices.Equal(given.Layout.IDs(), []int{1}) {
		t.Errorf("%+v", given)
	}
	second.Close()
	if err := <-d.ended; err != nil {
		t.Error(err)
	}
}

func TestRanksThatContradictEachOtherAreAllTold(t *testing.T) {
	for text, change := range map[string]func(*wire.Join){
		"duplicate rank":     func(j *wire.Join) { j.Rank = 0 },
		"that the size is 4": func(j *wire.Join) { j.Size = 4 },
		"--min-ranks is 2":   func(j *wire.Join) { j.MinRanks = 2 },
		"missing rank 2":     func(j *wire.Join) { j.Timeout = time.Millisecond },
	} {
		d := newDaemon(t)
		first := d.join(0, 3, nil)
		d.await(first, isAccepted)
		d.wantRefusal(d.join(1, 3, change), text)
		d.wantRefusal(first, text)
	}
}

func TestARankThatFailsBeforeItJoinsEndsTheWait(t *testing.T) {
	d := newDaemon(t)
	wrapper, first := d.ask(wire.Request{Hold: true}), d.join(0, 2, nil)
	d.await(first, isAccepted)
	d.send(wrapper, wire.Request{Exited: &wire.Exit{Pid: 1, Status: 3 << 8, Join: wire.Join{Job: "job", Rank: 1, Size: 2, OneNode: true}}})
	d.wantRefusal(first, "exited with code 3 before the group formed")
}

func TestRequestsThatCannotBeServed(t *testing.T) {
	d := newDaemon(t)
	d.await(d.ask(wire.Request{Hold: true}), isAccepted)
	d.wantRefusal(d.ask(wire.Request{Version: wire.Version + 1}), "use one release")
	d.wantRefusal(d.ask(wire.Request{Recover: new(wire.Recover)}), "the first request must be")
	d.wantRefusal(d.join(2, 2, nil), "no rank 2")
	d.wantRefusal(d.join(0, 1<<20, nil), "1 to 32768 ranks")
	d.wantRefusal(d.join(0, 2, func(j *wire.Join) { j.Job, j.OneNode, j.Needs = "step", false, []string{"far"} }), "do not run on far")
}
