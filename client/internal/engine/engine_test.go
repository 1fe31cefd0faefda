package engine

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/client/internal/heap"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/testbed/fixture"
	"github.com/ringd/ringd/internal/wire"
)

// node is the engines of a group on one node, with the test for their daemon.
type node struct {
	ranks   []*Engine
	timeout atomic.Int64
	mu      sync.Mutex
	faults  wire.Faults
}

func newNode(t *testing.T, size int) *node {
	n, layout := new(node), fixture.Layout(size)
	n.timeout.Store(int64(time.Minute))
	_, file := fixture.Window(t, fixture.Topology(t, layout, 0))
	for rank := range size {
		e, err := New(Config{Epoch: &wire.Epoch{Layout: *layout, Rank: rank}, Window: file, Heap: heap.New(nil, 0), Timeout: &n.timeout, Raise: n.raise})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = e.Close() })
		n.ranks = append(n.ranks, e)
	}
	return n
}

func (n *node) raise(fault wire.Fault) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.faults = append(slices.Clip(n.faults), fault)
	for _, e := range n.ranks {
		e.Update(&wire.View{Faults: n.faults})
	}
}

func sum(out, in []byte) *Spec {
	return &Spec{Kind: plan.AllReduce, DType: kernel.Uint8, Op: kernel.Sum, In: buffer.Host(in), Out: buffer.Host(out)}
}

func ones(count int) []byte { return bytes.Repeat([]byte{1}, count) }

func wantCause(t *testing.T, request Request, cause wire.Cause) {
	t.Helper()
	_, err := request.Wait(Forever)
	if fault, _ := errors.AsType[*wire.Fault](err); (cause == "") != (err == nil) || (err != nil && (fault == nil || fault.Cause != cause)) {
		t.Errorf("got %v, and want %q", err, cause)
	}
}

func TestCallsOnOneBufferTakeEffectInOrder(t *testing.T) {
	for _, count := range []int{1, 5000, 300000} {
		n := newNode(t, 3)
		var last []Request
		data := [][]byte{ones(count), ones(count), ones(count)}
		for rank, e := range n.ranks {
			for range 3 {
				e.Submit(t.Context(), sum(data[rank], data[rank]), Async)
			}
			last = append(last, e.Submit(t.Context(), sum(data[rank], data[rank]), Async))
		}
		for rank, request := range last {
			wantCause(t, request, "")
			if bytes.Count(data[rank], []byte{81}) != count {
				t.Errorf("rank %d has wrong sums among %d", rank, count)
			}
		}
	}
}

func TestAMismatchWritesNothingAndSparesEarlierCalls(t *testing.T) {
	n := newNode(t, 2)
	var good, bad []Request
	outputs := [][]byte{make([]byte, 100000), make([]byte, 100001)}
	for rank, e := range n.ranks {
		good = append(good, e.Submit(t.Context(), sum(ones(9), ones(9)), Async))
		bad = append(bad, e.Submit(t.Context(), sum(outputs[rank], ones(len(outputs[rank]))), Async))
	}
	for rank := range n.ranks {
		wantCause(t, good[rank], "")
		wantCause(t, bad[rank], wire.Mismatch)
		if slices.Max(outputs[rank]) != 0 {
			t.Errorf("rank %d's output was written", rank)
		}
	}
}

func TestTheShortPathWritesNothingInAMismatch(t *testing.T) {
	n := newNode(t, 2)
	output := make([]byte, 2)
	request := n.ranks[0].Submit(t.Context(), sum(ones(1), ones(1)), Async)
	wantCause(t, n.ranks[1].Submit(t.Context(), sum(output, ones(2)), Forever), wire.Mismatch)
	wantCause(t, request, wire.Mismatch)
	if slices.Max(output) != 0 {
		t.Errorf("the output is %v", output)
	}
}

