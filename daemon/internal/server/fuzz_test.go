package server

import (
	"context"
	"io"
	"log/slog"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/daemon/internal/agree"
	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/daemon/internal/launch"
	"github.com/ringd/ringd/daemon/internal/mesh"
	"github.com/ringd/ringd/daemon/internal/roster"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

var (
	peers   = []wire.Node{{Boot: 2, Host: "second"}, {Boot: 3, Host: "third"}}
	running = epoch.ID{Group: 7}
)

func must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

// fuzzServer gives each input to a daemon that is the first node of a running elastic group. Afterwards
// that daemon must be able to exit.
func fuzzServer(f *testing.F, feed func(s *Server, rank *client, input []byte), seeds ...any) {
	// The mesh is closed, so that no address in an input is ever dialled.
	network := must(mesh.Open(mesh.Config{JobID: "fuzz", Boot: 1, Secret: []byte("secret"), Interface: "lo", Log: slog.New(slog.DiscardHandler)}))(f)
	network.Close(0)
	for _, seed := range seeds {
		f.Add(must(wire.Marshal(seed))(f))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		s := New(job.Job{ID: "fuzz"}, settings.Default(), false)
		s.mesh, s.local, s.log = network, network.Self(), slog.New(slog.DiscardHandler)
		rank := connect(t, s, &wire.Join{Job: "fuzz", Size: 3, MinRanks: 1, OneNode: true, Timeout: time.Minute})
		layout := &wire.Layout{Group: running.Group, Job: "fuzz", Size: 4, MinRanks: 1, Lanes: 1}
		layout.Seat(0, s.local, rank.Ticket)
		layout.Seat(1, peers[0], 0)
		layout.Seat(2, peers[1], 0)
		s.locked(func() {
			s.node.Install(layout)
			s.drain()
			s.handle(rank.connection, &wire.Request{Recover: &wire.Recover{Admit: true}})
		})

		feed(s, rank, input)

		s.locked(func() { s.tick(time.Second, 0) })
		s.locked(func() {
			for _, c := range s.clients {
				s.part(c, goodbye)
			}
		})
		for c := range s.connections {
			s.hangUp(c)
		}
		defer s.descriptors.release()
		for start, now := time.Now(), time.Second; !s.closeIfIdle(t.Context()); now += time.Minute {
			if time.Since(start) > 8*time.Second {
				t.Fatalf("the daemon stays for %d epochs, %d calls and %d tasks", len(slices.Collect(s.node.Groups())), len(s.calls), s.tasks)
			}
			s.locked(func() { s.tick(now, 0) })
			time.Sleep(100 * time.Microsecond)
		}
	})
}

func connect(t testing.TB, s *Server, join *wire.Join) *client {
	pair := must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))(t)
	near, far := os.NewFile(uintptr(pair[0]), "near"), os.NewFile(uintptr(pair[1]), "far")
	conn := must(wire.NewConn(must(net.FileConn(near))(t).(*net.UnixConn)))(t)
	go func() {
		_, _ = io.Copy(io.Discard, far)
		wire.CloseFiles([]*os.File{near, far})
	}()
	t.Cleanup(conn.Close)
	return s.admit(conn, join).seats[0]
}

func FuzzPeerMessage(f *testing.F) {
	news := &epoch.State{Faults: wire.Faults{{Cause: wire.NodeLost, Ranks: []int{2}}}, Dead: []int{2}, Left: []int{1}, Resigned: []int{1},
		Applicants: []agree.Applicant{{Rank: 3, Node: wire.Node{Boot: 4}}}}
	const report, decided = 1, 10
	about := func(message epoch.Message) launch.Message {
		message.ID = running
		return launch.Message{Epoch: &message}
	}
	fuzzServer(f, func(s *Server, _ *client, input []byte) {
		for _, peer := range peers {
			s.onMessage(peer, input)
		}
	}, about(epoch.Message{State: news, WantState: true}), about(epoch.Message{Outdated: true}),
		about(epoch.Message{Vote: &agree.Message{Kind: report, Version: 1, Report: agree.Report{Ranks: []int{1}, Held: 1}}}),
		about(epoch.Message{Vote: &agree.Message{Kind: decided, Decision: agree.Decision{
			Survivors: []agree.Survivor{{Node: 0, Ranks: []int{0}}}, Admitted: news.Applicants}}}),
		about(epoch.Message{Vote: &agree.Message{Kind: decided, Decision: agree.Decision{
			Survivors: []agree.Survivor{{Node: 0, Ranks: []int{0}}}, Admitted: []agree.Applicant{{Rank: 9}}}}}))
}

