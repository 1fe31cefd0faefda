// Package testjob runs a job of puppets for a test.
package testjob

import (
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"net"
	"net/rpc"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/testbed"
	"github.com/ringd/ringd/internal/wire"
	"github.com/ringd/ringd/tests/internal/puppet"
)

// Patience is how long anything may take before it counts as a hang.
const Patience = 30 * time.Second

var raceJobs = flag.Bool("race-jobs", false, "build the daemons and trainers with the race detector")

// Job is a job. All its processes are gone when the test ends, or the test fails.
type Job struct {
	// Ranks holds each rank's newest process.
	Ranks Ranks
	// Env is what the job's processes need, beside their identity.
	Env []string
	// Ringd and Puppet are the paths of the programs.
	Ringd, Puppet string
	// Wrapper is the start of a command that becomes the puppet.
	Wrapper []string

	t        testing.TB
	jobs     []job.Job
	nodeOf   []int
	listener *net.UnixListener
	log      *os.File
	all      Ranks
	daemons  map[int]*os.Process
}

// New prepares a job that the caller launches. Settings are NAME=value.
func New(t testing.TB, settings ...string) *Job {
	t.Helper()
	var flags []string
	if *raceJobs {
		flags = []string{"-race"}
	}
	folder := testbed.Folder(t)
	c := &Job{t: t, daemons: map[int]*os.Process{},
		Ringd: testbed.Build(t, "./cmd/ringd", flags...), Puppet: testbed.Build(t, "./tests/internal/puppet/program", flags...)}
	socket := filepath.Join(folder, "socket")
	c.Env = append([]string{puppet.SocketVariable + "=" + socket, "RINGD_BINARY=" + c.Ringd,
		"GORACE=halt_on_error=1 atexit_sleep_ms=0 log_path=" + filepath.Join(folder, "race")}, settings...)
	var listenErr, logErr error
	c.listener, listenErr = net.ListenUnix("unix", &net.UnixAddr{Name: socket, Net: "unix"})
	c.log, logErr = os.Create(filepath.Join(folder, "log"))
	c.must(errors.Join(listenErr, logErr))
	t.Cleanup(c.end)
	return c
}

// Launch starts a job on loopback, with so many ranks on each node, and connects them.
func Launch(t testing.TB, layout []int, settings ...string) *Job {
	t.Helper()
	c := Plan(t, layout, settings...)
	for id := range c.jobs {
		c.Spawn(id)
	}
	c.Connect(len(c.jobs))
	return c
}

// Plan prepares a job on loopback, whose ranks the caller spawns.
func Plan(t testing.TB, layout []int, settings ...string) *Job {
	t.Helper()
	c := New(t, settings...)
	c.jobs = job.OnLoopback(layout)
	for node, ranks := range layout {
		c.nodeOf = append(c.nodeOf, slices.Repeat([]int{node}, ranks)...)
	}
	return c
}

func (c *Job) must(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatal(err)
	}
}

// Host is the name of a rank's node on loopback.
func (c *Job) Host(id int) string { return fmt.Sprint("local", c.nodeOf[id]) }

// Node lists the ranks that share a rank's node on loopback.
func (c *Job) Node(id int) (ids []int) {
	for other, node := range c.nodeOf {
		if node == c.nodeOf[id] {
			ids = append(ids, other)
		}
	}
	return ids
}

// Environ is the whole environment of a rank on loopback.
func (c *Job) Environ(id int) []string {
	return slices.Concat(c.Env, c.jobs[id].Environ(), []string{"RINGD_NODE_NAME=" + c.Host(id), "RINGD_INTERFACE=lo"})
}

// Spawn starts a process for a rank on loopback.
func (c *Job) Spawn(id int, overrides ...string) {
	c.t.Helper()
	args := append(slices.Clone(c.Wrapper), c.Puppet)
	command := exec.Command(args[0], args[1:]...)
	command.Env, command.Stderr = append(c.Environ(id), overrides...), c.log
	c.must(command.Start())
	go func() { _ = command.Wait() }() // tests end it in all manner of ways
}

