// Package puppet is a trainer that does what a test tells it to, and checks its own results.
//
// It dials the Unix socket that SocketVariable names, says its rank, and serves the methods of Puppet over net/rpc.
package puppet

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/rpc"
	"os"
	"sync"
	"time"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/env"
)

// SocketVariable holds the path of the test's socket.
const SocketVariable = "PUPPET_SOCKET"

// Order is the argument of every method. Each uses only some fields.
type Order struct {
	// Group is empty for the whole job, or names a subgroup.
	Group string
	Call  Call
	// Within is the deadline of the order's context, or with Cancel the time at which it is canceled.
	Within time.Duration
	Cancel bool
	Ranks  []int
	Reason string
	Seed   uint64
	// Count is a number of calls, of which zero means no end, or an exit code.
	Count int
	// Groups and Hang are for Program.
	Groups uint64
	Hang   int
	// Pause follows each step of Train, and leaves the processors to other tests.
	Pause time.Duration
	// Trusting makes Work go on after a wrong result.
	Trusting bool
	// Exit ends the process as soon as the call has returned, without Close or a report.
	Exit bool
}

// Report is the result of every method.
type Report struct {
	// Error is empty after a success.
	Error  string
	Cause  client.Cause
	Ranks  []int
	Host   string
	Reason string
	// Expired and Invalid say that the error wraps that of the order's context, or ErrInvalid.
	Expired, Invalid bool
	// Wrong describes a wrong result that was reported as a success.
	Wrong string
	// Touched says that a call which failed has written a buffer.
	Touched               bool
	Members, Contributors []int
	At                    time.Time
	// Steps counts the calls or steps that have ended, and Digest sums up what they gave.
	Steps, Digest int64
	DaemonSocket  string
}

func (r *Report) note(ctx context.Context, err error) {
	r.At = time.Now()
	if err == nil {
		return
	}
	r.Error, r.Invalid = err.Error(), errors.Is(err, client.ErrInvalid)
	r.Expired = ctx.Err() != nil && errors.Is(err, ctx.Err())
	if fault, ok := errors.AsType[*client.Fault](err); ok {
		r.Cause, r.Ranks, r.Host, r.Reason = fault.Cause, fault.Ranks, fault.Host, fault.Reason
	}
}

// Puppet is one rank.
type Puppet struct {
	id      int
	resumed chan struct{}

	mu     sync.Mutex
	groups map[string]*client.Comm
	// progress is the newest step of Train, with the time at which its contributors last changed.
	progress Report
	halting  bool
}

// Serve returns when the test hangs up.
func Serve() error {
	identity, err := env.Detect(os.LookupEnv)
	if err != nil {
		return err
	}
	conn, err := net.Dial("unix", os.Getenv(SocketVariable))
	if err != nil {
		return err
	}
	server := rpc.NewServer()
	err = errors.Join(binary.Write(conn, binary.LittleEndian, int32(identity.Rank)),
		server.Register(&Puppet{id: identity.Rank, resumed: make(chan struct{}), groups: map[string]*client.Comm{}}))
	if err != nil {
		return err
	}
	hungUp := make(chan struct{})
	go server.ServeConn(&watchedConn{conn, sync.OnceFunc(func() { close(hungUp) })})
	<-hungUp
	return nil
}

// watchedConn tells of its end at once, whereas the server first waits for the orders that are running.
type watchedConn struct {
	net.Conn
	ended func()
}

func (c *watchedConn) Read(data []byte) (int, error) {
	n, err := c.Conn.Read(data)
	if err != nil {
		c.ended()
	}
	return n, err
}

// obey runs work on the order's group, and keeps the group that it returns, if any.
func (p *Puppet) obey(order Order, report *Report, work func(context.Context, *client.Comm) (*client.Comm, error)) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	if order.Cancel {
		time.AfterFunc(order.Within, cancel)
	} else if order.Within > 0 {
		ctx, cancel = context.WithTimeout(ctx, order.Within)
		defer cancel()
	}
	comm := p.group(order.Group)
	made, err := work(ctx, comm)
	if order.Exit && err == nil {
		os.Exit(order.Count)
	}
	report.note(ctx, err)
	if made != nil {
		p.mu.Lock()
		p.groups[order.Group], comm = made, made
		p.mu.Unlock()
	}
	if comm != nil {
		report.Members, report.Contributors = comm.Members(), comm.Contributors()
	}
	return nil
}

func (p *Puppet) group(name string) *client.Comm {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.groups[name]
}

// Connect joins the job.
func (p *Puppet) Connect(order Order, report *Report) error {
	return p.obey(order, report, func(ctx context.Context, _ *client.Comm) (*client.Comm, error) {
		comm, err := client.Connect(ctx)
		report.DaemonSocket = daemonSocket()
		return comm, err
	})
}

// Subgroup makes the order's Group of its Ranks.
func (p *Puppet) Subgroup(order Order, report *Report) error {
	return p.obey(order, report, func(ctx context.Context, _ *client.Comm) (*client.Comm, error) {
		return p.group("").Subgroup(ctx, order.Ranks)
	})
}

// Call makes the order's Call.
func (p *Puppet) Call(order Order, report *Report) error {
	return p.obey(order, report, func(ctx context.Context, comm *client.Comm) (*client.Comm, error) {
		return nil, order.Call.make(ctx, comm, p.id, report)
	})
}

// Recover replaces the group by its next epoch.
func (p *Puppet) Recover(order Order, report *Report) error {
	return p.obey(order, report, func(ctx context.Context, comm *client.Comm) (*client.Comm, error) { return comm.Recover(ctx) })
}

// Abort aborts with the order's Reason.
func (p *Puppet) Abort(order Order, report *Report) error {
	return p.obey(order, report, func(_ context.Context, comm *client.Comm) (*client.Comm, error) {
		comm.Abort(order.Reason)
		return nil, nil
	})
}

// Hoard allocates the order's Count of bytes in shared memory, touches them, and never frees them.
func (p *Puppet) Hoard(order Order, report *Report) error {
	return p.obey(order, report, func(_ context.Context, comm *client.Comm) (*client.Comm, error) {
		memory, err := client.Alloc[uint8](comm, order.Count)
		clear(memory)
		return nil, err
	})
}

// Close leaves the group.
func (p *Puppet) Close(order Order, report *Report) error {
	return p.obey(order, report, func(_ context.Context, comm *client.Comm) (*client.Comm, error) { return nil, comm.Close() })
}

// Exit ends the process with the order's Count as its code.
func (p *Puppet) Exit(order Order, _ *Report) error {
	os.Exit(order.Count)
	return nil
}

func (r Report) String() string {
	return fmt.Sprintf("{error %q, cause %q, ranks %v, host %q, wrong %q, touched %v, members %v, contributors %v, steps %d, digest %x}",
		r.Error, r.Cause, r.Ranks, r.Host, r.Wrong, r.Touched, r.Members, r.Contributors, r.Steps, r.Digest)
}
