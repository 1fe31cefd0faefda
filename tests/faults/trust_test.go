package faults

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/internal/attach"
	"github.com/ringd/ringd/internal/testbed"
	"github.com/ringd/ringd/internal/wire"
	"github.com/ringd/ringd/tests/internal/puppet"
	"github.com/ringd/ringd/tests/internal/testjob"
)

// asNobody runs work on a thread that has another uid, and that ends afterwards.
func asNobody(t *testing.T, work func() error) {
	t.Helper()
	if os.Geteuid() != 0 {
		testbed.Missing(t, "root, to act as another user")
	}
	done := make(chan error)
	go func() {
		const nobody, unchanged = 65534, ^uintptr(0)
		runtime.LockOSThread()
		if unix.Gettid() == os.Getpid() {
			// The main thread never ends, so it is kept busy while another one does the work.
			defer runtime.UnlockOSThread()
			asNobody(t, work)
			done <- nil
		} else if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, unchanged, nobody, unchanged); errno != 0 {
			done <- errno
		} else {
			done <- work()
		}
	}()
	if err := <-done; err != nil {
		t.Error(err)
	}
}

func frame(t *testing.T, request wire.Request) []byte {
	t.Helper()
	request.Version = wire.Version
	encoded, err := wire.Frame(request)
	if err != nil {
		t.Fatal(err)
	}
	return encoded
}

// answerTo returns all that the daemon says before it hangs up.
func answerTo(socket string, input []byte) ([]byte, error) {
	conn, err := net.Dial("unix", socket)
	if err != nil {
		return nil, err
	}
	err = conn.SetDeadline(time.Now().Add(testjob.Patience))
	_, _ = conn.Write(input) // the daemon need not read it all
	answer, readErr := io.ReadAll(conn)
	if errors.Is(readErr, unix.ECONNRESET) {
		readErr = nil
	}
	return answer, errors.Join(err, readErr, conn.Close())
}

func TestAnotherUserCannotUseTheSocket(t *testing.T) {
	t.Parallel()
	c := testjob.Launch(t, []int{2})
	status := frame(t, wire.Request{Status: true})
	if answer, err := answerTo(c.Ranks[0].Socket, status); err != nil || len(answer) == 0 {
		t.Fatalf("the job's own user got %q, %v", answer, err)
	}
	asNobody(t, func() error {
		answer, err := answerTo(c.Ranks[0].Socket, status)
		if len(answer) > 0 {
			return fmt.Errorf("another user got %q", answer)
		}
		return err
	})
	c.Ranks.Must("Call", calling(small))
}

func TestTrainerRefusesAnotherUsersDaemon(t *testing.T) {
	t.Parallel()
	socket := fmt.Sprint("@ringd-test/", rand.Uint64())
	asNobody(t, func() error {
		listener, err := net.Listen("unix", socket)
		if err == nil {
			t.Cleanup(func() { _ = listener.Close() })
		}
		return err
	})
	if _, _, err := attach.Ask(t.Context(), socket, wire.Request{Hold: true}); err == nil || !strings.Contains(err.Error(), "uid 65534") {
		t.Errorf("got %v", err)
	}
}

func TestGarbageOnTheSocket(t *testing.T) {
	t.Parallel()
	c := testjob.Launch(t, []int{2, 1}, impatient)
	batch := train(c.Ranks)
	sized := func(length int, body ...byte) []byte {
		return append(binary.LittleEndian.AppendUint32(nil, uint32(length)), body...)
	}
	noise := make([]byte, 1000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise) // never fails
	hold := frame(t, wire.Request{Hold: true})
	inputs := map[string][]byte{
		"silence":                   nil,
		"half a length":             {1, 0},
		"a length and no more":      sized(wire.MaxMessage),
		"an oversized length":       sized(1<<32 - 1),
		"noise":                     sized(len(noise), noise...),
		"an oversized array":        sized(5, 0xdd, 0xff, 0xff, 0xff, 0xff),
		"deep nesting":              sized(1<<20, []byte(strings.Repeat("\x91", 1<<20))...),
		"a fault with no group":     frame(t, wire.Request{Raise: &wire.Fault{Cause: wire.Aborted}}),
		"an impossible rank":        frame(t, wire.Request{Join: &wire.Join{Rank: -1, Size: 1}}),
		"an impossible size":        frame(t, wire.Request{Join: &wire.Join{Size: 1 << 40}}),
		"noise after a good opener": append(hold, noise...),
	}
	results := make(chan error)
	for name, input := range inputs {
		go func() {
			_, err := answerTo(c.Ranks[0].Socket, input)
			if err != nil {
				err = fmt.Errorf("the daemon did not hang up on %s: %w", name, err)
			}
			results <- err
		}()
	}
	for range inputs {
		if err := <-results; err != nil {
			t.Error(err)
		}
	}
	batch.AwaitStep()
	batch.Halt()
}

func TestWrongKeyCannotJoin(t *testing.T) {
	t.Parallel()
	c := testjob.Launch(t, []int{1, 1, 1}, elastic)
	batch := train(c.Ranks).Without(2)
	c.Signal(unix.SIGKILL, c.Ranks[2].Process)
	batch.AwaitStep()
	c.Spawn(2, "RINGD_NODE_NAME=stranger", "RINGD_TASK_SECRET="+strings.Repeat("ab", 32), "RINGD_START_TIMEOUT=2s")
	if report := c.Accept(1)[0].Do("Connect", puppet.Order{}); !strings.Contains(report.Error, "secret") {
		t.Errorf("got %v", report)
	}
	batch.AwaitStep()
	respawn(c, batch, 2).Halt()
}

// The scribbler's own group may fail or go wrong in any way but a crash. It has a fresh window after Recover.
func TestScribblerHarmsNoOtherGroup(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		c := testjob.Launch(t, layout)
		others := puppet.Order{Group: "others", Ranks: []int{0, 2, 3}, Count: 10}
		c.Ranks.Without(1).Must("Subgroup", others)
		for seed, places := range []int{0, 1000, 100, 100, 30, 30, 10, 10} {
			doomed := c.Ranks.Start("Work", puppet.Order{Seed: uint64(seed), Within: 5 * settle, Trusting: true})
			beside := c.Ranks.Without(1).Start("Work", others)
			if c.Ranks[1].Do("Scribble", puppet.Order{Seed: uint64(seed), Count: places}).Steps == 0 {
				t.Fatal("found no window to scribble on")
			}
			beside.Must()
			for _, report := range doomed.Wait() {
				if report.Cause != client.Corrupt && report.Cause != client.Mismatch && report.Cause != client.Timeout {
					t.Errorf("got %v", report)
				}
			}
			c.Ranks.Without(1).Must("Work", others)
			recovers(t, c.Ranks)
		}
	})
}
