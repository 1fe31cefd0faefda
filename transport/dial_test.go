package transport

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

func closedAddr(t *testing.T) string {
	listener := listen(t)
	if err := listener.Close(); err != nil {
		t.Fatal(err)
	}
	return listener.Addr().String()
}

func gone(err error) bool {
	failure, ok := errors.AsType[*DialError](err)
	return ok && failure.Gone
}

func TestDialPassesWrongAddressesAndRemembersTheRightOne(t *testing.T) {
	a, b := start(t, nil), start(t, nil)
	node := b.node
	node.Addrs = []string{closedAddr(t), a.node.Addrs[0], impostor(t, nil), "nonsense", b.node.Addrs[0]}
	must(a.dial(t, node))
	if route, _ := a.Route(node); route.String() != b.node.Addrs[0] {
		t.Errorf("remembered %v", route)
	}
	if err := b.listener.Close(); err != nil {
		t.Fatal(err)
	}
	if _, err := a.dial(t, node); !gone(err) {
		t.Errorf("a refusal at the proven address: %v", err)
	}
}

func TestARailIsTriedFirstUntilItFails(t *testing.T) {
	a, b := start(t, nil), start(t, nil)
	rail := listen(t)
	go b.Serve(rail, func(conn *Conn) { discard(conn) })
	node := b.node
	node.Addrs = []string{b.node.Addrs[0], rail.Addr().String()}
	must(a.dial(t, node))
	node.First = 2
	if got := must(a.dial(t, node)).RemoteAddr().String(); got != node.Addrs[1] {
		t.Errorf("dialled %s", got)
	}
	if err := rail.Close(); err != nil {
		t.Fatal(err)
	}
	must(a.dial(t, node))
	if addrs, _ := a.book.candidates(node); addrs[0].String() != node.Addrs[0] {
		t.Errorf("the next dial would try %v", addrs)
	}
}

func TestARefusalBesideSilenceIsNotDeath(t *testing.T) {
	refusing, silent := closedAddr(t), impostor(t, nil)
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	_, err := start(t, nil).Dial(ctx, wire.Node{Boot: 7, Addrs: []string{refusing, silent}}, nil)
	if want := fmt.Sprintf("tried %s (connection refused), %s (no answer)", refusing, silent); gone(err) || fmt.Sprint(err) != want {
		t.Errorf("got %v, want %s", err, want)
	}
}

func TestDialAnyoneSkipsItself(t *testing.T) {
	a, b := start(t, nil), start(t, nil)
	if conn := must(a.dial(t, wire.Node{Addrs: []string{a.node.Addrs[0], b.node.Addrs[0]}})); conn.Peer.Boot != b.node.Boot {
		t.Errorf("met %v", conn.Peer)
	}
}

func TestCandidates(t *testing.T) {
	book := must(newAddressBook(wire.Node{Host: "node01", Addrs: []string{"192.0.2.1:1"}}, false))
	book.local = map[netip.Addr]bool{netip.MustParseAddr("192.0.2.1"): true, netip.MustParseAddr("172.17.0.1"): true}
	for _, c := range []struct{ host, offered, want string }{
		{"node02", "127.0.1.1:1 172.17.0.1:1 192.0.2.2:1 [2001:db8::2]:1", "[192.0.2.2:1 [2001:db8::2]:1]"},
		{"node02", "127.0.0.1:1 [::1]:1 0.0.0.0:1 [::ffff:127.0.0.1]:1", "[]"},
		{"node01", "127.0.0.1:2", "[127.0.0.1:2]"},
		{"alias", "192.0.2.1:2 172.17.0.1:2", "[192.0.2.1:2 172.17.0.1:2]"},
	} {
		if got, _ := book.candidates(wire.Node{Boot: 7, Host: c.host, Addrs: strings.Fields(c.offered)}); fmt.Sprint(got) != c.want {
			t.Errorf("%s offering %s: got %v, want %s", c.host, c.offered, got, c.want)
		}
	}

	caller := wire.Node{Boot: 8, Host: "node03", Addrs: []string{"127.0.0.1:5"}}
	book.sawCaller(caller, &net.TCPAddr{IP: net.IPv4(192, 0, 2, 3), Port: 40000})
	if got, _ := book.candidates(caller); fmt.Sprint(got) != "[192.0.2.3:5]" {
		t.Errorf("a caller that offers only loopback: got %v", got)
	}
}
