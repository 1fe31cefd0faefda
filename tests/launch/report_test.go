package launch_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

type jobReport struct {
	State       string
	Seconds     float64
	Exclude     []string
	Restarts    int
	LostSeconds float64 `json:"lost_seconds"`
	Ranks       []struct {
		PeakBytes uint64 `json:"peak_bytes"`
	}
	Links []struct{ From, To string }
}

// reportIn is empty until there is one, and fails the test if it is ever torn.
func reportIn(t *testing.T, folder string) (report jobReport) {
	t.Helper()
	if content, err := os.ReadFile(filepath.Join(folder, "r.json")); err == nil {
		if err := json.Unmarshal(content, &report); err != nil {
			t.Fatal(err)
		}
	}
	return report
}

var summaryLine = regexp.MustCompile(`(?m)^ringd: .*`)

func summaryOf(log string) string { return strings.Join(summaryLine.FindAllString(log, -1), "\n") }

func TestOnlyAJobThatWasNotHealthyEndsWithASummary(t *testing.T) {
	side := sideBySide(t)
	defer side.Wait()
	for _, c := range []struct{ flags, script, state, summary string }{
		{"", "rank sum sum", "finished", `^$`},
		{"", "true", "ended", `^$`},
		{"--spares 1", "rank sum", "finished", `^$`},
		{"", "rank sum; exit $((RANK / 2 * 7))", "failed", `^ringd: the job has failed. Its first cause: rank 2 \(local2\) exited with code 7\n.*/r.json$`},
		{"", "exec rank sum die@1 sum", "failed", `^ringd: the job has failed. Its first cause: rank 1 \(local1\) was killed.*\n.*/r.json$`},
		{"", "rank sum=$((1 + RANK / 2))", "failed", `^ringd: the job has failed. Its first cause: all-reduce #1 mismatch.*\n.*/r.json$`},
		{"--spares 1", "[ $RINGD_RESTART_COUNT = 1 ] || exec rank sum die@1 sum; rank sum", "finished",
			`^ringd: the job has outlived a failure. Its first cause: rank 1 .* was killed.*\nringd: 1 restart lost .*\nringd: restart 1 of 10: .*\n.*/r.json$`},
		{"--spares 1", "rank sum; [ $RINGD_NODE_NAME != local1 ] || exit 7; rank sum", "finished", `--exclude=local1\n.*/r.json$`},
	} {
		side.run(c.flags+" "+c.script, func(t *testing.T) {
			folder := t.TempDir()
			result := shell(t, `cd "$1"; exec ringd run -n 3 --nodes 3 --report r.json $2 -- sh -c "$3"`, folder, c.flags, c.script).Run(t)
			if report := reportIn(t, folder); report.State != c.state || !regexp.MustCompile(c.summary).MatchString(summaryOf(result.Stderr)) {
				t.Errorf("want %s and %s: %+v, %v", c.state, c.summary, report, result)
			}
		})
	}
}

func TestAReportThatCannotBeWrittenIsAnErrorOnlyAtTheStart(t *testing.T) {
	for path, why := range map[string]string{"/no/such/r.html": "no such file", "r.pdf": ".html or .json"} {
		wantFailure(t, shell(t, `ringd run -n 1 --report $1 -- rank sum`, path).Run(t), path, why)
		wantFailure(t, shell(t, `RINGD_REPORT=$1 ringd run -n 1 -- env RINGD_REPORT=$1 rank sum`, path).Run(t), path, why)
	}
	result := shell(t, `mkdir "$1/out"; ringd run -n 1 --report "$1/out/r.html" -- sh -c 'rank sum; rm -r "$0/out"; rank sum' "$1"`, t.TempDir()).MustRun(t)
	if strings.Count(result.Stderr, "cannot write the report") != 1 {
		t.Error(result)
	}
}

func TestTheReportOutlivesItsFirstNodeAndScancel(t *testing.T) {
	cluster, job := testbed.Up(t), submit(t, "--export=ALL,RINGD_REPORT=r.json --nodelist=node01,node02,node03", `exec rank sum until=finish`)
	var before jobReport
	job.until("a report", func() bool {
		before = reportIn(t, job.folder)
		return len(before.Ranks) == 2 && before.Ranks[1].PeakBytes > 0 && len(before.Links) == 2
	})
	heal := cluster.Cut(t, "node01")
	job.until("another node's report", func() bool { return reportIn(t, job.folder).Restarts == 1 })
	heal()
	job.slurm("scancel $1")
	job.wantEnd("JobState=CANCELLED")
	after := reportIn(t, job.folder)
	if after.State == "finished" || after.Seconds <= before.Seconds || after.LostSeconds == 0 || !slices.Equal(after.Exclude, []string{"node01"}) || len(after.Links) < 2 {
		t.Errorf("%+v\n%s", after, job.output())
	}
}
