package observe

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

type event struct {
	Ph, Name string
	Pid, Tid int
	Ts, Dur  float64
	Args     struct {
		Name, Message, Subgroup  string
		Number, Epoch, Tag, Peer int
		Failed                   bool
	}
}

// timeline has each rank's events, and the nodes' own under -1.
type timeline map[int][]event

func parseTrace(t *testing.T, text string) timeline {
	t.Helper()
	ranks, events := map[int]int{0: -1}, timeline{}
	for _, e := range decode[[]event](t, text) {
		var rank int
		if _, err := fmt.Sscanf(e.Args.Name, "rank %d", &rank); err == nil {
			ranks[e.Tid] = rank
		} else if e.Ph != "M" {
			events[ranks[e.Tid]] = append(events[ranks[e.Tid]], e)
		}
	}
	return events
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(content)
}

func (l timeline) count(rank int, match func(event) bool) int {
	return len(slices.DeleteFunc(slices.Clone(l[rank]), func(e event) bool { return !match(e) }))
}

func named(name string) func(event) bool { return func(e event) bool { return e.Name == name } }

func TestTraceHasEveryCallAndFault(t *testing.T) {
	for _, nodes := range []string{"1", "2"} {
		path := filepath.Join(testbed.Folder(t), "trace.json")
		newMachine(t).command("ringd run -n 4 --nodes " + nodes + " --trace " + path + " -- trainer -steps 50 -abort 2 -mixed").MustRun(t)
		trace := parseTrace(t, readFile(t, path))
		for rank := range 4 {
			if got := trace.count(rank, func(e event) bool { return e.Name == "all-reduce" && !e.Args.Failed }); got != 49+4 {
				t.Errorf("rank %d has %d all-reduces on %s nodes", rank, got, nodes)
			}
		}
		for what, got := range map[string]int{
			"failed call": trace.count(0, func(e event) bool { return e.Args.Failed && e.Args.Number == 4 && e.Args.Epoch == 0 }),
			"barrier":     trace.count(3, func(e event) bool { return e.Name == "barrier" && e.Args.Subgroup != "" }),
			"send": trace.count(1, func(e event) bool {
				return e.Name == "send" && e.Args.Tag == 7 && e.Args.Peer == 3 && e.Args.Epoch == 1
			}),
			"fault": min(trace.count(-1, func(e event) bool { return e.Name == "fault: aborted" && strings.Contains(e.Args.Message, `"batch"`) }), 1),
		} {
			if got != 1 {
				t.Errorf("on %s nodes, the %s is there %d times", nodes, what, got)
			}
		}
	}
}

func TestTraceAlignsNodesThatShareNoClockAndNoFolder(t *testing.T) {
	cluster := testbed.Up(t)
	if result := cluster.On("node01", "unshare", "--time", "--fork", "true").Run(t); result.Code != 0 {
		testbed.Missing(t, "time namespaces: "+result.Stderr)
	}
	const steps = 40
	skew := `exec unshare --time --monotonic "${SLURM_PROCID}000" --fork "$@"`
	program := words(t, fmt.Sprintf("env RINGD_BINARY=%s RINGD_TRACE=/tmp/skewed.json trainer -steps %d -slow 1", testbed.Ringd(t), steps))
	cluster.On("head", append([]string{"srun", "-N3", "sh", "-c", skew, "sh"}, program...)...).MustRun(t)
	trace := parseTrace(t, cluster.On("node01", "cat", "/tmp/skewed.json").MustRun(t).Stdout)
	for rank := range 3 {
		if len(trace[rank]) != steps {
			t.Fatalf("rank %d has %d events", rank, len(trace[rank]))
		}
	}
	// No rank can end an all-reduce before all have begun it. The clocks are 1000 s apart.
	const slack = 10_000
	for step := range steps {
		for _, ended := range trace {
			for _, begun := range trace {
				if a, b := ended[step], begun[step]; a.Ts+a.Dur+slack < b.Ts {
					t.Fatalf("%+v ends before %+v begins", a, b)
				}
			}
		}
	}
}

func TestTraceOfAKilledJob(t *testing.T) {
	for _, daemonToo := range []bool{false, true} {
		m, path := newMachine(t), filepath.Join(testbed.Folder(t), "trace.json")
		job := m.train(2, "--nodes 2 --trace "+path+" -- trainer -absent 0")
		eventually(t, output(t, m.command("ringd status")), "all-reduce #4 for rank 0")
		eventually(t, func() string { return fmt.Sprint(strings.Count(readFile(t, path), `"X"`), " spans") }, "6 spans")
		if daemonToo {
			send(t, m.status("").Jobs[0].Daemon.Pid, syscall.SIGKILL)
		}
		send(t, -job.Pid, syscall.SIGKILL)
		job.Wait()
		if !daemonToo {
			eventually(t, func() string { return readFile(t, path) }, "with this rank in all-reduce #4")
		}
		if trace := parseTrace(t, readFile(t, path)); trace.count(0, named("all-reduce")) != 3 || trace.count(1, named("all-reduce")) < 3 {
			t.Errorf("%+v", trace)
		}
	}
}

func TestAJobOutlivesATraceThatCannotBeWritten(t *testing.T) {
	result := newMachine(t).command("ringd run -n 2 --nodes 2 --trace " + testbed.Folder(t) + "/missing/t.json -- trainer -steps 20 -pause 5ms").MustRun(t)
	if strings.Count(result.Stderr, "the trace ends here") != 1 || lacks(result.Stderr, "no such file") {
		t.Error(result)
	}
}
