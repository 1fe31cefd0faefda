package tracing

import (
	"fmt"
	"slices"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// Past maxWaiting bytes, spans stay with their ranks, which drop and count what they have no room for.
	maxWaiting = 16 << 20
	// batchBytes and batchMarks keep a batch below wire.MaxMessage.
	batchBytes, batchMarks = 1 << 20, 256
	maxMarks               = 4096
)

// recording is what a node has collected of one launch, and has yet to send.
type recording struct {
	taps    []tap
	runs    []Run
	waiting int
	marks   []Mark
}

// tap is an epoch's window, with the local ranks.
type tap struct {
	window *shm.Window
	layout *wire.Layout
	ranks  []int
}

// detach takes a window's last spans, and marks the calls that never ended.
func (r *recording) detach(window *shm.Window) {
	index := slices.IndexFunc(r.taps, func(t tap) bool { return t.window == window })
	if index < 0 {
		return
	}
	t := r.taps[index]
	r.taps = slices.Delete(r.taps, index, index+1)
	r.take(t)
	for local, rank := range t.ranks {
		if shared := window.Ranks[local]; shared.Started.Load() > shared.Finished.Load() {
			call := shared.Recent[shared.Finished.Load()%shm.History]
			r.mark(t.layout.Members[rank].ID, "unfinished", fmt.Sprintf("the epoch ended with this rank in %s, %v", call.Name(), call))
		}
	}
}

func (r *recording) mark(rank int, name, text string) {
	if len(r.marks) < maxMarks {
		r.marks = append(r.marks, Mark{rank, shm.NodeClock(), name, text})
	}
}

func (r *recording) take(t tap) {
	for local, rank := range t.ranks {
		id := t.layout.Members[rank].ID
		spans, dropped := t.window.Spans(local).Take()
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

// fill reports whether anything is left for another batch.
func (r *recording) fill(batch *Batch) bool {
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
