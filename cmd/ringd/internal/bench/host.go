package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/internal/data/kernel"
)

// mallocHeader is how far into a fresh mapping malloc puts a large block. Go's allocator would align
// it to a page, which is faster than what the MPI peers get.
const mallocHeader = 16

// Host is the Device of ordinary memory or, if Shared is set, of client.Alloc.
type Host struct {
	Comm   *client.Comm
	Shared bool
}

type hostBuffers struct {
	in, out []byte
	call    func() error
	release []func() error
}

// Prepare implements Device.
func (h Host) Prepare(ctx context.Context, call Call) (Buffers, error) {
	b := new(hostBuffers)
	in, out := call.Counts()
	var err error
	b.in, err = h.allocate(b, in*call.DType.Size())
	b.out = b.in
	if err == nil && !call.InPlace() {
		b.out, err = h.allocate(b, out*call.DType.Size())
	}
	if err != nil {
		return nil, errors.Join(err, b.Free())
	}
	b.call = map[kernel.DType]func(context.Context, *client.Comm, Call, *hostBuffers) func() error{
		kernel.Float32: bind[float32], kernel.Float64: bind[float64],
		kernel.Float16: bind[client.Float16], kernel.BFloat16: bind[client.BFloat16],
		kernel.Int8: bind[int8], kernel.Uint8: bind[uint8], kernel.Int16: bind[int16], kernel.Int32: bind[int32], kernel.Int64: bind[int64],
	}[call.DType](ctx, h.Comm, call, b)
	return b, nil
}

func (h Host) allocate(owner *hostBuffers, bytes int) ([]byte, error) {
	if bytes == 0 {
		return nil, nil
	}
	if h.Shared {
		memory, err := client.Alloc[uint8](h.Comm, bytes)
		if err == nil {
			owner.release = append(owner.release, func() error { return client.Free(h.Comm, memory) })
		}
		return memory, err
	}
	memory, err := unix.Mmap(-1, 0, mallocHeader+bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("allocate %d bytes: %w", bytes, err)
	}
	owner.release = append(owner.release, func() error { return unix.Munmap(memory) })
	return memory[mallocHeader:], nil
}

func (b *hostBuffers) Access(visit func(in, out []byte)) error {
	visit(b.in, b.out)
	return nil
}

func (b *hostBuffers) Repeat(times int) error {
	for range times {
		if err := b.call(); err != nil {
			return err
		}
	}
	return nil
}

func (b *hostBuffers) Free() (err error) {
	for _, release := range b.release {
		err = errors.Join(err, release())
	}
	return err
}

func elements[T client.Element](memory []byte) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(memory))), len(memory)/int(unsafe.Sizeof(*new(T))))
}

// bind returns the call as a trainer would write it.
func bind[T client.Element](ctx context.Context, comm *client.Comm, call Call, b *hostBuffers) func() error {
	in, out, op := elements[T](b.in), elements[T](b.out), client.Op(call.Op)
	switch call.Collective {
	case AllReduce:
		if call.Async > 0 {
			return bindAsync(ctx, comm, call, in)
		}
		return func() error { return client.AllReduce(ctx, comm, in, op) }
	case Broadcast:
		return func() error { return client.Broadcast(ctx, comm, in, Root) }
	case Reduce:
		return func() error { return client.Reduce(ctx, comm, out, in, op, Root) }
	case AllGather:
		return func() error { return client.AllGather(ctx, comm, out, in) }
	case ReduceScatter:
		return func() error { return client.ReduceScatter(ctx, comm, out, in, op) }
	case AllToAll:
		return func() error { return client.AllToAll(ctx, comm, out, in, nil, nil) }
	case Gather:
		return func() error { return client.Gather(ctx, comm, out, in, Root) }
	case Scatter:
		return func() error { return client.Scatter(ctx, comm, out, in, Root) }
	case SendReceive:
		return func() error {
			sent := client.StartSend(ctx, comm, in, (call.Rank+1)%call.Size, 0)
			_, err := client.Receive(ctx, comm, out, (call.Rank+call.Size-1)%call.Size, 0)
			return cmp.Or(err, sent.Wait())
		}
	}
	return func() error { return comm.Barrier(ctx) }
}

func bindAsync[T client.Element](ctx context.Context, comm *client.Comm, call Call, all []T) func() error {
	requests := make([]client.Request, call.Async)
	return func() (err error) {
		for i := range requests {
			data := all[i*call.Piece:][:call.Piece]
			requests[i] = client.StartAllReduce(ctx, comm, data, data, client.Op(call.Op))
		}
		for _, request := range requests {
			err = cmp.Or(err, request.Wait()) // a fault fails all pending calls with the same words
		}
		return err
	}
}
