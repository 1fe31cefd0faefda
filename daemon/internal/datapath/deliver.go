package datapath

import (
	"errors"
	"io"
	"net"

	"github.com/ringd/ringd/internal/data/shm"
)

var errBadPacket = errors.New("a malformed packet of mail arrived")

func (r *relay) accept(node int, conn net.Conn) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed || r.incoming[node] != nil {
		_ = conn.Close()
		return
	}
	r.incoming[node] = conn
	r.running.Go(func() {
		if err := r.deliver(node, conn); err != nil && r.ctx.Err() == nil {
			r.Broken(node, r.oldestCall(), err)
		}
	})
}

// oldestCall is the first collective that lost mail may belong to.
func (r *relay) oldestCall() uint64 {
	oldest := uint64(anyCall)
	for local, rank := range r.Window.Ranks {
		if !r.inboxes[local].dropped.Load() {
			oldest = min(oldest, rank.Finished.Load())
		}
	}
	return oldest
}

// deliver reads one node's mail straight into the mailboxes, until that node says goodbye.
func (r *relay) deliver(node int, stream io.ReadWriter) error {
	traffic := r.trafficWith(node)
	var packet shm.Packet
	for {
		_, err := io.ReadFull(stream, packet.Bytes())
		switch {
		case err != nil, packet.Kind == shm.Goodbye:
			return err
		case packet.Kind == shm.Flush:
			_, err = stream.Write(packet.Bytes())
		case r.nodeOf(packet.From) != node || r.nodeOf(packet.To) != r.Topology.Self || int(packet.Length) > r.Window.MaxPayload():
			return errBadPacket
		default:
			err = r.deliverPacket(&packet, stream)
			traffic.received.Add(uint64(shm.PacketBytes + packet.Length))
		}
		if err != nil {
			return err
		}
	}
}

func (r *relay) deliverPacket(packet *shm.Packet, stream io.Reader) error {
	local := r.Topology.LocalOf[packet.To]
	inbox, mailbox := &r.inboxes[local], r.Window.Mailbox(r.endpoint(), local)
	inbox.Lock()
	defer inbox.Unlock()
	payload, room := mailbox.Reserve(packet.Length)
	for backoff := (shm.Backoff{}); !room; {
		if inbox.dropped.Load() || r.ctx.Err() != nil {
			_, err := io.CopyN(io.Discard, stream, int64(packet.Length))
			return err
		}
		if !backoff.Pause() {
			armed := r.Window.RelayBell.Arm()
			if _, room = mailbox.Reserve(packet.Length); !room {
				r.Window.RelayBell.Sleep(armed, longestSleep/20)
			}
		}
		payload, room = mailbox.Reserve(packet.Length)
	}
	for _, part := range payload {
		if _, err := io.ReadFull(stream, part); err != nil {
			return err
		}
	}
	mailbox.Commit(packet)
	r.Window.RankBell.Ring()
	return nil
}
