//go:build cuda

package bench

import (
	"cmp"
	"context"
	"errors"
	"os"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/client/cuda"
	"github.com/ringd/ringd/env"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/gpu"
	"github.com/ringd/ringd/internal/gpu/gpubind"
)

type cudaGPU struct {
	comm   *client.Comm
	device *gpu.Device
}

// OpenGPU starts a context on this rank's GPU. A node's ranks take the listed ones in turn, or else all.
func OpenGPU(list string) (GPU, error) {
	all, err := gpu.Devices()
	if err != nil {
		return nil, err
	}
	identity, err := env.Detect(os.LookupEnv)
	if err != nil {
		return nil, err
	}
	picked, err := gpubind.Pick(identity.LocalRank, os.LookupEnv, len(all), list)
	if err != nil {
		return nil, err
	}
	device, err := gpu.OpenPrimary(picked.Ordinal)
	if err != nil {
		return nil, err
	}
	return cudaGPU{device: device}, nil
}

func (g cudaGPU) On(comm *client.Comm) Device { return cudaGPU{comm, g.device} }

func (g cudaGPU) Close() error { return g.device.Close(context.Background()) }

// mirrored is device memory, and a copy of it on the host.
type mirrored struct {
	memory gpu.Ptr
	host   []byte
}

type cudaBuffers struct {
	hostBuffers
	ctx    context.Context
	device *gpu.Device
	// all starts with the input and ends with the output.
	all []mirrored
}

func (g cudaGPU) Prepare(ctx context.Context, call Call) (Buffers, error) {
	b := &cudaBuffers{ctx: ctx, device: g.device}
	in, out := call.Counts()
	err := b.allocate(in * call.DType.Size())
	if err == nil && !call.InPlace() {
		err = b.allocate(out * call.DType.Size())
	}
	if err != nil {
		return nil, errors.Join(err, b.Free())
	}
	b.call = map[kernel.DType]func(context.Context, *client.Comm, Call, mirrored, mirrored) func() error{
		kernel.Float32: bindCUDA[float32], kernel.Float64: bindCUDA[float64],
		kernel.Float16: bindCUDA[client.Float16], kernel.BFloat16: bindCUDA[client.BFloat16], kernel.Int8: bindCUDA[int8],
		kernel.Uint8: bindCUDA[uint8], kernel.Int16: bindCUDA[int16], kernel.Int32: bindCUDA[int32], kernel.Int64: bindCUDA[int64],
	}[call.DType](ctx, g.comm, call, b.all[0], b.all[len(b.all)-1])
	return b, nil
}

func (b *cudaBuffers) allocate(bytes int) (err error) {
	var m mirrored
	if bytes > 0 {
		m.memory, err = b.device.Alloc(bytes)
		if err != nil {
			return err
		}
		b.release = append(b.release, func() error { return b.device.Free(m.memory) })
		m.host = make([]byte, bytes)
	}
	b.all = append(b.all, m)
	return nil
}

func (b *cudaBuffers) Access(visit func(in, out []byte)) error {
	if err := b.copyAll(func(m mirrored) error { return b.device.Load(m.host, m.memory) }); err != nil {
		return err
	}
	visit(b.all[0].host, b.all[len(b.all)-1].host)
	return b.copyAll(func(m mirrored) error { return b.device.Store(m.memory, m.host) })
}

func (b *cudaBuffers) copyAll(queue func(mirrored) error) (err error) {
	for _, m := range b.all {
		err = cmp.Or(err, queue(m))
	}
	return cmp.Or(err, b.device.Drain(b.ctx))
}

func slice[T client.Element](m mirrored) cuda.Slice[T] {
	return cuda.Slice[T]{Ptr: uintptr(m.memory), Len: len(elements[T](m.host))}
}

// bindCUDA returns the call as a trainer would write it, on the default stream.
func bindCUDA[T client.Element](ctx context.Context, comm *client.Comm, call Call, input, output mirrored) func() error {
	in, out, op := slice[T](input), slice[T](output), client.Op(call.Op)
	switch call.Collective {
	case AllReduce:
		requests := make([]client.Request, call.inFlight())
		return func() (err error) {
			for i := range requests {
				data := cuda.Slice[T]{Ptr: in.Ptr + uintptr(i*call.Piece*call.DType.Size()), Len: call.Piece}
				requests[i] = cuda.StartAllReduce(ctx, comm, data, data, op, 0)
			}
			for _, request := range requests {
				err = cmp.Or(err, request.Wait())
			}
			return err
		}
	case Broadcast:
		return func() error { return cuda.StartBroadcast(ctx, comm, in, Root, 0).Wait() }
	case Reduce:
		return func() error { return cuda.StartReduce(ctx, comm, out, in, op, Root, 0).Wait() }
	case AllGather:
		return func() error { return cuda.StartAllGather(ctx, comm, out, in, 0).Wait() }
	case ReduceScatter:
		return func() error { return cuda.StartReduceScatter(ctx, comm, out, in, op, 0).Wait() }
	case AllToAll:
		return func() error { return cuda.StartAllToAll(ctx, comm, out, in, nil, nil, 0).Wait() }
	case Gather:
		return func() error { return cuda.StartGather(ctx, comm, out, in, Root, 0).Wait() }
	case Scatter:
		return func() error { return cuda.StartScatter(ctx, comm, out, in, Root, 0).Wait() }
	case SendReceive:
		return func() error {
			sent := cuda.StartSend(ctx, comm, in, (call.Rank+1)%call.Size, 0, 0)
			return cmp.Or(cuda.StartReceive(ctx, comm, out, (call.Rank+call.Size-1)%call.Size, 0, nil, 0).Wait(), sent.Wait())
		}
	}
	return func() error { return comm.Barrier(ctx) }
}
