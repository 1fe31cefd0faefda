package link

import (
	"net"
	"os"
	"os/exec"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/testbed"
	"github.com/ringd/ringd/internal/wire"
)

// lends reports whether a new link over TCP passes references to some data, and does not copy it.
func lends(t *testing.T) bool {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = listener.Close() }()
	conn, err := net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = conn.Close() }()
	socket, _ := conn.File() // without one, Lend fails
	l := NewSet(new(requests), new(atomic.Uint64)).Link(wire.LinkID{})
	defer l.set.Close()
	l.set.Give(wire.LinkNews{State: wire.LinkOpen}, socket)
	l.set.Tend()
	if n, err := l.Lend(nil, make([]byte, 4096)); n == 0 {
		t.Fatal("nothing was sent: ", err)
	}
	return l.lentUpTo > 0
}

// The limit is a user's, and does not hold for root. So this runs in a process of its own, which takes an unused user id.
func TestALinkCopiesWhileTheUsersPipePagesAreUsedUp(t *testing.T) {
	const inChild, unusedID, mostPipes = "LINK_TEST_CHILD", 54323, 400
	if os.Geteuid() != 0 {
		testbed.Missing(t, "root, to be another user")
	}
	if os.Getenv(inChild) == "" {
		child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), inChild+"=1")
		if output, err := child.CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, output)
		}
		return
	}
	if err := unix.Setresuid(unusedID, unusedID, unusedID); err != nil {
		t.Fatal(err)
	}
	var held []int
	for size := pipeBytes; size >= leastPipeBytes; {
		var pipe [2]int
		if err := unix.Pipe(pipe[:]); err != nil || len(held) == mostPipes {
			t.Skip("fs.pipe-user-pages-soft is out of reach: ", err)
		}
		_, _ = unix.FcntlInt(uintptr(pipe[0]), unix.F_SETPIPE_SZ, pipeBytes)
		size, _ = unix.FcntlInt(uintptr(pipe[0]), unix.F_GETPIPE_SZ, 0)
		held = append(held, pipe[:]...)
	}
	if lends(t) {
		t.Error("it lends through a tiny pipe")
	}
	for _, fd := range held {
		_ = unix.Close(fd)
	}
	noPipeUntil.Store(0)
	if !lends(t) {
		t.Error("it does not lend again")
	}
}
