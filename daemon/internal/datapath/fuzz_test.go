package datapath

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"testing"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
)

// idlePath is the first of two nodes, with ranks 0 and 1. Nothing runs, and the other node cannot be reached.
func idlePath(t *testing.T) *Path {
	topology, err := plan.NewTopology([]int{0, 0, 1}, 0, 1)
	if err != nil {
		t.Fatal(err)
	}
	file, err := shm.Create("window", shm.WindowBytes(topology))
	if err != nil {
		t.Fatal(err)
	}
	window, err := shm.OpenWindow(file, topology)
	if err = errors.Join(err, file.Close()); err != nil {
		t.Fatal(err)
	}
	p, err := Start(Config{Topology: topology, Window: window, Broken: func(int, uint64, error) {},
		Dial: func(context.Context, int, int) (net.Conn, error) { return nil, io.EOF }})
	if err != nil {
		t.Fatal(err)
	}
	p.Close(0)
	t.Cleanup(func() {
		p.running.Wait()
		if err := window.Close(); err != nil {
			t.Error(err)
		}
	})
	return p
}

// Whatever a peer sends, a rank finds only whole packets of that peer's ranks in its mailbox.
func FuzzMailFromPeer(f *testing.F) {
	offer, flush := shm.Packet{Kind: shm.Offer, From: 2, To: 1, Length: 3, Total: 3}, shm.Packet{Kind: shm.Flush}
	f.Add(slices.Concat(offer.Bytes(), []byte("abc"), flush.Bytes()))
	f.Fuzz(func(t *testing.T, input []byte) {
		p := idlePath(t)
		_ = p.relay.deliver(1, struct {
			io.Reader
			io.Writer
		}{bytes.NewReader(input), io.Discard})
		for local := range 2 {
			var packet shm.Packet
			for mailbox := p.Window.Mailbox(2, local); !mailbox.Empty(); mailbox.Take(&packet) {
				if _, err := mailbox.Peek(&packet); err != nil || packet.From != 2 || int(packet.To) != local {
					t.Fatalf("rank %d got %+v, %v", local, packet, err)
				}
			}
		}
	})
}

func FuzzMailFromRank(f *testing.F) {
	offer := shm.Packet{Kind: shm.Offer, To: 2, Length: 3, Total: 3}
	f.Add(offer.Bytes())
	f.Fuzz(func(t *testing.T, input []byte) {
		p := idlePath(t)
		var packet shm.Packet
		copy(packet.Bytes(), input)
		mailbox := p.Window.Mailbox(0, 2)
		mailbox.Commit(&packet)
		if p.relay.forwardPacket(0, mailbox, &packet) && (packet.From != 0 || packet.To != 2 || !mailbox.Empty()) {
			t.Fatalf("forwarded %+v", packet)
		}
	})
}
