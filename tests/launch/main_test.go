// Package launch_test starts whole jobs under the real launchers, on the test cluster.
package launch_test

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/testbed"
)

const buildTimeout = 10 * time.Minute

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

// tools returns a folder with ringd and testdata/rank side by side, so that a rank finds its daemon's program.
func tools(t *testing.T) string {
	t.Helper()
	folder := filepath.Dir(testbed.Ringd(t))
	err := os.Link(testbed.Build(t, "./tests/launch/testdata/rank"), filepath.Join(folder, "rank"))
	if err != nil && !errors.Is(err, os.ErrExist) {
		t.Fatal(err)
	}
	return folder
}

// shell returns a command for a script that has the tools on its PATH, and as $ringd and $rank for other hosts.
func shell(t *testing.T, script string, args ...string) testbed.Command {
	t.Helper()
	folder := tools(t)
	return testbed.Command{Args: append([]string{"sh", "-ec", script, "sh"}, args...),
		Env: []string{"PATH=" + folder + ":" + os.Getenv("PATH"), "ringd=" + folder + "/ringd", "rank=" + folder + "/rank"}}
}

// on is shell on a host of the cluster.
func on(t *testing.T, host, script string, args ...string) testbed.Command {
	t.Helper()
	cluster, inner := testbed.Up(t), shell(t, script, args...)
	command := cluster.On(host, inner.Args...)
	command.Env = append(command.Env, inner.Env...)
	return command
}

// hostsOf returns the host of each rank, once all of them have reported a step that many times.
func hostsOf(t *testing.T, result testbed.Result, step string, size, times int) string {
	t.Helper()
	hosts := make([]string, size)
	for rank := range hosts {
		prefix := fmt.Sprintf("%s %d/%d ", step, rank, size)
		lines := slices.DeleteFunc(result.Lines(), func(line string) bool { return !strings.HasPrefix(line, prefix) })
		if len(lines) != times {
			t.Fatalf("want %q %d times: %v", prefix, times, result)
		}
		hosts[rank] = strings.TrimPrefix(lines[0], prefix)
	}
	return strings.Join(hosts, " ")
}

// wantSum runs a job whose ranks sum once, and checks where they ran. A healthy job has nothing to report.
func wantSum(t *testing.T, command testbed.Command, hosts string) {
	t.Helper()
	result := command.MustRun(t)
	if got := hostsOf(t, result, "sum", len(strings.Fields(hosts)), 1); got != hosts || strings.Contains(result.Stderr, "level=") {
		t.Errorf("want a quiet job on %s: %v", hosts, result)
	}
}

func wantFailure(t *testing.T, result testbed.Result, words ...string) {
	t.Helper()
	for _, word := range words {
		if result.Code == 0 || !strings.Contains(result.Stderr, word) {
			t.Fatalf("want a failure that says %q: %v", word, result)
		}
	}
}

func together(t *testing.T, commands ...testbed.Command) []testbed.Result {
	t.Helper()
	var processes []*testbed.Process
	for _, command := range commands {
		processes = append(processes, command.Start(t))
	}
	var results []testbed.Result
	for _, process := range processes {
		results = append(results, process.Wait())
	}
	return results
}

// subtests runs more at once than t.Parallel would on a small machine. They are for jobs that mostly sleep.
type subtests struct {
	sync.WaitGroup
	t    *testing.T
	room chan struct{}
}

func sideBySide(t *testing.T) *subtests { return &subtests{t: t, room: make(chan struct{}, 5)} }

func (s *subtests) run(name string, test func(*testing.T)) {
	s.room <- struct{}{}
	s.Go(func() {
		s.t.Run(name, test)
		<-s.room
	})
}

// merged is the result of a job whose ranks were started one by one, and all succeeded.
func merged(t *testing.T, commands ...testbed.Command) (all testbed.Result) {
	t.Helper()
	for _, result := range together(t, commands...) {
		all.Stdout, all.Stderr, all.Code = all.Stdout+result.Stdout, all.Stderr+result.Stderr, max(all.Code, result.Code)
	}
	if all.Code != 0 {
		t.Fatal(all)
	}
	return all
}

// A mark is a variable that only the processes of one test carry, their daemons included.
type mark string

func newMark(t *testing.T) mark {
	m := mark("MARK=" + rand.Text())
	t.Cleanup(func() { m.signal(t, syscall.SIGKILL) })
	return m
}

func (m mark) pids(t *testing.T) (pids []int) {
	t.Helper()
	entries, err := os.ReadDir("/proc")
	if err != nil {
		t.Fatal(err)
	}
	for _, entry := range entries {
		pid, notProcess := strconv.Atoi(entry.Name())
		environ, gone := os.ReadFile("/proc/" + entry.Name() + "/environ")
		if notProcess == nil && gone == nil && slices.Contains(strings.Split(string(environ), "\x00"), string(m)) {
			pids = append(pids, pid)
		}
	}
	return pids
}

func (m mark) signal(t *testing.T, signal syscall.Signal) (reached int) {
	t.Helper()
	pids := m.pids(t)
	for _, pid := range pids {
		if err := syscall.Kill(pid, signal); err != nil && !errors.Is(err, syscall.ESRCH) {
			t.Fatal(err)
		}
	}
	return len(pids)
}

func (m mark) awaitGone(t *testing.T) {
	t.Helper()
	eventually(t, "the job's processes are gone", func() bool { return len(m.pids(t)) == 0 })
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(20 * time.Second); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}
