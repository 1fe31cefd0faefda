package attach

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

var accepted = wire.Reply{Version: wire.Version, Accepted: true}

// TestMain plays the daemon when spawn starts this program. It stays until each of the job's ranks has come and gone.
func TestMain(m *testing.M) {
	if !slices.Equal(os.Args[1:], []string{"daemon", "--spawned"}) {
		os.Exit(m.Run())
	}
	var spawned Spawned
	listener, err := net.FileListener(os.NewFile(3, "socket"))
	if errors.Join(err, wire.ReadFrame(os.Stdin, &spawned)) != nil {
		os.Exit(1)
	}
	var ranks sync.WaitGroup
	ranks.Add(spawned.Job.Size)
	time.AfterFunc(time.Minute, func() { os.Exit(1) })
	go serve(listener, func(conn *wire.Conn) {
		defer ranks.Done()
		_ = conn.Send(accepted, 0)
		_, _ = conn.Receive(new(wire.Request), 0)
	})
	ranks.Wait()
	syscall.Exit(0) // os.Exit lingers under the race detector
}

// serve answers only requests to hold, since any ringd status on this machine may come by.
func serve(listener net.Listener, answer func(*wire.Conn)) {
	for raw, err := listener.Accept(); err == nil; raw, err = listener.Accept() {
		if conn, err := wire.NewConn(raw.(*net.UnixConn)); err == nil {
			go func() {
				defer conn.Close()
				var request wire.Request
				if _, err := conn.Receive(&request, 0); err == nil && request.Hold && request.Version == wire.Version {
					answer(conn)
				}
			}()
		}
	}
}

func listen(t *testing.T, socket string, answer func(*wire.Conn)) {
	t.Helper()
	listener, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	go serve(listener, answer)
}

func TestADaemonThatHangsUpIsAbsentAndOneThatObjectsOrStallsIsNot(t *testing.T) {
	for _, c := range []struct {
		answer func(*wire.Conn, context.CancelFunc)
		want   string
		absent bool
	}{
		{nil, "no daemon is listening", true},
		{func(*wire.Conn, context.CancelFunc) {}, "no daemon is listening", true},
		{func(c *wire.Conn, _ context.CancelFunc) { _ = c.Send(wire.Reply{Refusal: "full\x1b"}, 0) }, "full?", false},
		{func(c *wire.Conn, _ context.CancelFunc) { _ = c.Send(wire.Reply{Version: 99}, 0) }, "speaks protocol version 99", false},
		{func(c *wire.Conn, giveUp context.CancelFunc) {
			giveUp()
			_, _ = c.Receive(new(wire.Request), 0)
		}, fmt.Sprintf("(pid %d) did not answer", os.Getpid()), false},
	} {
		socket := "@attach-test/" + rand.Text()
		ctx, cancel := context.WithCancel(t.Context())
		if c.answer != nil {
			listen(t, socket, func(conn *wire.Conn) { c.answer(conn, cancel) })
		}
		_, _, err := Ask(ctx, socket, wire.Request{Hold: true})
		cancel()
		if !strings.Contains(fmt.Sprint(err), c.want) || errors.Is(err, ErrAbsent) != c.absent {
			t.Errorf("the error is %v, want %q", err, c.want)
		}
	}
}

func TestRanksThatComeTogetherStartOneDaemonInAProcessGroupOfItsOwn(t *testing.T) {
	j, s := job.Job{ID: rand.Text(), Size: 4}, settings.Settings{Binary: "/proc/self/exe", StartTimeout: time.Minute}
	pids := make([]int, j.Size)
	var ranks sync.WaitGroup
	for rank := range pids {
		ranks.Go(func() {
			conn, err := Own(t.Context(), j, s, wire.Request{Hold: true})
			if err != nil {
				t.Error(err)
				return
			}
			pids[rank] = conn.Pid
			t.Cleanup(conn.Close)
		})
	}
	ranks.Wait()
	if group, err := syscall.Getpgid(pids[0]); slices.Min(pids) != slices.Max(pids) || pids[0] == os.Getpid() || group != pids[0] {
		t.Errorf("the daemons are %v, the first in group %d (%v)", pids, group, err)
	}
}

