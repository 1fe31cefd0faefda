package transport

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

const patience = 20 * time.Second

type daemon struct {
	*Endpoint
	node     wire.Node
	listener net.Listener
	accepted chan *Conn
	rejected chan error
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func listen(t testing.TB) net.Listener {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func start(t testing.TB, change func(*Config)) *daemon {
	d := &daemon{listener: listen(t), accepted: make(chan *Conn, 16), rejected: make(chan error, 16)}
	d.node = wire.Node{Boot: rand.Uint64() | 1, Host: "here", Addrs: []string{d.listener.Addr().String()}}
	config := Config{JobID: "job", Secret: []byte("secret"), Self: d.node, Rejected: func(_ net.Addr, err *Rejection) {
		select {
		case d.rejected <- err:
		default:
		}
	}}
	if change != nil {
		change(&config)
	}
	d.Endpoint = must(NewEndpoint(config))
	go d.Serve(d.listener, func(conn *Conn) { d.accepted <- conn })
	return d
}

func encrypted(c *Config) { c.Encrypt = settings.On }

func receive[T any](t *testing.T, channel <-chan T) T {
	t.Helper()
	select {
	case value := <-channel:
		return value
	case <-time.After(patience):
		t.Fatal("nothing arrived")
		panic("unreachable")
	}
}

func (d *daemon) dial(t *testing.T, to wire.Node) (*Conn, error) {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	conn, err := d.Dial(ctx, to, []byte("greeting"))
	if err == nil {
		t.Cleanup(func() { discard(conn) })
	}
	return conn, err
}

// impostor answers every connection with fixed bytes, and keeps it open.
func impostor(t *testing.T, answer []byte) string {
	listener := listen(t)
	go func() {
		for socket, err := listener.Accept(); err == nil; socket, err = listener.Accept() {
			go func() {
				defer discard(socket)
				if _, err := socket.Write(answer); err == nil {
					_, _ = io.Copy(io.Discard, socket)
				}
			}()
		}
	}()
	return listener.Addr().String()
}

func wantRejection(t *testing.T, err error, text string) {
	t.Helper()
	if _, ok := errors.AsType[*Rejection](err); !ok || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want a rejection with %q", err, text)
	}
}

func TestPeersLearnEachOther(t *testing.T) {
	for _, change := range []func(*Config){nil, encrypted} {
		a, b := start(t, change), start(t, change)
		out := must(a.dial(t, b.node))
		in := receive(t, b.accepted)
		if out.Peer.Boot != b.node.Boot || in.Peer.Addrs[0] != a.node.Addrs[0] || string(in.Greeting) != "greeting" {
			t.Errorf("the caller met %v; the listener met %v, saying %q", out.Peer, in.Peer, in.Greeting)
		}
	}
}

func TestBothEndsNameADisagreement(t *testing.T) {
	for _, c := range []struct {
		change func(*Config)
		text   string
	}{
		{func(c *Config) { c.JobID = "other" }, "another job"},
		{func(c *Config) { c.Secret = []byte("other") }, "wrong secret"},
		{encrypted, "--encrypt and this daemon with"},
	} {
		a, b := start(t, nil), start(t, c.change)
		_, err := a.dial(t, b.node)
		wantRejection(t, err, c.text)
		wantRejection(t, receive(t, b.rejected), c.text)
		if len(b.accepted) > 0 {
			t.Error("the listener has accepted the caller")
		}
	}
}

func TestImpostors(t *testing.T) {
	a := start(t, nil)
	right := a.newHello(nil)
	right.Boot = 7
	newer := right
	newer.Version++
	for _, c := range []struct {
		answer []byte
		text   string
	}{
		{[]byte("SSH-2.0\r\n"), "not a ringd daemon"},
		{newer.encode(), "protocol version"},
		{a.newHello(nil).encode(), "another daemon"},
		{append(right.encode(), bytes.Repeat([]byte{1}, 32)...), "wrong secret"},
	} {
		_, err := a.dial(t, wire.Node{Boot: 7, Addrs: []string{impostor(t, c.answer)}})
		wantRejection(t, err, c.text)
	}
}

func TestTLSPinsTheJobsKey(t *testing.T) {
	other := start(t, func(c *Config) { c.Encrypt, c.Secret = settings.On, []byte("other") })
	caller := start(t, encrypted)
	caller.tls = other.tls
	_, err := caller.dial(t, start(t, encrypted).node)
	wantRejection(t, err, "wrong secret")
}

type recorder struct {
	net.Conn
	written bytes.Buffer
	// remote, if set, is where the other end seems to be.
	remote net.Addr
}

func (r *recorder) RemoteAddr() net.Addr { return cmp.Or(r.remote, r.Conn.RemoteAddr()) }

func (r *recorder) Write(p []byte) (int, error) {
	r.written.Write(p)
	return r.Conn.Write(p)
}

func recordHandshake(t *testing.T, a, b *daemon, remote net.Addr) []byte {
	socket := &recorder{Conn: must(net.Dial("tcp", b.node.Addrs[0])), remote: remote}
	defer discard(socket)
	if err := a.introduce(must(a.call(socket, b.node.Boot)), []byte("gradients")); err != nil {
		t.Fatal(err)
	}
	discard(receive(t, b.accepted))
	return socket.written.Bytes()
}

func TestEncryptHidesTraffic(t *testing.T) {
	if !bytes.Contains(recordHandshake(t, start(t, nil), start(t, nil), nil), []byte("gradients")) {
		t.Error("the recorder misses plain text")
	}
	if bytes.Contains(recordHandshake(t, start(t, encrypted), start(t, encrypted), nil), []byte("gradients")) {
		t.Error("plain text crossed an encrypted connection")
	}
}

// The listener sees a caller on loopback, as it would see a private one from behind a NAT.
func TestWhatMayLeaveTheSiteIsEncryptedUnlessTheUserSaysNo(t *testing.T) {
	for _, c := range []struct {
		peer    string
		setting settings.Switch
		hidden  bool
	}{
		{"203.0.113.9", settings.Unset, true}, {"2001:db8:2::9", settings.Unset, true}, {"::ffff:203.0.113.9", settings.Unset, true},
		{"203.0.113.9", settings.Off, false}, {"198.51.100.9", settings.Unset, false}, {"2001:db8:1::9", settings.Unset, false},
		{"10.9.9.9", settings.Unset, false}, {"100.64.9.9", settings.Unset, false}, {"fd00::9", settings.Unset, false},
	} {
		caller := start(t, func(config *Config) { config.Encrypt = c.setting })
		caller.book.subnets = []netip.Prefix{netip.MustParsePrefix("198.51.100.1/24"), netip.MustParsePrefix("2001:db8:1::1/64")}
		sent := recordHandshake(t, caller, start(t, nil), &net.TCPAddr{IP: net.ParseIP(c.peer)})
		if bytes.Contains(sent, []byte("gradients")) == c.hidden {
			t.Errorf("%+v does not hold", c)
		}
	}
}

func TestAHandshakeIsGoodOnlyOnce(t *testing.T) {
	b := start(t, nil)
	recorded := recordHandshake(t, start(t, nil), b, nil)
	socket := must(net.Dial("tcp", b.node.Addrs[0]))
	defer discard(socket)
	must(socket.Write(recorded))
	if got := receive(t, b.rejected); got != ErrWrongSecret {
		t.Errorf("got %v", got)
	}
}

func TestHalfOpenConnectionsCannotStarvePeers(t *testing.T) {
	a, b := start(t, nil), start(t, nil)
	proved := must(net.Dial("tcp", b.node.Addrs[0]))
	defer discard(proved)
	unintroduced := must(a.call(proved, b.node.Boot))
	var idle []net.Conn
	for range maxUnproved + 50 {
		socket := must(net.Dial("tcp", b.node.Addrs[0]))
		defer discard(socket)
		idle = append(idle, socket)
	}
	must(a.dial(t, b.node))
	receive(t, b.accepted)
	if err := a.introduce(unintroduced, nil); err != nil {
		t.Fatal(err)
	}
	receive(t, b.accepted)
	for i, wantOpen := range map[int]bool{0: false, 49: false, len(idle) - 1: true} {
		if err := idle[i].SetDeadline(time.Now().Add(200 * time.Millisecond)); err != nil {
			t.Fatal(err)
		}
		if _, err := idle[i].Read(make([]byte, 1)); errors.Is(err, os.ErrDeadlineExceeded) != wantOpen {
			t.Errorf("connection %d: %v", i, err)
		}
	}
}

// script is a connection that plays fixed bytes.
type script struct {
	net.Conn
	input io.Reader
}

func (s script) RemoteAddr() net.Addr        { return nil }
func (s script) Read(p []byte) (int, error)  { return s.input.Read(p) }
func (s script) Write(p []byte) (int, error) { return len(p), nil }

func FuzzHandshake(f *testing.F) {
	e := must(NewEndpoint(Config{JobID: "job", Secret: []byte("secret"), Self: wire.Node{Boot: 1}}))
	f.Add(append(e.newHello(nil).encode(), make([]byte, 64)...))
	f.Add(must(wire.Frame(introduction{Node: wire.Node{Boot: 1, Addrs: []string{"127.0.0.1:1"}}})))
	f.Add([]byte("\xff\xff\xff\xffGET / HTTP/1.1"))
	f.Fuzz(func(t *testing.T, input []byte) {
		play := func() net.Conn { return script{input: bytes.NewReader(input)} }
		_, answerErr := e.answer(play(), func() error { return nil })
		if _, callErr := e.call(play(), 1); answerErr == nil || callErr == nil {
			t.Error("a handshake succeeded without the key")
		}
		if conn, err := readIntroduction(play(), 1); err == nil {
			if addrs, _ := e.book.candidates(conn.Peer); conn.Peer.Boot != 1 || len(addrs) > maxAddrs {
				t.Errorf("accepted %v", conn.Peer)
			}
		}
	})
}
