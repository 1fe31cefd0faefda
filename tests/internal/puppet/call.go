package puppet

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/internal/data/plan"
)

// Call is a call whose right result every rank can work out alone.
type Call struct {
	Kind plan.Kind
	// Integers chooses int32 instead of float32.
	Integers bool
	// Op is Sum, Max or Avg.
	Op client.Op
	// Count is the elements of the tensor, or of each rank's piece.
	Count int
	// Root is also the peer of a send or receive.
	Root int
	// Salt makes the data differ from that of other calls.
	Salt int
	// Async is a number of all-reduces to start together.
	Async int
	// Shared puts the input in shared memory.
	Shared bool
	// Uneven gives each pair of an all-to-all its own count, and Extra is added to the one for Root.
	Uneven bool
	Extra  int
	// Exchange makes a send also receive from the rank that Root is as far behind as it is ahead.
	Exchange bool
}

type element interface{ float32 | int32 }

// period is prime, so that a piece which lands in the wrong place shows.
const period = 1021

// pattern is one period of a rank's data. The numbers are small, so their sums are exact in any order.
func pattern[T element](salt, id int) []T {
	values := make([]T, period)
	for i := range values {
		values[i] = T((uint64(salt)*0x9e3779b97f4a7c15+uint64(id+1)*uint64(i+1)*0xd6e8feb86659fd93)>>52 + 1)
	}
	return values
}

// repeat returns count elements of an endless pattern.
func repeat[T element](values []T, offset, count int) []T {
	data := make([]T, count)
	for at := copy(data, values[offset%period:]); at < count; {
		at += copy(data[at:], values)
	}
	return data
}

func reduction[T element](op client.Op, salt int, ids []int) []T {
	result := make([]T, period)
	for _, id := range ids {
		for i, value := range pattern[T](salt, id) {
			if op == client.Max {
				result[i] = max(result[i], value)
			} else {
				result[i] += value
			}
		}
	}
	if op == client.Avg {
		for i := range result {
			result[i] /= T(len(ids))
		}
	}
	return result
}

func (c Call) make(ctx context.Context, comm *client.Comm, id int, report *Report) error {
	if c.Integers {
		return (&attempt[int32]{Call: c, ctx: ctx, comm: comm, id: id, members: comm.Members(), report: report}).run()
	}
	return (&attempt[float32]{Call: c, ctx: ctx, comm: comm, id: id, members: comm.Members(), report: report}).run()
}

type attempt[T element] struct {
	Call
	ctx     context.Context
	comm    *client.Comm
	id      int
	members []int
	report  *Report
}

// idOf undoes the dense numbering of an ordinary group.
func (a *attempt[T]) idOf(rank int) int {
	if a.comm.Size() == len(a.members) {
		return a.members[rank]
	}
	return rank
}

func (a *attempt[T]) data(id, offset, count int) []T {
	return repeat(pattern[T](a.Salt, id), offset, count)
}

// check makes a call that writes out, and compares that with what it held before, or with what it should.
func (a *attempt[T]) check(out []T, call func() error, want func() []T) error {
	before := slices.Clone(out)
	if err := call(); err != nil {
		a.report.Touched = !slices.Equal(out, before)
		return err
	}
	a.compare(out, want())
	return nil
}

func (a *attempt[T]) compare(got, want []T) {
	for i := range want {
		if got[i] != want[i] {
			a.report.Wrong = fmt.Sprintf("%+v: element %d is %v, not %v", a.Call, i, got[i], want[i])
			return
		}
	}
}

