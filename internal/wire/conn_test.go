package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func connect(t *testing.T) (a, b *Conn) {
	fds := must(syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0))
	end := func(fd int) *Conn {
		file := os.NewFile(uintptr(fd), "socket")
		defer func() { _ = file.Close() }()
		conn := must(NewConn(must(net.FileConn(file)).(*net.UnixConn)))
		t.Cleanup(conn.Close)
		return conn
	}
	return end(fds[0]), end(fds[1])
}

func TestTheCodecRefusesWhatIsBeyondItsLimits(t *testing.T) {
	frame := func(parts ...[]byte) []byte {
		body := slices.Concat(parts...)
		return append(binary.LittleEndian.AppendUint32(nil, uint32(len(body))), body...)
	}
	nested := func(depth int) []byte { return frame(bytes.Repeat([]byte{0x91}, depth-1), []byte{0}) }
	for _, c := range []struct {
		input []byte
		want  string
	}{
		{nested(maxDepth), "<nil>"},
		{nested(maxDepth + 1), "too deep"},
		{frame(binary.BigEndian.AppendUint32([]byte{0xdd}, maxValues), make([]byte, maxValues)), "too many values"},
		{frame([]byte{0xdb, 0, 0, 0, 9, 'a'}), "unexpected EOF"},
		{frame([]byte{0xd6, 0xff, 0, 0, 0, 0}), "extension"},
		{nested(3)[:5], "unexpected EOF"},
		{binary.LittleEndian.AppendUint32(nil, MaxMessage+1), "exceeds the limit"},
	} {
		if err := ReadFrame(bytes.NewReader(c.input), new(any)); !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("%.12x: the error is %v, want %q", c.input, err, c.want)
		}
	}
	if _, err := Frame(make([]byte, MaxMessage)); err == nil {
		t.Error("a message is sent that nobody would read")
	}
}

func TestLargeMessagesSentAtOnceArriveWholeWithTheirOwnDescriptors(t *testing.T) {
	a, b := connect(t)
	const bytes = 1 << 20 // more than a socket holds
	files := []*os.File{must(os.Open(t.TempDir())), must(os.Open(t.TempDir()))}
	defer CloseFiles(files)
	var senders sync.WaitGroup
	defer senders.Wait()
	defer b.Close()
	for count := range len(files) + 1 {
		senders.Go(func() { _ = a.Send(slices.Repeat([]byte{byte(count)}, bytes), 0, files[:count]...) })
	}
	for range len(files) + 1 {
		var message []byte
		received, err := b.Receive(&message, time.Minute)
		if err != nil || !slices.Equal(message, slices.Repeat([]byte{byte(len(received))}, bytes)) {
			t.Fatalf("%d bytes came with %d descriptors (%v)", len(message), len(received), err)
		}
		for i, file := range received {
			if !os.SameFile(must(file.Stat()), must(files[i].Stat())) {
				t.Errorf("descriptor %d is another file", i)
			}
		}
		CloseFiles(received)
	}
}

func TestSurplusDescriptorsAreRefusedAndClosed(t *testing.T) {
	a, b := connect(t)
	reader, writer, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = reader.Close() }()
	if err := errors.Join(a.Send("hello", 0, writer, writer, writer), writer.Close(), reader.SetDeadline(time.Now().Add(time.Minute))); err != nil {
		t.Fatal(err)
	}
	if files, err := b.Receive(new(string), 0); err == nil {
		t.Fatalf("%d descriptors are accepted", len(files))
	}
	if _, err := reader.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Errorf("the pipe is still open: %v", err)
	}
}

func TestALimitEndsAWaitForTheOtherEnd(t *testing.T) {
	a, _ := connect(t)
	_, receiveErr := a.Receive(new(string), time.Millisecond)
	sendErr := a.Send(make([]byte, MaxMessage-8), time.Millisecond)
	if !errors.Is(receiveErr, os.ErrDeadlineExceeded) || !errors.Is(sendErr, os.ErrDeadlineExceeded) {
		t.Errorf("the errors are %v and %v", receiveErr, sendErr)
	}
}

func TestWhatHasArrivedIsStillReadAfterStopReading(t *testing.T) {
	a, b := connect(t)
	sendErr := a.Send("goodbye", 0)
	b.StopReading()
	var message string
	_, first := b.Receive(&message, time.Minute)
	_, second := b.Receive(new(string), time.Minute)
	if errors.Join(sendErr, first) != nil || message != "goodbye" || !errors.Is(second, io.EOF) {
		t.Errorf("read %q, with errors %v, %v and %v", message, sendErr, first, second)
	}
}
