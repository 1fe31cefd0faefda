package mesh

import (
	"bufio"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	mathrand "math/rand/v2"
	"net"
	"os"
	"os/exec"
	"sync"
	"testing"
	"time"

	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/internal/wire"
)

const (
	patience      = 30 * time.Second
	childVariable = "MESH_TEST_CHILD"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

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

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("never happened: " + what)
		}
	}
}

func within(t *testing.T, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}

func newJob() Config {
	return Config{
		JobID: rand.Text(), Boot: mathrand.Uint64() | 1, Secret: []byte("secret"), Seeds: []string{"127.0.0.1"}, Interface: "lo", DeadAfter: time.Second,
		Host: "here", Log: slog.New(slog.DiscardHandler), OnMessage: func(wire.Node, []byte) {},
		OnCall: func(_ context.Context, _ wire.Node, payload []byte) []byte { return payload },
	}
}

func open(t *testing.T, config Config) *Mesh {
	t.Helper()
	config.Boot = newJob().Boot
	m, err := Open(config)
	check(t, err)
	t.Cleanup(func() { m.Close(0) })
	return m
}

func watch(m *Mesh, node wire.Node) <-chan liveness.State {
	states := make(chan liveness.State, 100)
	m.Watch(states, []wire.Node{node}, func(_ wire.Node, v liveness.State) { states <- v })
	return states
}

func wantState(t *testing.T, states <-chan liveness.State, want liveness.State) {
	t.Helper()
	began := time.Now()
	if got := receive(t, states); got != want {
		t.Fatalf("got %v, want %v", got, want)
	}
	t.Logf("%v after %v", want, time.Since(began))
}

// order is what a child process is told to do.
type order struct {
	JobID      string
	Nodes      int
	Lead, Find bool
	Watch      *wire.Node
}

func TestMain(m *testing.M) {
	text := os.Getenv(childVariable)
	if text == "" {
		os.Exit(m.Run())
	}
	var o order
	must(0, json.Unmarshal([]byte(text), &o))
	config := newJob()
	config.JobID, config.Nodes = o.JobID, o.Nodes
	mesh := must(Open(config))
	fmt.Println(string(must(json.Marshal(mesh.Self()))))
	if o.Lead {
		mesh.Claim(1, true, false)
	}
	if o.Find {
		fmt.Println(must(mesh.Find(context.Background(), 1)).Boot)
	}
	if o.Watch != nil {
		mesh.Watch("child", []wire.Node{*o.Watch}, func(_ wire.Node, v liveness.State) { fmt.Println(v) })
		fmt.Println(string(must(mesh.Call(context.Background(), *o.Watch, []byte("watching")))))
	}
	must(io.Copy(io.Discard, os.Stdin)) // ends with the parent
}

type child struct {
	*os.Process
	lines chan string
}

func spawn(t *testing.T, o order) child {
	command := exec.Command(os.Args[0])
	command.Env = append(os.Environ(), childVariable+"="+string(must(json.Marshal(o))))
	command.Stderr = os.Stderr
	must(command.StdinPipe())
	output := bufio.NewScanner(must(command.StdoutPipe()))
	check(t, command.Start())
	t.Cleanup(func() { _, _ = command.Process.Kill(), command.Wait() })
	c := child{command.Process, make(chan string, 100)}
	go func() {
		for output.Scan() {
			c.lines <- output.Text()
		}
	}()
	return c
}

// node reads a child's first line.
func (c child) node(t *testing.T) (node wire.Node) {
	check(t, json.Unmarshal([]byte(receive(t, c.lines)), &node))
	return node
}

// cable stands between a daemon and those who dial it, and fails on demand.
type cable struct {
	node wire.Node // the daemon, as reached through the cable

	mu             sync.Mutex
	tcpCut, udpCut bool
	pause          time.Duration     // after each 4 KiB
	stuck          map[net.Conn]bool // every connection; one that saw a cut never recovers
}

func newCable(t *testing.T, to wire.Node) *cable {
	ends := must(listen(newJob(), nil))
	c := &cable{node: wire.Node{Boot: to.Boot, Host: to.Host, Addrs: ends.offered()}, stuck: map[net.Conn]bool{}}
	t.Cleanup(func() { ends.close(); c.reset() })
	go func() {
		for near, err := ends.tcp.Accept(); err == nil; near, err = ends.tcp.Accept() {
			c.connect(near, to.Addrs[0])
		}
	}()
	go func() {
		packet, target := make([]byte, maxPacket), must(net.ResolveUDPAddr("udp", to.Addrs[0]))
		for n, err := ends.udp.Read(packet); err == nil; n, err = ends.udp.Read(packet) {
			c.mu.Lock()
			if !c.udpCut {
				_, _ = ends.udp.WriteToUDP(packet[:n], target)
			}
			c.mu.Unlock()
		}
	}()
	return c
}

func (c *cable) connect(near net.Conn, target string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	far, err := net.Dial("tcp", target)
	if err != nil || c.tcpCut {
		if err == nil {
			discard(far)
		}
		discard(near)
		return
	}
	c.stuck[near], c.stuck[far] = false, false
	go c.carry(near, far)
	go c.carry(far, near)
}

func (c *cable) carry(to, from net.Conn) {
	defer discard(to)
	buffer := make([]byte, 4096)
	for n, err := from.Read(buffer); err == nil; n, err = from.Read(buffer) {
		c.mu.Lock()
		stuck, pause := c.stuck[from], c.pause
		c.mu.Unlock()
		time.Sleep(pause)
		if !stuck {
			_, _ = to.Write(buffer[:n])
		}
	}
}

func (c *cable) cut(tcp, udp bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tcpCut, c.udpCut = tcp, udp
	for conn := range c.stuck {
		c.stuck[conn] = c.stuck[conn] || tcp
	}
}

func (c *cable) reset() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for conn := range c.stuck {
		discard(conn)
	}
	clear(c.stuck)
}
