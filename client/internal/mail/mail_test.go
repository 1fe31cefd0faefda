package mail

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"reflect"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/link"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/rdma"
	"github.com/ringd/ringd/internal/data/rdma/rdmatest"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/testbed/fixture"
	"github.com/ringd/ringd/internal/wire"
)

// group is three ranks, of which the first two usually share a node. Its links are socket pairs.
type group struct {
	testing.TB
	posts []*Post
	links []*link.Set
	// linked holds the pairs of ranks that have a connection, with its lane.
	linked map[[3]int]bool
	// fabric is nil unless the links take RDMA.
	fabric *rdmatest.Fabric
}

type keeper struct {
	*group
	rank int
}

func (k keeper) Routed(wire.LinkRoute) {}

func (k keeper) Broken(wire.LinkID, uint64, error) {}

func (k keeper) Ask(id wire.LinkID, _ int) {
	if pair := [3]int{min(k.rank, id.Peer), max(k.rank, id.Peer), id.Lane}; !k.linked[pair] {
		k.linked[pair] = true
		near, far := fixture.Sockets(k)
		k.give(id.Lane, k.rank, id.Peer, near)
		k.give(id.Lane, id.Peer, k.rank, far)
	}
}

func (g *group) give(lane, rank, partner int, socket *os.File) {
	g.links[rank].Give(wire.LinkNews{ID: wire.LinkID{Lane: lane, Peer: partner}, State: wire.LinkOpen}, socket)
}

func newGroup(t testing.TB) *group { return newGroupOn(t, nil) }

func newGroupOn(t testing.TB, fabric *rdmatest.Fabric) *group {
	return newGroupOf(t, fabric, fixture.Layout(2, 1))
}

func newGroupOf(t testing.TB, fabric *rdmatest.Fabric, layout *wire.Layout) *group {
	g := &group{TB: t, linked: map[[3]int]bool{}, fabric: fabric}
	for node := range layout.Nodes {
		topology := fixture.Topology(t, layout, node)
		window, _ := fixture.Window(t, topology)
		for _, rank := range topology.Ranks[node] {
			g.links = append(g.links, link.NewSet(keeper{g, rank}, new(atomic.Uint64)))
			layout.Nodes[node].RDMA = fabric != nil
			if fabric != nil {
				g.links[rank].UseRDMA(rdma.Config{RDMA: wire.RDMA{Ports: []wire.Port{rdmatest.Port("a", "")}, Required: true}, Layout: layout, Node: node,
					Sealed: &window.Sealed.Uint64, Counters: &window.Ranks[topology.LocalOf[rank]].Links, Open: fabric.Open})
			}
			g.posts = append(g.posts, New(layout, topology, rank, window, g.links[rank]))
			t.Cleanup(g.links[rank].Close)
		}
	}
	return g
}

// settle advances some ranks until nothing moves, or one finds a fault.
func (g *group) settle(ranks ...int) *wire.Fault {
	for idle := 0; idle < 8; idle++ {
		if g.fabric != nil && g.fabric.Step() {
			idle = 0
		}
		for _, rank := range ranks {
			g.links[rank].Tend()
			if moved, fault := g.posts[rank].Advance(); fault != nil {
				return fault
			} else if moved {
				idle = 0
			}
		}
	}
	return nil
}

func (g *group) start(rank int, kind plan.Kind, partner int, tag int64, data []byte) *Transfer {
	t := &Transfer{Kind: kind, DType: kernel.Uint8, Partner: partner, Tag: tag, Data: buffer.Host(data)}
	if fault := g.posts[rank].Start(t); fault != nil {
		g.Fatal(fault)
	}
	return t
}

func TestAReceiveEndsOnlyOnceItsAnswerWouldOutliveIt(t *testing.T) {
	g := newGroupOn(t, rdmatest.New(t, rand.New(rand.NewPCG(1, 0))))
	send, receive := g.start(0, plan.Send, 2, 0, []byte{7}), g.start(2, plan.Receive, 0, 0, []byte{0})
	for !receive.Done() {
		g.fabric.Step()
		for _, rank := range []int{0, 2} {
			g.links[rank].Tend()
			if _, fault := g.posts[rank].Advance(); fault != nil {
				t.Fatal(fault)
			}
		}
	}
	g.links[2].Close()
	g.mustSettle(t, 0)
	if !send.Done() {
		t.Error("the send has not ended")
	}
}

