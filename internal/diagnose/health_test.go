package diagnose

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

// fourRanks has two on each of the nodes n0 and n1.
func fourRanks() *Health {
	var layout wire.Layout
	for rank := range 4 {
		layout.Seat(rank, wire.Node{Boot: uint64(1 + rank/2), Host: fmt.Sprint("n", rank/2)}, 0)
	}
	h := NewHealth()
	h.Place(&layout)
	return h
}

func messages(events []wire.Event) string {
	var all []string
	for _, event := range events {
		all = append(all, event.Message)
	}
	return strings.Join(all, "\n")
}

func wantMessage(t *testing.T, name, got, want string) {
	t.Helper()
	if !strings.Contains(got, want) || (want == "") != (got == "") {
		t.Errorf("%s: %q, want %q", name, got, want)
	}
}

func TestReplicasAreHeldAgainstTheMajority(t *testing.T) {
	moved := func(r *wire.Replica) { r.Weights[1] += 0.01 }
	for name, c := range map[string]struct {
		odd    []int
		change func(*wire.Replica)
		want   string
	}{
		"last bits":      {[]int{2}, func(r *wire.Replica) { r.Weights[0] += 1e-6 }, ""},
		"gradients only": {[]int{2}, func(r *wire.Replica) { r.Gradients[0]++ }, ""},
		"another point":  {[]int{2}, func(r *wire.Replica) { moved(r); r.Key++ }, ""},
		"the first rank": {[]int{0}, moved, "after step 8, bias on rank 0 (n0) is not what it is on ranks 1-3 (n0, n1). Their gradients are equal"},
		"a tie":          {[]int{2, 3}, func(r *wire.Replica) { moved(r); r.Gradients[0]++ }, "on ranks 2-3 (n1) is not what it is on ranks 0-1 (n0). Their gradients differ"},
		"a scheduler":    {[]int{3}, func(r *wire.Replica) { moved(r); r.Rate = 0.5 }, "learning rates differ, 0.5 against 0.1"},
	} {
		h := fourRanks()
		for _, rank := range []int{3, 1, 0, 2} {
			replica := &wire.Replica{Size: 4, Step: 8, Weights: []float32{1, 2}, Gradients: []float32{3, 4}, Tolerance: 1e-5, Rate: 0.1}
			if rank == 0 {
				replica.Names = []string{"weight", "bias"}
			}
			if slices.Contains(c.odd, rank) {
				c.change(replica)
			}
			h.Hear([]wire.Note{{Replica: replica, Ranks: []int{rank}}})
		}
		wantMessage(t, name, messages(h.Findings(true)), c.want)
	}
}

func TestOnlyTheFirstSumThatIsNotFiniteIsNamed(t *testing.T) {
	for name, c := range map[string]struct {
		calls [4]uint64
		steps uint64
		want  string
	}{
		"one rank":                  {[4]uint64{8, 8, 8, 7}, 2, "rank 3 (n1) gave the first NaN or infinity, to all-reduce #8 of 9 float32 (sum), in step 3"},
		"all in training":           {[4]uint64{7, 7, 7, 7}, 2, "That is all ranks of the group"},
		"all that have not trained": {[4]uint64{7, 7, 7, 7}, 0, ""},
	} {
		h, found := fourRanks(), ""
		for rank, seq := range c.calls {
			call := plan.Signature{Kind: plan.AllReduce, Seq: seq, Count: 9, DType: kernel.Float32, Op: kernel.Sum}
			h.Hear([]wire.Note{{NotFinite: &wire.NotFinite{Call: call, Size: 4, Steps: c.steps}, Ranks: []int{rank}}})
			if rank%2 == 1 { // the second node answers a round late
				found += messages(h.Findings(false))
			}
		}
		wantMessage(t, name, found, c.want)
	}
}

// sampledRound has 20 samples of each rank, which is in a call with some chance.
func sampledRound(random *rand.Rand, chances ...float64) (ranks []wire.RankVitals) {
	const tick, ticks = 100 * time.Millisecond, 20
	for rank, chance := range chances {
		usual := wire.Span{Time: ticks * tick}
		for range ticks {
			if random.Float64() < chance {
				usual.InCalls += tick
			}
		}
		ranks = append(ranks, wire.RankVitals{Rank: rank, Steps: 10, StepTime: usual.Time, Usual: usual, HasOptimizer: true})
	}
	return ranks
}

