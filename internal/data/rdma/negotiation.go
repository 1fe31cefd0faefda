package rdma

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
	"github.com/ringd/ringd/ring"
)

// In each round both ends send one message over TCP. A failure in either leads to the offers for the next pair of ports.
const (
	// roundHello lists the ports.
	roundHello = iota
	// roundOffer describes a new queue pair, and roundReady says that it is connected.
	roundOffer
	roundReady
	// roundProof says that a test write has arrived, and that this end's own was answered.
	roundProof
)

const (
	maxMessageBytes = 16 << 10
	// probeShare is the part of --dead-after that a test write is given, in which the card repeats a lost one.
	probeShare = 4
	// testBytes fill packets of the largest size, which a switch may drop.
	testBytes = 8 << 10
)

type message struct {
	Ports []wire.Port `msgpack:"ports,omitempty"`
	Local int         `msgpack:"local,omitempty"`
	Offer *offer      `msgpack:"offer,omitempty"`
	// Failure follows the sender's host name. Final says that no other port is worth a try.
	Failure string `msgpack:"failure,omitempty"`
	Final   bool   `msgpack:"final,omitempty"`
	// Remembered is a whole sentence, on why the pair has failed another link.
	Remembered string `msgpack:"remembered,omitempty"`
}

type offer struct {
	Address Address      `msgpack:"address"`
	Inbox   inboxAddress `msgpack:"inbox"`
	// Challenge is what the other end's test write must hold.
	Challenge uint64 `msgpack:"challenge"`
}

// TCP is the stream that a link starts with.
type TCP interface {
	ring.Link
	// These are known once anything has been received.
	IsEncrypted() bool
	Impassable() wire.Impassable
}

// Negotiation settles with the other end of a link whether it takes RDMA. It reads nothing from TCP beyond its own messages.
type Negotiation struct {
	// Stream is nil for a link that takes TCP. It and Route are set once Advance reports the end.
	Stream *Stream
	Route  wire.LinkRoute

	adapter *Adapter
	tcp     TCP
	peer    int
	round   int
	done    bool
	// ours and theirs are this round's messages, once they exist. unsent and received are their frames.
	ours, theirs     *message
	unsent, received []byte
	// pairs are left to try. The first has the candidate.
	pairs     []pair
	candidate *openStream
	challenge uint64
	offered   offer
	// test is what the candidate has yet to write.
	test []byte
	// resolveUntil ends the tries to connect, for all pairs together. The next is due at connectAt.
	resolveUntil, connectAt time.Duration
}

// Negotiate starts with a link whose TCP stream has carried nothing yet.
func (a *Adapter) Negotiate(id wire.LinkID, tcp TCP) *Negotiation {
	n := &Negotiation{Route: wire.LinkRoute{ID: id, Impassable: wire.Impassable{}}, adapter: a, tcp: tcp, peer: id.Peer}
	if wire.IsMail(id.Lane) {
		n.peer = a.Layout.Members[id.Peer].Node
	}
	if peer := a.Layout.Nodes[n.peer]; !peer.RDMA {
		n.Route.WhyTCP, n.done = peer.Host+" has no RDMA device, or is set to TCP", true
	}
	return n
}

// Advance goes on as far as it can without waiting, and reports whether the two ends have settled.
func (n *Negotiation) Advance() (bool, error) {
	for !n.done {
		if n.adapter.closed {
			return false, ErrEnded
		}
		heard := n.hear()
		if err := cmp.Or(n.say(), heard); err != nil || n.ours == nil || n.theirs == nil || len(n.unsent) > 0 {
			return false, err
		}
		if err := n.endRound(); err != nil {
			return false, err
		}
	}
	if n.Stream == nil && n.adapter.Required {
		return false, errors.New("--transport is rdma, but " + n.Route.WhyTCP)
	}
	return true, nil
}

func (n *Negotiation) hear() error {
	const prefix = 4
	for n.theirs == nil {
		whole := prefix
		if len(n.received) >= prefix {
			whole += int(binary.LittleEndian.Uint32(n.received))
		}
		if whole > maxMessageBytes {
			return fmt.Errorf("the other end has sent a message of %d bytes about RDMA, and the limit is %d", whole, maxMessageBytes)
		}
		if len(n.received) == whole {
			n.theirs = new(message)
			return wire.Unmarshal(n.received[prefix:], n.theirs)
		}
		rest := make([]byte, whole-len(n.received))
		got, err := n.tcp.Receive([][]byte{rest})
		n.received = append(n.received, rest[:got]...)
		if got == 0 {
			return err
		}
	}
	return nil
}

func (n *Negotiation) say() error {
	if n.ours == nil {
		ours, err := n.compose()
		if lack, final := errors.AsType[Lack](err); final {
			ours = &message{Failure: string(lack), Final: true}
		} else if err != nil {
			ours = &message{Failure: fmt.Sprintf("cannot reach %s's %v from %v: %v", n.host(n.peer), n.pairs[0].theirs, n.pairs[0].ours, err)}
		}
		n.ours = ours
		if ours == nil {
			return nil
		}
		encoded, err := wire.Marshal(ours)
		if err != nil {
			return err
		}
		n.unsent = append(binary.LittleEndian.AppendUint32(nil, uint32(len(encoded))), encoded...)
	}
	for len(n.unsent) > 0 {
		sent, err := n.tcp.Send([][]byte{n.unsent})
		n.unsent = n.unsent[sent:]
		if sent == 0 {
			return err
		}
	}
	return nil
}