func TestMessagesWithOneTagMatchInOrderWhoeverComesFirst(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		g := newGroupOn(t, []*rdmatest.Fabric{nil, rdmatest.New(t, random)}[seed%2])
		var sends, receives []func()
		var transfers []*Transfer
		var sent, got [][]byte
		for i := range 12 {
			from, to, tag := random.IntN(3), random.IntN(3), random.Int64N(2)
			size := []int{0, 1, eagerBytes, eagerBytes + 1, remoteEagerBytes, 300_000, plan.LendBytes + 1}[random.IntN(7)]
			sent, got = append(sent, bytes.Repeat([]byte{byte(i + 1)}, size)), append(got, make([]byte, size))
			sends = append(sends, func() { transfers = append(transfers, g.start(from, plan.Send, to, tag, sent[i])) })
			receives = append(receives, func() { transfers = append(transfers, g.start(to, plan.Receive, from, tag, got[i])) })
		}
		for len(sends)+len(receives) > 0 {
			if list := []*[]func(){&sends, &receives}[random.IntN(2)]; len(*list) > 0 {
				(*list)[0]()
				*list = (*list)[1:]
			}
			g.mustSettle(t, random.IntN(3))
		}
		fault := g.settle(0, 1, 2)
		if fault != nil || !reflect.DeepEqual(sent, got) || slices.ContainsFunc(transfers, func(t *Transfer) bool { return !t.Done() }) {
			t.Fatalf("seed %d: not all has arrived: %v", seed, fault)
		}
	}
}

func TestWhatWasLentCountsOnlyIfItsSenderStayed(t *testing.T) {
	g := newGroup(t)
	send := g.start(0, plan.Send, 2, 0, make([]byte, plan.LendBytes+1))
	receive := g.start(2, plan.Receive, AnySource, 0, make([]byte, plan.LendBytes+1))
	for receive.state != matched || receive.missing > 0 {
		g.mustSettle(t, 0)
		g.mustSettle(t, 2)
	}
	if send.Done() || receive.Done() {
		t.Error("a call has ended before the other has answered")
	}
	g.mustSettle(t, 0, 2)
	if !send.Done() || !receive.Done() || receive.Partner != 0 {
		t.Errorf("%+v", receive)
	}
}

func TestAPairThatDisagreesIsNamed(t *testing.T) {
	g := newGroup(t)
	g.start(0, plan.Send, 2, 3, make([]byte, 100))
	g.start(2, plan.Receive, 0, 3, make([]byte, 7))
	if fault := g.settle(0, 2); fault == nil || fault.Message != "send with tag 3 mismatch: rank 0 (node0) sent 100 uint8; rank 2 (node1) expected 7 uint8" {
		t.Error(fault)
	}
}

func TestAReceiveFailsOnlyOnceItsDepartedPartnersMailIsIn(t *testing.T) {
	g, view := newGroup(t), &wire.View{Left: []int{2}}
	g.start(2, plan.Send, 0, 0, []byte{1})
	g.mustSettle(t, 2)
	g.start(0, plan.Receive, 2, 1, []byte{0})
	g.mustSettle(t, 0)
	if g.posts[0].Orphaned(view) != nil {
		t.Error("more mail may still come")
	}
	g.links[2].Close()
	g.mustSettle(t, 0)
	if g.posts[0].Orphaned(view) == nil {
		t.Error("it waits for ever")
	}
}

