package link

import (
	"encoding/binary"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/testbed/fixture"
	"github.com/ringd/ringd/internal/wire"
)

// requests keeps what a set asks for.
type requests []wire.LinkRequest

func (r *requests) Ask(id wire.LinkID, number int) {
	*r = append(*r, wire.LinkRequest{ID: id, Number: number})
}
func (*requests) Routed(wire.LinkRoute) {}

func (*requests) Broken(wire.LinkID, uint64, error) {}

// connect gives a link a connection, and returns its other end.
func connect(t *testing.T, l *Link, number int) *os.File {
	near, far := fixture.Sockets(t)
	l.set.Give(wire.LinkNews{ID: l.ID, Number: number, State: wire.LinkOpen}, near)
	l.set.Tend()
	return far
}

func TestBytesThatWereLostBetweenConnectionsAreNoticed(t *testing.T) {
	for claimed, want := range map[uint64]string{2: "abcd", 3: "ab"} {
		l := NewSet(new(requests), new(atomic.Uint64)).Link(wire.LinkID{})
		second, first := connect(t, l, 1), connect(t, l, 0)
		_, _ = second.Write(append(binary.LittleEndian.AppendUint64(nil, claimed), "cd"...))
		_, _ = first.WriteString("ab")
		_ = first.Close()
		room := make([]byte, 4)
		n, _ := l.Receive([][]byte{room})
		more, err := l.Receive([][]byte{room[n:]})
		if string(room[:n+more]) != want || (err == nil) != (claimed == 2) {
			t.Errorf("after a claim of %d bytes: %q, %v", claimed, room[:n+more], err)
		}
		l.set.Close()
	}
}

func TestAFewPartnersAreDialledAtATime(t *testing.T) {
	var asked requests
	set := NewSet(&asked, new(atomic.Uint64))
	defer set.Close()
	sendAll := func() {
		for peer := range 3 * maxAsking {
			_, _ = set.Link(wire.LinkID{Lane: wire.Mail, Peer: peer}).Send([][]byte{{1}})
		}
	}
	sendAll()
	sendAll()
	connect(t, set.Mail[0], 0)
	sendAll()
	if len(asked) != maxAsking+1 {
		t.Errorf("it has asked for %v", asked)
	}
}

func TestAWaitEndsOnDataOrAnInterrupt(t *testing.T) {
	set := NewSet(new(requests), new(atomic.Uint64))
	defer set.Close()
	l := set.Link(wire.LinkID{})
	far := connect(t, l, 0)
	for _, end := range []func(){set.Interrupt, func() { _, _ = far.WriteString("x") }} {
		set.Rearm()
		if set.Blocked() {
			t.Error("it is blocked before it has tried")
		}
		if n, _ := l.Receive([][]byte{{0}}); n > 0 || !set.Blocked() {
			t.Error("it is not blocked")
		}
		time.AfterFunc(time.Millisecond, end)
		set.Wait(time.Hour)
	}
}

func TestALinkThatOnlyWaitsAsksEverMoreRarely(t *testing.T) {
	var asked requests
	l := NewSet(&asked, new(atomic.Uint64)).Link(wire.LinkID{})
	defer l.set.Close()
	start := time.Now()
	for range 100 {
		_, _ = l.Receive([][]byte{{0}})
		if l.set.AwaitsConnection() {
			_ = unix.Shutdown(int(connect(t, l, l.known).Fd()), unix.SHUT_WR)
		}
	}
	if most := 2 + int(time.Since(start)/(500*time.Millisecond)); len(asked) < 2 || len(asked) > most {
		t.Errorf("it has asked %d times", len(asked))
	}
	_, _ = l.Send([][]byte{{1}})
	if !l.set.AwaitsConnection() {
		t.Error("a sender has not asked")
	}
}
