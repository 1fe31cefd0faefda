package tracing

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// maxFileBytes is about what Perfetto's web page can load.
	maxFileBytes = 1 << 30
	// tracksPerRank bounds the overlapping calls that are shown in full. Further ones are cut at the front.
	tracksPerRank = 32
	// Each write ends with closing, and the next begins on top of it. So the file is always whole.
	opening = `[{"ph":"M","name":"trace_source","pid":0,"args":{"name":"ringd"}}`
	closing = "\n]\n"
)

// timeline is a launch's trace file. It opens the file for each write, and so needs no Close.
type timeline struct {
	path   string
	origin time.Duration

	mu sync.Mutex
	// end is where closing begins. It is zero until the file has been created.
	end     int64
	stopped bool
	events  []byte
	// processes numbers the hosts, and tracks holds when each track of a rank is next free.
	processes map[string]int
	tracks    map[seat][]time.Duration
}

type seat struct{ process, rank int }

// newTimeline does no I/O. Its first write replaces the file.
func newTimeline(path string) *timeline {
	return &timeline{path: path, origin: shm.NodeClock(), processes: map[string]int{}, tracks: map[seat][]time.Duration{}}
}

// write adds a host's batch. After an error it drops all further ones in silence.
func (t *timeline) write(host string, batch *Batch) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.stopped {
		return nil
	}
	t.events = t.events[:0]
	if t.end == 0 {
		t.events = append(t.events, opening...)
	}
	// A node may start a moment before this one does, and Perfetto drops negative times.
	const lead = time.Second
	process, shift := t.process(host), batch.Offset-t.origin+lead
	for _, run := range batch.Runs {
		t.addRun(seat{process, run.Rank}, &run, shift)
	}
	for _, mark := range batch.Marks {
		scope, track := "p", 0
		if mark.Rank != wholeNode {
			scope, track = "t", t.firstTrack(seat{process, mark.Rank})
		}
		t.events = fmt.Appendf(t.events, ",\n"+`{"ph":"i","s":%q,"pid":%d,"tid":%d,"name":%s,"ts":%s,"args":{"message":%s}}`,
			scope, process, track, quote(mark.Name), microseconds(nil, mark.At+shift), quote(mark.Text))
	}
	err := t.flush()
	t.stopped = err != nil
	return err
}

func (t *timeline) flush() error {
	if t.end+int64(len(t.events)) > maxFileBytes {
		return fmt.Errorf("%s has reached its limit of %d MiB", t.path, maxFileBytes>>20)
	}
	// Opening a FIFO would otherwise wait for a reader.
	flags := os.O_WRONLY | syscall.O_NONBLOCK
	if t.end == 0 {
		flags |= os.O_CREATE | os.O_TRUNC
	}
	file, err := os.OpenFile(t.path, flags, 0o666)
	if err != nil {
		return err
	}
	_, err = file.WriteAt(append(t.events, closing...), t.end)
	if err != nil && t.end > 0 {
		// On a full disk, what was there before stays readable.
		_, closeErr := file.WriteAt([]byte(closing), t.end)
		err = errors.Join(err, closeErr, file.Truncate(t.end+int64(len(closing))))
	}
	t.end += int64(len(t.events))
	return errors.Join(err, file.Close())
}

func (t *timeline) process(host string) int {
	if t.processes[host] == 0 {
		t.processes[host] = len(t.processes) + 1
		t.label("process_name", t.processes[host], 0, host)
	}
	return t.processes[host]
}

func (t *timeline) label(what string, process, track int, name string) {
	t.events = fmt.Appendf(t.events, ",\n"+`{"ph":"M","name":%q,"pid":%d,"tid":%d,"args":{"name":%s}}`, what, process, track, quote(name))
}

// trackID stays clear of the processes' numbers: Perfetto takes a thread with such a number for a main thread.
func trackID(s seat, track int) int { return 100_000 + s.rank*100 + track }

func (t *timeline) firstTrack(s seat) int {
	if t.tracks[s] == nil {
		t.tracks[s] = []time.Duration{0}
		t.label("thread_name", s.process, trackID(s, 0), fmt.Sprintf("rank %d", s.rank))
	}
	return trackID(s, 0)
}

// place finds a track on which a span overlaps no other, and returns the span's start there.
func (t *timeline) place(s seat, start, end time.Duration) (id int, from time.Duration) {
	t.firstTrack(s)
	free := t.tracks[s]
	track := slices.IndexFunc(free, func(at time.Duration) bool { return at <= start })
	switch {
	case track >= 0:
	case len(free) < tracksPerRank:
		track, free = len(free), append(free, 0)
		t.tracks[s] = free
		t.label("thread_name", s.process, trackID(s, track), fmt.Sprintf("rank %d, overlapping", s.rank))
	default:
		track = slices.Index(free, slices.Min(free))
		start = free[track]
	}
	free[track] = max(start, end)
	return trackID(s, track), start
}

// addRun avoids fmt, which would make the daemon the limit of a job of small calls.
func (t *timeline) addRun(s seat, run *Run, shift time.Duration) {
	lead, trail := fmt.Sprintf(",\n"+`{"ph":"X","pid":%d,"tid":`, s.process), ""
	if run.Epoch > 0 {
		trail = fmt.Sprintf(`,"epoch":%d`, run.Epoch)
	}
	if run.Group != "" {
		trail += `,"subgroup":` + quote(run.Group)
	}
	for _, span := range unpack(run.Spans) {
		call, end := span.Call, max(span.End+shift, 0)
		track, start := t.place(s, max(span.Start+shift, 0), end)
		e := strconv.AppendInt(append(t.events, lead...), int64(track), 10)
		e = append(append(e, `,"name":"`...), call.Kind.String()...)
		e = microseconds(append(e, `","ts":`...), start)
		e = microseconds(append(e, `,"dur":`...), end-start)
		e = strconv.AppendUint(append(e, `,"args":{"bytes":`...), span.Bytes, 10)
		if call.Kind >= plan.Send {
			e = strconv.AppendInt(append(e, `,"tag":`...), int64(call.Seq), 10)
			e = strconv.AppendInt(append(e, `,"peer":`...), int64(call.Root), 10)
		} else {
			e = strconv.AppendUint(append(e, `,"number":`...), call.Seq+1, 10)
		}
		if call.Kind.Rooted() {
			e = strconv.AppendInt(append(e, `,"root":`...), int64(call.Root), 10)
		}
		if span.Failed != 0 {
			e = append(e, `,"failed":true`...)
		}
		t.events = append(append(e, trail...), "}}"...)
	}
}

func microseconds(text []byte, d time.Duration) []byte {
	d = max(d, 0)
	return append(strconv.AppendInt(text, int64(d/1000), 10), '.', '0'+byte(d/100%10), '0'+byte(d/10%10), '0'+byte(d%10))
}

func quote(text string) string {
	quoted, _ := json.Marshal(wire.Printable(text)) // a string always encodes
	return string(quoted)
}
