package mesh

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

// openReceiver returns a daemon and the messages that it gets.
func openReceiver(t *testing.T, job Config) (*Mesh, <-chan string) {
	messages := make(chan string, 10000)
	job.OnMessage = func(_ wire.Node, payload []byte) { messages <- string(payload) }
	return open(t, job), messages
}

func wantNumbers(t *testing.T, messages <-chan string, count int) {
	t.Helper()
	for i := range count {
		if got := receive(t, messages); got != strconv.Itoa(i) {
			t.Fatalf("message %d is %q", i, got)
		}
	}
}

func TestMessagesCallsAndStreams(t *testing.T) {
	for _, encrypt := range []settings.Switch{settings.Unset, settings.On} {
		job := newJob()
		job.Encrypt = encrypt
		job.OnStream = func(_ wire.Node, label []byte, conn net.Conn) {
			must(conn.Write(label))
			discard(conn)
		}
		b, messages := openReceiver(t, job)
		from := open(t, job)
		for i := range 1000 {
			from.Send(b.Self(), []byte(strconv.Itoa(i)))
		}
		wantNumbers(t, messages, 1000)

		largest := bytes.Repeat([]byte{7}, wire.MaxMessage)
		if reply, err := from.Call(within(t, patience), b.Self(), largest); err != nil || !bytes.Equal(reply, largest) {
			t.Errorf("got %d bytes, %v", len(reply), err)
		}
		if _, err := from.Call(t.Context(), b.Self(), append(largest, 0)); err == nil {
			t.Error("an oversized call succeeded")
		}

		conn := must(from.Stream(within(t, patience), b.Self(), 0, []byte("label")))
		if got := must(io.ReadAll(conn)); string(got) != "label" {
			t.Errorf("the stream says %q", got)
		}
		discard(conn)
	}
}

func TestMessagesSurviveResets(t *testing.T) {
	job := newJob()
	b, messages := openReceiver(t, job)
	a, cable := open(t, job), newCable(t, b.Self())
	for i := range 3000 {
		a.Send(cable.node, []byte(strconv.Itoa(i)))
		if i%10 == 0 {
			time.Sleep(time.Millisecond)
		}
		if i%130 == 0 {
			cable.reset()
		}
	}
	wantNumbers(t, messages, 3000)
}

func TestAnIdleLinkClosesAndReopens(t *testing.T) {
	t.Parallel()
	job := newJob()
	b, messages := openReceiver(t, job)
	a := open(t, job)
	a.Watch(t, []wire.Node{b.Self()}, func(wire.Node, liveness.State) {})
	a.Watch(t, nil, nil)
	a.Send(b.Self(), []byte("0"))
	wantNumbers(t, messages, 1)
	eventually(t, "the link closes", func() bool {
		b.mu.Lock()
		defer b.mu.Unlock()
		return b.inboxes[a.Self().Boot].connections.Load() == 0
	})
	a.Send(b.Self(), []byte("0"))
	wantNumbers(t, messages, 1)
}

func TestCallsEnd(t *testing.T) {
	job := newJob()
	started, ended := make(chan bool, 2*maxCalls), make(chan bool, 2*maxCalls)
	job.OnCall = func(ctx context.Context, _ wire.Node, _ []byte) []byte {
		started <- true
		<-ctx.Done()
		ended <- true
		return nil
	}
	a, b := open(t, job), open(t, job)
	cable, failures := newCable(t, b.Self()), make(chan error, 2*maxCalls)
	call := func(ctx context.Context) {
		_, err := a.Call(ctx, cable.node, nil)
		failures <- err
	}

	for range maxCalls + 1 {
		go call(t.Context())
	}
	if err := receive(t, failures); !strings.Contains(err.Error(), "already running") {
		t.Errorf("one call too many: %v", err)
	}
	cable.reset()
	for range maxCalls {
		if err := receive(t, failures); !strings.Contains(err.Error(), "broke") {
			t.Fatalf("a broken link: %v", err)
		}
		receive(t, started)
		receive(t, ended)
	}

	ctx, cancel := context.WithCancel(t.Context())
	go call(ctx)
	receive(t, started)
	cancel()
	if err := receive(t, failures); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled call: %v", err)
	}
	receive(t, ended)

	absent := wire.Node{Boot: 7, Host: "node\x1b", Addrs: []string{freeAddr(t)}}
	if _, err := a.Call(within(t, patience), absent, nil); !IsGone(err) || !strings.Contains(err.Error(), "cannot reach node?") {
		t.Errorf("a refused dial: %v", err)
	}
}

