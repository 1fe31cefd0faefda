//go:build cuda

package device

import (
	"context"
	"math"
	"sync/atomic"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/internal/gpu"
	"github.com/ringd/ringd/internal/gpu/kernels"
)

// port is a buffer.Device: the side streams of one GPU, for one pinned mapping. Work that is queued together may
// run in any order, except that copy and fold keep theirs.
type port struct {
	gpu  *gpu.Device
	pins *pins
	// failed holds the first error of the methods that return none.
	failed atomic.Pointer[error]
}

func openPort(place gpu.Place, host *pins) (*port, error) {
	streams, err := place.Open()
	if err != nil {
		return nil, err
	}
	if err := streams.Pin(host.host); err != nil {
		_ = streams.Close(context.Background()) // nothing is queued, and the first error says it all
		return nil, err
	}
	return &port{gpu: streams, pins: host}, nil
}

func (p *port) keep(err error) {
	if err != nil {
		p.failed.CompareAndSwap(nil, new(err))
	}
}

func (p *port) Load(window []byte, address uintptr) { p.keep(p.gpu.Load(window, gpu.Ptr(address))) }

func (p *port) Store(address uintptr, window []byte) { p.keep(p.gpu.Store(gpu.Ptr(address), window)) }

func (p *port) copy(dst, src buffer.Buffer) {
	p.keep(p.gpu.Copy(pointer(dst), pointer(src), dst.Len()))
}

func (p *port) fold(step kernels.Step, dst, a, b buffer.Buffer) {
	p.keep(p.gpu.Fold(step, pointer(dst), pointer(a), pointer(b), dst.Len()/step.Out.Size()))
}

func (p *port) Mark() buffer.Ticket {
	ticket, err := p.gpu.Mark()
	if p.keep(err); err != nil {
		return math.MaxUint64
	}
	return buffer.Ticket(ticket)
}

func (p *port) Reached(ticket buffer.Ticket) (bool, error) {
	if err := p.failed.Load(); err != nil {
		return false, *err
	}
	reached, err := p.gpu.Reached(gpu.Ticket(ticket))
	return p.pins.note(reached), err
}

// drain waits for all work, and forgets the error that it returns.
func (p *port) drain(ctx context.Context) error {
	err := p.gpu.Drain(ctx)
	if first := p.failed.Swap(nil); first != nil && ctx.Err() == nil {
		return *first
	}
	return err
}
