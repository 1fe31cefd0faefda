package observe

import (
	"regexp"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

func TestMetrics(t *testing.T) {
	m := newMachine(t)
	m.train(4, "--nodes 2 --metrics 127.0.0.1:0 -- trainer -abort 1 -pause 5ms")
	scrape := m.command(testbed.Tool(t, "curl") + " --silent --noproxy * http://" + *m.status("").Jobs[0].Daemon.Metrics + "/metrics")
	text := eventually(t, func() string {
		return regexp.MustCompile(`group="\w+"`).ReplaceAllString(scrape.MustRun(t).Stdout, "G")
	},
		`ringd_faults_total{cause="aborted"} 1`, "ringd_group_epoch{G} 1", `ringd_link_sent_bytes_total{G,peer="local1",peer_place="1"}`)
	expect(t, text, "ringd_group_ranks{G} 4", "ringd_groups_forming 0", `ringd_rank_collectives_total{G,rank="1"}`, "process_cpu_seconds_total")
	if strings.Contains(text, `rank="2"`) {
		t.Errorf("a daemon reports another node's rank:\n%s", text)
	}
	manual := readFile(t, testbed.Root(t)+"/docs/observing.md")
	for _, name := range regexp.MustCompile(`(?m)^ringd_\w+`).FindAllString(text, -1) {
		if !strings.Contains(manual, "`"+name+"`") {
			t.Errorf("the manual lacks %s", name)
		}
	}
}

func TestMetricsAreOffByDefaultAndNeverStopAJob(t *testing.T) {
	m := newMachine(t)
	m.train(2, "-- trainer -pause 10ms")
	if listening := m.command(testbed.Tool(t, "ss") + " --no-header --listening --tcp").MustRun(t).Stdout; listening != "" {
		t.Error(listening)
	}
	result := m.command("ringd run -n 2 --nodes 2 --metrics 127.0.0.1:9400 -- trainer -steps 3").MustRun(t)
	expect(t, result.Stderr, "cannot serve metrics", "address already in use")
}

func TestLogs(t *testing.T) {
	m := newMachine(t)
	const job = " -- trainer -steps 30 -mixed"
	for _, flags := range []string{"", "--nodes 2", "--nodes 4 --trace " + testbed.Folder(t) + "/t.json"} {
		if result := m.command("ringd run -n 4 " + flags + job).MustRun(t); result.Stderr != "" {
			t.Errorf("a healthy job with %q: %v", flags, result)
		}
	}
	expect(t, m.command("ringd run -n 4 --log-level info"+job).MustRun(t).Stderr, `level=INFO msg="group formed"`)
	logged := m.command("ringd run -n 4 --nodes 2 --log-level debug --log-format json" + job + " -abort 1").MustRun(t).Stderr
	faults := 0
	for line := range strings.Lines(logged) {
		if entry := decode[map[string]any](t, line); entry["cause"] == "aborted" && entry["level"] == "WARN" {
			faults++
		}
	}
	if faults == 0 {
		t.Error(logged)
	}
}
