// Package rdma carries a link's bytes over a reliable queue pair, on InfiniBand or RoCE.
//
// The two ends first settle on a pair of ports over the link's TCP stream (negotiation.go). From then on each writes
// into a ring buffer of the other's (stream.go), which is the only memory that a peer may write.
package rdma

import (
	"time"

	"github.com/ringd/ringd/internal/wire"
)

// Depth is how many writes, and how many receives, a queue pair holds.
const Depth = 128

// Device is a protection domain on one card, with one completion channel. It belongs to one goroutine at a time.
type Device interface {
	// Register pins memory, for the card to read. A peer may write it only if that is asked for.
	Register(memory []byte, peerWrites bool) (Region, error)
	NewQueuePair(port wire.Port) (QueuePair, error)
	// Fd becomes readable when an armed queue pair has a completion, and stays so until Drain.
	Fd() int
	Drain()
	// Close must follow those of the regions and queue pairs.
	Close()
}

// Region is registered memory.
type Region struct {
	LocalKey, RemoteKey uint32
	Close               func()
}

// Address is what the other end must know of a queue pair.
type Address struct {
	Number uint32 `msgpack:"number"`
	// Packet is the first packet's sequence number, and MTU an enum ibv_mtu.
	Packet uint32 `msgpack:"packet"`
	MTU    uint32 `msgpack:"mtu"`
	LID    uint16 `msgpack:"lid"`
	// Global says that the port takes only packets with a GID, as a virtual one does.
	Global bool `msgpack:"global"`
}

// Path is the way to the other end's queue pair.
type Path struct {
	Address
	Port                       wire.Port
	TrafficClass, ServiceLevel int
	// Patience is about how long the card should repeat a packet.
	Patience time.Duration
}

// QueuePair is a reliable connection with a completion queue of its own. Only Connect blocks, for about a second at most.
type QueuePair interface {
	Address() Address
	// Connect may be repeated after ETIMEDOUT, which on RoCE says that the peer's hardware address is not known yet.
	Connect(Path) error
	// Write uses up one of the peer's receives. The card may read its pieces until it has completed.
	Write(*Write) error
	// Receive posts receives, which have no buffer.
	Receive(count int) error
	// Poll returns completions, those of each direction in order. An error follows them, and is final.
	Poll([]Completion) (int, error)
	// Arm has the next completion make the device's Fd readable.
	Arm()
	// Close returns once the card no longer reads or writes for it.
	Close()
}

// Write is an RDMA write with immediate data.
type Write struct {
	// Pieces are sent one after the other. Either may be empty.
	Pieces    [2]Piece
	To        uint64
	RemoteKey uint32
	Immediate uint32
	// Apart sends the pieces as a plain write, and the immediate data after them in an empty one. Only that completes.
	Apart bool
}

// Piece is a part of a region.
type Piece struct {
	Data []byte
	Key  uint32
}

// Completion is that of the oldest write, or says that one of the peer's has Arrived.
type Completion struct {
	Arrived          bool
	Bytes, Immediate uint32
}
