package agree

import (
	"errors"
	"fmt"
)

type kind uint8

const (
	kindReport   kind = iota + 1 // Version, Report: the sender is ready
	kindAsk                      // a leader misses the receiver's report
	kindNoQuorum                 // a leader sees no quorum, so the receiver should look for itself
	kindResigned                 // nothing but the Resigned set
	kindPrepare                  // Ballot
	kindPromise                  // Ballot; Accepted and Decision if the sender has accepted one
	kindAccept                   // Ballot, Decision
	kindAccepted                 // Ballot
	kindRefuse                   // Ballot: the higher one that the sender has promised
	kindDecided                  // Decision
)

// ballot numbers an attempt to decide. Node i of n owns i+1, i+1+n, i+1+2n and so on; 0 is none.
type ballot uint64

const (
	firstBallot ballot = 1
	// maxBallot is out of reach of honest nodes, and leaves room to count on without overflow.
	maxBallot ballot = 1 << 62
)

func (b ballot) ownedBy(node, nodes int) bool {
	return b > 0 && (b-1)%ballot(nodes) == ballot(node)
}

// next returns the node's lowest ballot above b.
func (b ballot) next(node, nodes int) ballot {
	next := b - b%ballot(nodes) + ballot(node) + 1
	if next <= b {
		next += ballot(nodes)
	}
	return next
}

// Message passes between the machines of one epoch. The daemon only carries it. Messages share
// memory with each other and with the machine, so they are read-only.
type Message struct {
	Kind     kind     `msgpack:"kind"`
	Ballot   ballot   `msgpack:"ballot"`
	Accepted ballot   `msgpack:"accepted"`
	Decision Decision `msgpack:"decision"`
	Version  uint64   `msgpack:"version"`
	Report   Report   `msgpack:"report"`
	// Resigned rides on every message: a bit for each node that the sender knows to have resigned. The epoch
	// floods that news too, but only this ensures that a leader learns whatever any of its voters knows.
	Resigned []byte `msgpack:"resigned"`
}

// Envelope is a message to send. To is never the sender.
type Envelope struct {
	To      int
	Message Message
}

func (m Message) validate(from, to, nodes int) error {
	if m.Ballot > maxBallot || m.Accepted > m.Ballot {
		return fmt.Errorf("ballots %d and %d are impossible", m.Ballot, m.Accepted)
	}
	if !nodeSet(m.Resigned).within(nodes) {
		return fmt.Errorf("it has a node resign that is not among the %d", nodes)
	}
	switch m.Kind {
	case kindReport:
		if m.Version == 0 {
			return errors.New("its report has no version")
		}
		return m.Report.validate(nodes)
	case kindPrepare, kindAccept:
		if !m.Ballot.ownedBy(from, nodes) {
			return fmt.Errorf("ballot %d is not the sender's", m.Ballot)
		}
	case kindPromise, kindAccepted:
		if !m.Ballot.ownedBy(to, nodes) {
			return fmt.Errorf("ballot %d is not the receiver's", m.Ballot)
		}
	case kindAsk, kindNoQuorum, kindResigned, kindRefuse, kindDecided:
	default:
		return fmt.Errorf("kind %d is unknown", m.Kind)
	}
	return m.Decision.validate(nodes)
}
