package shm

import "testing"

// Both cursors and all bytes of a mailbox may be anything.
func FuzzMailbox(f *testing.F) {
	const size = 1024
	packet := Packet{Kind: Data, Length: 200}
	f.Add(packet.Bytes(), uint64(size+320), uint64(size), uint8(200))
	f.Add(packet.Bytes(), uint64(size+64), uint64(size), uint8(0))
	f.Add((&Packet{Length: size / 2}).Bytes(), uint64(size), uint64(0), uint8(0))
	f.Add([]byte{}, uint64(3), uint64(1<<64-PacketBytes), uint8(0))
	f.Fuzz(func(t *testing.T, content []byte, written, taken uint64, length uint8) {
		mailbox := Mailbox{cursors: new(cursors), data: make([]byte, size)}
		copy(mailbox.data, content)
		mailbox.written.Store(written)
		mailbox.taken.Store(taken)
		var packet Packet
		if err := mailbox.Peek(&packet); err == nil {
			if packet.Length > size/4 || uint64(PacketBytes+packet.Length) > written-taken {
				t.Fatalf("a packet of %d bytes was found among %d", packet.Length, written-taken)
			}
			if payload := mailbox.Payload(&packet); len(payload[0])+len(payload[1]) != int(packet.Length) {
				t.Fatalf("a packet of %d bytes has the parts %d and %d", packet.Length, len(payload[0]), len(payload[1]))
			}
		}
		if payload, room := mailbox.Reserve(uint32(length)); room {
			clear(payload[0])
			clear(payload[1])
			mailbox.Commit(&Packet{Length: uint32(length)})
		}
	})
}
