//go:build cuda

package device

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/queue"
	"github.com/ringd/ringd/internal/gpu"
	"github.com/ringd/ringd/internal/gpu/kernels"
)

// port is a buffer.Device: the side streams of one GPU, for one pinned mapping. Work that is queued together may
// run in any order, except that copy and fold keep theirs.
//
// Any call of the driver can block, as behind a trainer's cudaFree. So a goroutine of the port's makes them all, and the
// engine, which has the deadlines to keep, only leaves it jobs.
type port struct {
	gpu  *gpu.Device
	pins *pins
	// unpinned is why the copies go through the driver's own buffers, if they do.
	unpinned error
	// failed holds the first error of a job.
	failed  atomic.Pointer[error]
	reached atomic.Uint64
	polling atomic.Bool
	// marks belongs to the jobs.
	marks queue.Queue[mark]

	// mu guards the rest.
	mu      sync.Mutex
	jobs    queue.Queue[func() error]
	working bool
	issued  buffer.Ticket
}

// mark is a ticket that the GPU has been given.
type mark struct {
	ticket buffer.Ticket
	onGPU  gpu.Ticket
}

func openPort(place gpu.Place, host *pins) (*port, error) {
	streams, err := place.Open()
	if err != nil {
		return nil, err
	}
	return &port{gpu: streams, pins: host, unpinned: streams.Pin(host.host)}, nil
}

func (p *port) do(job func() error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.doLocked(job)
}

func (p *port) doLocked(job func() error) {
	p.jobs.Push(job)
	if !p.working {
		p.working = true
		go p.work()
	}
}

func (p *port) work() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.jobs.Len() > 0 {
		job := p.jobs.All()[0]
		p.jobs.Pop()
		p.mu.Unlock()
		if err := job(); err != nil {
			p.failed.CompareAndSwap(nil, &err)
		}
		p.mu.Lock()
	}
	p.working = false
}

func (p *port) Load(window []byte, address uintptr) {
	p.do(func() error { return p.gpu.Load(window, gpu.Ptr(address)) })
}

func (p *port) Store(address uintptr, window []byte) {
	p.do(func() error { return p.gpu.Store(gpu.Ptr(address), window) })
}

func (p *port) copy(dst, src buffer.Buffer) {
	p.do(func() error { return p.gpu.Copy(pointer(dst), pointer(src), dst.Len()) })
}

func (p *port) fold(step kernels.Step, dst, a, b buffer.Buffer) {
	p.do(func() error { return p.gpu.Fold(step, pointer(dst), pointer(a), pointer(b), dst.Len()/step.Out.Size()) })
}

func (p *port) Mark() buffer.Ticket {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.issued++
	ticket := p.issued
	p.doLocked(func() error {
		onGPU, err := p.gpu.Mark()
		if err == nil {
			p.marks.Push(mark{ticket, onGPU})
		}
		return err
	})
	return ticket
}

func (p *port) Reached(ticket buffer.Ticket) (bool, error) {
	reached := p.reached.Load() >= uint64(ticket)
	if err := p.failed.Load(); err != nil {
		return false, *err
	}
	if !reached && !p.polling.Swap(true) {
		p.do(p.poll)
	}
	return p.pins.note(reached), nil
}

func (p *port) poll() error {
	defer p.polling.Store(false)
	for ; p.marks.Len() > 0; p.marks.Pop() {
		oldest := p.marks.All()[0]
		if reached, err := p.gpu.Reached(oldest.onGPU); !reached {
			return err
		}
		p.reached.Store(uint64(oldest.ticket))
	}
	return nil
}

// await runs a job after all the others, and waits for it until ctx ends.
func (p *port) await(ctx context.Context, job func() error) error {
	done := make(chan error, 1)
	p.do(func() error {
		done <- job()
		return nil
	})
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return fmt.Errorf("the GPU's driver has not finished its work: %w", context.Cause(ctx))
	}
}

// drain waits for all work, and forgets the error that it returns.
func (p *port) drain(ctx context.Context) error {
	err := p.await(ctx, func() error { return p.gpu.Drain(ctx) })
	if first := p.failed.Swap(nil); first != nil && ctx.Err() == nil {
		return *first
	}
	return err
}

// settle is drain for a call that must return. If ctx ends, it drops the jobs that have not reached the driver.
func (p *port) settle(ctx context.Context) error {
	err := p.drain(ctx)
	if ctx.Err() != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.jobs = queue.Queue[func() error]{}
		p.polling.Store(false)
	}
	return err
}

func (p *port) close() {
	// It fails only in a ruined context, which the calls have reported.
	_ = p.await(context.Background(), func() error { return p.gpu.Close(context.Background()) })
}
