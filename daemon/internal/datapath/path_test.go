package datapath

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/link"
	"github.com/ringd/ringd/internal/testbed/fixture"
	"github.com/ringd/ringd/internal/wire"
)

// end is a node of one rank, whose links the test borrows.
type end struct {
	*Path
	links  *link.Set
	failed []error
}

func (e *end) Ask(id wire.LinkID, number int) {
	e.Path.Ask(0, wire.LinkRequest{ID: id, Number: number})
}

func (e *end) Routed(wire.LinkRoute) {}

func (e *end) Broken(_ wire.LinkID, _ uint64, err error) { e.failed = append(e.failed, err) }

// newEnds connects nodes over loopback. Each keeps at most some connections open.
func newEnds(t *testing.T, nodes, most int) (ends []*end) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	var dialling sync.Mutex
	layout := fixture.Layout(slices.Repeat([]int{1}, nodes)...)
	for node := range nodes {
		e, pool := new(end), NewPool()
		e.links, pool.most = link.NewSet(e, new(atomic.Uint64)), most
		dial := func(_ context.Context, to int, label Label) (net.Conn, error) {
			dialling.Lock()
			defer dialling.Unlock()
			near, dialErr := net.Dial("tcp", listener.Addr().String())
			far, acceptErr := listener.Accept()
			go ends[to].Accept(node, label, far)
			return near, errors.Join(dialErr, acceptErr)
		}
		e.Path = Start(Config{Layout: layout, Topology: fixture.Topology(t, layout, node), Pool: pool, Drivers: []int{0}, Dial: dial,
			Borrowers: []Borrower{{Pid: os.Getpid(), Lend: e.links.Give}}})
		t.Cleanup(func() {
			e.Close(0)
			e.links.Close()
		})
		ends = append(ends, e)
	}
	return ends
}

func (e *end) to(peer int) *link.Link { return e.links.Link(wire.LinkID{Lane: wire.Mail, Peer: peer}) }

// until tends all ends until something has happened.
func until(t *testing.T, ends []*end, happened func() bool) {
	t.Helper()
	for start := time.Now(); !happened(); runtime.Gosched() {
		if time.Since(start) > time.Minute {
			t.Fatal("it has not happened")
		}
		for _, e := range ends {
			e.Pool.Sweep()
			e.links.Tend()
		}
	}
}

func (e *end) eachConnection(visit func(*connection)) {
	e.Pool.mu.Lock()
	defer e.Pool.mu.Unlock()
	for c := range e.connections {
		visit(c)
	}
}

func TestAStreamOutlivesItsConnections(t *testing.T) {
	for seed := range uint64(10) {
		random, ends := rand.New(rand.NewPCG(seed, 0)), newEnds(t, 2, 100)
		data := make([]byte, 3<<20)
		_, _ = rand.NewChaCha8([32]byte{byte(seed)}).Read(data)
		var sent [2]int
		var got [2][]byte
		until(t, ends, func() bool {
			side := random.IntN(2)
			l, rest, n := ends[side].to(1-side), data[sent[side]:], 0
			var err error
			switch random.IntN(9) {
			case 0:
				ends[side].eachConnection((*connection).shutDown)
			case 1, 2, 3:
				room := make([]byte, 1+random.IntN(200_000))
				n, err = l.Receive([][]byte{room})
				got[side] = append(got[side], room[:n]...)
			default:
				rest = rest[:min(len(rest), 1+random.IntN(100_000))]
				if side == 0 && len(rest) > 0 {
					n, err = l.Lend(nil, rest)
				} else {
					n, err = l.Send([][]byte{rest})
				}
				sent[side] += n
			}
			if err != nil {
				t.Fatalf("seed %d: %v", seed, err)
			}
			return len(got[0]) == len(data) && len(got[1]) == len(data)
		})
		if !bytes.Equal(got[0], data) || !bytes.Equal(got[1], data) {
			t.Fatalf("seed %d: the bytes differ", seed)
		}
		if links := ends[0].Links(); links[0].Sent < uint64(len(data)) {
			t.Errorf("seed %d: it has counted %+v", seed, links)
		}
	}
}