func TestADaemonThatCannotStartIsAnError(t *testing.T) {
	for binary, want := range map[string]string{"false": "ended as it started: exit status 1",
		filepath.Join(t.TempDir(), "absent"): "start this node's daemon"} {
		_, err := Own(t.Context(), job.Job{ID: rand.Text()}, settings.Settings{Binary: binary, StartTimeout: time.Minute}, wire.Request{Hold: true})
		if !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: the error is %v, want %q", binary, err, want)
		}
	}
}

func TestAWrapperHoldsTheStandingDaemonAndTellsItHowItsTrainerEnded(t *testing.T) {
	j, s := job.Job{ID: rand.Text(), Allocation: rand.Text(), Rank: 3}, settings.Settings{Binary: "false", DeadAfter: time.Minute}
	var exited, left wire.Request
	heard := make(chan struct{})
	listen(t, StandingSocket(j, s), func(conn *wire.Conn) {
		defer close(heard)
		_, _ = conn.Send(accepted, 0), conn.Send(wire.Reply{Over: j.ID}, 0)
		_, _ = conn.Receive(&exited, 0)
		_, _ = conn.Receive(&left, 0)
	})
	held, err := Hold(t.Context(), j, s)
	if err != nil {
		t.Fatal(err)
	}
	for deadline := time.Now().Add(time.Minute); !held.JobOver(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the wrapper never hears that its job is over")
		}
	}
	held.Exited(4711, 9, true)
	held.Close()
	<-heard
	if e := exited.Exited; e == nil || e.Join.Rank != 3 || e.Pid != 4711 || e.Status != 9 || !e.Final || left.Leave == nil || left.Leave.Launch != j.ID {
		t.Errorf("the daemon heard %+v, then %+v", e, left.Leave)
	}
}

func TestOnlyAFixedStepOfASlurmJobLooksForAStandingDaemon(t *testing.T) {
	for _, c := range []struct {
		allocation string
		minRanks   int
		want       string
	}{{"job", 0, job.SocketName("job", "n")}, {"", 0, ""}, {"step", 0, ""}, {"job", 1, ""}} {
		if got := StandingSocket(job.Job{ID: "step", Allocation: c.allocation}, settings.Settings{NodeName: "n", MinRanks: c.minRanks}); got != c.want {
			t.Errorf("%+v: %q", c, got)
		}
	}
}

func TestAJoinNeedsTheWholeAllocationOnlyIfItsHostsAreUnknown(t *testing.T) {
	for want, j := range map[string]job.Job{"a": {Hosts: []string{"a"}}, "a b": {}, "": {OneNode: true}} {
		j.AllocationHosts = []string{"a", "b"}
		if join := JoinRequest(j, settings.Settings{Trace: "trace.json"}); strings.Join(join.Needs, " ") != want || !filepath.IsAbs(join.Trace) {
			t.Errorf("%+v asks for %+v", j, join)
		}
	}
}

func TestTheDefaultStartTimeoutGrowsWithTheJob(t *testing.T) {
	chosen := settings.Default()
	chosen.StartTimeout = time.Second
	for want, join := range map[time.Duration]wire.Join{
		time.Minute:     JoinRequest(job.Job{Size: 512, LocalSize: 8}, settings.Default()),
		3 * time.Minute: JoinRequest(job.Job{Size: 2048, Hosts: make([]string, 256)}, settings.Default()),
		9 * time.Minute: JoinRequest(job.Job{Size: 1024}, settings.Default()),
		time.Second:     JoinRequest(job.Job{Size: 1024}, chosen),
	} {
		if join.Timeout != want {
			t.Errorf("%d ranks get %v, not %v", join.Size, join.Timeout, want)
		}
	}
}