func (a *attempt[T]) run() (err error) {
	size, place := len(a.members), slices.Index(a.members, a.id)
	count := a.Count
	if a.Kind == plan.ReduceScatter || a.Kind == plan.Scatter {
		count *= size
	}
	in := a.data(a.id, 0, count)
	if a.Shared {
		shared, allocErr := client.Alloc[T](a.comm, count)
		if allocErr == nil { // a rank that has been given up can allocate no more, and its call says why
			copy(shared, in)
			in = shared
			defer func() { err = errors.Join(err, client.Free(a.comm, shared)) }()
		}
	}
	sum := func(offset int) func() []T {
		return func() []T { return repeat(reduction[T](a.Op, a.Salt, a.comm.Contributors()), offset, a.Count) }
	}
	gathered := func() (all []T) {
		for _, id := range a.members {
			all = append(all, a.data(id, 0, a.Count)...)
		}
		return all
	}
	atRoot := func(want func() []T) func() []T {
		if a.comm.Rank() != a.Root {
			return func() []T { return nil }
		}
		return want
	}
	ofRoot := func(offset int) func() []T { return func() []T { return a.data(a.idOf(a.Root), offset, a.Count) } }

	switch ctx, comm := a.ctx, a.comm; a.Kind {
	case plan.Barrier:
		return comm.Barrier(ctx)
	case plan.AllReduce:
		if a.Async > 0 {
			return a.overlap()
		}
		return a.check(in, func() error { return client.AllReduce(ctx, comm, in, a.Op) }, sum(0))
	case plan.Broadcast:
		return a.check(in, func() error { return client.Broadcast(ctx, comm, in, a.Root) }, ofRoot(0))
	case plan.Reduce:
		return a.check(in, func() error { return client.Reduce(ctx, comm, in, in, a.Op, a.Root) }, atRoot(sum(0)))
	case plan.AllGather:
		out := make([]T, a.Count*size)
		return a.check(out, func() error { return client.AllGather(ctx, comm, out, in) }, gathered)
	case plan.Gather:
		out := make([]T, a.Count*size)
		return a.check(out, func() error { return client.Gather(ctx, comm, out, in, a.Root) }, atRoot(gathered))
	case plan.ReduceScatter:
		out := make([]T, a.Count)
		return a.check(out, func() error { return client.ReduceScatter(ctx, comm, out, in, a.Op) }, sum(place*a.Count))
	case plan.Scatter:
		out := make([]T, a.Count)
		return a.check(out, func() error { return client.Scatter(ctx, comm, out, in, a.Root) }, ofRoot(place*a.Count))
	case plan.AllToAll:
		return a.allToAll()
	case plan.Send:
		if !a.Exchange {
			return client.Send(ctx, comm, in, a.Root, int64(a.Salt))
		}
		sending := client.StartSend(ctx, comm, in, a.Root, int64(a.Salt))
		a.Root = (2*comm.Rank() - a.Root + size) % size
		return errors.Join(a.receive(), sending.Wait())
	}
	return a.receive()
}

func (a *attempt[T]) receive() error {
	out := make([]T, a.Count)
	return a.check(out, func() error {
		_, err := client.Receive(a.ctx, a.comm, out, a.Root, int64(a.Salt))
		return err
	}, func() []T { return a.data(a.idOf(a.Root), 0, a.Count) })
}

func (a *attempt[T]) overlap() (first error) {
	tensors, requests := make([][]T, a.Async), make([]client.Request, a.Async)
	for i := range tensors {
		tensors[i] = a.data(a.id, i, a.Count)
		requests[i] = client.StartAllReduce(a.ctx, a.comm, tensors[i], tensors[i], a.Op)
	}
	for i, request := range requests {
		if err := request.Wait(); err == nil {
			ids := request.Contributors()
			if ids == nil {
				ids = a.members
			}
			a.compare(tensors[i], repeat(reduction[T](a.Op, a.Salt, ids), i, a.Count))
		} else if first == nil {
			first = err
		}
	}
	return first
}

func (a *attempt[T]) allToAll() error {
	between := func(from, to int) int {
		if a.Uneven {
			return a.Count * ((from + 2*to) % 3)
		}
		return a.Count
	}
	var in, want []T
	var inCounts, outCounts []int
	for rank, id := range a.members {
		sent, received := between(a.id, id), between(id, a.id)
		if rank == a.Root {
			sent += a.Extra
		}
		in, inCounts = append(in, a.data(a.id, id, sent)...), append(inCounts, sent)
		want, outCounts = append(want, a.data(id, a.id, received)...), append(outCounts, received)
	}
	out := make([]T, len(want))
	return a.check(out, func() error { return client.AllToAll(a.ctx, a.comm, out, in, outCounts, inCounts) }, func() []T { return want })
}