func send(t *testing.T, ends []*end, from, to int, text string) (err error) {
	t.Helper()
	until(t, ends, func() bool {
		var n int
		n, err = ends[from].to(to).Send([][]byte{[]byte(text)})
		return n > 0 || err != nil
	})
	return err
}

func receive(t *testing.T, ends []*end, from, to int) (string, error) {
	t.Helper()
	room, n, err := make([]byte, 100), 0, error(nil)
	until(t, ends, func() bool {
		n, err = ends[to].to(from).Receive([][]byte{room})
		return n > 0 || err != nil
	})
	return string(room[:n]), err
}

func TestIdleConnectionsMakeRoomAndLoseNothing(t *testing.T) {
	ends := newEnds(t, 40, fewConnections)
	for to := 1; to < len(ends); to++ {
		if err := send(t, ends, 0, to, "early"); err != nil {
			t.Fatal(err)
		}
	}
	until(t, ends, func() bool {
		open := 0
		ends[0].eachConnection(func(*connection) { open++ })
		return open <= fewConnections
	})
	for to := 1; to < len(ends); to++ {
		if text, err := receive(t, ends, 0, to); text != "early" {
			t.Fatalf("node %d got %q, %v", to, text, err)
		}
	}
}

func TestWhatADepartedRankHadSentArrives(t *testing.T) {
	ends := newEnds(t, 2, 100)
	if err := errors.Join(send(t, ends, 0, 1, "unread"), send(t, ends, 1, 0, "last words")); err != nil {
		t.Fatal(err)
	}
	ends[1].links.Close() // as the kernel does for a rank that is killed
	ends[1].Flush(t.Context(), 0)
	if text, err := receive(t, ends, 1, 0); text != "last words" {
		t.Fatalf("%q, %v", text, err)
	}
	until(t, ends, ends[0].to(1).Drained)
	if err := send(t, ends, 0, 1, "too late"); !errors.Is(err, link.ErrLeft) {
		t.Error(err)
	}
}

func TestASealedNodeSendsNothingMore(t *testing.T) {
	ends := newEnds(t, 2, 100)
	if err := send(t, ends, 0, 1, "before"); err != nil {
		t.Fatal(err)
	}
	ends[0].Seal()
	if n, _ := ends[0].to(1).Send([][]byte{[]byte("after")}); n > 0 {
		t.Error("it has sent")
	}
	if text, _ := receive(t, ends, 0, 1); text != "before" {
		t.Errorf("the other end got %q", text)
	}
	until(t, ends, ends[1].to(0).Drained)
	if err := send(t, ends, 1, 0, "anybody?"); err == nil {
		t.Error("it has accepted a new connection")
	}
}

func TestAResetIsAnError(t *testing.T) {
	ends := newEnds(t, 2, 100)
	if err := send(t, ends, 0, 1, "first"); err != nil {
		t.Fatal(err)
	}
	ends[0].eachConnection(func(c *connection) {
		var nowhere unix.RawSockaddrAny
		_, _, _ = unix.Syscall(unix.SYS_CONNECT, uintptr(c.link.Fd), uintptr(unsafe.Pointer(&nowhere)), unix.SizeofSockaddrAny)
	})
	first, _ := receive(t, ends, 0, 1)
	if _, err := receive(t, ends, 0, 1); first != "first" || !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("%q, then %v", first, err)
	}
}

func TestLaterLinksHearOfPortsThatDoNotPassUntilTheNextEpoch(t *testing.T) {
	ends, found := newEnds(t, 3, 100), wire.Impassable{"a:1 b:1": "no answer"}
	ends[0].FellBack = func(int, string) {}
	ends[0].routed(0, wire.LinkRoute{ID: wire.LinkID{Peer: 1}, WhyTCP: "no answer", Impassable: found}, new(wire.RDMA), nil)
	if err := errors.Join(send(t, ends, 0, 1, "x"), send(t, ends, 0, 2, "x")); err != nil {
		t.Fatal(err)
	}
	if !maps.Equal(ends[0].to(1).Impassable(), found) || ends[0].to(2).Impassable() != nil {
		t.Error(ends[0].to(1).Impassable(), ends[0].to(2).Impassable())
	}
	Start(ends[0].Config).Close(0)
	if len(ends[0].Pool.impassable) > 0 {
		t.Error("a new epoch does not try them")
	}
}
