package ring

import "github.com/ringd/ringd/internal/data/kernel"

const (
	// inboxBytes stays in the second-level cache between the kernel's copy and the fold. It must hold a
	// whole transfer that waits for a send, or two partners with full sockets would wait for each other.
	inboxBytes = 256<<10 + 64
	// readAheadBytes lets one read fetch the frames of many small steps.
	readAheadBytes = 16 << 10
)

// inbox holds bytes that have left the link but not reached their step.
type inbox struct {
	buffer     []byte
	start, end int
	got        header
}

// receive takes what the link has for the first transfers, with at most one read.
func (p *Pump) receive(peer *peer) bool {
	q := &peer.incoming
	moved := p.unpack(peer)
	if q.idle() {
		return moved
	}
	item := &q.items[q.head]
	t, in := item.transfer(), &peer.inbox
	missing, allowed := headerBytes+t.end-t.start-t.done, item.allowed()
	if allowed == 0 && (t.end-t.start <= readAheadBytes || t.action == store) {
		return moved // the socket holds this much, or can keep it waiting, so reading it early would only cost time
	}
	var received int
	var err error
	if t.action == store && missing > readAheadBytes && in.start == in.end && allowed-t.done == missing {
		received, err = p.readInPlace(peer, item)
	} else if room := in.room(missing); len(room) > 0 {
		received, err = peer.link.Receive(append(p.vector[:0], room))
		in.end += received
	} else {
		return moved
	}
	if err != nil {
		p.fail(peer, q, err)
	}
	if received > 0 {
		p.unpack(peer)
	}
	return moved || received > 0
}

// receiveInPlace lets a link's own memory stand in for the inbox.
func (p *Pump) receiveInPlace(peer *peer) bool {
	q, in := &peer.incoming, &peer.inbox
	if q.idle() {
		return false
	}
	view, err := peer.rdma.View()
	in.buffer, in.start, in.end = view, 0, len(view)
	moved := p.unpack(peer)
	if moved {
		peer.rdma.Consume(in.start)
	} else if item := &q.items[q.head]; err != nil && !q.broken && item.allowed() > item.transfer().done {
		p.fail(peer, q, err)
	}
	in.buffer = nil
	return moved
}

// room returns where to read the rest of a transfer. A large one is read no further than its end, so that
// the next can be read in place.
func (in *inbox) room(missing int) []byte {
	if in.start > 0 {
		in.start, in.end = 0, copy(in.buffer, in.buffer[in.start:in.end])
	}
	wanted := min(max(missing, readAheadBytes), inboxBytes)
	if len(in.buffer) < wanted { // most links only ever carry small frames
		in.buffer = append(in.buffer, make([]byte, min(max(wanted, 2*len(in.buffer)), inboxBytes)-len(in.buffer))...)
	}
	return in.buffer[in.end:max(in.end, wanted)]
}

// readInPlace spares a large transfer the copy through the inbox. Data that follows a wrong header
// lands in a step that will never finish.
func (p *Pump) readInPlace(peer *peer, item *pending) (int, error) {
	t, vector := item.transfer(), p.vector[:0]
	if t.done < headerBytes {
		vector = append(vector, peer.got.bytes()[t.done:])
	}
	vector = append(vector, t.to[max(t.done-headerBytes, 0):])
	received, err := peer.link.Receive(vector)
	if err == nil && t.done < headerBytes && t.done+received >= headerBytes {
		err = item.header.check(&peer.got)
	}
	if err != nil {
		return 0, err
	}
	peer.incoming.advance(received)
	return received, nil
}

// unpack moves bytes from the inbox to their steps.
func (p *Pump) unpack(peer *peer) bool {
	q, in, moved := &peer.incoming, &peer.inbox, false
	for !q.idle() && in.start < in.end {
		item := &q.items[q.head]
		t := item.transfer()
		available := in.buffer[in.start:min(in.end, in.start+max(item.allowed()-t.done, 0))]
		var used int
		if t.done >= headerBytes {
			used = apply(item, available)
		} else {
			used = copy(in.got.bytes()[t.done:], available)
		}
		if t.done < headerBytes && t.done+used == headerBytes {
			if err := item.header.check(&in.got); err != nil {
				p.fail(peer, q, err)
				break
			}
		}
		if used == 0 {
			break
		}
		in.start += used
		q.advance(used)
		moved = true
	}
	return moved
}

// apply stores or folds received bytes, and returns how many it used: a fold takes whole elements only.
func apply(item *pending, received []byte) int {
	t, step := item.transfer(), item.step
	own, result := t.from[t.done-headerBytes:], t.to[t.done-headerBytes:]
	if t.action == store {
		return copy(result, received)
	}
	carried := step.Plan.Carried
	used := len(received) &^ (carried.Size() - 1)
	operands := [2][]byte{own[:used], received[:used]}
	if t.action == addBefore {
		operands[0], operands[1] = operands[1], operands[0]
	}
	kernel.Fold{In: carried, Out: carried, Op: step.Plan.Op, Divisor: t.divisor}.Run(result[:used], nil, operands[:])
	return used
}
