package link

import (
	"cmp"
	"encoding/binary"

	"github.com/ringd/ringd/internal/data/rdma"
	"github.com/ringd/ringd/ring"
)

// Carrier is what a link's bytes travel over. One that is TCP is a ring.Lender and a ring.Packer too, and one that is not a ring.RDMALink.
type Carrier interface {
	ring.Link
	// Drained reports whether all has been received that a partner which has left had sent.
	Drained() bool
}

// UseRDMA lets the links take RDMA. It must precede the first of them.
func (s *Set) UseRDMA(config rdma.Config) { s.adapter = rdma.NewAdapter(config) }

// UsesRDMA reports whether any link has taken it.
func (s *Set) UsesRDMA() bool { return s.adapter != nil && s.adapter.InUse() }

// Carrier returns nil until the link's two ends have settled on one. If they cannot, each use of it gives the error.
func (l *Link) Carrier() Carrier {
	if l.carrier != nil {
		return l.carrier
	}
	if l.negotiation == nil {
		l.negotiation = l.set.adapter.Negotiate(l.ID, l)
	}
	switch done, err := l.negotiation.Advance(); {
	case err != nil:
		l.close()
		l.carrier, l.stash, l.err = l, nil, cmp.Or(l.err, err)
	case !done:
		return nil
	default:
		l.carrier = l.overTCP()
		if l.negotiation.Stream != nil {
			l.rdma = &rdmaLink{Stream: l.negotiation.Stream, tcp: l}
			l.carrier, l.quiet = l.rdma, false
		}
		l.set.keeper.Routed(l.negotiation.Route)
	}
	l.set.Interrupt() // the owner may have tried the link's other direction already, and must again before it sleeps
	return l.carrier
}

// rdmaLink keeps its TCP stream for a goodbye, which says how many bytes have arrived. If the card's last
// acknowledgement is lost, a queue pair that has been destroyed cannot repeat it, and the goodbye takes its place.
type rdmaLink struct {
	*rdma.Stream
	tcp     *Link
	goodbye [8]byte
	heard   int
}

func (r *rdmaLink) Drained() bool { return r.Empty() && r.tcp.Drained() }

func (r *rdmaLink) sayGoodbye() {
	if writer := r.tcp.writer; writer != nil {
		_, _ = writer.Send([][]byte{binary.LittleEndian.AppendUint64(nil, r.Arrived())}) // it is rarely needed
	}
}

// hearGoodbye reports whether one has just come.
func (r *rdmaLink) hearGoodbye() bool {
	if r.heard == len(r.goodbye) {
		return false
	}
	r.heard += r.tcp.take([][]byte{r.goodbye[r.heard:]})
	if r.heard < len(r.goodbye) {
		return false
	}
	r.Confirm(binary.LittleEndian.Uint64(r.goodbye[:]))
	return true
}

// EndRDMA destroys the queue pairs, so that no peer can write to this process any more.
func (s *Set) EndRDMA() {
	for _, l := range s.links {
		if l.rdma != nil {
			l.rdma.sayGoodbye()
			l.rdma = nil
		}
	}
	if s.adapter != nil {
		s.adapter.Close()
	}
}
