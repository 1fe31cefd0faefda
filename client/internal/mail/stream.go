package mail

import (
	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/internal/data/link"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/ring"
)

// longestPacket lets an offer or its answer in between the packets of a long transfer.
const longestPacket = 1 << 20

// stream is the channel to a rank on another node.
type stream struct {
	link *link.Link
	// carrier is nil until the link has one, which is either a lender and a packer, or rdma.
	carrier link.Carrier
	lender  ring.Lender
	packer  ring.Packer
	rdma    ring.RDMALink
	// loads and stores are what a device's data passes through. All of a rank's streams share them.
	loads, stores *staging
	// put counts the bytes sent of the present packet, with its header. taken counts the payload received of another.
	put, taken int
	// confirming says that all of a packet has been put.
	confirming bool
	// ahead holds bytes that have left the link: a header, and what came with it.
	ahead  []byte
	room   [shm.PacketBytes + eagerBytes]byte
	vector [2][]byte
}

// staging is pinned memory, which one stream uses at a time.
type staging struct {
	memory []byte
	user   *stream
	held   []byte
	ticket buffer.Ticket
}

// linkError is an error of the network, which the daemon judges.
type linkError struct{ error }

func onLink(err error) error {
	if err == nil {
		return nil
	}
	return linkError{err}
}

func (s *stream) isOpen() bool {
	if s.carrier == nil {
		s.carrier = s.link.Carrier()
		s.lender, _ = s.carrier.(ring.Lender)
		s.packer, _ = s.carrier.(ring.Packer)
		s.rdma, _ = s.carrier.(ring.RDMALink)
	}
	return s.carrier != nil
}

// Put is done only once the packet would arrive even if this rank exited.
func (s *stream) Put(packet *shm.Packet, data buffer.Buffer) (result Outcome, err error) {
	if !s.isOpen() {
		return Blocked, nil
	}
	if !s.confirming {
		result, err = s.write(packet, data)
		if result != Done || s.rdma == nil {
			return result, err
		}
	}
	left, err := s.rdma.Unconfirmed()
	s.confirming = left > 0
	if s.confirming {
		return min(result, Moved), onLink(err)
	}
	return Done, nil
}

func (s *stream) write(packet *shm.Packet, data buffer.Buffer) (Outcome, error) {
	packet.Length = uint32(min(data.Len(), longestPacket))
	packet.Lent = s.lender != nil && packet.Total > plan.LendBytes && packet.Offset+uint64(data.Len()) == packet.Total && !data.OnDevice()
	header, sent := packet.Bytes()[min(s.put, shm.PacketBytes):], max(s.put-shm.PacketBytes, 0)
	rest := data.Slice(sent, int(packet.Length)-sent)
	payload := rest.Bytes()
	if rest.OnDevice() {
		var err error
		payload, err = s.load(rest)
		if len(payload) == 0 {
			return Blocked, err
		}
	}
	if s.packer != nil {
		s.packer.Expect(packet.DType)
	}
	var n int
	var err error
	if packet.Lent {
		n, err = s.lender.Lend(header, payload)
	} else {
		s.vector = [2][]byte{header, payload}
		n, err = s.carrier.Send(s.vector[:])
		s.vector[1] = nil
	}
	if rest.OnDevice() {
		s.loads.held = payload[max(n-len(header), 0):]
		if len(s.loads.held) == 0 {
			s.loads.user = nil
		}
	}
	return outcome(&s.put, n, shm.PacketBytes+int(packet.Length)), onLink(err)
}

func outcome(done *int, moved, whole int) Outcome {
	*done += moved
	switch {
	case *done == whole:
		*done = 0
		return Done
	case moved > 0:
		return Moved
	}
	return Blocked
}

// load returns the start of a device's data, once it is in host memory.
func (s *stream) load(data buffer.Buffer) ([]byte, error) {
	l := s.loads
	if l.user == nil {
		l.user, l.held = s, l.memory[:min(data.Len(), len(l.memory))]
		data.Load(l.held, 0)
		l.ticket = data.Mark()
	}
	if l.user != s {
		return nil, nil
	}
	if done, err := data.Reached(l.ticket); !done {
		return nil, err
	}
	return l.held, nil
}

func (s *stream) receive(into []byte) (int, error) {
	s.vector[0] = into
	n, err := s.carrier.Receive(s.vector[:1])
	s.vector[0] = nil
	return n, onLink(err)
}

func (s *stream) Peek(packet *shm.Packet) (bool, error) {
	if !s.isOpen() {
		return false, nil
	}
	for len(s.ahead) < shm.PacketBytes {
		n, err := s.receive(s.room[len(s.ahead):])
		if n == 0 {
			return false, err
		}
		s.ahead = s.room[:len(s.ahead)+n]
	}
	copy(packet.Bytes(), s.ahead)
	return true, nil
}

func (s *stream) Take(packet *shm.Packet, into buffer.Buffer) (result Outcome, err error) {
	rest, n := into.Slice(s.taken, into.Len()-s.taken), 0
	switch {
	case rest.Len() == 0:
	case rest.OnDevice():
		n, err = s.store(rest)
	default:
		n, err = s.read(rest.Bytes())
	}
	result = outcome(&s.taken, n, into.Len())
	if result == Done {
		s.ahead = s.room[:copy(s.room[:], s.ahead[shm.PacketBytes:])]
	}
	return result, err
}

// read takes payload: first what came with the header, which stays where it is.
func (s *stream) read(into []byte) (int, error) {
	came := s.ahead[shm.PacketBytes:]
	if len(came) == 0 {
		return s.receive(into)
	}
	n := copy(into, came)
	s.ahead = s.ahead[:shm.PacketBytes+copy(came, came[n:])]
	return n, nil
}

// store moves what has arrived to a device, and counts it once it is there.
func (s *stream) store(into buffer.Buffer) (int, error) {
	st := s.stores
	if st.user == nil {
		n, err := s.read(st.memory[:min(into.Len(), len(st.memory))])
		if n == 0 {
			return 0, err
		}
		st.user, st.held = s, st.memory[:n]
		into.Store(0, st.held)
		st.ticket = into.Mark()
	}
	if st.user != s {
		return 0, nil
	}
	if done, err := into.Reached(st.ticket); !done {
		return 0, err
	}
	st.user = nil
	return len(st.held), nil
}

// Drained is also true of a packet whose sender died in the middle of it.
func (s *stream) Drained() bool {
	if s.carrier == nil {
		return s.link.Drained()
	}
	var packet shm.Packet
	whole := copy(packet.Bytes(), s.ahead) == shm.PacketBytes && s.taken+len(s.ahead)-shm.PacketBytes >= int(packet.Length)
	return s.carrier.Drained() && !whole && s.stores.user != s
}
