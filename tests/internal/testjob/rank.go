package testjob

import (
	"net/rpc"
	"os"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/attach"
	"github.com/ringd/ringd/internal/testbed"
	"github.com/ringd/ringd/internal/wire"
	"github.com/ringd/ringd/tests/internal/puppet"
)

// Rank is one puppet's process.
type Rank struct {
	ID      int
	Process *os.Process
	// Daemon and Socket are known once a rank on loopback has connected.
	Daemon *os.Process
	Socket string

	job    *Job
	client *rpc.Client
}

// Signal signals some processes, and returns the time just before.
func (c *Job) Signal(signal syscall.Signal, processes ...*os.Process) time.Time {
	c.t.Helper()
	before := time.Now()
	for _, p := range processes {
		c.must(p.Signal(signal))
	}
	return before
}

// Pending is an order that a rank is carrying out.
type Pending struct {
	Rank *Rank
	call *rpc.Call
	done bool
}

// Start gives an order to a method of puppet.Puppet.
func (r *Rank) Start(method string, order puppet.Order) *Pending {
	return &Pending{Rank: r, call: r.client.Go("Puppet."+method, order, new(puppet.Report), nil)}
}

// Do gives an order and waits for the report.
func (r *Rank) Do(method string, order puppet.Order) puppet.Report {
	r.job.t.Helper()
	return r.Start(method, order).Wait()
}

// Done reports whether Wait would return at once.
func (p *Pending) Done() bool { return p.done || len(p.call.Done) > 0 }

// Wait fails the test if the rank hangs, dies, or has taken a wrong result for a success.
func (p *Pending) Wait() puppet.Report {
	c := p.Rank.job
	c.t.Helper()
	if !p.done {
		select {
		case <-p.call.Done:
			p.done = true
		case <-time.After(Patience):
			c.t.Fatalf("rank %d hangs in %s %+v", p.Rank.ID, p.call.ServiceMethod, p.call.Args)
		}
	}
	report := *p.call.Reply.(*puppet.Report)
	if p.call.Error != nil || report.Wrong != "" {
		c.t.Fatalf("rank %d in %s: %v: %v", p.Rank.ID, p.call.ServiceMethod, p.call.Error, report)
	}
	if report.DaemonSocket != "" && p.Rank.Daemon == nil {
		p.Rank.meetDaemon(report.DaemonSocket)
	}
	return report
}

// meetDaemon asks the daemon for its pid. One on the cluster is out of reach, and ends with the cluster.
func (r *Rank) meetDaemon(socket string) {
	c := r.job
	conn, _, err := attach.Ask(c.t.Context(), socket, wire.Request{Hold: true})
	if err != nil {
		return
	}
	conn.Close()
	if c.daemons[conn.Pid] == nil {
		c.daemons[conn.Pid], err = os.FindProcess(conn.Pid)
		c.must(err)
	}
	r.Daemon, r.Socket = c.daemons[conn.Pid], socket
}

// Ranks is some ranks of one job.
type Ranks []*Rank

// Without leaves some out.
func (ranks Ranks) Without(ids ...int) Ranks {
	return slices.DeleteFunc(slices.Clone(ranks), func(r *Rank) bool { return slices.Contains(ids, r.ID) })
}

// Only keeps some.
func (ranks Ranks) Only(ids ...int) Ranks { return ranks.Without(ranks.Without(ids...).IDs()...) }

// IDs lists their ids.
func (ranks Ranks) IDs() (ids []int) {
	for _, rank := range ranks {
		ids = append(ids, rank.ID)
	}
	return ids
}

// Processes lists their processes.
func (ranks Ranks) Processes() (processes []*os.Process) {
	for _, rank := range ranks {
		processes = append(processes, rank.Process)
	}
	return processes
}

// Batch is orders that several ranks are carrying out.
type Batch []*Pending

// Start gives all the same order.
func (ranks Ranks) Start(method string, order puppet.Order) (batch Batch) {
	for _, rank := range ranks {
		batch = append(batch, rank.Start(method, order))
	}
	return batch
}

// Must gives all an order that has to succeed.
func (ranks Ranks) Must(method string, order puppet.Order) []puppet.Report {
	ranks[0].job.t.Helper()
	return ranks.Start(method, order).Must()
}

// Without leaves out the orders of some ranks.
func (b Batch) Without(ids ...int) Batch {
	return slices.DeleteFunc(slices.Clone(b), func(p *Pending) bool { return slices.Contains(ids, p.Rank.ID) })
}

// Wait returns all reports.
func (b Batch) Wait() (reports []puppet.Report) {
	for _, pending := range b {
		pending.Rank.job.t.Helper()
		reports = append(reports, pending.Wait())
	}
	return reports
}

// Must fails the test unless all orders succeed.
func (b Batch) Must() []puppet.Report {
	for _, pending := range b {
		t := pending.Rank.job.t
		t.Helper()
		if report := pending.Wait(); report.Error != "" {
			t.Fatalf("rank %d in %s %+v: %v", pending.Rank.ID, pending.call.ServiceMethod, pending.call.Args, report)
		}
	}
	return b.Wait()
}

// ResetLinks resets all TCP connections of the rank's daemon.
func (r *Rank) ResetLinks() {
	r.job.t.Helper()
	r.Sabotage("ResetLinks", 0)
}

// Sabotage gives an order that changes the sockets of the rank's daemon.
func (r *Rank) Sabotage(method string, count int) {
	r.job.t.Helper()
	if r.Do(method, puppet.Order{Count: count}).Steps == 0 && os.Geteuid() != 0 {
		testbed.Missing(r.job.t, "the right to trace a daemon, to change its connections")
	}
}

// Limit lowers a limit of a process, until the function that it returns is called.
func (c *Job) Limit(p *os.Process, resource int, most uint64) (restore func()) {
	c.t.Helper()
	var before unix.Rlimit
	c.must(unix.Prlimit(p.Pid, resource, nil, &before))
	c.must(unix.Prlimit(p.Pid, resource, &unix.Rlimit{Cur: most, Max: before.Max}, nil))
	return func() { c.must(unix.Prlimit(p.Pid, resource, &before, nil)) }
}

// Status is what the rank's daemon says of the job.
func (r *Rank) Status() *wire.Status {
	r.job.t.Helper()
	conn, reply, err := attach.Ask(r.job.t.Context(), r.Socket, wire.Request{Status: true})
	r.job.must(err)
	conn.Close()
	return reply.Status
}
