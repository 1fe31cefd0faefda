package tracing

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

type event struct {
	Ph, Name string
	Pid, Tid int
	Ts, Dur  float64
	Args     map[string]any
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// read returns the spans and marks of a file, which must be whole JSON.
func read(t *testing.T, path string) (events []event) {
	t.Helper()
	text, err := os.ReadFile(path)
	check(t, err)
	check(t, json.Unmarshal(text, &events))
	return slices.DeleteFunc(events, func(e event) bool { return e.Ph == "M" })
}

func TestNodesShareOneClockAndOverlappingCallsGetTracksOfTheirOwn(t *testing.T) {
	path := filepath.Join(t.TempDir(), "trace.json")
	check(t, os.WriteFile(path, make([]byte, 1<<16), 0o600))
	timeline, now := newTimeline(path), shm.NodeClock()
	write := func(host string, ahead, start, end time.Duration) []event {
		span := shm.Span{Start: now + ahead + start*time.Microsecond, End: now + ahead + end*time.Microsecond}
		check(t, timeline.write(host, &Batch{Offset: -ahead, Runs: []Run{{Spans: pack([]shm.Span{span})}}}))
		return read(t, path)
	}
	write("a", 0, 0, 10)
	write("a", 0, 5, 20)
	write("a", 0, 10, 30)
	e := write("b", time.Hour, 0, 10)
	if len(e) != 4 || e[1].Tid == e[0].Tid || e[2].Tid != e[0].Tid || e[1].Dur != 15 || e[3].Pid == e[0].Pid || e[3].Ts != e[0].Ts {
		t.Errorf("the events are %+v", e)
	}
}

func TestAFileThatCannotBeWrittenIsReportedOnce(t *testing.T) {
	timeline := newTimeline(filepath.Join(t.TempDir(), "absent", "trace.json"))
	if first, second := timeline.write("a", new(Batch)), timeline.write("a", new(Batch)); first == nil || second != nil {
		t.Errorf("the errors are %v and %v", first, second)
	}
}

func TestEveryCallIsShownOrCountedUnderTheIdsOfTheLaunch(t *testing.T) {
	layout := &wire.Layout{Epoch: 1, Lanes: 1}
	layout.Seat(2, wire.Node{Boot: 2}, 0)
	layout.Seat(4, wire.Node{Boot: 1}, 0)
	layout.Seat(7, wire.Node{Boot: 1}, 0)
	topology, err := layout.Topology(1)
	check(t, err)
	file, err := shm.Create("test", shm.WindowBytes(topology))
	check(t, err)
	window, err := shm.OpenWindow(file, topology)
	check(t, err)
	defer func() { _, _ = window.Close(), file.Close() }()

	var batches []*Batch
	traces := New(layout.Nodes[1], func(_ context.Context, _ wire.Node, batch *Batch) (time.Duration, error) {
		batches = append(batches, batch)
		_, err := wire.Marshal(batch)
		return shm.NodeClock(), err
	}, slog.New(slog.DiscardHandler))
	traces.Attach("unused", window, layout, []int{1, 2})
	if window.Traced.Load() == 0 {
		t.Error("the ranks are not asked for spans")
	}
	const room = 16384
	traces.mu.Lock() // so that nothing is collected meanwhile
	for range room + 3 {
		window.Spans(0).Put(&shm.Span{Call: plan.Signature{Kind: plan.Barrier}})
	}
	window.Spans(1).Put(&shm.Span{Call: plan.Signature{Kind: plan.Broadcast, Seq: 2, Root: 2}, Bytes: 8})
	window.Spans(1).Put(&shm.Span{Call: plan.Signature{Kind: plan.Send, Seq: 9, Root: 1}, Bytes: 4, Failed: 1})
	window.Ranks[1].Recent[0].Kind = plan.Barrier
	window.Ranks[1].Started.Store(1)
	traces.mu.Unlock()
	traces.Fault("", &wire.Fault{Cause: wire.Aborted, Message: "a \"reason\"\n"})
	traces.Detach("", window)
	traces.End("")
	for traces.Busy() {
		time.Sleep(time.Millisecond)
	}

	path := filepath.Join(t.TempDir(), "trace.json")
	timeline := newTimeline(path)
	for i, batch := range batches {
		check(t, timeline.write("a", batch))
		if batch.Last != (i == len(batches)-1) {
			t.Errorf("batch %d of %d has Last %v", i+1, len(batches), batch.Last)
		}
	}
	got := map[string]int{}
	for _, e := range read(t, path) {
		got[fmt.Sprint(e.Tid, " ", e.Name, " ", e.Args)]++
	}
	want := map[string]int{
		"100400 barrier map[bytes:0 epoch:1 number:1]":                                         room,
		"100400 dropped map[message:3 calls came too fast to be recorded]":                     1,
		"100700 broadcast map[bytes:8 epoch:1 number:3 root:7]":                                1,
		"100700 send map[bytes:4 epoch:1 failed:true peer:4 tag:9]":                            1,
		"100700 unfinished map[message:the epoch ended with this rank in barrier #1, barrier]": 1,
		`0 fault: aborted map[message:a "reason" ]`:                                            1,
	}
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Errorf("the file has\n%v, want\n%v", got, want)
	}
}

func TestTheQuickestExchangeSetsTheClockUntilItIsStale(t *testing.T) {
	var gap clockGap
	for _, step := range []struct{ asked, theirs, answered, want time.Duration }{
		{100, 1150, 200, 1000},
		{300, 1315, 310, 1010},
		{400, 1490, 500, 1010},
		{time.Second, time.Second + 2050, time.Second + 100, 2000},
	} {
		gap.observe(step.asked, step.theirs, step.answered)
		if gap.offset != step.want {
			t.Errorf("after %+v the offset is %d", step, gap.offset)
		}
	}
}
