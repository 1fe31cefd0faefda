package tracing

import (
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// visitEvery is also how much of the timeline's end is lost if the daemons are killed.
	visitEvery = 20 * time.Millisecond
	// Past maxWaiting bytes, spans stay with their ranks, which drop and count what they have no room for.
	maxWaiting = 16 << 20
	// batchBytes and batchMarks keep a batch below wire.MaxMessage.
	batchBytes, batchMarks = 1 << 20, 256
	maxMarks               = 4096
	// The clocks are compared some times in a row, at most once in alignEvery.
	alignEvery, alignments = time.Second, 8
)

// recorder collects a node's part of one launch.
type recorder struct {
	launch string
	// deliver hands a batch to the launch's timeline, and returns that node's shm.NodeClock.
	deliver func(*Batch) (time.Duration, error)
	log     *slog.Logger
	// ending is closed to make run deliver what is left, and return.
	ending chan struct{}
	// These belong to run.
	gap     clockGap
	aligned time.Duration

	mu      sync.Mutex
	taps    map[*shm.Window]tap
	runs    []Run
	waiting int
	marks   []Mark
}

type tap struct {
	layout *wire.Layout
	ranks  []int
}

func newRecorder(launch string, deliver func(*Batch) (time.Duration, error), log *slog.Logger) *recorder {
	return &recorder{launch: launch, deliver: deliver, log: log, ending: make(chan struct{}), taps: map[*shm.Window]tap{}}
}

func (r *recorder) attach(window *shm.Window, layout *wire.Layout, ranks []int) {
	window.Traced.Store(1)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.taps[window] = tap{layout, ranks}
}

// detach takes a window's last spans, and marks the calls that never ended.
func (r *recorder) detach(window *shm.Window) {
	r.mu.Lock()
	defer r.mu.Unlock()
	t := r.taps[window]
	delete(r.taps, window)
	r.take(window, t)
	for local, rank := range t.ranks {
		if shared := window.Ranks[local]; shared.Started.Load() > shared.Finished.Load() {
			call := shared.Recent[shared.Finished.Load()%shm.History]
			r.mark(t.layout.Members[rank].ID, "unfinished", fmt.Sprintf("the epoch ended with this rank in %s, %v", call.Name(), call))
		}
	}
}

func (r *recorder) fault(fault *wire.Fault) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.mark(wholeNode, "fault: "+string(fault.Cause), fault.Message)
}

func (r *recorder) mark(rank int, name, text string) {
	if len(r.marks) < maxMarks {
		r.marks = append(r.marks, Mark{rank, shm.NodeClock(), name, text})
	}
}

func (r *recorder) take(window *shm.Window, t tap) {
	for local, rank := range t.ranks {
		id := t.layout.Members[rank].ID
		spans, dropped := window.Spans(local).Take()
		for i := range spans {
			// The timeline names peers and roots by their ids.
			if call := &spans[i].Call; (call.Kind >= plan.Send || call.Kind.Rooted()) && call.Root >= 0 && int(call.Root) < len(t.layout.Members) {
				call.Root = int32(t.layout.Members[call.Root].ID)
			}
		}
		if len(spans) > 0 {
			r.runs = append(r.runs, Run{id, t.layout.Name, t.layout.Epoch, pack(spans)})
			r.waiting += len(spans) * spanBytes
		}
		if dropped > 0 {
			r.mark(id, "dropped", fmt.Sprintf("%d calls came too fast to be recorded", dropped))
		}
	}
}

// run delivers spans as they come. A batch that cannot be delivered is lost.
func (r *recorder) run() {
	ticker := time.NewTicker(visitEvery)
	defer ticker.Stop()
	for ended, warned := false, false; !ended; {
		select {
		case <-ticker.C:
		case <-r.ending:
			ended = true
		}
		r.mu.Lock()
		for window, t := range r.taps {
			if r.waiting < maxWaiting {
				r.take(window, t)
			}
		}
		r.mu.Unlock()
		if err := r.flush(ended); err != nil && !warned {
			warned = true
			r.log.Warn("the trace will lack some of this node's calls", "error", err)
		}
	}
}

func (r *recorder) flush(last bool) error {
	for more := true; more; {
		batch := &Batch{Launch: r.launch}
		more = r.fill(batch)
		batch.Last = last && !more
		if batch.isEmpty() {
			return nil
		}
		if err := r.align(); err != nil {
			return err
		}
		batch.Offset = r.gap.offset
		if _, err := r.deliver(batch); err != nil {
			return err
		}
	}
	return nil
}

// fill reports whether anything is left for another batch.
func (r *recorder) fill(batch *Batch) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	runs := 0
	for bytes := 0; runs < len(r.runs) && bytes < batchBytes; runs++ {
		bytes += len(r.runs[runs].Spans) + len(r.runs[runs].Group) + spanBytes
		r.waiting -= len(r.runs[runs].Spans)
	}
	marks := min(len(r.marks), batchMarks)
	batch.Runs, r.runs = r.runs[:runs], slices.Clone(r.runs[runs:])
	batch.Marks, r.marks = r.marks[:marks], slices.Clone(r.marks[marks:])
	return len(r.runs)+len(r.marks) > 0
}

func (r *recorder) align() error {
	if r.aligned != 0 && shm.NodeClock()-r.aligned < alignEvery {
		return nil
	}
	for range alignments {
		asked := shm.NodeClock()
		theirs, err := r.deliver(&Batch{Launch: r.launch})
		if err != nil {
			return err
		}
		r.gap.observe(asked, theirs, shm.NodeClock())
	}
	r.aligned = shm.NodeClock()
	return nil
}
