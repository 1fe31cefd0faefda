package tracing

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// Traces is one daemon's part in the trace of each launch. It is safe for concurrent use.
type Traces struct {
	self wire.Node
	send func(context.Context, wire.Node, *Batch) (time.Duration, error)
	log  *slog.Logger

	mu       sync.Mutex // also guards each trace
	byLaunch map[string]*trace
}

// trace outlives its launch's groups, so that a program which connects again adds to the file.
type trace struct {
	launch, path string
	// isOpen is set while the launch has groups here, and isRunning until all that they have recorded is in the file.
	isOpen, isRunning bool
	// closed wakes the sender.
	closed chan struct{}
	recording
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
		maps.DeleteFunc(ts.byLaunch, func(_ string, old *trace) bool { return !old.isRunning })
		t = &trace{launch: layout.Job, path: path, closed: make(chan struct{}, 1)}
		ts.byLaunch[layout.Job] = t
	}
	if layout.Name == "" {
		t.chooseWriter(layout, ts.self.Boot)
	}
	if !t.isRunning {
		go (&sender{Traces: ts, trace: t}).run()
	}
	t.isOpen, t.isRunning = true, true
	window.Traced.Store(1)
	t.taps = append(t.taps, tap{window, layout, ranks})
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

// ifOpen calls use, under the lock, if a launch is being traced.
func (ts *Traces) ifOpen(launch string, use func(*trace)) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if t := ts.byLaunch[launch]; t != nil && t.isOpen {
		use(t)
	}
}

// Detach takes a window's last spans.
func (ts *Traces) Detach(launch string, window *shm.Window) {
	ts.ifOpen(launch, func(t *trace) { t.detach(window) })
}

// Fault marks the moment at which this node has learnt of one.
func (ts *Traces) Fault(launch string, fault *wire.Fault) {
	ts.ifOpen(launch, func(t *trace) { t.mark(wholeNode, "fault: "+string(fault.Cause), fault.Message) })
}

// End has what is left of a launch's spans delivered. All its windows must have been detached.
func (ts *Traces) End(launch string) {
	ts.ifOpen(launch, func(t *trace) {
		t.isOpen = false
		select {
		case t.closed <- struct{}{}:
		default:
		}
	})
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
	const othersLeaveWithin = 300 * time.Millisecond
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t := ts.byLaunch[launch]
	return t == nil || !t.isRunning || (t.isOpen && waited > othersLeaveWithin)
}

// Busy reports whether any spans have yet to reach their file.
func (ts *Traces) Busy() bool {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	return slices.ContainsFunc(slices.Collect(maps.Values(ts.byLaunch)), func(t *trace) bool { return t.isRunning })
}
