//go:build cuda

package device

import (
	"context"
	"encoding/binary"
	"errors"
	"math"
	"sync/atomic"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/gpu"
	"github.com/ringd/ringd/internal/gpu/kernels"
)

// stagingBytes is the GPU memory that the peer path takes per group. It makes blocks of 16 MiB of float32.
var stagingBytes = 64 << 20

// port is an engine.Port.
type port struct {
	gpu *gpu.Device
	// failed holds the first error of the methods that return none.
	failed atomic.Pointer[error]
}

func (p *port) note(err error) {
	if err != nil {
		first := err
		p.failed.CompareAndSwap(nil, &first)
	}
}

func (p *port) Load(host, device []byte) { p.note(p.gpu.Load(host, pointer(device))) }

func (p *port) Store(device, host []byte) { p.note(p.gpu.Store(pointer(device), host)) }

func (p *port) Copy(dst, src []byte) { p.note(p.gpu.Copy(pointer(dst), pointer(src), len(dst))) }

func (p *port) Fold(fold kernel.Fold, own kernel.DType, dst, a, b []byte) {
	step := kernels.Step{A: fold.In, B: own, Out: fold.Out, Op: fold.Op, Divisor: fold.Divisor}
	p.note(p.gpu.Fold(step, pointer(dst), pointer(a), pointer(b), len(dst)/fold.Out.Size()))
}

func (p *port) Mark() uint64 {
	ticket, err := p.gpu.Mark()
	if p.note(err); err != nil {
		return math.MaxUint64
	}
	return uint64(ticket)
}

func (p *port) Reached(ticket uint64) (bool, error) {
	if err := p.failed.Load(); err != nil {
		return false, *err
	}
	return p.gpu.Reached(gpu.Ticket(ticket))
}

func (p *port) Drain(ctx context.Context) error {
	err := p.gpu.Drain(ctx)
	if first := p.failed.Swap(nil); first != nil && ctx.Err() == nil {
		return *first
	}
	return err
}

// offer is a handle as it travels between ranks.
type offer struct {
	gpu.Handle
	Bytes int64
}

func (p *port) Share() (staging []byte, handle string, err error) {
	if err := p.gpu.LoadKernels(); err != nil {
		return nil, "", err
	}
	buffer, err := p.gpu.Alloc(stagingBytes)
	if err != nil {
		return nil, "", err
	}
	exported, err := p.gpu.Export(buffer)
	if err != nil {
		return nil, "", errors.Join(err, p.gpu.Free(buffer))
	}
	encoded, err := binary.Append(nil, binary.NativeEndian, offer{exported, int64(stagingBytes)})
	return Span(uintptr(buffer), stagingBytes), string(encoded), err
}

func (p *port) Import(handle string) ([]byte, error) {
	var theirs offer
	if _, err := binary.Decode([]byte(handle), binary.NativeEndian, &theirs); err != nil || theirs.Bytes != int64(stagingBytes) {
		return nil, errors.New("the rank before it offers another kind of staging buffer. Run one version of ringd on all ranks")
	}
	buffer, err := p.gpu.Import(theirs.Handle)
	if err != nil {
		return nil, err
	}
	return Span(uintptr(buffer), stagingBytes), nil
}

func (p *port) Release(imported []byte) error { return p.gpu.Release(pointer(imported)) }

func (p *port) Free(staging []byte) error { return p.gpu.Free(pointer(staging)) }

// Close waits for as long as the GPU may still touch the pinned memory.
func (p *port) Close() error { return p.gpu.Close(context.Background()) }
