package observe

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

// fields lists the paths to all values of a JSON document.
func fields(prefix string, value any, into map[string]bool) {
	switch value := value.(type) {
	case map[string]any:
		for key, inner := range value {
			fields(prefix+"."+key, inner, into)
		}
	case []any:
		for _, inner := range value {
			fields(prefix, inner, into)
		}
	}
	into[prefix] = true
}

func TestStatusOfAHungJob(t *testing.T) {
	m := newMachine(t)
	m.train(4, "--nodes 2 --job hung -- trainer -absent 2")
	text := eventually(t, output(t, m.command("ringd status")), "wait: ranks 0-1,3 waited", "in all-reduce #4 for rank 2 (local1)", "culprit: rank 2")
	expect(t, strings.Join(strings.Fields(text), " "), "group: 4 ranks on 2 nodes, epoch 0",
		"0 local0 0-1 calling all-reduce #3 of 256 float32 (sum) all-reduce #4 of 256 float32 (sum)",
		"1 local1 2 running all-reduce #3 of 256 float32 (sum) -")

	group := m.status("hung").Jobs[0].Groups[0]
	if wait := group.Waits[0]; !slices.Equal(wait.Missing, []int{2}) || wait.Seconds <= 0 || *group.Ranks[3].PendingCall.Number != 4 || group.Links[0].Bytes < 3*1024 {
		t.Errorf("%+v", group)
	}
	// Scripts rely on these names.
	found := map[string]bool{}
	fields("", decode[any](t, m.command("ringd status --json").MustRun(t).Stdout), found)
	for prefix, names := range map[string]string{
		"":                   "jobs silent_daemons",
		".jobs":              "id slurm_job daemon.host daemon.pid daemon.metrics forming last_fault culprits.rank culprits.host culprits.stack findings.message",
		".jobs.groups":       "id launch subgroup epoch fault nodes.host nodes.addresses nodes.ranks nodes.answered links.from links.to links.bytes",
		".jobs.groups.waits": "call waiting missing seconds message",
		".jobs.groups.ranks": "rank host state pid stalled_seconds waited_seconds last_call.kind last_call.number last_call.description pending_call.kind",
	} {
		for name := range strings.FieldsSeq(names) {
			if !found[prefix+"."+name] {
				t.Errorf("no field %s.%s in %v", prefix, name, slices.Sorted(maps.Keys(found)))
			}
		}
	}
}

func TestStatusWithAFrozenDaemon(t *testing.T) {
	m := newMachine(t)
	m.train(3, "--nodes 3 --dead-after 1m -- trainer -pause 10ms")
	frozen := m.status("").Jobs[0].Daemon.Pid
	send(t, frozen, syscall.SIGSTOP)
	defer send(t, frozen, syscall.SIGCONT)
	// The ranks drive the links, so the job goes on.
	text := eventually(t, output(t, m.command("ringd status")), fmt.Sprintf("(pid %d): it is stopped", frozen), "as seen from local1")
	expect(t, strings.Join(strings.Fields(text), " "), "0 local0 0 no answer", "all-reduce #")
}

func TestStatusChoosesAmongJobs(t *testing.T) {
	m := newMachine(t)
	if result := m.command("ringd status --json").Run(t); result.Code != 1 || result.Stdout != `{"jobs":[],"silent_daemons":[]}`+"\n" || lacks(result.Stderr, "no ringd job") {
		t.Errorf("with no job: %v", result)
	}
	m.train(2, "-- trainer -pause 10ms -abort 1")
	m.command("ringd run --job lonely -- trainer", "RANK=0", "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1").Start(t)
	text := eventually(t, output(t, m.command("ringd status")), "job job/lonely", "forming: 1 of 2 ranks joined; missing rank 1", "epoch 1", "last fault: rank 1")
	expect(t, text, `aborted: bad ?[31m"batch"`)
	if strings.Contains(text, "\x1b") {
		t.Errorf("a rank's text reached the terminal: %q", text)
	}
	if jobs := m.status("lonely").Jobs; len(jobs) != 1 || len(jobs[0].Forming) != 1 {
		t.Errorf("by name: %+v", jobs)
	}
	if jobs := m.status("local/").Jobs; len(jobs) != 1 || jobs[0].LastFault.Cause != "aborted" {
		t.Errorf("by the start of its id: %+v", jobs)
	}
	if result := m.command("ringd status other").Run(t); result.Code != 1 || lacks(result.Stderr, `no daemon of job "other"`) {
		t.Error(result)
	}
}

func TestFromALoginNode(t *testing.T) {
	cluster := testbed.Up(t)
	job := submit(t, cluster, 3, "ringd run --dead-after 1m -- trainer -absent 1")
	on := func(host, line string) testbed.Command { return cluster.On(host, words(t, line)...) }
	const wait = "in all-reduce #4 for rank 1 (node02)"
	eventually(t, output(t, on("node03", "ringd status")), "as seen from node03", wait)
	expect(t, on("head", "ringd status "+job.id).MustRun(t).Stdout, "as seen from node01", wait)
	eventually(t, output(t, on("head", "ringd top --interval 200ms "+job.id)), "stalled: ranks 0,2", wait)

	first := decode[report](t, on("head", "ringd status --json "+job.id).MustRun(t).Stdout).Jobs[0]
	if *first.SlurmJob != job.id {
		t.Errorf("%+v", first)
	}
	on("node01", fmt.Sprint("kill -STOP ", first.Daemon.Pid)).MustRun(t)
	defer on("node01", fmt.Sprint("kill -CONT ", first.Daemon.Pid)).MustRun(t)
	expect(t, on("head", "ringd status "+job.id).MustRun(t).Stdout, "as seen from node02", "no answer from the daemon of rank 0 (node01)")

	if result := on("head", "ringd status 99999").Run(t); result.Code != 1 || lacks(result.Stderr, "cannot look up Slurm job 99999") {
		t.Error(result)
	}
}

func TestStatusOfSixtyFourNodes(t *testing.T) {
	m := newMachine(t)
	m.train(64, "--nodes 64 --dead-after 1m -- trainer -absent 41")
	text := eventually(t, output(t, m.command("ringd status")), "culprit: rank 41 (local41) is in no call")
	if strings.Count(text, "calling") != 63 {
		t.Error(text)
	}
}
