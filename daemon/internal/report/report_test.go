package report

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/html"

	"github.com/ringd/ringd/daemon/internal/journal"
	"github.com/ringd/ringd/internal/testbed"
	"github.com/ringd/ringd/internal/wire"
)

const (
	began  = 1_800_000_000 * time.Second
	markup = `</td></title><script>document.title='ran'</script><img src=x>"'&amp;`
)

// failedJob has two ranks on each node, of which rank 1 is slow, and is sampled some times in each of its two lives.
func failedJob(ranks, rounds int, pause time.Duration, text string) *Report {
	j := &journal.Journal{Job: "job" + text, Began: began}
	now := began
	for life := range 2 {
		j.Live(wire.Life{Generation: life, Began: now, FirstWork: now + pause, LastWork: now + time.Duration(rounds)*pause})
		for range rounds {
			now += pause
			for node := range ranks / 2 {
				vitals := wire.Vitals{Host: fmt.Sprint("n", node, text), Sent: map[string]uint64{fmt.Sprint("n", (node+1)%(ranks/2), text): 1 << 20}, Saved: 1 << 10}
				for rank := 2 * node; rank < 2*node+2; rank++ {
					inCalls := map[bool]time.Duration{true: pause / 10, false: pause / 2}[rank == 1]
					vitals.Ranks = append(vitals.Ranks, wire.RankVitals{Rank: rank, All: wire.Span{Time: pause, InCalls: inCalls}, HasOptimizer: true,
						Steps: uint64(4 * pause / time.Second), StepTime: pause, Memory: uint64(1024+rank) << 20})
				}
				j.Count(&vitals, ranks, 0, now)
			}
		}
		j.Add(wire.Event{Kind: wire.Straggler, At: now - pause, Ranks: []int{1}, Message: "rank 1 is slow" + text})
		j.Add(wire.Event{Kind: wire.Faulted, Key: fmt.Sprint(life), At: now, Generation: life, Ranks: []int{2, 3}, Message: "n1 is lost" + text, Fails: true, Blamed: []string{"n1"}})
	}
	j.Add(wire.Event{Kind: wire.Restarted, At: (began + now) / 2, Message: "restart 1" + text})
	r := Of(j, now, journal.Finished)
	r.Began = r.Began.UTC()
	return r
}

func written(t *testing.T, r *Report, name string) (path string, content []byte) {
	t.Helper()
	path = filepath.Join(t.TempDir(), name)
	if err := r.Write(path); err != nil {
		t.Fatal(err)
	}
	content, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return path, content
}

// holds lets objects have more fields than they had.
func holds(now, stored any) bool {
	switch stored := stored.(type) {
	case map[string]any:
		fields, _ := now.(map[string]any)
		for name, value := range stored {
			if field, isThere := fields[name]; !isThere || !holds(field, value) {
				return false
			}
		}
		return true
	case []any:
		items, isList := now.([]any)
		for i, item := range stored {
			if i >= len(items) || !holds(items[i], item) {
				return false
			}
		}
		return isList && len(items) == len(stored)
	}
	return reflect.DeepEqual(now, stored)
}

// Users' scripts read this format, so the stored file must never change.
func TestTheDataKeepsVersion1(t *testing.T) {
	var stored, now any
	sample, _ := os.ReadFile("testdata/version1.json")
	_, content := written(t, failedJob(4, 2, 2*time.Second, ""), "report.JSON")
	if json.Unmarshal(sample, &stored) != nil || json.Unmarshal(content, &now) != nil || !holds(now, stored) {
		t.Errorf("%s", content)
	}
}

func TestAJobWithoutFiguresHasAPageAndNoNullList(t *testing.T) {
	r := Of(&journal.Journal{Began: began}, began, journal.Running)
	if _, data := written(t, r, "r.json"); strings.Count(string(data), "null") != 1 {
		t.Errorf("only first_cause may be null: %s", data)
	}
	if _, page := written(t, r, "r.html"); !strings.Contains(string(page), "no figures") {
		t.Errorf("%s", page)
	}
}

func TestAFailedWriteLeavesNothingBehind(t *testing.T) {
	folder := t.TempDir()
	if err := os.Mkdir(folder+"/r.json", 0o700); err != nil {
		t.Fatal(err)
	}
	err := failedJob(2, 1, time.Second, "").Write(folder + "/r.json")
	if left, _ := os.ReadDir(folder); err == nil || len(left) != 1 {
		t.Error(err, left)
	}
}

func TestABrowserShowsAMonthOfAThousandRanksWithTheirTextAsText(t *testing.T) {
	path, content := written(t, failedJob(1000, 360, time.Hour, markup), "report.html")
	if len(content) > 1<<20 {
		t.Errorf("the page takes %d bytes", len(content))
	}
	// In a network namespace of its own, the browser can reach nothing.
	offline := []string{testbed.Tool(t, "unshare"), "--map-root-user", "--net"}
	if result := (testbed.Command{Args: append(offline, "true")}).Run(t); result.Code != 0 {
		testbed.Missing(t, "the right to create namespaces: "+result.Stderr)
	}
	shown := testbed.Command{Timeout: 3 * time.Minute, Args: append(offline, testbed.Tool(t, "chromium"), "--headless", "--no-sandbox", "--disable-gpu",
		"--enable-logging=stderr", "--user-data-dir="+t.TempDir(), "--dump-dom", "file://"+path)}.MustRun(t)
	document, err := html.Parse(strings.NewReader(shown.Stdout))
	if err != nil || strings.Contains(shown.Stderr, ":CONSOLE") {
		t.Fatal(err, shown.Stderr)
	}
	elements, texts := map[string]int{}, map[string]int{}
	for node := range document.Descendants() {
		map[bool]map[string]int{true: elements, false: texts}[node.Type == html.ElementNode][node.Data]++
	}
	if elements["svg"] != 5 || elements["path"] < 50 || elements["tr"] < 1500 || elements["script"]+elements["img"] > 0 {
		t.Error(elements)
	}
	for _, text := range []string{"failed: job", "n499", "n1 is lost", "rank 1 is slow", "the job has failed. Its first cause: n1 is lost"} {
		if texts[text+markup] == 0 {
			t.Errorf("%q is not shown with its markup as text", text)
		}
	}
}