// Rank 0 has a send, a receive and a gather pending, and the input is what rank 2 sends it on both links.
// Nothing outside the calls' buffers may be written.
func FuzzStream(f *testing.F) {
	const part = 100
	packets := func(packets ...shm.Packet) (input []byte) {
		for _, packet := range packets {
			packet.From, packet.DType = 2, kernel.Uint8
			input = append(append(input, packet.Bytes()...), bytes.Repeat([]byte{1}, int(packet.Length))...)
		}
		return input
	}
	f.Add(packets(shm.Packet{Kind: shm.Offer, ID: 1, Total: part}, shm.Packet{Kind: shm.Data, ID: 1, Total: part, Offset: 1, Length: part - 1, Lent: true},
		shm.Packet{Kind: shm.Accept, ID: 1}, shm.Packet{Kind: shm.Offer, Tag: 1, Total: 3, Length: 3}, shm.Packet{Kind: shm.Confirmation, ID: 1},
		shm.Packet{Kind: shm.Ready, Total: part}),
		packets(shm.Packet{Kind: shm.Part, Call: plan.Gather, Total: part, Length: part, Lent: true}, shm.Packet{Kind: shm.Confirmation}))
	f.Fuzz(func(t *testing.T, messages, parts []byte) {
		g, memory := newGroup(t), make([]byte, 5*part)
		for lane, input := range map[int][]byte{wire.Mail: messages, wire.Parts: parts} {
			near, far := fixture.Sockets(t)
			g.linked[[3]int{0, 2, lane}] = true
			g.give(lane, 0, 2, near)
			_, _ = far.Write(input[:min(len(input), 16<<10)])
		}
		g.start(0, plan.Send, 2, 0, memory[:part])
		g.start(0, plan.Receive, AnySource, 0, memory[part:2*part])
		gather := &Transfer{Kind: plan.Gather, DType: kernel.Uint8, Signature: &plan.Signature{Kind: plan.Gather, DType: kernel.Uint8},
			In: make([]buffer.Buffer, 3), Out: []buffer.Buffer{2: buffer.Host(memory[3*part : 4*part])}}
		g.posts[0].Exchange(gather)
		gather.Verdict(true)
		_ = g.settle(0)
		if slices.Max(slices.Concat(memory[:part], memory[2*part:3*part], memory[4*part:])) > 0 {
			t.Fatal("mail was written outside its buffer")
		}
	})
}

func (g *group) mustSettle(t *testing.T, ranks ...int) {
	t.Helper()
	if fault := g.settle(ranks...); fault != nil {
		t.Fatal(fault)
	}
}

func TestManySendsMayComeBeforeTheirReceives(t *testing.T) {
	const sends = 20_000
	g, data := newGroup(t), make([]byte, sends+eagerBytes)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	g.start(1, plan.Receive, 0, -1, nil)
	for i := range sends {
		g.start(0, plan.Send, 1, int64(i), data[i:][:eagerBytes])
	}
	g.mustSettle(t, 0, 1)
	if kept := g.posts[1].matcher.keptBytes; kept != mostKept {
		t.Errorf("it keeps %d bytes", kept)
	}
	got := make([]byte, eagerBytes)
	for i := sends - 1; i >= 0; i-- {
		receive := g.start(1, plan.Receive, []int{0, AnySource}[i%2], int64(i), got)
		g.mustSettle(t, 0, 1)
		if g.posts[1].Finished() != receive || g.posts[0].Finished().Tag != int64(i) || !bytes.Equal(got, data[i:][:eagerBytes]) {
			t.Fatalf("send %d has not arrived", i)
		}
	}
	if m := &g.posts[1].matcher; !g.posts[0].sends.IsEmpty() || !g.posts[1].receives.IsEmpty() || !m.bySender.IsEmpty() || !m.byTag.IsEmpty() || m.keptBytes > 0 {
		t.Error("finished transfers are remembered")
	}
}

func TestAnOfferGoesToTheOldestReceiveThatWantsIt(t *testing.T) {
	for _, partners := range [][]int{{0, AnySource, 0}, {AnySource, 0, AnySource}} {
		g, got := newGroup(t), make([]byte, 3)
		for i, partner := range partners {
			g.start(1, plan.Receive, partner, 0, got[i:i+1])
			g.start(0, plan.Send, 1, 0, []byte{byte(i + 1)})
		}
		g.mustSettle(t, 0, 1)
		if !bytes.Equal(got, []byte{1, 2, 3}) {
			t.Errorf("%v got %v", partners, got)
		}
	}
}

