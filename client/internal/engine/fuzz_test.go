package engine

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/heap"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// Rank 0 has a send, a receive and a gather pending, and the input is the mail that its daemon delivers.
// Nothing outside the calls' buffers may be written, and the engine must still close.
func FuzzMail(f *testing.F) {
	const part = 8192
	packets := func(packets ...shm.Packet) (input []byte) {
		for _, packet := range packets {
			packet.From, packet.DType = 1, kernel.Uint8
			input = append(input, packet.Bytes()...)
		}
		return input
	}
	f.Add(packets(shm.Packet{Kind: shm.Offer, ID: 1, Total: part}, shm.Packet{Kind: shm.Data, ID: 1, Total: part, Offset: 1, Length: part - 1},
		shm.Packet{Kind: shm.Accept, ID: 1}, shm.Packet{Kind: shm.Offer, Tag: 1, Total: 3, Length: 3}))
	f.Add(packets(shm.Packet{Kind: shm.Part, Total: part, Length: part}, shm.Packet{Kind: shm.Claim, Total: 1}))
	f.Add(binary.LittleEndian.AppendUint64(nil, 1<<63))

	given := &wire.Epoch{Layout: wire.Layout{Size: 2, Lanes: 1}}
	given.Layout.Seat(0, wire.Node{Boot: 1}, 0)
	given.Layout.Seat(1, wire.Node{Boot: 2}, 0)
	f.Fuzz(func(t *testing.T, input []byte) {
		topology, err := given.Layout.Topology(0)
		if err != nil {
			t.Fatal(err)
		}
		file, err := shm.Create("window", shm.WindowBytes(topology))
		if err != nil {
			t.Fatal(err)
		}
		var e *Engine
		var timeout atomic.Int64
		timeout.Store(int64(time.Minute))
		e, err = New(Config{Epoch: given, Window: file, Heap: heap.New(nil, 0), Timeout: &timeout,
			Raise: func(fault wire.Fault) { e.Update(&wire.View{Faults: wire.Faults{fault}}) }})
		if err = errors.Join(err, file.Close()); err != nil {
			t.Fatal(err)
		}
		mailbox := e.Window.Mailbox(1, 0)
		for header := range slices.Chunk(input, shm.PacketBytes) {
			var packet shm.Packet
			copy(packet.Bytes(), header)
			if payload, room := mailbox.Reserve(min(packet.Length, part)); room {
				for _, half := range payload {
					copy(half, bytes.Repeat([]byte{1}, len(half)))
				}
				mailbox.Commit(&packet)
			}
		}
		e.Window.Results[0].Done.Store(1) // the gather's verdict

		memory := make([]byte, 6*part)
		in, received, gathered := memory[:part], memory[part:2*part], memory[3*part:5*part]
		for _, spec := range []Spec{{Kind: plan.Receive, Root: AnySource, Out: buffer.Host(received)}, {Kind: plan.Send, Root: 1, In: buffer.Host(in)},
			{Kind: plan.Gather, In: buffer.Host(in), Out: buffer.Host(gathered)}} {
			spec.DType = kernel.Uint8
			e.Submit(context.Background(), &spec, Async)
		}
		for start := time.Now(); !mailbox.Empty() && e.Err() == nil && time.Since(start) < time.Second; {
			time.Sleep(20 * time.Microsecond)
		}
		if err := e.Close(); err != nil {
			t.Fatal(err)
		}
		if slices.Contains(slices.Concat(in, memory[2*part:3*part], memory[5*part:]), 1) {
			t.Fatal("mail was written outside its buffer")
		}
	})
}
