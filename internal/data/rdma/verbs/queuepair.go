package verbs

import (
	"errors"
	"math/bits"
	"math/rand/v2"
	"time"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/ringd/ringd/internal/data/rdma"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// inlineBytes travel in the request itself, which spares the card a read. Every common card takes this many.
	inlineBytes = 96
	// sends has room for two requests for each write. After an error, each of them completes.
	sends = 2 * rdma.Depth
	// mostRetries is also "for ever" where a peer has no receive, which credit keeps from happening.
	mostRetries = 7
)

// queuePair implements rdma.QueuePair. It lives on Go's heap, which does not move, so the library may be given
// addresses inside it.
type queuePair struct {
	device  *device
	port    wire.Port
	address rdma.Address
	head    *queuePairHead
	cq      uintptr
	inline  int

	// request has a write's data, and trailer its immediate data if that goes apart.
	request, trailer sendRequest
	pieces           [2]piece
	receives         [rdma.Depth]receiveRequest
	completions      [16]completion
	refused          uintptr
	arguments        [3]uintptr
}

func (d *device) NewQueuePair(port wire.Port) (rdma.QueuePair, error) {
	var found portAttributes
	if err := failure("ibv_query_port", d.queryPort(d.context, uint8(port.Number), &found)); err != nil {
		return nil, err
	}
	q := &queuePair{device: d, port: port}
	if err := d.pin("ibv_create_cq", func() bool { q.cq = d.createCQ(d.context, sends+rdma.Depth, 0, d.events, 0); return q.cq != 0 }); err != nil {
		return nil, err
	}
	wanted := initAttributes{sendCQ: q.cq, receiveCQ: q.cq, sends: sends, receives: rdma.Depth, sendPieces: uint32(len(q.pieces)),
		receivePieces: 1, inlineBytes: inlineBytes, kind: typeReliable}
	create := func() bool { q.head = d.createQueuePair(d.domain, &wanted); return q.head != nil }
	err := d.pin("ibv_create_qp", create)
	if err != nil {
		wanted.inlineBytes = 0 // a card's limit cannot be asked for
		err = d.pin("ibv_create_qp", create)
	}
	if err != nil {
		d.destroyCQ(q.cq)
		return nil, err
	}
	q.inline = int(wanted.inlineBytes)
	q.address = rdma.Address{Number: q.head.number, Packet: rand.Uint32N(1 << 24), MTU: found.mtu, LID: found.lid,
		Global: found.flags&portNeedsGID != 0 || found.lid == 0 || q.port.GIDIndex != 0}
	for i := range len(q.receives) - 1 {
		q.receives[i].next = uintptr(unsafe.Pointer(&q.receives[i+1]))
	}
	if err := q.modify(&attributes{state: stateInit, port: uint8(port.Number), pkeyIndex: uint16(port.PKeyIndex), access: accessRemoteWrite}, hasPKey|hasPort|hasAccess); err != nil {
		q.Close()
		return nil, err
	}
	return q, nil
}

func (q *queuePair) modify(wanted *attributes, mask int32) error {
	return failure("ibv_modify_qp", q.device.modifyQueuePair(q.head, wanted, hasState|mask))
}

func (q *queuePair) Address() rdma.Address { return q.address }

func (q *queuePair) Connect(path rdma.Path) error {
	const hopLimit, rnrTimer = 255, 12
	receiving := attributes{state: stateReceiving, mtu: min(q.address.MTU, path.MTU), peerNumber: path.Number, receivePacket: path.Packet,
		peerLID: path.LID, pathPort: uint8(q.port.Number), serviceLevel: uint8(path.ServiceLevel), rnrTimer: rnrTimer}
	// Within an InfiniBand subnet the LID is enough.
	if !q.port.InfiniBand || q.port.Subnet != path.Port.Subnet || q.address.Global || path.Global {
		receiving.isGlobal, receiving.peerGID, receiving.gidIndex = 1, path.Port.GID, uint8(q.port.GIDIndex)
		receiving.hopLimit, receiving.trafficClass = hopLimit, uint8(path.TrafficClass)
	}
	if err := q.modify(&receiving, hasPath|hasMTU|hasPeerNumber|hasReceivePacket|hasMaxPeerReads|hasRNRTimer); err != nil {
		return err
	}
	return q.modify(&attributes{state: stateSending, sendPacket: q.address.Packet, timeout: timeoutFor(path.Patience), retries: mostRetries, rnrRetries: mostRetries},
		hasTimeout|hasRetries|hasRNRRetries|hasSendPacket|hasMaxReads)
}