func TestTransfersAtTheGateKeepTheirOrderAndHoldNoOthersUp(t *testing.T) {
	const held, free = 1000, 1000
	g, polls, isReady, got := newGroup(t), 0, false, make([]byte, 2)
	ready := func() (bool, error) { polls++; return isReady, nil }
	for tag := range int64(held) {
		_ = g.posts[0].Start(&Transfer{Kind: plan.Send, DType: kernel.Uint8, Partner: 1, Tag: tag, Data: buffer.Host([]byte{1}), Ready: ready})
	}
	g.start(0, plan.Send, 1, 0, []byte{2})
	g.start(1, plan.Receive, 0, 0, got[:1])
	g.start(1, plan.Receive, 0, 0, got[1:])
	var last *Transfer
	for range free {
		g.start(0, plan.Send, 0, -1, nil)
		last = g.start(0, plan.Receive, 0, -1, nil)
	}
	g.mustSettle(t, 0, 1)
	if !last.Done() || got[0] != 0 || polls > 20*held {
		t.Errorf("done: %v; got %v, after %d polls", last.Done(), got, polls)
	}
	isReady = true
	g.mustSettle(t, 0, 1)
	if !bytes.Equal(got, []byte{1, 2}) {
		t.Errorf("got %v", got)
	}
}

// BenchmarkPendingSends should take as long for each send, however many there are.
func BenchmarkPendingSends(b *testing.B) {
	for _, sends := range []int{1, 2000, 20_000} {
		b.Run(fmt.Sprint(sends), func(b *testing.B) {
			g := newGroup(b)
			for b.Loop() {
				for tag := range int64(sends) {
					g.start(0, plan.Send, 1, tag, nil)
					g.start(1, plan.Receive, 0, int64(sends)-1-tag, nil)
				}
				_ = g.settle(0, 1)
				for g.posts[0].Finished() != nil || g.posts[1].Finished() != nil {
				}
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N*sends), "ns/send")
		})
	}
}

// A send may end only by the receive that really takes it, whichever of those were announced.
func TestASendEndsOnlyOnceItsOwnReceiveHasBeenCalled(t *testing.T) {
	for seed := range uint64(200) {
		g, random := newGroup(t), rand.New(rand.NewPCG(seed, 0))
		var sends, receives [2][]*Transfer
		for range 30 {
			switch tag := random.IntN(2); random.IntN(4) {
			case 0:
				data := bytes.Repeat([]byte{byte(len(sends[tag]))}, 1+len(sends[tag])%2*remoteEagerBytes)
				sends[tag] = append(sends[tag], g.start(0, plan.Send, 2, int64(tag), data))
			case 1:
				room := make([]byte, 1+len(receives[tag])%2*remoteEagerBytes)
				receives[tag] = append(receives[tag], g.start(2, plan.Receive, []int{0, 0, 0, AnySource}[random.IntN(4)], int64(tag), room))
			default:
				g.mustSettle(t, 2*random.IntN(2))
			}
		}
		g.mustSettle(t, 0, 2)
		for tag := range 2 {
			for i, send := range sends[tag] {
				if isReceived := i < len(receives[tag]); send.Done() != isReceived ||
					(isReceived && (!receives[tag][i].Done() || !bytes.Equal(receives[tag][i].Data.Bytes(), send.Data.Bytes()))) {
					t.Fatalf("seed %d: send %d with tag %d is done: %v, with %d receives", seed, i, tag, send.Done(), len(receives[tag]))
				}
			}
		}
	}
}

func TestASendThatDoesNotFitAnAnnouncedReceiveNeverEnds(t *testing.T) {
	g := newGroup(t)
	g.start(0, plan.Send, 2, 0, nil)
	g.start(2, plan.Receive, 0, 0, nil)
	g.mustSettle(t, 0, 2)
	receive := g.start(2, plan.Receive, 0, 0, make([]byte, 7))
	g.mustSettle(t, 2)
	send := g.start(0, plan.Send, 2, 0, make([]byte, 8))
	if fault := g.settle(0, 2); receive.manner != announced || send.Done() || fault == nil || fault.Cause != wire.Mismatch {
		t.Errorf("done: %v, %v", send.Done(), fault)
	}
}
