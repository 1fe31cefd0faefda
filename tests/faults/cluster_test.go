package faults

import (
	"flag"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/testbed"
	"github.com/ringd/ringd/tests/internal/puppet"
	"github.com/ringd/ringd/tests/internal/testjob"
)

var overloadFor = flag.Duration("overload", 30*time.Second, "how long the processors are overloaded; the full test is 10m")

// srun starts a command on all three nodes, and ends it with the test. Ranks 0 and 1 share node01.
func srun(t *testing.T, c *testjob.Job, command ...string) *testbed.Cluster {
	cluster := testbed.Up(t)
	launch := cluster.On("head", slices.Concat([]string{"srun", "-N3", "-n4", "--no-kill", "--kill-on-bad-exit=0", "--wait=0"}, command)...)
	launch.Env, launch.Timeout = append(launch.Env, c.Env...), *overloadFor+2*time.Minute
	job := launch.Start(t)
	t.Cleanup(func() {
		c.Ranks.Start("Exit", puppet.Order{})
		if t.Failed() {
			cluster.On("head", "scancel", "--user=root").MustRun(t)
		}
		if result := job.Wait(); t.Failed() || strings.Contains(result.Stderr, "goroutine ") {
			t.Error(result)
		}
	})
	c.Connect(4)
	return cluster
}

func onCluster(t *testing.T, settings ...string) (*testjob.Job, *testbed.Cluster) {
	c := testjob.New(t, settings...)
	return c, srun(t, c, c.Puppet)
}

// The subtests share the cluster, so they take turns.
func TestNetwork(t *testing.T) {
	t.Parallel()
	t.Run("cut", testCutNode)
	t.Run("outage", testShortOutage)
	t.Run("reset", testReset)
	t.Run("mtu", testWrongMTU)
	t.Run("suspend", testSuspend)
	t.Run("elastic-cut", testElasticCut)
	t.Run("standing", testStandingDaemons)
}

func testCutNode(t *testing.T) {
	c, cluster := onCluster(t, impatient)
	batch := busy(c.Ranks)
	cluster.Cut(t, "node01")
	fault{cause: client.NodeLost, ranks: []int{0, 1}, host: "node01", says: []string{"silent"}, since: time.Now(), within: afterSilence}.check(t, batch[2:])
	for _, report := range batch[:2].Wait() {
		if report.Cause != client.NodeLost {
			t.Errorf("a rank that was cut off got %v", report)
		}
	}
	minority := c.Ranks[:2].Start("Recover", puppet.Order{})
	recovers(t, c.Ranks[2:])
	for id := range 2 {
		fault{cause: client.Excluded, ranks: []int{id}, says: []string{"too few of the 3 nodes"}}.check(t, minority[id:id+1])
	}
}

func testShortOutage(t *testing.T) {
	c, cluster := onCluster(t)
	batch := train(c.Ranks)
	heal := cluster.Cut(t, "node02")
	time.Sleep(time.Second)
	heal()
	batch.AwaitStep()
	batch.Halt()
}

func testReset(t *testing.T) {
	for _, setting := range []string{"RINGD_ENCRYPT=false", "RINGD_ENCRYPT=true"} {
		t.Run(setting, func(t *testing.T) {
			c, _ := onCluster(t, setting)
			c.Ranks.Must("Call", calling(large))
			batch := busy(c.Ranks)
			want := fault{cause: client.LinkBroken, says: []string{"link between", "node02"}, since: time.Now(), within: promptly}
			c.Ranks[2].ResetLinks()
			want.check(t, batch)
			recovers(t, c.Ranks)
		})
	}
}

