// Package rdma runs whole jobs over real verbs, in Linux guests with Soft-RoCE.
package rdma

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/testbed"
	"github.com/ringd/ringd/tests/internal/puppet"
	"github.com/ringd/ringd/tests/rdma/agent"
)

const (
	nodes = 3
	// patience only ends a test that hangs. The guests' processors are emulated.
	patience = 3 * time.Minute
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

type guests struct {
	folder, ringd, puppet string
	jobs                  [nodes]int
	launches              int
}

func boot(t *testing.T) *guests {
	if runtime.GOARCH != "amd64" {
		testbed.Missing(t, "an amd64 host, whose programs the guests run")
	}
	for _, tool := range []string{"qemu-system-x86_64", "busybox", "cpio", "depmod", "zstd", "xz", "rdma", "setpriv", "ibv_devinfo"} {
		testbed.Tool(t, tool)
	}
	g := &guests{folder: testbed.Folder(t), ringd: testbed.Ringd(t), puppet: testbed.Build(t, "./tests/internal/puppet/program")}
	vm := testbed.Command{Args: []string{filepath.Join(testbed.Root(t), "scripts/rdmavm"), "-n", fmt.Sprint(nodes), testbed.Build(t, "./tests/rdma/agent/program")},
		Env: []string{"RDMAVM_SHARED=" + g.folder, "RDMAVM_TIMEOUT=1800"}, Timeout: 30 * time.Minute}.Start(t)
	t.Cleanup(func() {
		for node := range nodes {
			g.start(t, node, agent.Job{})
		}
		if result := vm.Wait(); result.Code != 0 {
			t.Error(result)
		}
	})
	// A program in the guest's memory never waits for the host's files.
	g.everywhere(t, fmt.Sprintf("ibv_devinfo -d rxe1; cp %s /run/ringd; cp %s /run/puppet", g.ringd, g.puppet))
	g.ringd, g.puppet = "/run/ringd", "/run/puppet"
	return g
}

// start returns what waits for the job's end.
func (g *guests) start(t *testing.T, node int, job agent.Job) func() agent.Result {
	t.Helper()
	path := agent.Path(g.folder, fmt.Sprint(node), g.jobs[node])
	g.jobs[node]++
	if err := agent.Write(path, job); err != nil {
		t.Fatal(err)
	}
	return func() (result agent.Result) {
		t.Helper()
		for start := time.Now(); time.Since(start) < patience; time.Sleep(agent.PollEvery) {
			if found, err := agent.Read(path+".result", &result); err != nil {
				t.Fatal(err)
			} else if found {
				return result
			}
		}
		t.Fatalf("node%d has not finished %+v", node, job)
		return result
	}
}

func (g *guests) shell(t *testing.T, node int, script string) string {
	t.Helper()
	result := g.start(t, node, agent.Job{Script: script})()
	if result.Error != "" {
		t.Fatalf("node%d: %s: %s\n%s", node, script, result.Error, result.Output)
	}
	return result.Output
}

func (g *guests) everywhere(t *testing.T, script string) {
	t.Helper()
	var results []func() agent.Result
	for node := range nodes {
		results = append(results, g.start(t, node, agent.Job{Script: script}))
	}
	for node, wait := range results {
		if result := wait(); result.Error != "" {
			t.Fatalf("node%d: %s: %+v", node, script, result)
		}
	}
}

// counter reads a number from a node's /sys/class.
func (g *guests) counter(t *testing.T, node int, path string) int {
	t.Helper()
	value, err := strconv.Atoi(strings.TrimSpace(g.shell(t, node, "cat /sys/class/"+path)))
	if err != nil {
		t.Fatal(err)
	}
	return value
}

func (g *guests) packets(t *testing.T, node int, device string) int {
	t.Helper()
	return g.counter(t, node, "infiniband/"+device+"/ports/1/hw_counters/sent_pkts")
}

// launch is a job whose ranks are puppets.
type launch struct {
	*guests
	t      *testing.T
	name   string
	nodeOf []int
	exits  []func() agent.Result
}

// launch starts and connects a rank on each of some nodes. wrap has what to put before a node's command.
func (g *guests) launch(t *testing.T, nodeOf []int, variables string, wrap map[int]string) *launch {
	t.Helper()
	g.launches++
	l := &launch{guests: g, t: t, name: fmt.Sprint("job", g.launches), nodeOf: nodeOf}
	for rank, node := range nodeOf {
		l.exits = append(l.exits, g.start(t, node, agent.Job{Puppet: l.puppetOf(rank), Script: fmt.Sprintf(
			"echo $$ >/run/%s; export RANK=%d WORLD_SIZE=%d RINGD_JOB=%s RINGD_JOIN=node0:%d RINGD_SECRET=the-guests-share-this RINGD_BINARY=%s "+
				"RINGD_START_TIMEOUT=5m RINGD_DEAD_AFTER=1m RINGD_INTERFACE=eth0 %s; exec %s %s",
			l.puppetOf(rank), rank, len(nodeOf), l.name, 7400+g.launches, g.ringd, variables, wrap[node], g.puppet)}))
	}
	t.Cleanup(func() {
		for rank, log := range l.end() {
			if t.Failed() {
				t.Logf("rank %d:\n%s", rank, log)
			}
		}
	})
	l.succeed("Connect", puppet.Order{})
	return l
}

func (l *launch) puppetOf(rank int) string { return fmt.Sprint(l.name, ".", rank) }

// order returns what waits for the reports of some ranks, or with none named of all.
func (l *launch) order(method string, order puppet.Order, ranks ...int) func() []puppet.Report {
	l.t.Helper()
	if len(ranks) == 0 {
		for rank := range l.nodeOf {
			ranks = append(ranks, rank)
		}
	}
	var results []func() agent.Result
	for _, rank := range ranks {
		results = append(results, l.start(l.t, l.nodeOf[rank], agent.Job{Puppet: l.puppetOf(rank), Method: method, Order: order}))
	}
	return func() (reports []puppet.Report) {
		l.t.Helper()
		for _, wait := range results {
			result := wait()
			result.Report.Error += result.Error
			reports = append(reports, result.Report)
		}
		return reports
	}
}

func (l *launch) succeed(method string, order puppet.Order, ranks ...int) []puppet.Report {
	l.t.Helper()
	return l.check(l.order(method, order, ranks...)())
}

func (l *launch) check(reports []puppet.Report) []puppet.Report {
	l.t.Helper()
	for _, report := range reports {
		if report.Error+report.Wrong != "" {
			l.t.Fatalf("%+v", reports)
		}
	}
	return reports
}

// end returns what each rank has printed.
func (l *launch) end() (logs []string) {
	l.order("HangUp", puppet.Order{})()
	for _, exit := range l.exits {
		logs = append(logs, exit().Output)
	}
	return logs
}

// status is asked of the job's daemon on the first node.
func (l *launch) status(flags string) string {
	l.t.Helper()
	return l.shell(l.t, 0, fmt.Sprintf("%s status %s %s", l.ringd, l.name, flags))
}

// expect fails unless a text has all the parts.
func expect(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in:\n%s", part, text)
		}
	}
}