func FuzzPeerCall(f *testing.F) {
	entries := []roster.Entry{{Rank: 3, ID: 3, Ticket: 1}}
	var seeds []any
	for _, q := range []launch.Question{
		{ID: running, Fetch: true},
		{ID: running, State: &epoch.State{Dead: []int{0}}},
		{ID: running, Survey: &launch.SurveyOrder{Nodes: []int{0, 2}, Within: time.Millisecond, Watcher: 1}},
		{ID: running, Survey: &launch.SurveyOrder{Within: time.Millisecond, Launch: true, Gauged: true}},
		{Behind: &launch.Behind{Launch: "fuzz", Ranks: []int{0, 9}}},
		{Inquiry: &launch.Inquiry{Launch: "fuzz"}},
		{Register: &roster.Registration{Job: "fuzz", Size: 4, Entries: entries}},
		{Register: &roster.Registration{Job: "fuzz", Name: "pair", Size: 4, Lanes: 1, Entries: entries}},
	} {
		seeds = append(seeds, question{Launch: q})
	}
	fuzzServer(f, func(s *Server, _ *client, input []byte) {
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Millisecond)
		defer cancel()
		for _, peer := range peers {
			s.onCall(ctx, peer, input)
		}
	}, seeds...)
}

func FuzzLayout(f *testing.F) {
	next := wire.Layout{Group: running.Group, Epoch: 1, Job: "fuzz", Size: 4, MinRanks: 1, Lanes: 2}
	next.Seat(0, wire.Node{Boot: 1}, 1)
	next.Seat(1, wire.Node{Boot: 1}, 0)
	next.Seat(2, peers[0], 0)
	fuzzServer(f, func(s *Server, rank *client, input []byte) {
		var layout wire.Layout
		if wire.Unmarshal(input, &layout) != nil {
			return
		}
		// An input cannot guess the random ticket, so 1 stands for it.
		for i, member := range layout.Members {
			if member.Ticket == 1 {
				layout.Members[i].Ticket = rank.Ticket
			}
		}
		s.locked(func() { s.node.Install(&layout) })
	}, next)
}

func FuzzLocalRequest(f *testing.F) {
	join := wire.Join{Job: "other", Size: 1, OneNode: true}
	fuzzServer(f, func(s *Server, rank *client, input []byte) {
		var request wire.Request
		if wire.Unmarshal(input, &request) != nil {
			return
		}
		if request.Join != nil && s.node.Check(request.Join) == "" {
			request.Join.Trace = "" // it names a file to write
			s.admit(rank.conn, request.Join)
		}
		s.locked(func() { s.handle(rank.connection, &request) })
	}, wire.Request{Join: &join}, wire.Request{Join: &wire.Join{Job: "fuzz", Rank: 3, Size: 4, MinRanks: 1}},
		wire.Request{Label: "dp"}, wire.Request{Whereabouts: new(wire.Whereabouts)},
		wire.Request{Seat: 1, Join: &wire.Join{Job: "fuzz", Size: 2, Subgroup: &wire.Subgroup{Name: "pair", IDs: []int{1, 0}, Leader: peers[0]}}},
		wire.Request{Exited: &wire.Exit{Pid: 1, Status: 9, Join: join}},
		wire.Request{Raise: &wire.Fault{Cause: wire.Timeout, Ranks: []int{0}, From: 1}})
}
