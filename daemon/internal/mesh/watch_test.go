package mesh

import (
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/internal/wire"
)

func TestAFrozenThenKilledProcess(t *testing.T) {
	t.Parallel()
	job := newJob()
	m, peer := open(t, job), spawn(t, order{JobID: job.JobID})
	node := peer.node(t)
	states := watch(m, node)
	must(m.Call(within(t, patience), node, nil))

	check(t, peer.Signal(syscall.SIGSTOP))
	wantState(t, states, liveness.Silent)
	wantState(t, watch(m, node), liveness.Silent)
	if got := m.Probe(within(t, 50*time.Millisecond), node); got != liveness.Silent {
		t.Errorf("a probe says %v", got)
	}
	check(t, peer.Signal(syscall.SIGCONT))
	wantState(t, states, liveness.Alive)
	if got := m.Probe(within(t, patience), node); got != liveness.Alive {
		t.Errorf("a probe says %v", got)
	}
	check(t, peer.Kill())
	wantState(t, states, liveness.Gone)
	if got := m.Probe(within(t, patience), node); got != liveness.Gone {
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
	time.Sleep(job.DeadAfter * 6 / 10) // longer than the pings that precede a state
	check(t, peer.Signal(syscall.SIGCONT))
	time.Sleep(job.DeadAfter)
	check(t, peer.Kill())
	state := receive(t, observer.lines)
	for state == "alive" {
		state = receive(t, observer.lines)
	}
	if state != "gone" {
		t.Errorf("the observer said %q", state)
	}
}

func TestNetworkFaults(t *testing.T) {
	t.Parallel()
	job := newJob()
	b, messages := openReceiver(t, job)
	a, cable := open(t, job), newCable(t, b.Self())
	states := watch(a, cable.node)
	must(a.Call(within(t, patience), cable.node, nil))

	cable.reset()
	wantState(t, states, liveness.Alive)

	cable.cut(true, true)
	a.Send(cable.node, []byte("0"))
	wantState(t, states, liveness.Silent)
	cable.cut(false, false)
	wantState(t, states, liveness.Alive)
	wantNumbers(t, messages, 1)

	cable.cut(true, false)
	wantState(t, states, liveness.Blocked)
	cable.cut(false, false)
	wantState(t, states, liveness.Alive)
}

func TestAForgivenNodeIsNotJudgedByItsOldSilence(t *testing.T) {
	t.Parallel()
	job := newJob()
	b, _ := openReceiver(t, job)
	a, cable := open(t, job), newCable(t, b.Self())
	states := watch(a, cable.node)
	must(a.Call(within(t, patience), cable.node, nil))
	cable.cut(true, true)
	wantState(t, states, liveness.Silent)

	forgiven := time.Now()
	a.Forgive(cable.node)
	wantState(t, watch(a, cable.node), liveness.Silent)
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
	wantState(t, watch(a, old.Self()), liveness.Gone)
}

func TestCloseDeliversBeforeItIsSeen(t *testing.T) {
	job := newJob()
	b, messages := openReceiver(t, job)
	a, deliveredAtState := open(t, job), make(chan int, 10)
	b.Watch(t, []wire.Node{a.Self()}, func(wire.Node, liveness.State) { deliveredAtState <- len(messages) })
	for i := range 500 {
		a.Send(b.Self(), []byte(strconv.Itoa(i)))
	}
	a.Close(patience)
	if got := receive(t, deliveredAtState); got != 500 {
		t.Errorf("%d of 500 messages came before the state", got)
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