func testWrongMTU(t *testing.T) {
	c, cluster := onCluster(t, impatient)
	c.Ranks.Must("Call", calling(large))
	cluster.On("node02", "nft", "add table inet mtu; add chain inet mtu in { type filter hook input priority 0; }; add rule inet mtu in meta length > 1000 drop").MustRun(t)
	heal := sync.OnceFunc(func() { cluster.On("node02", "nft", "delete table inet mtu").MustRun(t) })
	defer heal()
	want := fault{cause: client.LinkBroken, says: []string{"node01 and node02", "MTU"}, since: time.Now(), within: afterSilence}
	want.check(t, c.Ranks.Start("Call", calling(large)))
	heal()
	recovers(t, c.Ranks)
}

func testSuspend(t *testing.T) {
	c, cluster := onCluster(t, impatient)
	batch := train(c.Ranks)
	id := strings.TrimSpace(cluster.On("head", "squeue", "--noheader", "--states=running", "--format=%A").MustRun(t).Stdout)
	cluster.On("head", "scontrol", "suspend", id).MustRun(t)
	trainer := process.Watch(c.Ranks[3].Process.Pid)
	defer trainer.Close()
	testjob.Eventually(t, func() string {
		if trainer.State() != process.Stopped {
			return "the job is not suspended"
		}
		return ""
	})
	time.Sleep(afterSilence + time.Second)
	cluster.On("head", "scontrol", "resume", id).MustRun(t)
	batch.AwaitStep()
	batch.Halt()
}

func testElasticCut(t *testing.T) {
	c := testjob.New(t, elastic, impatient)
	cluster := srun(t, c, c.Ringd, "run", "--max-restarts", "1", "--", c.Puppet)
	batch := train(c.Ranks)
	heal := cluster.Cut(t, "node01")
	goesOn(t, batch[2:], time.Now(), runningAfterSilence)
	for id := range 2 {
		fault{cause: client.Excluded, ranks: []int{id}, says: []string{"too few of the 3 nodes"}}.check(t, batch[id:id+1])
	}
	c.Ranks[:2].Start("Exit", puppet.Order{Count: 1})
	newcomers := c.Accept(2)
	heal()
	batch = batch[2:].Rejoin(newcomers, training)
	batch.AwaitStep()
	batch.Halt()
}

func testStandingDaemons(t *testing.T) {
	c, cluster := testjob.New(t, impatient), testbed.Up(t)
	const script = `srun --overlap -N3 --ntasks-per-node=1 "$0" daemon & sleep 1
for step in 1 2 3 4; do srun --overlap -N3 -n4 --kill-on-bad-exit=0 --wait=0 "$1"; done; kill $!`
	launch := cluster.On("head", "salloc", "-N3", "-n4", "sh", "-c", script, c.Ringd, c.Puppet)
	// A step that did not use the standing daemons could not start its own.
	launch.Env = slices.Concat(launch.Env, c.Env, []string{"RINGD_BINARY=" + os.DevNull})
	job := launch.Start(t)
	for _, spoil := range []func(){
		func() { c.Signal(syscall.SIGKILL, c.Ranks.Processes()...) },
		func() { c.Ranks[1].Do("Abort", puppet.Order{}) },
		func() { c.Ranks[2].Do("Scribble", puppet.Order{}) },
		func() {},
	} {
		c.Connect(4)
		c.Ranks.Must("Work", puppet.Order{Count: 20})
		busy(c.Ranks)
		spoil()
		c.Ranks.Start("Exit", puppet.Order{})
	}
	job.Wait()
}

// This one is not parallel, since no other test could keep its bounds beside it.
func TestOverloadIsNoDeath(t *testing.T) {
	c, _ := onCluster(t)
	batch := train(c.Ranks)
	for range 8 * runtime.NumCPU() {
		// With a session each, they get no less of a processor than the job's processes do.
		hog := []string{"setsid", "-w", "timeout", fmt.Sprint(overloadFor.Seconds()), "sh", "-c", "while :; do :; done"}
		defer testbed.Command{Args: hog, Timeout: *overloadFor + time.Minute}.Start(t).Wait()
	}
	time.Sleep(*overloadFor)
	batch.AwaitStep()
	batch.Halt()
}