func TestEveryWaitHasAWayOut(t *testing.T) {
	receive := &Spec{Kind: plan.Receive, DType: kernel.Uint8, Root: 1, Out: buffer.Host(ones(1))}
	for cause, end := range map[wire.Cause]func(*node, context.CancelFunc){
		wire.Canceled: func(_ *node, cancel context.CancelFunc) { cancel() },
		wire.Timeout:  func(n *node, _ context.CancelFunc) { n.timeout.Store(1) },
		wire.Aborted:  func(n *node, _ context.CancelFunc) { _ = n.ranks[1].Stop(wire.Fault{Cause: wire.Aborted}) },
		wire.RankLost: func(n *node, _ context.CancelFunc) {
			n.ranks[0].Update(&wire.View{Left: []int{1}, Faults: wire.Faults{{Cause: wire.RankLost, Ranks: []int{1}, Latent: true}}})
		},
	} {
		for _, spec := range []*Spec{{Kind: plan.Barrier}, receive} {
			n := newNode(t, 2)
			ctx, cancel := context.WithCancel(t.Context())
			request := n.ranks[0].Submit(ctx, spec, time.Millisecond)
			end(n, cancel)
			wantCause(t, request, cause)
			wantCause(t, n.ranks[0].Submit(t.Context(), spec, Forever), cause)
			cancel()
		}
	}
}

func TestCloseFailsWhatIsPending(t *testing.T) {
	e := newNode(t, 2).ranks[0]
	request := e.Submit(t.Context(), &Spec{Kind: plan.Barrier}, Async)
	if err := e.Close(); err != nil {
		t.Fatal(err)
	}
	if _, err := request.Wait(0); !errors.Is(err, errs.ErrClosed) {
		t.Error(err)
	}
}

func TestCallsThatAreWrongOnTheirFaceAreRefused(t *testing.T) {
	memory := buffer.Host(make([]byte, 64))
	at := memory.Slice
	for want, spec := range map[string]Spec{
		"whole number":              {Kind: plan.AllReduce, In: at(0, 6), Out: at(0, 6)},
		"the other needs 2, not 1":  {Kind: plan.AllGather, In: at(0, 4), Out: at(8, 4)},
		"without being in place":    {Kind: plan.AllGather, In: at(4, 4), Out: at(0, 8)},
		"no rank 2":                 {Kind: plan.Send, Root: 2},
		"do not divide":             {Kind: plan.AllToAll, In: at(0, 12), Out: at(16, 12)},
		"add up to 1":               {Kind: plan.AllToAll, In: at(0, 8), Out: at(16, 8), InCounts: []int{1, 0}},
		"a piece for each of 2":     {Kind: plan.AllGather, In: at(0, 4), OutPieces: []buffer.Buffer{at(8, 4)}},
		"input and the output over": {Kind: plan.AllToAll, InPieces: []buffer.Buffer{at(0, 4), at(20, 4)}, OutPieces: []buffer.Buffer{at(16, 8), at(8, 4)}},
	} {
		spec.DType, spec.Op = kernel.Int32, kernel.Sum
		if _, err := spec.Check(0, 2); !errors.Is(err, errs.ErrInvalid) || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q: %v", want, err)
		}
	}
}

// smallCalls returns a call of each kind for a rank of three, and the output that it must give. Rank 1 is the root.
func smallCalls(rank int) (specs []*Spec, want [][]byte) {
	r := byte(rank)
	add := func(kind plan.Kind, in, out []byte) {
		spec := sum(make([]byte, len(out)), in)
		spec.Kind, spec.Root = kind, 1
		if kind == plan.Broadcast {
			spec.Out = spec.In
		}
		specs, want = append(specs, spec), append(want, out)
	}
	onRoot := func(data ...byte) []byte { return map[int][]byte{1: data}[rank] }
	add(plan.AllReduce, []byte{r, 1}, []byte{3, 3})
	add(plan.Barrier, nil, nil)
	add(plan.Broadcast, []byte{r, 7}, []byte{1, 7})
	add(plan.Reduce, []byte{r}, onRoot(3))
	add(plan.AllGather, []byte{r}, []byte{0, 1, 2})
	add(plan.ReduceScatter, []byte{r, r + 1, r + 2}, []byte{3 + 3*r})
	add(plan.Gather, []byte{r}, onRoot(0, 1, 2))
	add(plan.Scatter, onRoot(4, 5, 6), []byte{4 + r})
	add(plan.AllToAll, []byte{r, 10 + r, 20 + r}, []byte{10 * r, 10*r + 1, 10*r + 2})
	return specs, want
}

