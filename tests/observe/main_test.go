// Package observe tests status, top, doctor, traces, metrics and logs against real jobs.
package observe

import (
	"encoding/json"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/testbed"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

func trainer(t *testing.T) string { return testbed.Build(t, "./tests/observe/testdata/trainer") }

// words splits a command line, in which ringd and trainer stand for the built programs.
func words(t *testing.T, line string) []string {
	args := strings.Fields(line)
	for i, arg := range args {
		switch arg {
		case "ringd":
			args[i] = testbed.Ringd(t)
		case "trainer":
			args[i] = trainer(t)
		}
	}
	return args
}

// machine is a network namespace. Abstract sockets belong to one, so a test sees no job but its own.
type machine struct {
	t     *testing.T
	enter []string
}

func newMachine(t *testing.T) machine {
	t.Helper()
	unshare := []string{testbed.Tool(t, "unshare"), "--map-root-user", "--net"}
	if result := (testbed.Command{Args: append(unshare, "true")}).Run(t); result.Code != 0 {
		testbed.Missing(t, "the right to create namespaces: "+result.Stderr)
	}
	holder := testbed.Command{Args: append(unshare, "sh", "-c", `"$0" link set lo up && echo up && exec sleep 900`, testbed.Tool(t, "ip")),
		Timeout: 15 * time.Minute}.Start(t)
	holder.AwaitOutput("up", 1)
	return machine{t, []string{testbed.Tool(t, "nsenter"), "--target", strconv.Itoa(holder.Pid), "--user", "--net", "--preserve-credentials"}}
}

func (m machine) command(line string, env ...string) testbed.Command {
	return testbed.Command{Args: slices.Concat(m.enter, words(m.t, line)), Env: env}
}

// train returns once all ranks have made three calls.
func (m machine) train(ranks int, line string, env ...string) *testbed.Process {
	m.t.Helper()
	job := m.command("ringd run -n "+strconv.Itoa(ranks)+" "+line, env...).Start(m.t)
	job.AwaitOutput("training", ranks)
	return job
}

func (m machine) status(args string) report {
	m.t.Helper()
	return decode[report](m.t, m.command("ringd status --json "+args).Run(m.t).Stdout)
}

// report is what these tests read of ringd status --json, as a user's script would.
type report struct {
	Jobs []struct {
		SlurmJob *string `json:"slurm_job"`
		Daemon   struct {
			Pid     int
			Metrics *string
		}
		Forming   []string
		LastFault *struct{ Cause string } `json:"last_fault"`
		Groups    []struct {
			Links []struct{ Bytes uint64 }
			Ranks []struct {
				PendingCall *struct{ Number *uint64 } `json:"pending_call"`
			}
			Waits []struct {
				Missing []int
				Seconds float64
			}
		}
	}
}

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in %.2000q", err, text)
	}
	return value
}

func lacks(text string, wanted ...string) bool {
	return slices.ContainsFunc(wanted, func(want string) bool { return !strings.Contains(text, want) })
}

func expect(t *testing.T, text string, wanted ...string) {
	t.Helper()
	if lacks(text, wanted...) {
		t.Errorf("want all of %q in:\n%s", wanted, text)
	}
}

// eventually returns the first output that holds everything wanted.
func eventually(t *testing.T, look func() string, wanted ...string) string {
	t.Helper()
	for deadline := time.Now().Add(20 * time.Second); ; time.Sleep(50 * time.Millisecond) {
		text := look()
		if !lacks(text, wanted...) {
			return text
		}
		if time.Now().After(deadline) {
			t.Fatalf("never saw all of %q; the last output was:\n%s", wanted, text)
		}
	}
}

func output(t *testing.T, command testbed.Command) func() string {
	return func() string { return command.Run(t).Stdout }
}

func send(t *testing.T, pid int, signal syscall.Signal) {
	t.Helper()
	if err := syscall.Kill(pid, signal); err != nil {
		t.Fatal(err)
	}
}

// slurmJob is a job of the test cluster.
type slurmJob struct {
	id   string
	srun *testbed.Process
}

// submit starts a step with a rank on each of some nodes, and returns once all have made three calls.
func submit(t *testing.T, cluster *testbed.Cluster, nodes int, line string) slurmJob {
	t.Helper()
	srun := cluster.On("head", words(t, "srun --ntasks-per-node=1 -N"+strconv.Itoa(nodes)+" "+line)...).Start(t)
	srun.AwaitOutput("training", nodes)
	id := strings.TrimSpace(cluster.On("head", "squeue", "--noheader", "--states=running", "--format=%A").MustRun(t).Stdout)
	t.Cleanup(func() {
		cluster.On("head", "scancel", id).Run(t)
		srun.Wait()
	})
	return slurmJob{id, srun}
}

// shape limits all that leaves an interface, until the test ends.
func shape(t *testing.T, cluster *testbed.Cluster, host, device string) {
	t.Helper()
	testbed.Tool(t, "tc")
	if result := cluster.On(host, words(t, "tc qdisc add dev "+device+" root tbf rate 80mbit burst 64k latency 20ms")...).Run(t); result.Code != 0 {
		testbed.Missing(t, "a kernel that shapes traffic: "+result.Stderr)
	}
	t.Cleanup(func() { cluster.On(host, "tc", "qdisc", "del", "dev", device, "root").MustRun(t) })
}
