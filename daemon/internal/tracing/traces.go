package tracing

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// quietFor is how long the writing node waits for others that have gone quiet, once its own ranks are gone.
	quietFor = time.Second
	// A batch is offered every offerEvery, for deliverWithin, since the writer may not have the epoch yet.
	offerEvery, deliverWithin = 100 * time.Millisecond, 2 * time.Second
	// othersLeaveWithin is how long a rank that leaves waits to see whether it is the node's last.
	othersLeaveWithin = 300 * time.Millisecond
)

// Traces is one daemon's part in the trace of each launch. It is safe for concurrent use.
type Traces struct {
	self wire.Node
	send func(context.Context, wire.Node, *Batch) (time.Duration, error)
	log  *slog.Logger

	mu       sync.Mutex
	byLaunch map[string]*trace
}

// trace outlives its launch's groups, so that a program which connects again adds to the file.
type trace struct {
	path string
	// recorder is nil while no epoch is traced. recording counts those that have yet to deliver everything.
	recorder  *recorder
	recording int
	// writer is the first node of the newest whole group, for as long as it is in it.
	writer wire.Node
	// timeline is nil on the other nodes. awaited holds the nodes that may still send to it.
	timeline *timeline
	awaited  map[uint64]bool
	heardAt  time.Time
}

// New takes a function that calls Receive on another daemon.
func New(self wire.Node, send func(context.Context, wire.Node, *Batch) (time.Duration, error), log *slog.Logger) *Traces {
	return &Traces{self: self, send: send, log: log, byLaunch: map[string]*trace{}}
}

// Attach has an epoch's local ranks record their calls, if their launch is traced. The whole job's group starts that, given
// a path. The ranks must not have the window yet.
func (ts *Traces) Attach(path string, window *shm.Window, layout *wire.Layout, ranks []int) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t := ts.byLaunch[layout.Job]
	if t == nil {
		if path == "" || layout.Name != "" {
			return
		}
		maps.DeleteFunc(ts.byLaunch, func(_ string, old *trace) bool { return old.recording == 0 })
		t = &trace{path: path}
		ts.byLaunch[layout.Job] = t
	}
	if layout.Name == "" {
		t.chooseWriter(layout, ts.self.Boot)
	}
	if t.recorder == nil {
		t.recorder = newRecorder(layout.Job, func(batch *Batch) (time.Duration, error) { return ts.deliver(t, batch) }, ts.log)
		t.recording++
		go ts.record(t, t.recorder)
	}
	t.recorder.attach(window, layout, ranks)
}

func (t *trace) chooseWriter(layout *wire.Layout, self uint64) {
	if layout.NodeIndex(t.writer.Boot) < 0 {
		t.writer = layout.Nodes[0]
	}
	if t.writer.Boot != self {
		return
	}
	if t.timeline == nil {
		path := t.path
		if layout.Epoch > 0 {
			// The first writer is lost, and its file may be this very one.
			path = fmt.Sprintf("%s.epoch%d", path, layout.Epoch)
		}
		t.timeline = newTimeline(path)
	}
	t.awaited = map[uint64]bool{}
	for _, node := range layout.Nodes {
		t.awaited[node.Boot] = true
	}
}

// ifRecording calls use, under the lock, if a launch has a recorder.
func (ts *Traces) ifRecording(launch string, use func(*trace)) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if t := ts.byLaunch[launch]; t != nil && t.recorder != nil {
		use(t)
	}
}

// Detach takes a window's last spans.
func (ts *Traces) Detach(launch string, window *shm.Window) {
	ts.ifRecording(launch, func(t *trace) { t.recorder.detach(window) })
}

// Fault marks the moment at which this node has learnt of one.
func (ts *Traces) Fault(launch string, fault *wire.Fault) {
	ts.ifRecording(launch, func(t *trace) { t.recorder.fault(fault) })
}

// End has what is left of a launch's spans delivered. All its windows must have been detached.
func (ts *Traces) End(launch string) {
	ts.ifRecording(launch, func(t *trace) {
		close(t.recorder.ending)
		t.recorder = nil
	})
}

func (ts *Traces) record(t *trace, r *recorder) {
	r.run()
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t.heardAt = time.Now()
	for t.recorder == nil && len(t.awaited) > 0 && time.Since(t.heardAt) < quietFor {
		ts.mu.Unlock()
		time.Sleep(3 * time.Millisecond)
		ts.mu.Lock()
	}
	t.recording--
}

func (ts *Traces) deliver(t *trace, batch *Batch) (time.Duration, error) {
	ts.mu.Lock()
	writer := t.writer
	ts.mu.Unlock()
	if writer.Boot == ts.self.Boot {
		batch.Offset = 0
		return ts.Receive(writer, batch), nil
	}
	for start := time.Now(); time.Since(start) < deliverWithin; time.Sleep(offerEvery) {
		ctx, cancel := context.WithTimeout(context.Background(), deliverWithin)
		clock, err := ts.send(ctx, writer, batch)
		cancel()
		if err != nil || clock != 0 {
			return clock, err
		}
	}
	return 0, errors.New(writer.Host + " writes no trace of this launch; give all ranks the same --trace")
}

// Receive writes a node's batch. It returns this node's clock, or zero if it writes no such trace.
func (ts *Traces) Receive(from wire.Node, batch *Batch) time.Duration {
	ts.mu.Lock()
	t := cmp.Or(ts.byLaunch[batch.Launch], new(trace))
	timeline := t.timeline
	ts.mu.Unlock()
	if timeline == nil {
		return 0
	}
	if batch.isEmpty() {
		return shm.NodeClock()
	}
	if err := timeline.write(from.Host, batch); err != nil {
		ts.log.Warn("the trace ends here; the job goes on", "error", err)
	}
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t.heardAt = time.Now()
	if batch.Last {
		delete(t.awaited, from.Boot)
	}
	return shm.NodeClock()
}

// Settled reports whether a rank that has waited so long since it left may exit. The node's last one waits until the
// launch's spans have reached the file.
func (ts *Traces) Settled(launch string, waited time.Duration) bool {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t := ts.byLaunch[launch]
	return t == nil || t.recording == 0 || (t.recorder != nil && waited > othersLeaveWithin)
}

// Busy reports whether any spans have yet to reach their file.
func (ts *Traces) Busy() bool {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	return slices.ContainsFunc(slices.Collect(maps.Values(ts.byLaunch)), func(t *trace) bool { return t.recording > 0 })
}
