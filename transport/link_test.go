package transport

import (
	"bytes"
	"io"
	"math/rand/v2"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/link"
)

// end uses a link as a rank does.
type end struct {
	*Link
	socket *link.Socket
}

func eachLinkPair(t *testing.T, test func(t *testing.T, near, far end)) {
	for name, change := range map[string]func(*Config){"plain": nil, "encrypted": encrypted} {
		t.Run(name, func(t *testing.T) {
			a, b := start(t, change), start(t, change)
			near, far := must(NewLink(must(a.dial(t, b.node)))), must(NewLink(receive(t, b.accepted)))
			defer near.Close(0)
			defer far.Close(0)
			test(t, end{near, &link.Socket{Fd: near.Fd}}, end{far, &link.Socket{Fd: far.Fd}})
		})
	}
}

func poll(l end, events int16) {
	_, _ = unix.Poll([]unix.PollFd{{Fd: int32(l.Fd), Events: events}}, 100)
}

// split cuts the front of data into up to 80 buffers, some of them empty.
func split(random *rand.Rand, data []byte) (bufs [][]byte) {
	for range 1 + random.IntN(2)*random.IntN(80) {
		size := min(len(data), random.IntN(3)*random.IntN(5000))
		bufs, data = append(bufs, data[:size]), data[size:]
	}
	return bufs
}

func TestLinkDeliversEverythingBeforeItCloses(t *testing.T) {
	eachLinkPair(t, func(t *testing.T, near, far end) {
		sent := make([]byte, 12<<20)
		must(rand.NewChaCha8([32]byte{}).Read(sent))
		must(far.socket.Send([][]byte{[]byte("never read, which would make a bare close reset the connection")}))
		closed := make(chan bool)
		go func() {
			defer close(closed)
			random := rand.New(rand.NewPCG(1, 1))
			for rest := sent; len(rest) > 0; poll(near, unix.POLLOUT) {
				rest = rest[must(near.socket.Send(split(random, rest))):]
			}
			near.Close(patience)
		}()

		random, got, size := rand.New(rand.NewPCG(2, 2)), make([]byte, len(sent)+1), 0
		var err error
		for deadline := time.Now().Add(patience); err == nil && time.Now().Before(deadline); poll(far, unix.POLLIN) {
			var n int
			n, err = far.socket.Receive(split(random, got[size:]))
			size += n
		}
		if err != io.EOF || !bytes.Equal(got[:size], sent) {
			t.Errorf("received %d of %d bytes, then %v", size, len(sent), err)
		}
		far.Close(patience)
		receive(t, closed)
	})
}

func TestLinkNeitherBlocksNorAllocates(t *testing.T) {
	eachLinkPair(t, func(t *testing.T, near, far end) {
		buf := make([]byte, 64<<10)
		for must(near.socket.Send([][]byte{buf})) > 0 {
			continue
		}
		if near.tunnel == nil && must(unix.GetsockoptInt(near.Fd, unix.IPPROTO_TCP, unix.TCP_NODELAY)) == 0 {
			t.Error("TCP_NODELAY is off")
		}
		allocations := testing.AllocsPerRun(1000, func() {
			must(near.socket.Send([][]byte{buf, buf}))
			if must(near.socket.Receive([][]byte{buf})) != 0 {
				t.Error("received what nobody sent")
			}
		})
		if allocations != 0 {
			t.Errorf("%v allocations", allocations)
		}
		near.Close(20 * time.Millisecond) // returns although the peer never reads
	})
}

func TestSendFailsOnceThePeerIsGone(t *testing.T) {
	eachLinkPair(t, func(t *testing.T, near, far end) {
		far.Close(0)
		for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
			if _, err := near.socket.Send([][]byte{{1}}); err != nil {
				return
			}
		}
		t.Error("Send kept succeeding")
	})
}
