//go:build cuda

package device_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/client/cuda"
	"github.com/ringd/ringd/client/internal/device"
	"github.com/ringd/ringd/internal/gpu"
	"github.com/ringd/ringd/internal/gpu/testdriver"
	"github.com/ringd/ringd/internal/testbed"
)

const (
	placeVariable = "DEVICE_TEST_RANK"
	peerPath      = "RINGD_GPU_PATH=peer"
	// slowGPU makes a rank's work take long enough for the others to overtake it, unless they wait.
	slowGPU = "TESTCUDA_DELAY_US=2000"
)

func TestMain(m *testing.M) {
	if err := testdriver.Install(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	if os.Getenv(placeVariable) != "" {
		device.ShrinkStaging()
		os.Exit(m.Run())
	}
	os.Exit(testbed.Main(m))
}

// job runs the current test again in a process per rank.
type job struct {
	// layout counts each node's ranks, as in "2+1".
	layout string
	env    []string
	// own adds to the environment of single ranks.
	own map[int][]string
	// killed lists the ranks that are to die by SIGKILL.
	killed []int
	// logs, if set, checks all ranks' standard error.
	logs func(t *testing.T, text string)
}

func (j job) run(t *testing.T, body func(r *rank)) {
	t.Helper()
	if place := os.Getenv(placeVariable); place != "" {
		body(connect(t, place))
		return
	}
	var nodes []int
	for node, count := range strings.Split(j.layout, "+") {
		ranks, err := strconv.Atoi(count)
		must(t, err)
		nodes = append(nodes, slices.Repeat([]int{node}, ranks)...)
	}
	binary := os.Getenv("RINGD_BINARY")
	if binary == "" {
		binary = testbed.Ringd(t)
	}
	t.Setenv("RINGD_INTERFACE", "lo")
	id, err := client.NewUniqueID()
	must(t, err)
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	var ranks []*testbed.Process
	for rank, node := range nodes {
		common := []string{fmt.Sprintf("%s=%d %d %s", placeVariable, rank, len(nodes), id), fmt.Sprint("RINGD_NODE_NAME=node", node),
			"RINGD_BINARY=" + binary, "RINGD_INTERFACE=lo", "RINGD_TIMEOUT=40s", "RINGD_LOG_LEVEL=info", "GORACE=atexit_sleep_ms=0",
			"RINGD_TEST_GPU=" + os.Getenv("RINGD_TEST_GPU"), "TESTCUDA_DELAY_US=40"}
		command := testbed.Command{Args: []string{os.Args[0], "-test.v", "-test.run=" + pattern}, Env: slices.Concat(common, j.env, j.own[rank])}
		ranks = append(ranks, command.Start(t))
	}
	var logs string
	for rank, process := range ranks {
		result := process.Wait()
		logs += result.Stderr
		if slices.Contains(j.killed, rank) {
			if result.Code != 128+9 {
				t.Errorf("rank %d was not killed: %v", rank, result)
			}
		} else if result.Code != 0 || !strings.Contains(result.Stdout, "--- PASS: "+t.Name()+" ") {
			t.Errorf("rank %d: %v", rank, result)
		}
	}
	if j.logs != nil {
		j.logs(t, logs)
	}
}

// logged checks how often each text appears.
func logged(counts map[string]int) func(*testing.T, string) {
	return func(t *testing.T, logs string) {
		for text, want := range counts {
			if got := strings.Count(logs, text); got != want {
				t.Errorf("%q was logged %d times, want %d:\n%s", text, got, want, logs)
			}
		}
	}
}

// rank is one process of a job.
type rank struct {
	*testing.T
	ctx  context.Context
	comm *client.Comm
	// id is the rank at launch.
	id int
	// onHost makes the rank pass host memory to the calls of the table.
	onHost bool

	// What follows is set by useGPU.
	*testdriver.Trainer
	gpu     gpu.Info
	stream  gpu.Stream
	buffers [3]gpu.Ptr
}

func connect(t *testing.T, place string) *rank {
	r := &rank{T: t, ctx: context.Background()}
	var size int
	var id string
	_, err := fmt.Sscan(place, &r.id, &size, &id)
	must(t, err)
	r.comm, err = client.Connect(r.ctx, client.WithRank(r.id, size, id))
	must(t, err)
	t.Cleanup(func() { must(t, r.comm.Close()) })
	return r
}

const bufferBytes = 8 << 20

// useGPU starts a trainer. Ranks share GPUs where there are too few.
func (r *rank) useGPU() *rank {
	all, err := gpu.Devices()
	must(r.T, err)
	return r.useOrdinal(r.id % len(all))
}

func (r *rank) useOrdinal(ordinal int) *rank {
	all, err := gpu.Devices()
	must(r.T, err)
	r.Trainer, r.gpu = testdriver.NewTrainer(r.T, ordinal), all[ordinal]
	r.stream = r.NewStream()
	for i := range r.buffers {
		r.buffers[i] = r.Alloc(bufferBytes)
	}
	r.Cleanup(func() { must(r.T, r.comm.Close()) }) // before the trainer's memory goes
	return r
}

func bytesOf[T client.Element](data []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(data))), len(data)*int(unsafe.Sizeof(*new(T))))
}

// upload puts data one element into a buffer, so that it is aligned for nothing wider.
func upload[T client.Element](r *rank, buffer int, data []T) cuda.Slice[T] {
	p := r.buffers[buffer] + gpu.Ptr(unsafe.Sizeof(*new(T)))
	if len(data) > 0 {
		r.Write(p, bytesOf(data))
	}
	return cuda.Slice[T]{Ptr: uintptr(p), Len: len(data)}
}

func download[T client.Element](r *rank, tensor cuda.Slice[T]) []T {
	data := make([]T, tensor.Len)
	if len(data) > 0 {
		copy(bytesOf(data), r.Read(gpu.Ptr(tensor.Ptr), len(bytesOf(data))))
	}
	return data
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantSame[T client.Element](r *rank, what string, got, want []T) {
	r.Helper()
	if !slices.Equal(bytesOf(got), bytesOf(want)) {
		i := 0
		for i < len(got)-1 && got[i] == want[i] {
			i++
		}
		r.Fatalf("%s: element %d of %d is %v, want %v", what, i, len(want), got[i], want[i])
	}
}

func wantFault(r *rank, err error, cause client.Cause, parts ...string) (blamed []int) {
	r.Helper()
	fault, ok := errors.AsType[*client.Fault](err)
	if !ok || fault.Cause != cause {
		r.Fatalf("got %v, want a fault of cause %s", err, cause)
	}
	wantText(r, err, parts...)
	return fault.Ranks
}

func wantText(r *rank, err error, parts ...string) {
	r.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			r.Errorf("got error %v, want one with %q", err, part)
		}
	}
}

// settle gives work that wrongly runs early the time to do so.
func settle() { time.Sleep(30 * time.Millisecond) }
