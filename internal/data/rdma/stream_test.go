package rdma_test

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/data/rdma"
	"github.com/ringd/ringd/internal/data/rdma/rdmatest"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/testbed/fixture"
	"github.com/ringd/ringd/internal/wire"
)

// pipe stands in for TCP, and moves a few bytes at a time.
type pipe struct{ in, out *bytes.Buffer }

func (pipe) IsEncrypted() bool           { return false }
func (pipe) Impassable() wire.Impassable { return nil }

func (p pipe) Send(buffers [][]byte) (int, error) {
	return p.out.Write(buffers[0][:min(len(buffers[0]), 50)])
}

func (p pipe) Receive(buffers [][]byte) (int, error) {
	return copy(buffers[0], p.in.Next(min(len(buffers[0]), 3))), nil
}

func newAdapter(f *rdmatest.Fabric, node int) *rdma.Adapter {
	layout := fixture.Layout(1, 1)
	layout.Nodes[0].RDMA, layout.Nodes[1].RDMA = true, true
	a := rdma.NewAdapter(rdma.Config{RDMA: wire.RDMA{Ports: []wire.Port{rdmatest.Port("a", "")}, DeadAfter: time.Hour}, Layout: layout, Node: node,
		Window: make([]byte, 4<<20), Sealed: new(atomic.Uint64), Counters: new([shm.MaxLinks]shm.LinkCounters), Open: f.Open})
	f.Cleanup(a.Close)
	return a
}

func negotiate(f *rdmatest.Fabric, adapters [2]*rdma.Adapter, lane int) (ends [2]*rdma.Negotiation) {
	there, back := new(bytes.Buffer), new(bytes.Buffer)
	ends[0] = adapters[0].Negotiate(wire.LinkID{Lane: lane, Peer: 1}, pipe{back, there})
	ends[1] = adapters[1].Negotiate(wire.LinkID{Lane: lane, Peer: 0}, pipe{there, back})
	for settled := [2]bool{}; settled != [2]bool{true, true}; f.Step() {
		side, err := f.Random.IntN(2), error(nil)
		settled[side], err = ends[side].Advance()
		if err != nil {
			f.Fatal(err)
		}
	}
	return ends
}

// A sender overwrites what Send has counted at once, and cuts its data up anew for each offer.
func TestAStreamCarriesItsBytesInOrder(t *testing.T) {
	for seed := range uint64(16) {
		random := rand.New(rand.NewPCG(seed, 0))
		f := rdmatest.New(t, random)
		adapters := [2]*rdma.Adapter{newAdapter(f, 0), newAdapter(f, 1)}
		adapters[0].Ports[0].Adaptive, adapters[1].Ports[0].Adaptive = seed&2 != 0, seed&4 != 0
		ends := negotiate(f, adapters, int(seed%2)-1)
		var unsent, want, got [2][]byte
		total, widest := 3<<20, 21
		if seed%4 >= 2 {
			total, widest = 40_000, 5
		}
		for side := range 2 {
			unsent[side] = adapters[side].Window[:total]
			_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(side)}).Read(unsent[side])
			want[1-side] = bytes.Clone(unsent[side])
		}
		size := func() int { return random.IntN(1 << random.IntN(widest)) }
		for idle := 0; len(got[0])+len(got[1]) < 2*total; idle++ {
			side, n := random.IntN(2), 0
			var err error
			// Long bursts of one kind use the credit up.
			for action, burst := random.IntN(3), 1<<random.IntN(9); burst > 0 && err == nil; burst-- {
				switch stream := ends[side].Stream; action {
				case 0:
					offer := unsent[side][:min(size(), len(unsent[side]))]
					cut := min(size(), len(offer))
					n, err = stream.Send([][]byte{offer[:cut], offer[cut:]})
					clear(offer[:n])
					unsent[side] = unsent[side][n:]
				case 1:
					var view []byte
					view, err = stream.View()
					n = min(size(), len(view))
					got[side] = append(got[side], view[:n]...)
					stream.Consume(n)
				default:
					f.Step()
				}
				if n > 0 {
					idle = 0
				}
			}
			if err != nil || idle > 1000 {
				t.Fatalf("seed %d: stuck after %d and %d bytes: %v", seed, len(got[0]), len(got[1]), err)
			}
		}
		if !bytes.Equal(got[0], want[0]) || !bytes.Equal(got[1], want[1]) {
			t.Fatalf("seed %d: the bytes differ", seed)
		}
		adapters[0].Close()
		adapters[1].Close()
	}
}

func TestLinksBeyondTheLimitTakeTCP(t *testing.T) {
	f := rdmatest.New(t, rand.New(rand.NewPCG(1, 0)))
	adapters := [2]*rdma.Adapter{newAdapter(f, 0), newAdapter(f, 1)}
	// Both ends are in this process.
	for link := range shm.MaxLinks/2 + 1 {
		if end := negotiate(f, adapters, wire.Mail)[0]; (end.Stream == nil) != (link == shm.MaxLinks/2) || (end.Stream == nil) == (end.Route.WhyTCP == "") {
			t.Fatalf("link %d: %+v", link, end.Route)
		}
	}
}

func FuzzNegotiation(f *testing.F) {
	frame := func(message map[string]any) []byte {
		encoded, _ := wire.Marshal(message)
		return append(binary.LittleEndian.AppendUint32(nil, uint32(len(encoded))), encoded...)
	}
	hello := frame(map[string]any{"ports": []wire.Port{rdmatest.Port("b", "")}, "local": -3})
	f.Add(hello)
	f.Add(bytes.Join([][]byte{hello, frame(nil)}, nil))
	f.Add(bytes.Join([][]byte{hello, frame(map[string]any{"offer": map[string]any{"inbox": map[string]any{"bytes": 3}}}), frame(nil)}, nil))
	f.Add([]byte{255, 255, 255, 255, 0})
	f.Fuzz(func(t *testing.T, sent []byte) {
		fabric := rdmatest.New(t, rand.New(rand.NewPCG(1, 0)))
		n := newAdapter(fabric, 1).Negotiate(wire.LinkID{}, pipe{bytes.NewBuffer(sent), new(bytes.Buffer)})
		_, _ = n.Advance()
		if n.Stream != nil {
			t.Error("a link has taken RDMA with no test write")
		}
	})
}