func TestAWeekOfNoiseMakesNoStraggler(t *testing.T) {
	h, random := fourRanks(), rand.New(rand.NewPCG(1, 2))
	for round := range 7 * 86400 / 2 {
		if suspect := h.Straggler(sampledRound(random, 0.5, 0.5)); suspect != nil {
			t.Fatalf("round %d: %+v", round, suspect)
		}
	}
}

func TestAStragglerIsNamedOnceWithItsCostAndItsLine(t *testing.T) {
	at := func(lines ...int) (samples []wire.Whereabouts) {
		for _, line := range lines {
			samples = append(samples, wire.Whereabouts{Stack: []wire.StackFrame{{File: "queue.py"}, {File: "train.py", Line: line, Function: "main", IsOwn: true}}})
		}
		return samples
	}
	h, random := fourRanks(), rand.New(rand.NewPCG(1, 2))
	var found []wire.Event
	for range 100 {
		if suspect := h.Straggler(sampledRound(random, 1, 1, 0, 1)); suspect != nil {
			found = append(found, h.StragglerFinding(suspect, at(5, 5, 5, 9, 9), at(5, 5, 5, 7, 7)))
		}
	}
	if got, want := messages(found), "rank 2 (n1) is a straggler: the others wait for it 100% of the time, or 200 ms of each step. "+
		"It spends the difference at train.py:9 in main"; got != want {
		t.Error(got)
	}
}

func TestAPauseIsAHangOnlyIfItIsFarLongerThanAnyBeforeAndNothingWorks(t *testing.T) {
	h := fourRanks()
	// pause returns the seconds at which it counted as a hang.
	pause := func(seconds int, isStill bool) (named []int) {
		for second := range seconds {
			idle := time.Duration(second) * time.Second
			nodes := []*wire.Vitals{{Idle: idle, Ranks: []wire.RankVitals{{Still: idle}}}, {Idle: idle, Ranks: []wire.RankVitals{{}}}}
			if isStill {
				nodes[1].Ranks[0].Still = idle
			}
			if h.IsIdle(nodes, time.Minute) {
				named = append(named, second)
			}
		}
		return named
	}
	if got := fmt.Sprint(pause(5, true), pause(71, true), pause(1001, false), pause(9000, true), pause(100000, true)); got != "[] [60] [] [] [89990]" {
		t.Error(got)
	}
}

func TestOnlyMemoryThatKeepsGrowingTowardsTheLimitIsNamed(t *testing.T) {
	const limit, hour = 64 << 30, 3600.0
	for name, c := range map[string]struct {
		gibAt   func(seconds float64) float64
		isSetUp bool
		want    string
	}{
		"a quick leak":           {gibAt: func(s float64) float64 { return 8 + s/60 }, want: "takes 1 GiB a minute"},
		"a slow one under peaks": {gibAt: func(s float64) float64 { return 8 + s/hour + float64(int(s/2)%2*4) }, want: "takes 1 GiB an hour"},
		"a cache that fills":     {gibAt: func(s float64) float64 { return 8 + min(s/60, 10) }},
		"one large rise":         {gibAt: func(s float64) float64 { return 8 + 50*min(float64(int(s/hour)), 1) }},
		"each epoch's own":       {gibAt: func(s float64) float64 { return 8 + float64(int(s)%600)/60 }},
		"loading before a step":  {gibAt: func(s float64) float64 { return min(8+s/60, 60) }, isSetUp: true},
	} {
		var growth Growth
		got := ""
		for seconds := 0.0; seconds < 100*hour && got == ""; seconds += 2 {
			sample := MemorySample{At: time.Duration(seconds) * time.Second, Memory: c.gibAt(seconds) * (1 << 30)}
			if sample.Room = limit - sample.Memory; sample.Room < 0 {
				break
			}
			if !c.isSetUp {
				sample.Steps = uint64(seconds)
			}
			if leak := growth.Add(sample, 1); leak != nil {
				got = leak.Finding(3, "n1").Message
				if then := c.gibAt(seconds + leak.Left.Seconds()); then < 60 || then > 80 {
					t.Errorf("%s: at the time of the kill it holds %.0f GiB", name, then)
				}
			}
		}
		wantMessage(t, name, got, c.want)
	}
}