// compose does this end's part of a round. It returns nil while that is under way.
func (n *Negotiation) compose() (_ *message, err error) {
	a := n.adapter
	switch n.round {
	case roundHello:
		if len(a.Ports) == 0 {
			return nil, Lack(a.Lack)
		}
		return &message{Ports: a.Ports, Local: a.Local}, nil
	case roundOffer:
		if why := n.tcp.Impassable()[n.pairs[0].String()]; why != "" && !a.Required {
			return &message{Remembered: why}, nil
		}
		n.candidate, err = a.open(n.pairs[0].ours, !wire.IsMail(n.Route.ID.Lane))
		if err != nil {
			return nil, err
		}
		n.challenge = rand.Uint64()
		return &message{Offer: &offer{n.candidate.qp.Address(), n.candidate.where, n.challenge}}, nil
	case roundReady:
		return n.connect()
	}
	return n.prove()
}

// connect tries again while a neighbour's address is being resolved, which can take long as a large job starts. Each try
// blocks, so the pause lets the owner hear of faults.
func (n *Negotiation) connect() (*message, error) {
	const pause = 10 * time.Millisecond
	if n.theirs != nil && n.theirs.Failure != "" {
		return &message{}, nil
	}
	if shm.Now() < n.connectAt {
		return nil, nil
	}
	n.resolveUntil = cmp.Or(n.resolveUntil, shm.Now()+n.adapter.DeadAfter)
	err := n.adapter.connect(n.candidate, n.peer, n.pairs[0], n.offered)
	if errors.Is(err, unix.ETIMEDOUT) && shm.Now() < n.resolveUntil {
		n.connectAt = shm.Now() + pause
		return nil, nil
	}
	n.test = testWrite(n.offered.Challenge)
	return &message{}, err
}

func testWrite(challenge uint64) []byte {
	return bytes.Repeat(binary.LittleEndian.AppendUint64(nil, challenge), testBytes/8)
}

func (n *Negotiation) prove() (*message, error) {
	if n.theirs != nil && n.theirs.Failure != "" {
		return &message{}, nil
	}
	s := n.candidate
	if len(n.test) > 0 {
		sent, _ := s.Send([][]byte{n.test}) // the stream keeps its error
		n.test = n.test[sent:]
	}
	s.poll()
	s.lacking = true
	view, _ := s.View()
	unconfirmed, _ := s.Unconfirmed()
	switch {
	case s.err != nil:
		return nil, fmt.Errorf("a test write failed: %w", errors.Unwrap(s.err))
	case len(view) < testBytes || len(n.test) > 0 || unconfirmed > 0:
		return nil, nil
	case !bytes.Equal(view, testWrite(n.challenge)):
		return nil, errors.New("a test write arrived damaged")
	}
	s.Consume(testBytes)
	return &message{}, nil
}

func (n *Negotiation) endRound() error {
	a, ours, theirs := n.adapter, n.ours, n.theirs
	n.ours, n.theirs, n.received = nil, nil, n.received[:0]
	switch {
	case ours.Remembered != "" || theirs.Remembered != "":
		n.abandon(cmp.Or(ours.Remembered, theirs.Remembered), false)
	case ours.Failure != "":
		n.abandon(n.host(a.Node)+" "+ours.Failure, ours.Final || theirs.Final)
	case theirs.Failure != "":
		n.abandon(n.host(n.peer)+" "+theirs.Failure, theirs.Final)
	case n.round == roundHello:
		n.choosePairs(ours, theirs)
	case n.round == roundOffer && theirs.Offer == nil:
		return errors.New("the other end has left out its offer of RDMA")
	case n.round == roundOffer:
		n.offered, n.round = *theirs.Offer, roundReady
	case n.round == roundReady:
		n.round = roundProof
	default:
		n.candidate.isUsed, n.candidate.counters = true, &a.Counters[a.proved]
		n.Route.Port, n.Route.Counters, n.Route.WhyTCP = n.pairs[0].index, a.proved, ""
		n.Stream, n.done, a.proved = &n.candidate.Stream, true, a.proved+1
	}
	return nil
}

func (n *Negotiation) choosePairs(ours, theirs *message) {
	self := n.adapter.Node
	n.pairs, n.round = choose(ours, theirs, self < n.peer, n.Route.ID.Lane), roundOffer
	why := "one of %s and %s has InfiniBand or IPv4 where the other has not"
	if n.tcp.IsEncrypted() && len(n.pairs) > 0 {
		n.pairs = slices.DeleteFunc(n.pairs, pair.mayLeaveSite)
		why = "RoCE between %s and %s would pass a router at a public address in the clear, which only --encrypt=false allows"
	}
	if len(n.pairs) == 0 {
		n.abandon(fmt.Sprintf(why, n.host(self), n.host(n.peer)), true)
	}
}

// abandon gives the present pair of ports up. The best pair's reason is the one that counts.
func (n *Negotiation) abandon(why string, final bool) {
	if n.candidate != nil {
		n.adapter.close(n.candidate)
	}
	// What fails before the queue pairs connect does so at once, and may be a passing shortage.
	if n.round >= roundReady {
		n.Route.Impassable[n.pairs[0].String()] = why
	}
	n.Route.WhyTCP, n.candidate, n.round = cmp.Or(n.Route.WhyTCP, why), nil, roundOffer
	n.done = final || len(n.pairs) <= 1
	if !n.done {
		n.pairs = n.pairs[1:]
	}
}

func (n *Negotiation) host(node int) string { return n.adapter.Layout.Nodes[node].Host }
