//go:build cuda

package gpu_test

import (
	"bytes"
	"context"
	"math/rand/v2"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/gpu"
	"github.com/ringd/ringd/internal/gpu/testdriver"
)

const patience = time.Minute

func TestMain(m *testing.M) { os.Exit(testdriver.Main(m)) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got error %v, want one with %q", err, part)
		}
	}
}

func wantBytes(t *testing.T, what string, got, want []byte) {
	t.Helper()
	if len(got) != len(want) {
		t.Fatalf("%s: got %d bytes, want %d", what, len(got), len(want))
	}
	for i := range want {
		if got[i] != want[i] {
			from, to := i&^7, min(i&^7+8, len(want))
			t.Fatalf("%s: at byte %d got % x, want % x", what, from, got[from:to], want[from:to])
		}
	}
}

func noise(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data) // never fails
	return data
}

func filled(value byte, size int) []byte { return bytes.Repeat([]byte{value}, size) }

func limited(t *testing.T, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	t.Cleanup(cancel)
	return ctx
}

// open returns a Device in the trainer's context, closed when the test ends.
func open(t *testing.T, trainer *testdriver.Trainer) *gpu.Device {
	t.Helper()
	d, err := openAt(trainer.Alloc(1), 1)
	must(t, err)
	t.Cleanup(func() { must(t, d.Close(limited(t, patience))) })
	return d
}

func start(t *testing.T) (*testdriver.Trainer, *gpu.Device) {
	t.Helper()
	trainer := testdriver.NewTrainer(t, 0)
	return trainer, open(t, trainer)
}

// sharedWindow maps a memfd, as the client does with the daemon's. It stays mapped, so that
// Close may unpin it at any time.
func sharedWindow(t *testing.T, size int) []byte {
	t.Helper()
	fd, err := unix.MemfdCreate("window", unix.MFD_CLOEXEC)
	must(t, err)
	must(t, unix.Ftruncate(fd, int64(size)))
	window, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	must(t, err)
	must(t, unix.Close(fd))
	return window
}

func pinnedWindow(t *testing.T, d *gpu.Device, size int) []byte {
	t.Helper()
	window := sharedWindow(t, size)
	must(t, d.Pin(window))
	return window
}

func mark(t *testing.T, d *gpu.Device) gpu.Ticket {
	t.Helper()
	ticket, err := d.Mark()
	must(t, err)
	return ticket
}

func reached(t *testing.T, d *gpu.Device, ticket gpu.Ticket) bool {
	t.Helper()
	done, err := d.Reached(ticket)
	must(t, err)
	return done
}

func eventually(t *testing.T, what string, happened func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !happened(); time.Sleep(20 * time.Microsecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func await(t *testing.T, d *gpu.Device, ticket gpu.Ticket) {
	t.Helper()
	eventually(t, "a ticket", func() bool { return reached(t, d, ticket) })
}

func drain(t *testing.T, d *gpu.Device) {
	t.Helper()
	must(t, d.Drain(limited(t, patience)))
}

func isChild() bool { return os.Getenv("GPU_TEST_CHILD") != "" }

// spawn runs the current test again in a new process, and returns a wait for its verdict.
func spawn(t *testing.T, env ...string) (wait func()) {
	t.Helper()
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	child := exec.CommandContext(limited(t, 2*patience), os.Args[0], "-test.v", "-test.run="+pattern)
	child.Env = append(append(os.Environ(), "GPU_TEST_CHILD=1", "GORACE=atexit_sleep_ms=0"), env...)
	var output bytes.Buffer
	child.Stdout, child.Stderr = &output, &output
	must(t, child.Start())
	return func() {
		t.Helper()
		err := child.Wait()
		if err == nil && strings.Contains(output.String(), "--- SKIP: "+t.Name()+" ") {
			t.Skipf("%s", &output)
		}
		if err != nil || !strings.Contains(output.String(), "--- PASS: "+t.Name()+" ") {
			t.Errorf("child with %q: %v\n%s", env, err, &output)
		}
	}
}

// inFreshProcess runs body where the driver has not started yet and sees env.
func inFreshProcess(t *testing.T, body func(), env ...string) {
	t.Helper()
	if isChild() {
		body()
	} else {
		spawn(t, env...)()
	}
}

func openAt(tensor gpu.Ptr, size int) (*gpu.Device, error) {
	place, err := gpu.Locate(tensor, size)
	if err != nil {
		return nil, err
	}
	return place.Open()
}
