package mesh

import (
	"strconv"
	"syscall"
	"testing"
	"time"
)

func TestAFrozenThenKilledProcess(t *testing.T) {
	t.Parallel()
	job := newJob()
	m, peer := open(t, job), spawn(t, order{JobID: job.JobID})
	node := peer.node(t)
	verdicts := watch(m, node)
	must(m.Call(within(t, patience), node, nil))

	check(t, peer.Signal(syscall.SIGSTOP))
	wantVerdict(t, verdicts, Silent)
	wantVerdict(t, watch(m, node), Silent)
	if got := m.Probe(within(t, 50*time.Millisecond), node); got != Silent {
		t.Errorf("a probe says %v", got)
	}
	check(t, peer.Signal(syscall.SIGCONT))
	wantVerdict(t, verdicts, Alive)
	if got := m.Probe(within(t, patience), node); got != Alive {
		t.Errorf("a probe says %v", got)
	}
	check(t, peer.Kill())
	wantVerdict(t, verdicts, Gone)
	if got := m.Probe(within(t, patience), node); got != Gone {
		t.Errorf("a probe says %v", got)
	}
}

func TestASuspendedJobSeesNoDeath(t *testing.T) {
	t.Parallel()
	job := newJob()
	peer := spawn(t, order{JobID: job.JobID})
	node := peer.node(t)
	observer := spawn(t, order{JobID: job.JobID, Watch: &node})
	observer.node(t)
	receive(t, observer.lines)

	check(t, peer.Signal(syscall.SIGSTOP))
	check(t, observer.Signal(syscall.SIGSTOP))
	time.Sleep(2 * job.DeadAfter)
	check(t, observer.Signal(syscall.SIGCONT))
	time.Sleep(job.DeadAfter * 6 / 10) // longer than the pings that precede a verdict
	check(t, peer.Signal(syscall.SIGCONT))
	time.Sleep(job.DeadAfter)
	check(t, peer.Kill())
	verdict := receive(t, observer.lines)
	for verdict == "alive" {
		verdict = receive(t, observer.lines)
	}
	if verdict != "gone" {
		t.Errorf("the observer said %q", verdict)
	}
}

func TestNetworkFaults(t *testing.T) {
	t.Parallel()
	job := newJob()
	b, messages := openReceiver(t, job)
	a, cable := open(t, job), newCable(t, b.Self())
	verdicts := watch(a, cable.node)
	must(a.Call(within(t, patience), cable.node, nil))

	cable.reset()
	wantVerdict(t, verdicts, Alive)

	cable.cut(true, true)
	a.Send(cable.node, []byte("0"))
	wantVerdict(t, verdicts, Silent)
	cable.cut(false, false)
	wantVerdict(t, verdicts, Alive)
	wantNumbers(t, messages, 1)

	cable.cut(true, false)
	wantVerdict(t, verdicts, Blocked)
	cable.cut(false, false)
	wantVerdict(t, verdicts, Alive)
}

func TestAForgivenNodeIsNotJudgedByItsOldSilence(t *testing.T) {
	t.Parallel()
	job := newJob()
	b, _ := openReceiver(t, job)
	a, cable := open(t, job), newCable(t, b.Self())
	verdicts := watch(a, cable.node)
	must(a.Call(within(t, patience), cable.node, nil))
	cable.cut(true, true)
	wantVerdict(t, verdicts, Silent)

	forgiven := time.Now()
	a.Forgive(cable.node)
	wantVerdict(t, watch(a, cable.node), Silent)
	if waited := time.Since(forgiven); waited < job.DeadAfter {
		t.Errorf("it was called silent again after %v, not %v", waited, job.DeadAfter)
	}
}

func TestARestartedDaemonIsAnotherNode(t *testing.T) {
	job := newJob()
	a, old := open(t, job), open(t, job)
	old.Close(0)
	job.Seeds = old.Self().Addrs
	open(t, job)
	wantVerdict(t, watch(a, old.Self()), Gone)
}

func TestCloseDeliversBeforeItIsSeen(t *testing.T) {
	job := newJob()
	b, messages := openReceiver(t, job)
	a, deliveredAtVerdict := open(t, job), make(chan int, 10)
	b.Watch(a.Self(), func(Verdict) { deliveredAtVerdict <- len(messages) })
	for i := range 500 {
		a.Send(b.Self(), []byte(strconv.Itoa(i)))
	}
	a.Close(patience)
	if got := receive(t, deliveredAtVerdict); got != 500 {
		t.Errorf("%d of 500 messages came before the verdict", got)
	}
}

func TestCloseDoesNotWaitForAFrozenPeer(t *testing.T) {
	job := newJob()
	job.DeadAfter = time.Hour
	m, peer := open(t, job), spawn(t, order{JobID: job.JobID})
	node := peer.node(t)
	must(m.Call(within(t, patience), node, nil))
	check(t, peer.Signal(syscall.SIGSTOP))
	m.Send(node, nil)
	closed := make(chan bool)
	go func() {
		m.Close(time.Hour)
		close(closed)
	}()
	receive(t, closed)
}