func TestASlowHandlerCostsBoundedMemory(t *testing.T) {
	job, release := newJob(), make(chan bool)
	var handled atomic.Int64
	job.OnMessage = func(wire.Node, []byte) {
		<-release
		handled.Add(1)
	}
	a, b := open(t, job), open(t, job)
	accepted, payload := int64(0), make([]byte, 1<<20)
	for range 100 {
		if _, _, err := a.queue(b.Self(), frame{kind: frameMessage, payload: payload}, nil); err == nil {
			accepted++
		}
		time.Sleep(2 * time.Millisecond)
	}
	if accepted == 0 || accepted > maxQueued>>20 {
		t.Errorf("%d MiB are queued", accepted)
	}
	close(release)
	eventually(t, "what was accepted arrives", func() bool { return handled.Load() == accepted })
}

func TestAFrameMayTakeManyHeartbeats(t *testing.T) {
	t.Parallel()
	job := newJob()
	b, messages := openReceiver(t, job)
	a, cable := open(t, job), newCable(t, b.Self())
	cable.mu.Lock()
	cable.pause = 5 * time.Millisecond
	cable.mu.Unlock()
	long := bytes.Repeat([]byte{7}, 1<<20)
	a.Send(cable.node, long)
	if got := receive(t, messages); got != string(long) {
		t.Errorf("the message has %d bytes", len(got))
	}
	if reply, err := a.Call(within(t, patience), cable.node, long); err != nil || !bytes.Equal(reply, long) {
		t.Errorf("the reply has %d bytes: %v", len(reply), err)
	}
}

func TestGarbageHarmsNobody(t *testing.T) {
	job := newJob()
	a, b := open(t, job), open(t, job)
	random, garbage := rand.NewChaCha8([32]byte{}), make([]byte, 3000)
	for i := range 100 {
		conn := must(net.Dial([]string{"tcp", "udp"}[i%2], b.Self().Addrs[0]))
		must(random.Read(garbage))
		must(conn.Write(garbage[:i*30]))
		defer discard(conn)
	}

	oversized := binary.LittleEndian.AppendUint32(frame{kind: frameMessage}.appendTo(nil)[:9], 1<<32-1)
	for _, bad := range [][]byte{oversized, frame{kind: frameReply}.appendTo(nil), frame{kind: 99}.appendTo(nil)} {
		conn := must(a.dial(within(t, patience), b.Self(), purposeControl))
		check(t, conn.SetDeadline(time.Now().Add(patience)))
		must(conn.Write(bad))
		if _, err := io.Copy(io.Discard, conn); err != nil {
			t.Errorf("after the frame %x: %v", bad, err)
		}
		discard(conn)
	}
	must(a.Call(within(t, patience), b.Self(), nil))
	eventually(t, "gossip still answers", func() bool { return a.gossip.ping(b.Self()) })
}

func TestAPacketWithADamagedByteHarmsNobody(t *testing.T) {
	m, tap := open(t, newJob()), must(net.ListenPacket("udp", "127.0.0.1:0"))
	defer discard(tap)
	check(t, tap.SetDeadline(time.Now().Add(patience)))
	check(t, m.gossip.list.SendToAddress(memberlist.Address{Addr: tap.LocalAddr().String(), Name: "7"}, bytes.Repeat([]byte{255}, 40)))
	packet := make([]byte, maxPacket)
	size, addr, err := tap.ReadFrom(packet)
	check(t, err)
	for i := range size {
		damaged := bytes.Clone(packet[:size])
		damaged[i] = 0
		must(tap.WriteTo(damaged, addr))
	}
	eventually(t, "gossip still answers", func() bool { return m.gossip.ping(m.Self()) })
}