func TestTheShortPathMeetsThePipeline(t *testing.T) {
	kinds, _ := smallCalls(0)
	for i, kind := range kinds {
		for last := range 3 {
			n := newNode(t, 3)
			var requests []Request
			var outputs, wanted [3][]byte
			for _, rank := range []int{(last + 1) % 3, (last + 2) % 3, last} {
				e := n.ranks[rank]
				specs, want := smallCalls(rank)
				outputs[rank], wanted[rank] = specs[i].Out.Bytes(), want[i]
				if rank != last {
					requests = append(requests, e.Submit(t.Context(), specs[i], Async))
				} else if !e.TryShort(specs[i], Forever) {
					t.Fatalf("%v was not short", kind.Kind)
				}
				if rank == (last+1)%3 {
					e.Update(e.View()) // any news hands the call to the pipeline
				}
			}
			for _, request := range requests {
				wantCause(t, request, "")
			}
			if !slices.EqualFunc(outputs[:], wanted[:], bytes.Equal) {
				t.Errorf("%v gave %v, not %v", kind.Kind, outputs, wanted)
			}
		}
	}
}

// countingContext counts how often it is looked at.
type countingContext struct {
	context.Context
	looks atomic.Int64
}

func (c *countingContext) Err() error {
	c.looks.Add(1)
	return c.Context.Err()
}

func TestALongQueueIsSeldomLookedThrough(t *testing.T) {
	const calls = 20_000
	n, ctx, start := newNode(t, 2), &countingContext{Context: t.Context()}, time.Now()
	var last Request
	for _, e := range n.ranks {
		for range calls {
			last = e.Submit(ctx, &Spec{Kind: plan.Barrier}, Async)
		}
	}
	wantCause(t, last, "")
	// Each rank has the allowance of its scans, and a few looks for each call.
	if looks, most := ctx.looks.Load(), 2*(int64(time.Since(start)/scanPace)+8*calls); looks > most {
		t.Errorf("%d looks at contexts, and not at most %d", looks, most)
	}
}

func TestACallDeepInAQueueCanBeCanceledOrTimeOut(t *testing.T) {
	for cause, timeout := range map[wire.Cause]time.Duration{wire.Canceled: 0, wire.Timeout: time.Millisecond} {
		e := newNode(t, 2).ranks[0]
		ctx, cancel := context.WithCancel(t.Context())
		for range 5000 {
			e.Submit(t.Context(), &Spec{Kind: plan.Receive, DType: kernel.Uint8, Root: 1}, Async)
		}
		request := e.Submit(ctx, &Spec{Kind: plan.Receive, DType: kernel.Uint8, Root: 1, Timeout: timeout}, Async)
		if cause == wire.Canceled {
			cancel()
		}
		wantCause(t, request, cause)
		cancel()
	}
}

func TestAnAllToAllThatIsEvenOnOneRankOnlyGoesByMail(t *testing.T) {
	n := newNode(t, 2)
	even, uneven := sum(make([]byte, 2), []byte{1, 2}), sum(make([]byte, 3), []byte{3, 4, 5})
	even.Kind, uneven.Kind, uneven.InCounts, uneven.OutCounts = plan.AllToAll, plan.AllToAll, []int{1, 2}, []int{1, 2}
	request := n.ranks[1].Submit(t.Context(), uneven, Async)
	wantCause(t, n.ranks[0].Submit(t.Context(), even, Forever), "")
	wantCause(t, request, "")
	if got := slices.Concat(even.Out.Bytes(), uneven.Out.Bytes()); !bytes.Equal(got, []byte{1, 3, 2, 4, 5}) {
		t.Errorf("the outputs are %v", got)
	}
}
