package journal

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

func TestASeriesHasTheMeansOfAllThatWasAdded(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var series Series
	values := make([]float64, 5000)
	for second := range values {
		values[second] = random.Float64()
		series.Add(time.Duration(second)*time.Second, float32(values[second]), 1, 64)
	}
	periods := slices.Collect(slices.Chunk(values, 128))
	for at, mean := range series.Means() {
		sum := 0.0
		for _, value := range periods[0] {
			sum += value
		}
		if want := sum / float64(len(periods[0])); math.Abs(mean-want) > 1e-4 {
			t.Errorf("at %v: %v, want %v", at, mean, want)
		}
		periods = periods[1:]
	}
	if len(periods) > 0 {
		t.Errorf("%d periods are missing", len(periods))
	}
}

func TestAMonthOfRestartsStaysSmallAndAddsUp(t *testing.T) {
	const lives, ranks, length = 4320, 40, 10 * time.Minute
	var j Journal
	for life := range lives {
		began := time.Duration(life) * length
		j.Live(wire.Life{Generation: life, Began: began, FirstWork: began + 20*time.Second, LastWork: began + length - 10*time.Second})
		if life > 0 {
			j.Add(wire.Event{Kind: wire.Restarted, Key: fmt.Sprint(life), At: began, Generation: life - 1, Message: fmt.Sprint("restart ", life)})
		}
		for _, kind := range []wire.EventKind{wire.Faulted, wire.Straggler, wire.Idle} {
			j.Add(wire.Event{Kind: kind, Key: fmt.Sprint(life), At: began + time.Minute, Generation: life, IsLoss: true, Message: fmt.Sprint(kind, " ", life)})
		}
		node := wire.Vitals{Host: fmt.Sprint("n", life), Sent: map[string]uint64{"a": 1, "b": 2}}
		for rank := range ranks {
			node.Ranks = append(node.Ranks, wire.RankVitals{Rank: rank, Memory: 1, Steps: 1, StepTime: time.Second})
		}
		j.Count(&node, ranks, 0, began)
	}
	if encoded, err := wire.Marshal(&j); err != nil || len(encoded) > 200<<10 {
		t.Errorf("it takes %d bytes: %v", len(encoded), err)
	}
	if j.Restarts != lives-1 || j.Loss() != (lives-1)*30*time.Second || j.Traffic != 3*lives || j.Steps != lives {
		t.Errorf("%d restarts have lost %v, with %d bytes and %d steps", j.Restarts, j.Loss(), j.Traffic, j.Steps)
	}
	j.Add(wire.Event{Kind: wire.Ended, At: lives * length, Generation: lives - 1, Fails: true, Blamed: []string{"n1"}})
	if lines := j.Summary(); len(lines) > 19 || lines[0] != "the job has failed. Its first cause: fault 0" { // one more names the report
		t.Error(strings.Join(lines, "\n"))
	}
}

func TestTheSummaryLeadsWithTheFirstCause(t *testing.T) {
	lost := wire.Event{Kind: wire.Faulted, At: 2, Message: "lost", IsLoss: true, Blamed: []string{"n2.site", "$(reboot)", "n1"}}
	for want, events := range map[string][]wire.Event{
		"": {{Kind: wire.Raised, Message: "caught"}, {Kind: wire.Faulted, Message: "recovered in a scope"}},
		"the job has failed. Its first cause: raised": {
			{Kind: wire.Faulted, At: 1, Message: "left", Fails: true}, {Kind: wire.Raised, At: 2, Message: "raised"}, {Kind: wire.Exited, Message: "exited", Fails: true}},
		"the job has outlived a failure. Its first cause: lost\nto keep the next job off what was at fault, give sbatch --exclude=n1,n2": {lost, lost},
		"after 30 s: slow?[2J": {{Kind: wire.Straggler, At: 30 * time.Second, Message: "slow\x1b[2J"}},
	} {
		var j Journal
		for _, event := range events {
			j.Add(event)
		}
		if got := strings.Join(j.Summary(), "\n"); got != want {
			t.Errorf("%q, want %q", got, want)
		}
	}
}