// timeoutFor returns the exponent n of a time-out of 4.096 µs × 2ⁿ, so that all tries take most of the patience.
func timeoutFor(patience time.Duration) uint8 {
	const unit, shortest, longest = 4096 * time.Nanosecond, 14, 24
	each := patience / 5 * 4 / (mostRetries + 1)
	return uint8(min(max(bits.Len64(uint64(each/unit)), shortest), longest))
}

// call reuses its arguments' memory, which halves its cost.
func (q *queuePair) call(function, a, b, c uintptr) int32 {
	q.arguments = [3]uintptr{a, b, c}
	result, _, _ := purego.SyscallN(function, q.arguments[:]...)
	return int32(result)
}

func (q *queuePair) post(function uintptr, request unsafe.Pointer) int32 {
	return q.call(function, uintptr(unsafe.Pointer(q.head)), uintptr(request), uintptr(unsafe.Pointer(&q.refused)))
}

func (q *queuePair) Write(w *rdma.Write) error {
	r, bytes := &q.request, 0
	*r = sendRequest{pieces: uintptr(unsafe.Pointer(&q.pieces)), opcode: opcodeWriteWithImmediate, flags: sendSignaled,
		to: w.To, remoteKey: w.RemoteKey, immediate: w.Immediate}
	if w.Apart {
		q.trailer = *r
		r.opcode, r.flags, r.next = opcodeWrite, 0, uintptr(unsafe.Pointer(&q.trailer))
	}
	for _, p := range w.Pieces {
		if len(p.Data) > 0 {
			q.pieces[r.count] = piece{uintptr(unsafe.Pointer(&p.Data[0])), uint32(len(p.Data)), p.Key}
			r.count, bytes = r.count+1, bytes+len(p.Data)
		}
	}
	if bytes > 0 && bytes <= q.inline {
		r.flags |= sendInline
	}
	return failure("ibv_post_send", q.post(q.device.context.postSend, unsafe.Pointer(r)))
}

func (q *queuePair) Receive(count int) error {
	return failure("ibv_post_recv", q.post(q.device.context.postReceive, unsafe.Pointer(&q.receives[len(q.receives)-count])))
}

func (q *queuePair) Poll(found []rdma.Completion) (int, error) {
	n := q.call(q.device.context.pollCQ, q.cq, uintptr(min(len(found), len(q.completions))), uintptr(unsafe.Pointer(&q.completions)))
	if n < 0 {
		return 0, errors.New("ibv_poll_cq has failed")
	}
	for i, c := range q.completions[:n] {
		if c.status != 0 {
			return i, errors.New(q.device.statusText(c.status))
		}
		found[i] = rdma.Completion{Arrived: c.opcode&completionOfReceive != 0, Bytes: c.bytes, Immediate: c.immediate}
	}
	return int(n), nil
}

// Arm that fails only lets a sleep run to its limit.
func (q *queuePair) Arm() {
	if !q.device.armed[q.cq] {
		q.device.armed[q.cq] = q.call(q.device.context.requestCQ, q.cq, 0, 0) == 0
	}
}

func (q *queuePair) Close() {
	q.device.destroyQueuePair(q.head)
	q.device.destroyCQ(q.cq)
	delete(q.device.armed, q.cq)
}