// Accept waits for some processes to start, and returns them in rank order.
func (c *Job) Accept(count int) (started Ranks) {
	c.t.Helper()
	c.must(c.listener.SetDeadline(time.Now().Add(Patience)))
	for range count {
		socket, err := c.listener.AcceptUnix()
		c.must(err)
		// The kernel translates the pid of a process on the cluster into ours.
		peer, err := wire.NewConn(socket)
		c.must(err)
		var id int32
		c.must(binary.Read(socket, binary.LittleEndian, &id))
		rank := &Rank{ID: int(id), job: c, client: rpc.NewClient(socket)}
		rank.Process, err = os.FindProcess(peer.Pid)
		c.must(err)
		for len(c.Ranks) <= rank.ID {
			c.Ranks = append(c.Ranks, nil)
		}
		c.Ranks[id], c.all, started = rank, append(c.all, rank), append(started, rank)
	}
	slices.SortFunc(started, func(a, b *Rank) int { return a.ID - b.ID })
	return started
}

// Connect waits for all ranks to start and to form the group.
func (c *Job) Connect(size int) {
	c.t.Helper()
	c.Accept(size).Must("Connect", puppet.Order{})
}

// Log returns what the job on loopback has written to standard error.
func (c *Job) Log() string {
	text, err := os.ReadFile(c.log.Name())
	c.must(err)
	return string(text)
}

// Eventually fails the test unless a condition, which returns what is still amiss, comes true.
func Eventually(t testing.TB, amiss func() string) {
	t.Helper()
	for start := time.Now(); ; time.Sleep(min(time.Since(start)/4+2*time.Millisecond, 50*time.Millisecond)) {
		problem := amiss()
		if problem == "" {
			return
		}
		if time.Since(start) > Patience {
			t.Fatalf("after %v: %s", Patience, problem)
		}
	}
}

// Gone reports whether a process has exited.
func Gone(p *os.Process) bool {
	watcher := process.Watch(p.Pid)
	defer watcher.Close()
	return p.Signal(syscall.Signal(0)) != nil || watcher.State() == process.Exited
}

// tail returns the start of a crash report, or else the last lines without their lists of calls.
func tail(log string) string {
	const most = 3000
	if crash := strings.Index(log, "goroutine "); crash >= 0 {
		return log[max(crash-most/4, 0):min(crash+most, len(log))]
	}
	log = regexp.MustCompile(` recent\..*`).ReplaceAllString(log, "")
	return log[max(len(log)-most, 0):]
}

// end hangs up on the ranks, and checks that they and their daemons go, and that none has crashed.
func (c *Job) end() {
	var processes []*os.Process
	for _, rank := range c.all {
		processes = append(processes, rank.Process)
		_ = rank.client.Close() // the rank may be dead
	}
	for _, daemon := range c.daemons {
		processes = append(processes, daemon)
	}
	for _, p := range processes {
		_ = p.Signal(syscall.SIGCONT) // likewise
	}
	deadline := time.Now().Add(Patience / 2)
	for _, p := range processes {
		for !Gone(p) && time.Now().Before(deadline) {
			time.Sleep(5 * time.Millisecond)
		}
		if !Gone(p) {
			command, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", p.Pid)) // only for the message
			c.t.Errorf("process %d (%q) outlived its job; killing it: %v", p.Pid, command, p.Kill())
		}
		c.must(p.Release())
	}
	log := c.Log()
	races, err := filepath.Glob(filepath.Join(filepath.Dir(c.log.Name()), "race*"))
	for _, race := range races {
		text, _ := os.ReadFile(race) // its being there is enough
		c.t.Errorf("%s", text)
	}
	if c.t.Failed() || strings.Contains(log, "goroutine ") {
		c.t.Errorf("the job's log ends:\n%s", tail(log))
	}
	c.must(errors.Join(err, c.listener.Close(), c.log.Close()))
}
